"""Rows of a prompt and its completion, tokenized as one document each."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lm.data import tokenizers
from lightning_lm.data.corpus import TextReader
from lightning_lm.data.datamodule import skipped_notes
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source
from lightning_lm.data.spans import Spans
from lightning_lm.data.store import write_store
from lightning_lm.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROMPT_LENGTHS = "prompt_lengths.npy"


@dataclass(frozen=True)
class PairReader(TextReader):
    """`column` holds the completions. The two are tokenized apart, and nothing is put between them."""

    prompt_column: str = "prompt"

    @staticmethod
    def prompt_lengths(sequences: Spans) -> np.ndarray | None:
        """With the start token, for spans that begin where documents do. None if the corpus has no prompts."""
        store = sequences.corpus.store
        if not (store.folder / _PROMPT_LENGTHS).exists():
            return None
        lengths = np.load(store.folder / _PROMPT_LENGTHS)
        return lengths[np.searchsorted(store.offsets, sequences.starts, side="right") - 1] + len(sequences.corpus.start)

    def key(self, source: Source) -> list[Any]:
        return [*super().key(source), self.prompt_column]

    def _texts_to_learn_from(self, source: Source, kind: str) -> Iterator[str]:
        return itertools.chain.from_iterable(self._pairs(source, Counter()))

    def _write_tokens(self, source: Source, tokenizer: PreTrainedTokenizerBase, folder: Path) -> tuple[list[str], bool]:
        skipped: Counter[str] = Counter()
        prompt_lengths = array("q")
        pairs, again = itertools.tee(self._pairs(source, skipped))

        def documents() -> Iterator[list[int]]:
            completions = self._encoded((completion for _, completion in pairs), tokenizer)
            for completion, (prompt, _) in zip(completions, again, strict=True):
                tokens = tokenizers.encode(tokenizer, [prompt])[0]
                prompt_lengths.append(len(tokens))
                yield tokens + completion

        write_store(folder, documents())
        if not prompt_lengths:
            raise UserError(
                f"{source} has no row with a completion in column {self.column!r}. Fill it, or name another."
            )
        np.save(folder / _PROMPT_LENGTHS, prompt_lengths)
        return skipped_notes(skipped, source), False

    def _pairs(self, source: Source, skipped: Counter[str]) -> Iterator[tuple[str, str]]:
        columns = {"prompt_column": self.prompt_column, "column": str(self.column)}
        for place, row in read_rows(source, list(columns.values()), skipped):
            for option, name in columns.items():
                if name.strip().casefold() not in row:
                    raise UserError(
                        f"{place} has no column {name!r}.{suggest(name, row)} Set {option} to one of {list(row)}."
                    )
            values = [row[name.strip().casefold()] for name in columns.values()]
            prompt, completion = ("" if value is None else value for value in values)
            if not (isinstance(prompt, str) and isinstance(completion, str)):
                raise UserError(f"{place} has {values!r:.80}: expected text in both columns (in JSON, within quotes).")
            if completion.strip():
                yield prompt, completion
            else:
                skipped["row with no completion"] += 1
