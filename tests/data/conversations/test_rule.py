"""The rule, on generated templates and conversations.

A `Design` is written twice: as Jinja for the encoder, and in Python, with the loss marked, as the oracle.
"""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.layouts import checked
from lightning_lm.data.conversations.left_out import UnfitRowError
from tests.data.conversations.chats import WEATHER, answer, byte_tokenizer, call, result, shown, user

SPECIAL = ("<|end|>", "<|done|>", "<|call|>", "<|start|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>")


@dataclass(frozen=True)
class Design:
    header: str  # With ROLE for the role.
    last_end: str
    call_end: str
    after_turn: str
    prompt_suffix: str | None  # What a prompt has after the header. None is a template with no generation prompt.
    most_calls: int
    text_arguments: bool
    reasoning: str  # "all", "last" or "none".
    reasoning_key: str
    hidden: str  # A role whose text is not written, or "tools".

    def jinja(self):
        header = self.header.replace("ROLE", "' ~ m.role ~ '")
        shows_reasoning = {"all": "true", "last": "loop.last", "none": "false"}[self.reasoning]
        arguments = "c.function.arguments" + ("" if self.text_arguments else " | tojson")
        source = "" if self.hidden == "tools" else "{{ tools | tojson if tools }}"
        source += f"{{% for m in messages %}}{{{{ '{header}' }}}}"
        source += f"{{{{ '(' ~ m.{self.reasoning_key} ~ ')' if m.{self.reasoning_key} and {shows_reasoning} }}}}"
        source += f"{{{{ m.content if m.role != '{self.hidden}' }}}}"
        source += f"{{% for c in (m.tool_calls or [])[:{self.most_calls}] %}}"
        source += f"[{{{{ c.function.name }}}}:{{{{ {arguments} }}}}]{{% endfor %}}"
        source += f"{{{{ '{self.call_end}' if m.tool_calls else '{self.last_end}' "
        source += (
            f"if loop.last and m.role == 'assistant' else '<|end|>' }}}}{{{{ '{self.after_turn}' }}}}{{% endfor %}}"
        )
        if self.prompt_suffix is not None:
            opening = self.header.replace("ROLE", "assistant") + self.prompt_suffix
            source += f"{{{{ '{opening}' if add_generation_prompt }}}}"
        return source

    def expected(self, messages, tools):
        """Return the text with the loss in ⟦ ⟧, or None if something would be lost."""
        if tools and self.hidden == "tools":
            return None
        text = json.dumps(tools) if tools else ""
        for number, message in enumerate(messages, start=1):
            is_last, is_answer = number == len(messages), message["role"] == "assistant"
            calls, thought = message.get("tool_calls", []), message.get("reasoning_content")
            if len(calls) > self.most_calls or message["role"] == self.hidden:
                return None
            if thought and is_last and self.reasoning == "none":
                return None
            said = f"({thought})" if thought and (is_last or self.reasoning == "all") else ""
            said += message["content"]
            for one in calls:
                said += f"[{one['function']['name']}:{json.dumps(one['function']['arguments'], ensure_ascii=False)}]"
            said += self.call_end if calls else self.last_end if is_last and is_answer else "<|end|>"
            text += self.header.replace("ROLE", message["role"])
            text += (f"⟦{said}⟧" if is_answer and message.get("train", True) else said) + self.after_turn
        return text


def choice(*values):
    return st.sampled_from(values)


DESIGNS = st.builds(
    Design,
    header=choice("<|ROLE|>", "<|start|>ROLE\n", "### ROLE:\n"),
    last_end=choice("<|end|>", "<|done|>"),
    call_end=choice("<|end|>", "<|call|>"),
    after_turn=choice("", "\n"),
    prompt_suffix=choice("", "<hm>\n", None),
    most_calls=choice(9, 9, 9, 1, 0),
    text_arguments=st.booleans(),
    reasoning=choice("all", "last", "none"),
    reasoning_key=choice("reasoning_content", "thinking"),
    hidden=choice("", "", "", "", "system", "tool", "tools"),
)
# Few words, so that turns repeat each other, and such as a template or the encoder might take for its own.
WORDS = choice("Red", "user", "é\n中", '"a\\', "<b>", "<|end|>", "<|user|>", "qzxj0w", "1", "\U000f0000")
TEXTS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)
VALUES = st.recursive(TEXTS | st.integers(-2, 2) | choice("", None, True, 0.5), st.lists, max_leaves=3)
CALLS = st.builds(call, choice("weather", "clock"), st.dictionaries(choice("town", "days"), VALUES))


@st.composite
def conversations(draw):
    def answered(*calls, is_last=False):
        text = draw(TEXTS | st.just("") if calls else TEXTS)
        keys = {"reasoning_content": draw(TEXTS)} if draw(st.booleans()) else {}
        return answer(text, *calls, **keys, train=is_last or draw(choice(True, True, False)))

    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(0, 2))):
        calls = draw(st.lists(CALLS, max_size=2))
        messages += [user(draw(TEXTS)), answered(*calls)]
        if calls:
            messages += [*(result(draw(TEXTS)) for _ in calls), answered()]
    return [*messages, user(draw(TEXTS)), answered(*draw(st.lists(CALLS, max_size=1)), is_last=True)]


def with_text_arguments(message):
    calls = [call(one["function"]["name"], json.dumps(one["function"]["arguments"])) for one in message["tool_calls"]]
    return {**message, "tool_calls": calls}


@settings(max_examples=300, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(DESIGNS, conversations(), choice(None, [WEATHER]), st.booleans())
def test_a_row_is_taught_whole_with_the_right_loss_or_not_at_all(design, messages, tools, quoted):
    chat, expected = ChatFormat(byte_tokenizer(*SPECIAL), design.jinja()), design.expected(messages, tools)
    row = [with_text_arguments(turn) if quoted and "tool_calls" in turn else turn for turn in messages]
    if expected is None:
        with pytest.raises(UnfitRowError):
            chat.encode(*checked(row, tools))
        return
    tokens, learned = chat.encode(*checked(row, tools))
    assert shown(chat.tokenizer, np.where(learned, ~np.array(tokens), tokens)) == expected
    ends = chat.tokenizer.convert_tokens_to_ids(["<|end|>", "<|done|>", "<|call|>"])
    assert sum(token in ends for token in tokens) == len(messages)  # An end that a text types stays text.
