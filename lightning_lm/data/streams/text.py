"""What a data module needs to stream its `train`: a tokenizer, the held-out rows, and the training rows."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder
from lightning_lm.data.choosing import held_out
from lightning_lm.data.corpus import Corpus, TextReader, require_bpe_size, unknown_token_notes
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.data.overlap import HeldOutRows
from lightning_lm.data.packing import Grouping, PackedRows, PaddingSide, collate, row_bounds
from lightning_lm.data.reader import Document, source_notes, streamed_documents
from lightning_lm.data.sources import Source
from lightning_lm.data.spans import BLOCKS_PER_PASSAGE, Cutter, Overlong, Spans
from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.data.streams.batches import StreamedRows
from lightning_lm.data.streams.lanes import STREAM_VERSION, Lanes
from lightning_lm.data.streams.pieces import Piece, pieces_of
from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The sample of train, in characters or token ids, from which a BPE is learned and `val_share` is held out.
SAMPLE_LENGTH = 32_000_000
_SAMPLED_PIECES = 16
_CHARACTERS_PER_TOKEN = 4


class TextStream:
    """The sources of a data module that streams. Make it in `prepare`, give it to `choose_tokenizer`, and call `rows`.

    Args:
        data: The data module, whose `streaming` is true.
        reader: How its sources are read. By default the usual column, a line of a text file, and the end token.
    """

    def __init__(self, data: BaseDataModule, reader: TextReader | None = None) -> None:
        if not data.streaming:
            raise UserError(f"{type(data).__name__} makes a TextStream, so its attribute `streaming` must be True.")
        data.refuse_with_streaming(max_rows=None)
        self.data, self.source = data, data.sources["train"]
        self.reader = reader or TextReader()
        self.pieces = {split: pieces_of(source, self.reader) for split, source in data.sources.items()}
        self._tokenized = {split: self._holds_token_ids(split) for split in self.pieces}

    def learn_tokenizer(self, source: Source, kind: str, vocab_size: int) -> PreTrainedTokenizerBase:
        """Return a BPE that is learned from the sample of `train`."""
        if kind != "bpe":
            raise UserError(
                f"tokenizer={kind!r} needs every character of {source}, which streaming=True does not read in advance. "
                "Use 'bpe', or a Hugging Face name or folder."
            )
        if self._tokenized["train"]:
            raise UserError(f"{source} holds token ids. Set tokenizer to the name or folder of the one that made them.")
        require_bpe_size(vocab_size)

        def build(folder: Path) -> None:
            texts = (piece for *_, text in self._sample for piece in tokenizers.text_pieces(str(text)))
            tokenizers.learn_bpe(texts, vocab_size).save_pretrained(folder)

        return tokenizers.load_tokenizer(cached_folder("tokenizers", [self._sample_key(), vocab_size], build))

    def rows(
        self,
        block_size: int,
        join: bool = False,
        overlong: Overlong = "split",
        grouping: Grouping = 1,
        sequence_length: int | None = None,
        padding_side: PaddingSide = "right",
        isolate: bool = True,
    ) -> dict[str, Any]:
        """Return the rows of each split, for `prepare` to return. The options are those of memorization's data."""
        data, notes = self.data, source_notes(self.source, {})
        cutter = Cutter(sequence_length or block_size, join, overlong, notes)
        corpora = {split: self._corpus(split) for split in self.pieces if split != "train"}
        held_out_documents: dict[int, frozenset[int]] = {}
        if data.holds_out_share:
            share, held_out_documents = self._held_out_share(cutter)
            corpora.setdefault("val", share)
        vars(self).pop("_sample", None)

        rows: dict[str, Any] = {}
        guards = []
        for split, corpus in corpora.items():
            notes += corpus.notes
            sequences = cutter.cut(Spans.documents(corpus), split)
            order = np.sort(data.sampled(split, np.ones(len(sequences), bool)))
            if split != "predict":
                guards.append(HeldOutRows(sequences, excerpts=join))
                bounds = row_bounds(sequences.lengths[order] + len(corpus.start), grouping, block_size)
                rows[split] = PackedRows(sequences, order, bounds, padding_side, isolate)
            if split == "predict" or (split == "test" and "predict" not in corpora):
                rows["predict"] = PackedRows(sequences, order, np.arange(len(order) + 1), isolate=isolate)
        lanes = Lanes(
            source=self.source,
            pieces=self.pieces["train"],
            reader=self.reader,
            tokenizer=data.tokenizer,
            tokenized=self._tokenized["train"],
            start=self._start("train"),
            cutter=replace(cutter, notes=[]),
            grouping=grouping,
            block_size=block_size,
            seed=data.seed,
            held_out_documents=held_out_documents,
            held_out_rows=guards,
        )
        held = "".join(f", {len(rows[split]):,} rows of {split}" for split in ("val", "test") if split in rows)
        megabytes = sum(piece.size for piece in lanes.pieces) / 1e6
        say(*notes, f"Data: a stream of {megabytes:,.1f} MB of train{held}.")
        needs_isolation = padding_side == "left" or (isolate and grouping != 1)
        train = StreamedRows(lanes, partial(collate, padding_side=padding_side, isolate=isolate), needs_isolation)
        return {"train": train, **rows}

    def _holds_token_ids(self, split: str) -> bool:
        for piece in self.pieces[split]:
            for document, _ in streamed_documents(piece.cells(self.reader)):
                if document is not None:
                    return not isinstance(document, str)
        raise UserError(f"{self.data.sources[split]} is empty, or has only empty rows; expected a document. Fill it.")

    def _start(self, split: str) -> list[int]:
        return [] if self._tokenized[split] else tokenizers.start_tokens(self.data.tokenizer)

    def _documents(self, split: str, piece: Piece) -> Iterator[tuple[Document | None, int]]:
        return streamed_documents(piece.cells(self.reader), self._tokenized[split])

    def _key(self, source: Source) -> list[Any]:
        return ["stream", STREAM_VERSION, *self.reader.key(source)]

    def _sample_key(self) -> list[Any]:
        return [*self._key(self.source), self.data.seed]

    @cached_property
    def _sample(self) -> list[tuple[int, int, Document]]:
        """The opening documents of a seeded choice of pieces, each with its piece and its place in that."""
        pieces, sample, length = self.pieces["train"], [], 0
        for_each = SAMPLE_LENGTH // min(len(pieces), _SAMPLED_PIECES)
        for number in numpy_rng(self.data.seed, "sample").permutation(len(pieces)).tolist():
            enough = min(length + for_each, SAMPLE_LENGTH)
            for at, (document, _) in enumerate(self._documents("train", pieces[number])):
                if document is not None:
                    sample.append((number, at, document))
                    length += len(document)
                if length >= enough:
                    break
            if length >= SAMPLE_LENGTH:
                break
        return sample

    def _held_out_share(self, cutter: Cutter) -> tuple[Corpus, dict[int, frozenset[int]]]:
        """Return `val_share` of the sample, and which documents of which pieces that is."""
        data = self.data

        def build(folder: Path) -> None:
            lengths = np.array([len(document) for *_, document in self._sample])
            units = np.arange(len(lengths))
            if cutter.join:  # In passages, so that both sides still read as prose.
                block = cutter.length * (1 if self._tokenized["train"] else _CHARACTERS_PER_TOKEN)
                passage = block * int(np.clip(lengths.sum() * data.val_share // block, 2, BLOCKS_PER_PASSAGE))
                units = np.unique((lengths.cumsum() - lengths) // passage, return_inverse=True)[1]
            unit = "passage" if cutter.join else "document"
            validates = held_out(int(units[-1]) + 1, data.val_share, data.seed, unit)[units]
            chosen = list(itertools.compress(self._sample, validates))
            np.save(folder / "places.npy", [(piece, at) for piece, at, _ in chosen])
            write_store(folder, self.reader.tokens_of((own for *_, own in chosen), data.tokenizer, self.source))

        fingerprint = tokenizers.tokenizer_fingerprint(data.tokenizer)
        key = [self._sample_key(), fingerprint, data.val_share, cutter.join and cutter.length]
        folder = cached_folder("tokens", key, build)
        by_piece = defaultdict(set)
        for piece, at in np.load(folder / "places.npy").tolist():
            by_piece[piece].add(at)
        corpus = Corpus(TokenStore(folder), self._start("train"), [])
        return corpus, {piece: frozenset(own) for piece, own in by_piece.items()}

    def _corpus(self, split: str) -> Corpus:
        """Return all of a source other than train. `TextReader` would download every split of its data set."""
        source, tokenizer = self.data.sources[split], self.data.tokenizer

        def build(folder: Path) -> None:
            skipped = {"empty row": 0}

            def documents() -> Iterator[Document]:
                for piece in self.pieces[split]:
                    for document, empty_rows in self._documents(split, piece):
                        skipped["empty row"] += empty_rows
                        if document is not None:
                            yield document

            write_store(folder, self.reader.tokens_of(documents(), tokenizer, source))
            notes = source_notes(source, skipped if skipped["empty row"] else {})
            notes += unknown_token_notes(TokenStore(folder), tokenizer, source)
            (folder / "notes.json").write_text(json.dumps(notes))

        key = [self._key(source), str(source), tokenizers.tokenizer_fingerprint(tokenizer)]
        folder = cached_folder("tokens", key, build)
        return Corpus(TokenStore(folder), self._start(split), json.loads((folder / "notes.json").read_bytes()))
