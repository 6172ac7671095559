"""A chat template on a fixed day, and what short trial conversations show about how it opens and ends a turn."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.conversations.messages import REASONING_KEYS, Message, reasoning_of
from lightning_lm.data.conversations.spellings import spellings
from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OTHER_TEMPLATE = "Set chat_template to a file or a model whose template can write it, or remove it from the data."

# Words that no template has, so that each can be found in what a template writes.
QUESTION, ANSWER, THOUGHT, FUNCTION, VALUE, RESULT = (f"qzx{word}" for word in ("q", "a", "t", "f", "v", "r"))
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_CALL_ID = "a" * 9  # Mistral's templates want this length.
ARGUMENTS = {"key": VALUE}
CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": ARGUMENTS}}],
}
_RETURNED: Message = {"role": "tool", "content": RESULT, "tool_call_id": _CALL_ID, "name": "f"}
# transformers passes only plain values to a template, so a macro replaces its clock, with a value for each % code.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set parts = format.split('%') %}{{ parts[0] }}{% for part in parts[1:] %}"
    "{% set code = part[:2] if part[:1] == '-' else part[:1] %}{{ date_codes[code] ~ part[code | length :] }}"
    "{% endfor %}{% endmacro %}\n"
)


class RefusalError(UnfitRowError):
    """The template raised an error."""


def load_template(name: str | Path, trust_remote_code: bool = False) -> str:
    """Return the template in a Jinja file, or that of a model's name or folder."""
    if Path(name).is_file():
        try:
            return Path(name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"chat_template={str(name)!r} cannot be read as UTF-8 text ({error}).") from error
    expected = "expected a Jinja file, or the name or folder of a model that has a template"
    try:
        tokenizer = tokenizers.load_tokenizer(name, trust_remote_code=trust_remote_code)
    except UserError as error:
        raise UserError(f"chat_template={str(name)!r} was not found: {expected}.") from error
    if not tokenizer.chat_template:
        raise UserError(f"chat_template={str(name)!r} has no chat template: {expected}.")
    return tokenizer.get_chat_template()


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> None:
    """Add tokens. Those that the template writes are special, and no text can type them. The others are for texts."""
    from transformers import AddedToken

    template = Template(tokenizer, tokenizer.get_chat_template())
    system = {"role": "system", "content": THOUGHT}
    trials = ([ASKED, ANSWERED], [system, ASKED], [ASKED, CALLED, _RETURNED])
    written = template.source + "".join(map(template.trial, trials))
    for token in tokens:
        is_marker = token in written or token in tokenizer.all_special_tokens
        tokenizer.add_tokens([AddedToken(token, special=is_marker, normalized=False)], special_tokens=is_marker)


class Template:
    """A template's `source`, which sees `date` as today."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, date: datetime.date | None = None) -> None:
        self.tokenizer, self.source = tokenizer, source
        self.date = date or datetime.date.today()
        self.writes_date = "strftime_now" in source
        self._options: dict[str, Any] = {"chat_template": source, "tokenize": False}
        if self.writes_date:
            codes = {code: self.date.strftime(f"%{code}") for code in "aAbBcCdDeFGhHIjmMprRSTuUVwWxXyYzZ"}
            codes |= {f"-{code}": value.lstrip("0 ") or "0" for code, value in codes.items()}
            self._options |= {"chat_template": _STOPPED_CLOCK + source, "date_codes": codes}
        special = tokenizers.special_ids(tokenizer)  # ByT5's end token is not flagged as special.
        names = {str(token) for index, token in tokenizer.added_tokens_decoder.items() if index in special}
        self.special = re.compile("|".join(map(re.escape, sorted(names, key=lambda n: (-len(n), n)))) or "(?!)")
        self.missing_header = ""
        self.header = self._find_header()
        self._reasoned = self.trial([ASKED, {**ANSWERED, "reasoning_content": THOUGHT}])
        self.reads_reasoning = THOUGHT in self._reasoned

    def reads_of_turn(self, key: str) -> bool:
        """Return whether the template asks anything for this key, as in `message.key` or `message['key']`."""
        return re.search(rf"""[\w\]](\.|\[['"]|\.get\(['"]){re.escape(key)}\b""", self.source) is not None

    def render(self, messages: Sequence[Message], tools: Any = None, opens_answer: bool = False) -> str:
        from jinja2 import TemplateError, TemplateSyntaxError

        turns = [
            message | dict.fromkeys(REASONING_KEYS, reasoning) if (reasoning := reasoning_of(message)) else message
            for message in messages
        ]
        options = {"add_generation_prompt": opens_answer, "tools": tools, **self._options}
        try:
            text = self.tokenizer.apply_chat_template(turns, **options)
        except TemplateSyntaxError as error:
            raise UserError(f"The chat template is no valid Jinja: {error}") from error
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise RefusalError("the chat template refuses the conversation", OTHER_TEMPLATE, str(error)) from error
        return str(text) + self.missing_header * opens_answer

    def trial(self, messages: list[Message], opens_answer: bool = False) -> str:
        """Return a trial conversation's text, in a spelling that has its call's arguments, or "" if it is refused."""
        has_call = any("tool_calls" in message for message in messages)
        for respell in spellings(messages, None):
            with suppress(UnfitRowError):
                text = self.render(respell(messages, None)[0], opens_answer=opens_answer)
                if not has_call or (FUNCTION in text and VALUE in text and repr(ARGUMENTS) not in text):
                    return text
        return ""

    def turn_ends(self) -> tuple[list[str], list[str]]:
        """Return the tokens that can end an assistant's turn, the last answer's first, and those to stop at."""
        after_last = self.render([ASKED, ANSWERED]).partition(ANSWER)[2]
        before_first, _, after_question = self.trial([ASKED]).partition(QUESTION)
        between = self.trial([ASKED, ANSWERED, ASKED, ANSWERED]).partition(ANSWER)[2].partition(QUESTION)[0]
        # Other special tokens may come first, such as one that closes a part of the turn.
        likely = self.special.findall(after_question)[:1]
        likely += [token for token in self.special.findall(between) if token == self.tokenizer.eos_token]

        def closing(text: str) -> list[str]:
            found = self.special.findall(text)
            return ([token for token in likely if token in found] or found)[:1]

        if not (last := closing(after_last)):
            raise UserError(
                f"The chat template ends the assistant's turn with no special token, but with {after_last!r}, so a "
                "model could not learn to stop. Name the token that ends a turn in added_tokens, or set "
                "chat_format='markers'."
            )
        opens_question = set(self.special.findall(before_first)) - set(self.special.findall(after_question))
        earlier = [token for token in closing(between) if token not in opens_question]
        calls = self._call_ends(last + earlier)
        # In gpt-oss, the token that ends an earlier answer also parts the reasoning from the answer.
        within_turn = self._reasoned.partition(THOUGHT)[2].partition(ANSWER)[0]
        stops = [*last, *(token for token in earlier if token not in within_turn), *calls]
        return list(dict.fromkeys(last + earlier + calls)), list(dict.fromkeys(stops))

    def _call_ends(self, answer_ends: list[str]) -> list[str]:
        """Return the token that ends a turn with a call, if it is one of its own."""
        as_last = self.trial([ASKED, CALLED]).rpartition(VALUE)[2]
        followed = self.trial([ASKED, CALLED, _RETURNED]).rpartition(VALUE)[2]
        closings = self.special.findall(os.path.commonprefix([as_last, followed]))  # noqa: RUF071
        closings = closings or self.special.findall(as_last)
        after_call = set(self.special.findall(followed.partition(RESULT)[0] if RESULT in followed else as_last))
        return [] if after_call.intersection(answer_ends) else closings[-1:]

    def _find_header(self) -> str:
        """Return what opens an answer. Where a template ignores `add_generation_prompt`, `render` adds it."""
        closed, opened = self.trial([ASKED]), self.trial([ASKED], opens_answer=True)
        if closed != opened:
            shared = os.path.commonprefix([closed, opened])  # noqa: RUF071
            return opened[len(whole_words(shared, opened)) :]
        before_answer, found, _ = self.trial([ASKED, ANSWERED]).partition(ANSWER)
        if found and closed and before_answer.startswith(closed):
            self.missing_header = before_answer[len(closed) :].rstrip(" ")  # A space is part of the next word.
        return self.missing_header


_WORD = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)


def whole_words(prefix: str, text: str) -> str:
    """Return a prefix of `text` without the word or tag that it cuts through."""
    ends = (word.end() for word in _WORD.finditer(text))
    return text[: max((end for end in ends if end <= len(prefix)), default=0)]
