"""Text, or prompts with completions, in rows for a diffusion model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.nn import functional as F

from lightning_lm.console import say
from lightning_lm.data.cache import cached_folder
from lightning_lm.data.corpus import DocumentEnd, TextReader
from lightning_lm.data.datamodule import BaseDataModule, announce
from lightning_lm.data.packing import Grouping, PackedRows, collate, row_bounds, with_rounded_width
from lightning_lm.data.pairs import PairReader
from lightning_lm.data.reader import DocumentUnit
from lightning_lm.data.sampler import Rows
from lightning_lm.data.spans import Cutter, Overlong, Spans
from lightning_lm.data.streams.text import TextStream
from lightning_lm.data.tokenizers import end_token, start_tokens
from lightning_lm.data.widest import batch_of, described_rows, full_rows, tokenizer_without_data
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.workflows.masked_diffusion.framing import frame_tokens

Padding = Literal["invisible", "eos"]
Finish = Callable[[dict[str, Any]], dict[str, Any]]  # Fills or frames a collated batch, or leaves it as it is.


@dataclass(frozen=True)
class _DiffusionRows:
    packed: PackedRows
    prompt_lengths: np.ndarray | None  # For each row.
    finish: Finish

    def __len__(self) -> int:
        return len(self.packed)

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        batch = self.packed.batch(rows)
        if not len(rows):
            return batch
        batch = self.finish(batch)
        if self.prompt_lengths is not None:
            batch["fixed"] = batch["position_ids"] < torch.from_numpy(self.prompt_lengths[rows])[:, None]
        return batch

    def rounded_batch(self, rows: np.ndarray) -> dict[str, Any]:
        return with_rounded_width(self.batch(rows), self.packed.widest)  # Filled rows are at least that wide already.


def _collated_and_finished(
    collate: Callable[[Any], dict[str, Any]], finish: Finish, rows: Sequence[Sequence[np.ndarray]]
) -> dict[str, Any]:
    batch = collate(rows)
    return finish(batch) if all(rows) else batch


def _framed(batch: dict[str, Any], before: list[int], after: list[int]) -> dict[str, Any]:
    """Return joined rows, which are all full, with these tokens round each."""
    rows = [[np.array(before + row + after)] for row in batch["input_ids"].tolist()]
    return collate(rows, "right", isolate=True) | {"framed": True}


def _filled(batch: dict[str, Any], width: int, token: int) -> dict[str, Any]:
    """The padding becomes real tokens, which go on from each row's last sequence."""
    names = "input_ids", "segments", "position_ids"
    input_ids, segments, positions = (F.pad(batch[name], (0, width - batch[name].shape[1])) for name in names)
    padding = segments == 0
    last = (~padding).sum(1, keepdim=True) - 1
    return {
        "input_ids": input_ids.masked_fill(padding, token),
        "attention_mask": torch.ones_like(input_ids),
        "segments": torch.where(padding, segments.gather(1, last), segments),
        "position_ids": torch.where(padding, positions.gather(1, last) + padding.cumsum(1), positions),
        "needs_mask": batch["needs_mask"],
        "padded": False,
        "filler": padding,
    }


class MaskedDiffusionDataModule(BaseDataModule):
    """The data module of text diffusion: documents, or prompts with completions, in rows of tokens.

    A row has at most `block_size` tokens, the model's window.

    Args:
        column: The column of a table that holds the text or the token ids; with `prompt_column`, the completion.
        prompt_column: The column of prompts, which are never masked. Each row is then a prompt and its completion.
        documents: What one document of a text file is.
        document_end: What follows each document.
        join: Join the documents and cut the whole into full rows, in which they see each other.
        framed: With `join`, put each row between a start and an end token, which count as tokens, as MDLM does.
        pack: Put as many whole documents in a row as fit. Each sees only itself.
        overlong: What happens to a longer document, when they are not joined. A completion is cut, and never split.
        padding: Whether a short row's padding is end tokens that the model learns, or is unseen, which tells it each
            row's length. By default end tokens, unless rows are packed or the tokenizer has none.
        block_size: The most tokens in a row.
        vocab_size: The vocabulary size of a BPE that is learned from `train`.
        streaming: Read `train` as the run goes, and store none of it. The run then trains by steps.
    """

    READS_TRAIN = frozenset({"column", "prompt_column", "documents"})
    DIVIDES_TRAIN = BaseDataModule.DIVIDES_TRAIN | {"join", "framed", "block_size", "document_end"}

    def __init__(
        self,
        train: str | Path = "builtin:python-docs",
        *,
        column: str | None = None,
        prompt_column: str | None = None,
        documents: DocumentUnit = "lines",
        document_end: DocumentEnd = "eos",
        join: bool = False,
        framed: bool = False,
        pack: bool = False,
        overlong: Overlong = "split",
        padding: Padding | None = None,
        block_size: int = 128,
        vocab_size: int = 1024,
        streaming: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        require_choice("overlong", overlong, get_args(Overlong))
        require_choice("padding", padding, (*get_args(Padding), None))
        require_at_least(2, block_size=block_size)
        if (join and pack) or (prompt_column and (join or pack)):
            raise UserError("join, pack and prompt_column are three ways to make a row. Set at most one of them.")
        if framed and (not join or block_size < 4):
            raise UserError("framed=True is for joined rows of at least 4 tokens. Set join=True, or leave framed out.")
        if streaming and prompt_column:
            raise UserError(f"prompt_column={prompt_column!r}: only plain text can stream. Set streaming=False.")
        self.streaming = streaming
        self.block_size = block_size
        self._template_hash: str | None = None
        self.reader = TextReader(column, documents, document_end, max(1, self.num_workers))
        if prompt_column is not None:
            self.reader = PairReader(column or "completion", document_end=document_end, prompt_column=prompt_column)

    def prepare(self) -> dict[str, Rows]:
        stream = TextStream(self, self.reader) if self.streaming else None
        self.tokenizer = self.choose_tokenizer(stream or self.reader, self.hparams["vocab_size"])
        end, padding = end_token(self.tokenizer), self.hparams["padding"]
        if padding == "eos" and end is None:
            raise UserError("padding='eos', but the tokenizer has no end token. Use padding='invisible'.")
        fills = padding == "eos" or (padding is None and not self.hparams["pack"])
        self._fills = fills and end is not None
        self._finish: Finish = dict
        self._length = self.block_size  # Of a row's own text.
        if self.hparams["framed"]:
            first, last = frame_tokens(self.tokenizer)
            before = [] if start_tokens(self.tokenizer) else [first]  # The tokenizer's own is there already.
            self._finish = partial(_framed, before=before, after=[last])
            self._length -= len(before) + 1
        elif fills and end is not None:
            self._finish = partial(_filled, width=self.block_size, token=end)
        if stream is not None:
            return self._streamed_rows(stream)
        corpora = {split: self.reader.tokenize(source, self.tokenizer) for split, source in self.sources.items()}
        self._template_hash = corpora["train"].template_hash
        notes = [note for corpus in corpora.values() for note in corpus.notes]
        overlong: Overlong = self.hparams["overlong"]
        overlong = "cut" if self.hparams["prompt_column"] and overlong == "split" else overlong
        cutter = Cutter(self._length, self.hparams["join"], overlong, notes)
        documents = cutter.splits(corpora, self.val_share * self.holds_out_share, self.seed)
        rows: dict[str, Rows] = {}
        for split, spans in documents.items():
            sequences = cutter.cut(spans, split)
            usable = np.ones(len(sequences), bool)
            if split in ("val", "test"):
                usable = self.leave_out(split, self._overlaps(split, sequences, documents["train"], cutter), "rows")
            if usable.any():
                rows[split] = self._rows(split, sequences, usable, notes)
        say(*notes)
        announce(rows, "rows")
        return {"predict": rows.get("test", rows["train"]), **rows}

    def _streamed_rows(self, stream: TextStream) -> dict[str, Rows]:
        grouping: Grouping = "fit_max" if self.hparams["pack"] else 1
        rows = stream.rows(self._length, self.hparams["join"], self.hparams["overlong"], grouping)
        train = rows.pop("train")
        train = replace(train, collate=partial(_collated_and_finished, train.collate, self._finish))
        return {"train": train, **{split: _DiffusionRows(packed, None, self._finish) for split, packed in rows.items()}}

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of full rows, for `estimate`."""
        self.tokenizer = tokenizer_without_data(self, self.hparams["vocab_size"])
        rows = full_rows(self.block_size, with_mask=self.hparams["pack"])
        return batch_of(self, rows), described_rows(self, self.block_size)

    def fingerprint(self) -> dict[str, Any]:
        fingerprint = super().fingerprint()
        if self._template_hash:
            fingerprint["chat template (content hash)"] = self._template_hash
        return fingerprint

    def _overlaps(self, split: str, sequences: Spans, trained: Spans, cutter: Cutter) -> np.ndarray:
        """Prompts and their completions are compared as wholes, since many may open with one long instruction."""

        def build(folder: Path) -> None:
            as_wholes = self.hparams["prompt_column"] is not None
            np.save(folder / "overlaps.npy", cutter.overlaps(sequences, trained, as_wholes))

        corpora = [spans.corpus.store.folder.name for spans in (sequences, trained)]
        key = [split, corpora, self.seed, self.val_share, cutter.length, cutter.join, cutter.overlong]
        return np.load(cached_folder("overlaps", key, build) / "overlaps.npy")

    @property
    def hides_lengths(self) -> bool:
        """Whether a row's shape tells the model nothing about its text."""
        return self.hparams["join"] or (self._fills and not self.hparams["pack"])

    def _rows(self, split: str, sequences: Spans, usable: np.ndarray, notes: list[str]) -> _DiffusionRows:
        order, prompt_lengths = np.arange(len(sequences)), PairReader.prompt_lengths(sequences)
        if prompt_lengths is not None:
            order = order[prompt_lengths < sequences.lengths + len(sequences.corpus.start)]
            if not len(order):
                raise UserError(f"Every prompt of {split} fills block_size={self.block_size}. Raise it.")
            if dropped := len(sequences) - len(order):
                notes.append(f"{dropped:,} rows of {split} have no room for a completion and were dropped.")
        order = order[np.sort(self.sampled(split, usable[order]))]
        lengths = sequences.lengths[order] + len(sequences.corpus.start)
        bounds = row_bounds(lengths, "fit_max" if self.hparams["pack"] else 1, self.block_size)
        packed = PackedRows(sequences, order, bounds, isolate=True)
        return _DiffusionRows(packed, None if prompt_lengths is None else prompt_lengths[order], self._finish)
