"""The sequences that a probe asks a model to recite, and a fixed sample of them from anyone's data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lightning_lm.console import say
from lightning_lm.data.overlap import Passages, equal_rows, overlapping
from lightning_lm.data.packing import IGNORED
from lightning_lm.data.store import sequence_hash
from lightning_lm.data.tokenizers import decode, special_ids
from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng

# Any model can finish a word or a line, so a shorter continuation is no evidence of memorization.
SHORTEST_CONTINUATION = 10
# So many copies of one token at an end of a row are taken for padding, whatever the token.
_SHORTEST_PADDING = 3
_WAY_OUT = "Name the sequences to probe, as in GenerationMetrics(sequences={'trained': [[...], ...]})."


class ProbeSequence(NamedTuple):
    """The model is given `prompt_length` of the tokens. With `is_answer`, the rest answers that prompt."""

    id: str
    tokens: list[int]
    prompt_length: int
    is_answer: bool = False


def sequence_id(hashed: int) -> str:
    return f"{int(hashed):016x}"


@dataclass(frozen=True)
class Prompter:
    """Divides a row into a prompt and a real continuation: text, and not padding or the token that ends it."""

    prompt_length: int
    continuation_length: int
    tokenizer: Any = None

    @property
    def shortest_continuation(self) -> int:
        return min(SHORTEST_CONTINUATION, self.continuation_length)

    def text(self, identity: str, tokens: list[int]) -> ProbeSequence | None:
        """Return the tokens as they are, with the usual prompt, or None if too few would follow it."""
        if len(tokens) < self.prompt_length + self.shortest_continuation:
            return None
        return ProbeSequence(identity, tokens, self.prompt_length)

    def row(self, tokens: list[int], learned: np.ndarray) -> ProbeSequence | None:
        """Return a row from anyone's data. One that opens with a prompt outside the loss is probed at its answer."""
        identity = sequence_id(sequence_hash(tokens))
        first = self._left_padding(tokens)
        starts, ends = np.flatnonzero(np.diff(np.r_[False, learned, False])).reshape(-1, 2).T
        if not len(starts):
            return None
        if starts[0] <= first + 1:  # Nothing predicts a text's first token, so it may be outside the loss too.
            return self.text(identity, self.without_ending(tokens[first : ends[-1]]))
        longest = np.argmax(ends - starts)
        prompt, answer = tokens[first : starts[longest]], self.without_ending(tokens[starts[longest] : ends[longest]])
        return ProbeSequence(identity, prompt + answer, len(prompt), is_answer=True) if answer else None

    def without_ending(self, tokens: list[int]) -> list[int]:
        """Return the tokens up to their last text, without the padding, special tokens and white space after it."""
        padding = _opening_run(tokens[::-1])
        end = len(tokens) - padding if padding >= _SHORTEST_PADDING else len(tokens)
        while end and self._is_blank(tokens[end - 1]):
            end -= 1
        return tokens[:end]

    def _left_padding(self, tokens: list[int]) -> int:
        run = _opening_run(tokens)
        return run if run >= _SHORTEST_PADDING else 0

    def _is_blank(self, token: int) -> bool:
        if self.tokenizer is None:
            return False
        return token in self._special_ids or decode(self.tokenizer, [token]).isspace()

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return special_ids(self.tokenizer) - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id})


def first_distinct(candidates: Iterable[ProbeSequence | None], limit: int | None, group: str) -> list[ProbeSequence]:
    """Return the first `limit` distinct sequences, and say how many rows were too short on the way there."""
    sample: dict[str, ProbeSequence] = {}
    too_short = 0
    for sequence in candidates:
        if sequence is None:
            too_short += 1
            continue
        sample[sequence.id] = sequence
        if len(sample) == limit:
            break
    if too_short:
        say(f"GenerationMetrics passed over {too_short:,} {group} sequences with too little text after the prompt.")
    return list(sample.values())


def shuffled_rows(rows: Any, prompter: Prompter, seed: int, collate: Any = None) -> Iterator[ProbeSequence | None]:
    """Yield a data set's rows in a seeded order, with None for each that has no real continuation.

    A row is a list of token ids, or a mapping with `input_ids` and perhaps `attention_mask` and `labels`, or something
    that `collate` turns into one.
    """
    _require_indexable(rows)
    for index in numpy_rng(seed, "probe").permutation(len(rows)):
        yield prompter.row(*_tokens_of(rows[int(index)], collate))


def without_overlaps(held_out: list[ProbeSequence], trained: Iterable[Any], prompter: Prompter) -> list[ProbeSequence]:
    """Return the held-out sequences that overlap no row of the data sets `trained`. Conversations compare as wholes."""

    def whole(row: Any) -> list[int]:
        tokens, learned = _tokens_of(row, None)
        sequence = prompter.row(tokens, learned)
        return sequence.tokens if sequence else tokens

    known = Passages.of(whole(rows[index]) for rows in trained for index in range(len(rows)))
    own = Passages.of(sequence.tokens for sequence in held_out)
    are_answers = np.array([sequence.is_answer for sequence in held_out], bool)
    overlaps = np.where(are_answers, equal_rows(own, known), overlapping(own, known, excerpts=True))
    return [sequence for sequence, overlap in zip(held_out, overlaps, strict=True) if not overlap]


def unpadded_rows(batch: Mapping[str, Any]) -> list[list[int]]:
    """The `input_ids` of a batch or of one row. Padding is told by the mask, since its id is often the end token's."""
    tokens = _as_rows(batch["input_ids"])
    return [row[real].tolist() for row, real in zip(tokens, _real_positions(batch, tokens), strict=True)]


def has_input_ids(row: Any) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row


def _as_rows(values: Any) -> torch.Tensor:
    return torch.atleast_2d(torch.as_tensor(values))


def _real_positions(batch: Mapping[str, Any], tokens: torch.Tensor) -> torch.Tensor:
    return _as_rows(batch.get("attention_mask", torch.ones_like(tokens))) > 0


def _opening_run(tokens: list[int]) -> int:
    return next((at for at, token in enumerate(tokens) if token != tokens[0]), len(tokens))


def _require_indexable(rows: Any) -> None:
    if isinstance(rows, IterableDataset) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise UserError(
            f"No fixed sample can be drawn from a {type(rows).__name__}: expected a data set with a length. {_WAY_OUT}"
        )


def _tokens_of(row: Any, collate: Any) -> tuple[list[int], np.ndarray]:
    """Return a row's tokens without masked padding, and which of them are in the loss."""
    if not has_input_ids(row) and collate is not None and has_input_ids(batch := collate([row])):
        row = batch
    if has_input_ids(row):
        tokens = _as_rows(row["input_ids"])
        real, learned = _real_positions(row, tokens), torch.ones_like(tokens, dtype=torch.bool)
        if "fixed" in row:  # A diffusion model's prompt.
            learned = ~_as_rows(row["fixed"])
        elif "labels" in row and _as_rows(row["labels"]).shape == tokens.shape:
            learned = _as_rows(row["labels"]) != IGNORED
        return tokens[real].tolist(), learned[real].numpy()
    if isinstance(row, tuple) and len(row) == 1:  # A TensorDataset of token ids.
        row = row[0]
    values = row.tolist() if isinstance(row, torch.Tensor | np.ndarray) else row
    if isinstance(values, Iterable) and all(isinstance(value, int | np.integer) for value in values):
        listed = [int(value) for value in values]
        return listed, np.ones(len(listed), bool)
    found = f"the keys {sorted(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
    raise UserError(f"A row to probe has {found}: expected 'input_ids', or a list of token ids. {_WAY_OUT}")
