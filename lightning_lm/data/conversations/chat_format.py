"""A conversation as tokens, each of which is learned or not."""

from __future__ import annotations

import datetime
import json
import os
import re
from collections.abc import Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_lm.console_capture import uncaptured
from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.conversations.messages import Message, inline_reasoning
from lightning_lm.data.conversations.template import Template
from lightning_lm.data.conversations.tracing import ESCAPING_QUOTINGS
from lightning_lm.data.conversations.writing import Writer, Written

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARKERS = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' or message.tool_calls %}{{ raise_exception('it has no place for tools') }}{% endif %}"
    "{{ '<|' + message.role + '|>\\n' + message.content | trim }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt else '' }}"
)
_FIRST_PRIVATE_CHARACTER = 0xF0000
_AS_TEMPLATE_TEXT: dict[str, Any] = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}


class Encoded(NamedTuple):
    tokens: list[int]
    learned: list[bool]


def marker_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Each turn as `<|role|>`, a newline, its text (and the end token, for the assistant) and a newline."""
    return "{{ bos_token }}" * bool(tokenizers.start_tokens(tokenizer)) + _MARKERS


class ChatFormat:
    """A chat template that turns conversations into tokens, and marks those that are learned.

    Args:
        tokenizer: A Hugging Face tokenizer.
        template: The template's Jinja text. By default the tokenizer's own, or role markers if it has none.
        date: The day, for a template that writes today's date.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: str | None = None, date: datetime.date | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template or (
            tokenizer.get_chat_template() if tokenizer.chat_template else marker_template(tokenizer)
        )
        with uncaptured():  # The template is tried on conversations that it may refuse.
            self.writer = Writer(Template(tokenizer, self.template, date))

    @property
    def written_date(self) -> str | None:
        """The date, if the template writes one."""
        template = self.writer.template
        return template.date.isoformat() if template.writes_date else None

    @property
    def turn_end_tokens(self) -> list[int]:
        """The tokens with which the assistant gives up its turn."""
        return [self.tokenizer.added_tokens_encoder[name] for name in self.writer.stops]

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens that end an answer: those that end the assistant's turn, and the end token."""
        stops = [*self.turn_end_tokens, self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """Return the tokens after which the assistant speaks."""
        written, escape = self.write(messages, tools, opens_answer=True)
        return self._tokens(written.text, escape, []).tokens

    def begun_answer(self, messages: Sequence[Message], lead_in: str) -> list[int]:
        """Return the tokens after which the assistant goes on from `lead_in`.

        That is more than the prompt and `lead_in`: a prompt may end within a header, or open the reasoning.
        """
        written, escape = self.write([*messages, {"role": "assistant", "content": lead_in, "weight": 0}], None)
        return self._tokens(written.text[: written.text.rindex(lead_in) + len(lead_in)], escape, []).tokens

    def encode(self, messages: Sequence[Message], tools: Any = None) -> Encoded:
        """Return a conversation's `tokens`, and which of them are `learned`.

        What the assistant says is learned, with the token that ends each of its turns.
        """
        return self.tokenize(*self.write(messages, tools))

    def text(self, text: str) -> list[int]:
        """Return the tokens of a text with no turn round it."""
        escape = Escape(self.writer.template.special, text)
        return self._tokens(escape(text), escape, []).tokens

    def write(self, messages: Sequence[Message], tools: Any, opens_answer: bool = False) -> tuple[Written, Escape]:
        """Return the text, and what stands in it for the special tokens that the conversation itself types."""
        escape = Escape(self.writer.template.special, [messages, tools])
        written = self.writer.write(list(map(escape.message, messages)), escape(tools), opens_answer)
        if escape.typed and any(quoted(escape.mark) in written.text for quoted in ESCAPING_QUOTINGS):
            raise UnfitRowError("a special token is typed in a text that the chat template writes in ASCII")
        return written, escape

    def tokenize(self, written: Written, escape: Escape) -> Encoded:
        return self._tokens(written.text, escape, written.answers)

    def _tokens(self, text: str, escape: Escape, answers: list[tuple[int, int]]) -> Encoded:
        encoded, at = Encoded([], []), 0
        for number, piece in enumerate(text.split(escape.mark)):
            spans = [(low - at, high - at) for low, high in answers if low < at + len(piece) and high > at]
            if number % 2:
                tokens = self._spelled_out(escape.typed[int(piece)])
                learned = [bool(spans)] * len(tokens)
            elif self.tokenizer.is_fast:
                tokens, learned = self._by_offsets(piece, spans)
            else:
                tokens, learned = self._by_prefixes(piece, spans)
            encoded.tokens.extend(tokens)
            encoded.learned.extend(learned)
            at += len(piece) + len(escape.mark)
        return encoded

    def _spelled_out(self, name: str) -> list[int]:
        whole, first, rest = tokenizers.encode(self.tokenizer, [name, name[:1], name[1:]])
        # T5's vocabulary has its special tokens as ordinary pieces too.
        return first + rest if self.tokenizer.convert_tokens_to_ids(name) in whole else whole

    def _by_offsets(self, text: str, spans: list[tuple[int, int]]) -> Encoded:
        found = self.tokenizer(text, return_offsets_mapping=True, return_attention_mask=False, **_AS_TEMPLATE_TEXT)
        starts, ends = np.fromiter(chain.from_iterable(found["offset_mapping"]), np.int64).reshape(-1, 2).T
        # A token of spaces alone may have had its offsets trimmed to nothing.
        starts = np.minimum(starts, ends - 1)
        learned = np.zeros(len(ends), bool)
        for low, high in spans:
            learned |= (starts < high) & (ends > low)
        return Encoded(found["input_ids"], learned.tolist())

    def _by_prefixes(self, text: str, spans: list[tuple[int, int]]) -> Encoded:
        """A tokenizer in Python has no offsets, so the text up to each border is tokenized too."""

        def tokens_before(border: int) -> Any:
            return self.tokenizer(text[: max(border, 0)], **_AS_TEMPLATE_TEXT)["input_ids"]

        tokens = tokens_before(len(text))
        learned = [False] * len(tokens)
        for span in spans:
            low, high = (len(os.path.commonprefix([tokens, tokens_before(at)])) for at in span)  # noqa: RUF071
            learned[low:high] = [True] * (high - low)
        return Encoded(tokens, learned)


class Escape:
    """Replaces each special token's name in a user's text by a number between marks, so that it stays text."""

    def __init__(self, special: re.Pattern[str], content: Any) -> None:
        used = json.dumps(content, ensure_ascii=False, default=str)
        self.mark = next(chr(code) for code in count(_FIRST_PRIVATE_CHARACTER) if chr(code) not in used)
        self.special = special
        self.typed: list[str] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return self.special.sub(self._numbered, value) if isinstance(value, str) else value

    def message(self, message: Message) -> Message:
        """The tags round an answer's reasoning are meant as tags, also where they are special tokens."""
        if not (parts := inline_reasoning(message)):
            return self(message)
        opening, reasoning, closing, answer = parts
        return {**self(message), "content": opening + self(reasoning) + closing + self(answer)}

    def _numbered(self, match: re.Match[str]) -> str:
        if match[0] not in self.typed:
            self.typed.append(match[0])
        return f"{self.mark}{self.typed.index(match[0])}{self.mark}"
