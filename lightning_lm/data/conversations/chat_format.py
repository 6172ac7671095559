"""A conversation as tokens, with the assistant's part marked by its characters' offsets."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

_MARKERS = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' or message.tool_calls %}{{ raise_exception('it has no place for tools') }}{% endif %}"
    "{{ '<|' + message.role + '|>\\n' + message.content | trim }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt else '' }}"
)
_FIRST_PRIVATE_CHARACTER = 0xF0000


class Encoded(NamedTuple):
    tokens: list[int]
    learned: list[bool]


def is_learned(message: Message) -> bool:
    """A `weight` of 0 marks an answer that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def marker_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Each turn as `<|role|>`, a newline, its text (and the end token, for the assistant) and a newline."""
    return "{{ bos_token }}" * bool(tokenizers.start_tokens(tokenizer)) + _MARKERS


class ChatFormat:
    """By default with the tokenizer's own template, and with the markers if it has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template or (
            tokenizer.get_chat_template() if tokenizer.chat_template else marker_template(tokenizer)
        )
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        mark = chr(_FIRST_PRIVATE_CHARACTER)
        example = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": mark}])
        if not (closing := self._special.search(example.rpartition(mark)[2])):
            raise UserError(
                "The chat template ends the assistant's turn with no special token, so a model could not learn to "
                "stop. Set chat_format='markers'."
            )
        self.end_of_turn = closing[0]

    @property
    def stop_tokens(self) -> list[int]:
        stops = [self.tokenizer.added_tokens_encoder[self.end_of_turn], self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def prompt(self, messages: Sequence[Message], lead_in: str = "", tools: Any = None) -> list[int]:
        """The tokens after which the assistant speaks, or goes on from `lead_in`."""
        escape = _Escape(self._special, [messages, tools])
        text = self._render(escape(messages), escape(tools), opens_answer=True)
        return [token for token, _, _ in self._tokens(text + lead_in, escape)]

    def encode(self, messages: Sequence[Message], tools: Any = None) -> Encoded:
        """What the assistant says is learned, with the token that ends each of its turns."""
        escape = _Escape(self._special, [messages, tools])
        messages, tools = escape(messages), escape(tools)
        text = self._render(messages, tools)
        turns = [at for at, message in enumerate(messages) if is_learned(message)]
        spans = [self._span(text, messages, tools, turn, escape.mark) for turn in turns]
        placed = list(self._tokens(text, escape))
        learned = [any(start < high and end > low for low, high in spans) for _, start, end in placed]
        return Encoded([token for token, _, _ in placed], learned)

    def text(self, text: str) -> list[int]:
        """The tokens of a text with no turn round it."""
        escape = _Escape(self._special, text)
        return [token for token, _, _ in self._tokens(escape(text), escape)]

    def _span(self, text: str, messages: Sequence[Message], tools: Any, turn: int, mark: str) -> tuple[int, int]:
        before = self._render(messages[:turn], tools, opens_answer=True)
        if not text.startswith(before):  # Some templates write a turn otherwise once another follows it.
            blanked = [*messages[:turn], {"role": "assistant", "content": mark}, *messages[turn + 1 :]]
            before = os.path.commonprefix([text, self._render(blanked, tools)])  # noqa: RUF071
        end = text.find(self.end_of_turn, len(before))
        end = end + len(self.end_of_turn) if end >= 0 else len(text)
        # A turn that calls a tool may close with a token of its own.
        if messages[turn].get("tool_calls") and text.startswith(through := self._render(messages[: turn + 1], tools)):
            end = min(end, len(through.rstrip()))
        said = (messages[turn]["content"] or "").strip()[-20:]
        if said not in text[len(before) : end] or text[len(before) : end].strip() == self.end_of_turn:
            raise UserError(f"the chat template leaves out what the assistant says or calls in turn {turn + 1}")
        return len(before), end

    def _render(self, messages: Sequence[Message], tools: Any = None, opens_answer: bool = False) -> str:
        from jinja2 import TemplateError

        try:
            options = {"chat_template": self.template, "add_generation_prompt": opens_answer, "tools": tools}
            return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses the conversation: {error}") from error

    def _tokens(self, text: str, escape: _Escape) -> Iterator[tuple[int, int, int]]:
        """Each token with the offsets of its start and end."""
        at = 0
        for number, piece in enumerate(text.split(escape.mark)):
            if number % 2:
                name = escape.typed[int(piece)]
                whole, first, rest = tokenizers.encode(self.tokenizer, [name, name[:1], name[1:]])
                # T5's vocabulary has its special tokens as ordinary pieces too.
                spelled = first + rest if self.tokenizer.convert_tokens_to_ids(name) in whole else whole
                yield from ((token, at, at + len(piece)) for token in spelled)
            elif piece:
                options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
                found = self.tokenizer(piece, return_offsets_mapping=True, **options)
                for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
                    # A token of spaces alone may have had its offsets trimmed to nothing.
                    yield token, at + min(start, end - 1), at + end
            at += len(piece) + len(escape.mark)


class _Escape:
    """Replaces each special token's name in a user's text by a number between marks, so that it stays text."""

    def __init__(self, special: re.Pattern[str], content: Any) -> None:
        used = json.dumps(content, ensure_ascii=False, default=str)
        self.mark = next(chr(code) for code in count(_FIRST_PRIVATE_CHARACTER) if chr(code) not in used)
        self.special = special
        self.typed: list[str] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return self.special.sub(self._numbered, value) if isinstance(value, str) else value

    def _numbered(self, match: re.Match[str]) -> str:
        self.typed.append(match[0])
        return f"{self.mark}{len(self.typed) - 1}{self.mark}"
