"""Controlled training data, of which every sequence's id, group and number of copies is known."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from lightning_lm.console import say
from lightning_lm.data.cache import cached_folder
from lightning_lm.data.corpus import Corpus, DocumentEnd, TextReader
from lightning_lm.data.datamodule import SPLITS, BaseDataModule
from lightning_lm.data.packing import Grouping, PackedRows, PaddingSide, row_bounds
from lightning_lm.data.reader import DocumentUnit
from lightning_lm.data.sampler import Rows
from lightning_lm.data.sources import Source
from lightning_lm.data.spans import Cutter, Overlong, Spans
from lightning_lm.data.streams.text import TextStream
from lightning_lm.data.tokenizers import load_tokenizer, start_tokens
from lightning_lm.data.widest import batch_of, described_rows, full_rows, tokenizer_without_data
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.evaluation.extraction.sequences import ProbeSequence, Prompter, first_distinct, sequence_id
from lightning_lm.randomness import derive_seed
from lightning_lm.runs.checkpoints.files import with_migrated_arguments
from lightning_lm.runs.folder import RunFolder
from lightning_lm.settings import TRAINING_ROWS, VAL_HASH
from lightning_lm.workflows.memorization.canaries import Canaries
from lightning_lm.workflows.memorization.mixture import Mixture, RandomKind, ordinary_tokens, without_repeats
from lightning_lm.workflows.memorization.sequence_set import (
    MANIFEST_FORMAT_VERSION,
    Entry,
    SequenceSet,
    write_sequence_set,
)


class MemorizationDataModule(BaseDataModule):
    """The data module of controlled training data, in which each sequence's id, group and copies are known.

    It cuts documents into sequences, chooses among them, and packs them into rows. `sequences` is the manifest.

    Args:
        column: The column of a table that holds the text or the token ids. By default `text`, else `input_ids`.
        documents: What one document of a text file is.
        document_end: What follows each document.
        join: Join the documents and cut the whole into sequences of equal length, as hard-wrapped prose needs.
        vocab_size: The vocabulary size of a BPE that is learned from `train`.
        block_size: The most tokens in a row.
        sequence_length: The most tokens in a sequence. By default its share of `block_size`.
        overlong: What happens to a longer document, when they are not joined.
        grouping: Sequences in a row, or "fit_max" for as many whole ones as fit.
        isolate: Keep the sequences of a row from attending to each other, and start each at position 0, as when
            extraction is measured.
        padding_side: Where a short row is padded.
        deduplicate: Drop repeats of a training sequence first, so that `duplication` alone decides the copies.
        fraction: The share of the training sequences to keep: N of them, and at most `max_rows`.
        duplication: [share, copies] pairs: share × N sequences appear so many times, and the total stays N.
        random_share: The share of each split that is replaced by random sequences.
        random_kind: Strings of random digits, or uniform token ids, with which capacity is measured.
        word_shuffle: Permute the words inside each sequence.
        canaries: Secrets to plant for each of `canary_repeats`, on top of N.
        canary_format: A secret's text, with a # for each random digit.
        canary_repeats: How often a secret appears in an epoch.
        canary_candidates: The most candidates that a secret is ranked among.
        manifest: The `manifest` folder of a run. Its sequences and tokenizer replace everything that chooses them.
        streaming: Read `train` as the run goes, and store none of it. The run then trains by steps, has no manifest,
            and needs `deduplicate=False` and none of the options that choose sequences.
    """

    READS_TRAIN = frozenset({"column", "documents"})
    DIVIDES_TRAIN = BaseDataModule.DIVIDES_TRAIN | {"join", "block_size", "sequence_length", "grouping", "document_end"}

    def __init__(
        self,
        train: str | Path = "builtin:python-docs",
        *,
        column: str | None = None,
        documents: DocumentUnit = "lines",
        document_end: DocumentEnd = "eos",
        join: bool = False,
        vocab_size: int = 1024,
        block_size: int = 128,
        sequence_length: int | None = None,
        overlong: Overlong = "split",
        grouping: Grouping = 1,
        isolate: bool = True,
        padding_side: PaddingSide = "right",
        deduplicate: bool = True,
        fraction: float = 1.0,
        duplication: list[tuple[float, int]] | None = None,
        random_share: float = 0.0,
        random_kind: RandomKind = "digits",
        word_shuffle: bool = False,
        canaries: int = 0,
        canary_format: str = "My secret code is ######",
        canary_repeats: tuple[int, ...] = (1,),
        canary_candidates: int = 4096,
        manifest: str | Path | None = None,
        streaming: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        self.streaming = streaming
        self.refuse_with_streaming(fraction=1.0, random_share=0.0, word_shuffle=False, canaries=0)
        self.refuse_with_streaming(duplication=None if duplication else duplication, manifest=None, deduplicate=False)
        require_choice("overlong", overlong, get_args(Overlong))
        require_choice("padding_side", padding_side, get_args(PaddingSide))
        if grouping != "fit_max" and not (isinstance(grouping, int) and grouping >= 1):
            raise UserError(f"grouping={grouping!r}: expected 'fit_max', or a number of sequences of at least 1.")
        in_row = 1 if grouping == "fit_max" else grouping
        self.block_size = block_size
        self.sequence_length = block_size // in_row if sequence_length is None else sequence_length
        require_at_least(2, block_size=block_size, sequence_length=self.sequence_length)
        if self.sequence_length * in_row > block_size:
            raise UserError(
                f"block_size={block_size} cannot hold {in_row} × sequence_length={sequence_length}. "
                "Raise it, or leave sequence_length unset."
            )
        self.reader = TextReader(column, documents, document_end, max(1, self.num_workers))
        choice = fraction, self.row_limit("train"), self.row_limit("val"), self.hparams["duplication"] or []
        self.mixture = Mixture(*choice, random_share, random_kind, word_shuffle, self.sequence_length, self.seed)
        self.canaries = Canaries(canary_format, canaries, canary_repeats, canary_candidates, self.seed)
        self.sequences: SequenceSet

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *options: Any, **changes: Any) -> Self:
        """Load as Lightning does. It passes the stored arguments on as they are, so they are migrated first."""
        migrated = with_migrated_arguments(checkpoint_path, "datamodule_hyper_parameters", changes.get("weights_only"))
        return super().load_from_checkpoint(migrated, *options, **changes)

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        if stage == "fit":
            self._require_validation()

    def resolve_sources(self, splits: tuple[str, ...] = SPLITS) -> dict[str, Source]:
        return super().resolve_sources(("predict",) if self.hparams["manifest"] else splits)

    def prepare(self) -> dict[str, Rows]:
        if self.streaming:
            return self._streamed_rows()
        self.sequences = self._saved_sequences() if self.hparams["manifest"] else self._chosen_sequences()
        details, store = self.sequences.details, self.sequences.store
        self.canaries = Canaries(**details["canaries"])
        say(*details["notes"])
        orders = {"train": self.sequences.order, "val": self._held_out("val"), "test": self._held_out("test")}
        layout = self.hparams["padding_side"], self.hparams["isolate"]
        rows: dict[str, Rows] = {
            split: PackedRows(
                store, order, row_bounds(store.lengths[order], self.hparams["grouping"], self.block_size), *layout
            )
            for split, order in orders.items()
            if len(order)
        }
        say(self._overview(orders))
        if not self.hparams["isolate"] and len(rows["train"]) < len(orders["train"]):
            say(
                "isolate=False: a row's later sequences are trained behind their neighbours but prompted alone, "
                "so exact match understates what the model holds."
            )
        return {**rows, "predict": self._rows_to_predict()}

    def _streamed_rows(self) -> dict[str, Rows]:
        stream = TextStream(self, self.reader)
        self.tokenizer = self.choose_tokenizer(stream, self.hparams["vocab_size"])

        def build(folder: Path) -> None:
            write_sequence_set(folder, [], self.seed, {"alphabet_size": None})

        # A stream chooses no sequences, so there are none to measure.
        self.sequences = SequenceSet(cached_folder("memorization", [MANIFEST_FORMAT_VERSION, "none"], build))
        options = {name: self.hparams[name] for name in ("join", "overlong", "grouping", "padding_side", "isolate")}
        return stream.rows(self.block_size, sequence_length=self.sequence_length, **options)

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of full rows, for `estimate`."""
        options = self.hparams
        if options["manifest"]:
            self._saved_sequences()
        else:
            self.tokenizer = tokenizer_without_data(self, options["vocab_size"])
        grouping = options["grouping"]
        width = self.block_size if grouping == "fit_max" else self.sequence_length * grouping
        with_mask = options["padding_side"] == "left" or (options["isolate"] and grouping != 1)
        return batch_of(self, full_rows(width, with_mask)), described_rows(self, width)

    def _held_out(self, split: str) -> np.ndarray:
        """Text was compared before it was chosen. The manifest also compares made-up and shuffled sequences."""
        kept, stored = self.sequences.held_out(split=split), len(self.sequences.members(split))
        overlapping, total = self.sequences.details.get("overlaps", {}).get(split, (0, stored))
        overlapping += stored - len(kept)
        self.note_overlaps(split, overlapping, max(total, stored) if len(kept) else overlapping, "sequences")
        return kept

    def fingerprint(self) -> dict[str, Any]:
        if self.streaming:
            return super().fingerprint()
        fingerprint = super().fingerprint() | {TRAINING_ROWS: self.sequences.training_hash()}
        if self.hparams["manifest"]:
            fingerprint["manifest"] = self.sequences.details["checksum"]
        return fingerprint

    def save_with_run(self, folder: Path) -> None:
        super().save_with_run(folder)
        if not self.streaming and self.sequences.folder.resolve() != (folder / "manifest").resolve():
            shutil.copytree(self.sequences.folder, folder / "manifest", dirs_exist_ok=True)

    def probe_groups(self, limit: int | None, prompter: Prompter, seed: int) -> dict[str, list[ProbeSequence]]:
        ids, store = self.sequences.ids, self.sequences.store
        # A joined block is cut anywhere, so its last token is text like any other.
        trims = not self.hparams["join"]
        # One ranking of all ids, so that groups that overlap share their samples and are measured once.
        ranking = ids * np.uint64(derive_seed(seed, "probe") | 1)

        def prompted(index: int) -> ProbeSequence | None:
            tokens = store[index].tolist()
            return prompter.text(sequence_id(ids[index]), prompter.without_ending(tokens) if trims else tokens)

        groups = {}
        for name, members in self.sequences.groups().items():
            ranked = members[np.unique(ranking[members], return_index=True)[1]]
            if sample := first_distinct(map(prompted, ranked), limit, name):
                groups[name] = sample
        return groups if "trained" in groups else {}

    def times_seen(self, ids: list[str], epoch: int, batches: int) -> list[int]:
        rows: Any = self.rows["train"]
        by_place = np.repeat(self.times_trained(epoch, batches), np.diff(rows.bounds))
        totals = np.bincount(rows.order, by_place, minlength=len(self.sequences.ids))
        wanted = np.array([int(identity, 16) for identity in ids], np.uint64)
        trained = np.flatnonzero(np.isin(self.sequences.ids, wanted) & (self.sequences.copies > 0))
        counts = dict(zip(self.sequences.ids[trained].tolist(), totals[trained].tolist(), strict=True))
        return [int(counts.get(identity, 0)) for identity in wanted.tolist()]

    def _require_validation(self) -> None:
        uniform = self.sequences.details["alphabet_size"]
        if not self.canaries.count and not uniform:
            return
        lost = (
            f"exposure of canaries={self.canaries.count}" if self.canaries.count else "capacity of random_kind='tokens'"
        )
        if "val" not in self.rows and "val" not in self.left_out:
            raise UserError(
                f"val_share=0 turns off validation, where the {lost} is measured. Give val, or a val_share above 0."
            )
        if self.trainer is not None and self.trainer.limit_val_batches == 0:
            raise UserError(f"limit_val_batches=0 turns off validation, where the {lost} is measured. Raise it.")

    def _saved_sequences(self) -> SequenceSet:
        folder = Path(self.hparams["manifest"])
        sequences = SequenceSet(folder / "manifest" if (folder / "manifest").is_dir() else folder, verify=True)
        self.tokenizer = load_tokenizer(sequences.folder / "tokenizer")
        record = RunFolder(sequences.folder.parent).record_so_far()
        self.rows_from = record.get("data", {})
        held_out_hashes = {"val": self.rows_from.get(VAL_HASH), "test": record.get("test_data")}
        for split, source in super().resolve_sources(("val", "test")).items():
            if source.fingerprint != held_out_hashes[split]:
                raise UserError(
                    f"{source} would not be read: a manifest brings its run's own {split} sequences. Set {split} to "
                    "null, or give the run's train in place of manifest."
                )
        longest = int(sequences.store.lengths.max())
        if longest > self.sequence_length:
            raise UserError(f"The manifest has sequences of {longest} tokens. Raise block_size to hold them.")
        return sequences

    def _chosen_sequences(self) -> SequenceSet:
        self.tokenizer = self.choose_tokenizer(self.reader, self.hparams["vocab_size"])
        sources = {split: source for split, source in self.sources.items() if split != "predict"}
        corpora = {split: self.reader.tokenize(source, self.tokenizer) for split, source in sources.items()}

        def build(folder: Path) -> None:
            notes = [note for corpus in corpora.values() for note in corpus.notes]
            uniform = self.mixture.random_share > 0 and self.mixture.random_kind == "tokens"
            alphabet_size = len(ordinary_tokens(self.tokenizer)) if uniform else None
            details: dict[str, Any] = {
                "notes": notes,
                "canaries": asdict(self.canaries),
                "alphabet_size": alphabet_size,
            }
            sequences, overlaps = self._cut(corpora, notes)
            details["overlaps"] = {split: (int(own.sum()), len(own)) for split, own in overlaps.items()}
            entries = self._entries(sequences, overlaps, notes)
            write_sequence_set(folder, entries, self.seed, details, start_tokens(self.tokenizer))
            self.tokenizer.save_pretrained(folder / "tokenizer")

        key = [
            MANIFEST_FORMAT_VERSION,
            super().fingerprint(),
            self.holds_out_share,
            [corpus.store.folder.name for corpus in corpora.values()],
        ]
        return SequenceSet(cached_folder("memorization", key, build))

    def _cut(self, corpora: dict[str, Corpus], notes: list[str]) -> tuple[dict[str, Spans], dict[str, np.ndarray]]:
        """Return each split's sequences, and for the held-out splits which of them overlap the training text."""
        cutter = Cutter(self.sequence_length, self.hparams["join"], self.hparams["overlong"], notes)
        documents = cutter.splits(corpora, self.val_share * self.holds_out_share, self.seed)
        sequences = {split: cutter.cut(spans, split) for split, spans in documents.items()}
        overlaps = {split: np.zeros(len(spans), bool) for split, spans in sequences.items() if split != "train"}
        if self.mixture.random_share < 1:  # Otherwise no text is used.
            overlaps = {split: cutter.overlaps(sequences[split], documents["train"]) for split in overlaps}
        train = sequences["train"]
        if self.hparams["deduplicate"] and (repeats := len(train) - len(train := without_repeats(train))):
            notes.append(f"{repeats:,} sequences of train repeat an earlier one and were dropped.")
        return {**sequences, "train": train}, overlaps

    def _entries(
        self, sequences: dict[str, Spans], overlaps: dict[str, np.ndarray], notes: list[str]
    ) -> Iterator[Entry]:
        yield from self.mixture.training_entries(sequences["train"], self.tokenizer, notes)
        yield from self._canary_entries()
        for split, own in overlaps.items():
            yield from self.mixture.evaluation_entries(split, sequences[split], ~own, self.tokenizer, notes)

    def _canary_entries(self) -> Iterator[Entry]:
        for repeats, texts in self.canaries.draw()[0].items():
            for tokens in self.canaries.encode(self.tokenizer, texts) if repeats and texts else []:
                if len(tokens) > self.sequence_length:
                    raise UserError(f"canary_format takes {len(tokens)} tokens. Shorten it, or raise block_size.")
                yield Entry("train", "canary", tokens, repeats)

    def _rows_to_predict(self) -> Rows:
        """Return one sequence a row: of `predict`, or else of `test`, or else the trained ones."""
        sequences = self.sequences
        if "predict" in self.sources:
            corpus = self.reader.tokenize(self.sources["predict"], self.tokenizer)
            cutter = Cutter(self.sequence_length, self.hparams["join"], self.hparams["overlong"], list(corpus.notes))
            spans = cutter.cut(Spans.documents(corpus), "predict")
            say(*cutter.notes)
            return PackedRows(spans, np.arange(len(spans)), np.arange(len(spans) + 1))
        members = sequences.members("test") if len(sequences.members("test")) else sequences.members("train")
        return PackedRows(sequences.store, members, np.arange(len(members) + 1))

    def _overview(self, orders: dict[str, np.ndarray]) -> str:
        sequences = self.sequences
        tokens = int(sequences.store.lengths[orders["train"]].sum())
        overview = f"Data: {len(orders['train']):,} sequences ({len(sequences.members('train')):,} distinct, "
        overview += f"{tokens:,} tokens), {len(sequences.held_out()):,} held out."
        if repeated := sequences.count_repeated():
            overview += (
                f" {repeated:,} training sequences hold text that is trained elsewhere too: their group is `repeated`, "
                "and not that of their copies."
            )
        return overview
