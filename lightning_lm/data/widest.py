"""Made-up batches that are as large as a data module's settings allow, for `lightning_lm.estimate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_lm.data.packing import PackedRows
from lightning_lm.data.sampler import Rows
from lightning_lm.data.sources import Source
from lightning_lm.data.tokenizers import learn_characters

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lightning_lm.data.datamodule import BaseDataModule

_ASSUMED_CHARACTERS = 256
_OWN_TOKENS = 2  # The end token, and the unknown one.
_FIRST_SYMBOL = 0x10000  # Unicode has no gap above it.


class MadeUpSequences(list[np.ndarray]):
    """Stands in for a `TokenStore`."""

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(sequence) for sequence in self])


class _MadeUpVocabulary:
    def learn_tokenizer(self, source: Any, kind: str, vocab_size: int) -> PreTrainedTokenizerBase:
        size = vocab_size if kind == "bpe" else _ASSUMED_CHARACTERS
        return learn_characters(chr(_FIRST_SYMBOL + number) for number in range(size - _OWN_TOKENS))


def tokenizer_without_data(data: BaseDataModule, vocab_size: int) -> PreTrainedTokenizerBase:
    """Return the tokenizer that `choose_tokenizer` would. In place of a learned one, return one of the same size."""
    data.sources = {"train": Source("train", str(data.hparams["train"]), "")}  # Named, and never read.
    return data.choose_tokenizer(_MadeUpVocabulary(), vocab_size)


def full_rows(width: int, with_mask: bool) -> Rows:
    """Return one row of `width` tokens. `with_mask`, it holds two sequences that must be kept apart."""
    sequences: Any = MadeUpSequences(np.array_split(np.ones(width, np.int64), 2 if with_mask else 1))
    return PackedRows(sequences, np.arange(len(sequences)), np.array([0, len(sequences)]), isolate=True)


def batch_of(data: BaseDataModule, rows: Rows) -> dict[str, Any]:
    """Make these the data module's training rows, and return a batch of them as its loader would."""
    data.rows = {"train": rows}
    places = np.arange(data.batch_size)
    return {**rows.batch(places % len(rows)), "run_positions": torch.from_numpy(places)}


def described_rows(data: BaseDataModule, width: int) -> str:
    return f"Each device's batch is {data.batch_size:,} × {width:,} tokens."
