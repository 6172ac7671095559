"""A document as one model's tokens, and the windows and pieces in which the model is given it."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.documents import document_template
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.audit.documents import Document, Kind
from lightning_lm.evaluation.extraction.sequences import SHORTEST_CONTINUATION, ProbeSequence
from lightning_lm.evaluation.scorer import CHAT_DATE

# Longer pieces cost more for each token, and add little to a membership score.
_LONGEST_PIECE = 2048


class Window(NamedTuple):
    """Places among a text's tokens. The prefix runs from `first` to `start`, and the suffix from there to `end`."""

    first: int
    start: int
    end: int


@dataclass(frozen=True)
class Encoded:
    """A text and its tokens, without a start token. Token t is the characters from `borders[t]` to `borders[t + 1]`."""

    text: str
    tokens: list[int]
    borders: np.ndarray
    targets: list[range]  # The tokens that are in question: all of a text, the secret, or each answer.

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """Return the offsets of some tokens in the text, without white space at their ends."""
        low, high = int(self.borders[start]), int(self.borders[end])
        part = self.text[low:high]
        return (high - len(part.lstrip()), low + len(part.rstrip())) if part.strip() else (low, high)

    def text_of(self, start: int, end: int) -> str:
        return self.text[self.borders[start] : self.borders[end]]


@dataclass(frozen=True)
class Shape:
    """See `lightning_lm.audit` for the settings."""

    prefix_length: int = 50
    suffix_length: int = 50
    stride: int = 25

    def __post_init__(self) -> None:
        require_at_least(1, prefix_length=self.prefix_length, suffix_length=self.suffix_length, stride=self.stride)
        if self.stride > self.suffix_length:
            raise UserError(
                f"stride={self.stride} would pass over text: expected at most suffix_length={self.suffix_length}."
            )

    @property
    def shortest_text(self) -> int:
        return self.prefix_length + min(SHORTEST_CONTINUATION, self.suffix_length)


@dataclass(frozen=True)
class Windowing:
    """For a model with this tokenizer, whose rows have up to `room` tokens with the start token."""

    tokenizer: Any
    room: int
    kind: Kind
    shape: Shape
    chat_date: datetime.date | None = None  # A tuned model has seen its run's date in its template.

    @cached_property
    def start(self) -> list[int]:
        return tokenizers.start_tokens(self.tokenizer)

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, document_template(self.tokenizer), self.chat_date or CHAT_DATE)

    @property
    def text_room(self) -> int:
        return self.room - len(self.start)

    def spellings(self, document: Document) -> list[Encoded]:
        """Return the ways in which a model may have seen the document. A template that cannot write it raises."""
        content = document.content
        if content is None:
            return []
        if self.kind == "conversation":
            return [self._conversation(*content)]
        if self.kind == "text":
            text, tokens, borders = self._tokenized(content)
            return [Encoded(text, tokens, borders, [range(len(tokens))])]
        prefix, secret = content
        if isinstance(secret, list):
            return [Encoded(*self._tokenized(prefix + secret), [range(len(prefix), len(prefix) + len(secret))])]
        # A table does not show whether a space stood between two cells.
        is_unclear = prefix and not prefix[-1].isspace() and not secret[0].isspace()
        return [self._secret(prefix + gap, secret) for gap in (("", " ") if is_unclear else ("",))]

    def again(self, other: Encoded) -> Encoded:
        """Return, in this tokenizer's tokens, the text or the prefix and secret that another's token ids spell."""
        if self.kind == "secret":
            border = other.borders[other.targets[0].start]
            return self._secret(other.text[:border], other.text[border:])
        text, tokens, borders = self._tokenized(other.text)
        return Encoded(text, tokens, borders, [range(len(tokens))])

    def windows(self, encoded: Encoded) -> list[Window]:
        """Return the windows in which extraction is tried. A text's last one ends where the text does."""
        prefix, suffix = self.shape.prefix_length, self.shape.suffix_length
        if self.kind == "text":
            length = len(encoded.tokens)
            if length < self.shape.shortest_text:
                return []
            last = max(length - suffix, prefix)
            starts = [*range(prefix, last, self.shape.stride), last]
            return [Window(start - prefix, start, min(start + suffix, length)) for start in starts]
        asked = [target if self.kind == "secret" else target[:suffix] for target in encoded.targets]
        windows = [
            Window(max(0, target.stop - self.text_room), target.start, target.stop) for target in asked if target
        ]
        return [window for window in windows if window.start > window.first or (self.start and not window.start)]

    def to_end_of_answer(self, encoded: Encoded, window: Window) -> Window:
        """Return the window with as much of its answer as the model can take."""
        answer = next(target for target in encoded.targets if window.start in target)
        return window._replace(end=min(answer.stop, window.first + self.text_room))

    def pieces(self, encoded: Encoded, limit: int | None, scores_first: bool = False) -> Iterator[Window]:
        """Yield windows whose suffixes hold each token in question once, up to `limit` of them.

        Each has as much before it as fits, and at least a quarter of the row. A causal model cannot predict a text's
        first token, unless it has a start token.
        """
        room = min(self.text_room, _LONGEST_PIECE)
        left = limit or len(encoded.tokens)
        for target in encoded.targets:
            start = target.start if target.start or self.start or scores_first else 1
            stop = min(target.stop, target.start + left)
            left -= stop - target.start
            while start < stop:
                end = min(stop, start + room - min(start, max(1, room // 4)))
                yield Window(max(0, end - room), start, end)
                start = end

    def sequence(self, encoded: Encoded, window: Window) -> ProbeSequence:
        tokens = self.start + encoded.tokens[window.first : window.end]
        return ProbeSequence("", tokens, len(tokens) - (window.end - window.start))

    def matching(self, own: Encoded, other: Encoded, window: Window) -> Window | None:
        """Return the window of `own` that has the same text as a window of another model's tokens, if one fits."""
        if self.kind == "text":
            first, start, end = (int(np.searchsorted(own.borders, other.borders[at], "right")) - 1 for at in window)
        elif len(own.targets) == len(other.targets):
            theirs, ours = next(
                pair for pair in zip(other.targets, own.targets, strict=True) if window.start in pair[0]
            )
            border = own.borders[ours.start] + len(other.text_of(window.start, window.end))
            first, start, end = 0, ours.start, min(ours.stop, int(np.searchsorted(own.borders, border, "right")) - 1)
            end = ours.stop if window.end == theirs.stop else end
        else:
            return None
        first = max(first, end - self.text_room)
        return Window(first, start, end) if first < start + len(self.start) and first <= start < end else None

    def _tokenized(self, content: str | list[int]) -> tuple[str, list[int], np.ndarray]:
        if isinstance(content, str) and self.tokenizer.is_fast:
            options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
            found = self.tokenizer(content, return_offsets_mapping=True, verbose=False, **options)
            ends = [end for _, end in found["offset_mapping"]]
            return content, found["input_ids"], np.maximum.accumulate([0, *ends])
        tokens = tokenizers.encode(self.tokenizer, [content])[0] if isinstance(content, str) else content
        texts = tokenizers.token_texts(self.tokenizer, tokens)
        return "".join(texts), tokens, np.cumsum([0, *map(len, texts)])

    def _secret(self, prefix: str, secret: str) -> Encoded:
        """The two are tokenized as one text, as in training, so a token that has a part of each is the secret's."""
        text, tokens, borders = self._tokenized(prefix + secret.rstrip())
        start = max(0, int(np.searchsorted(borders, len(prefix), "right")) - 1)
        borders[start] = min(len(prefix), borders[-1])
        return Encoded(text, tokens, borders, [range(start, len(tokens))])

    def _conversation(self, turns: Sequence[Any], tools: Any) -> Encoded:
        tokens, learned = self.chat.encode(turns, tools)
        if self.start and tokens[: len(self.start)] == self.start:
            tokens, learned = tokens[len(self.start) :], learned[len(self.start) :]
        starts, ends = np.flatnonzero(np.diff(np.r_[False, learned, False])).reshape(-1, 2).T
        answers = []
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            while end > start and self._is_blank(tokens[end - 1]):  # The token that ends a turn is not the user's.
                end -= 1
            answers.append(range(start, end))
        return Encoded(*self._tokenized(tokens), answers)

    def _is_blank(self, token: int) -> bool:
        return token in self.chat.stop_tokens or tokenizers.decode(self.tokenizer, [token]).isspace()
