"""The base of every data module: sources, the tokenizer, and loaders that resume exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import lightning as L
import numpy as np

from lightning_lm.arguments import require_passed_on_unchanged
from lightning_lm.capabilities import RequiresTokenizer
from lightning_lm.console import say
from lightning_lm.console_capture import uncaptured
from lightning_lm.data.choosing import held_out, text_hashes
from lightning_lm.data.listed import Example
from lightning_lm.data.sampler import Batches, BatchPlan, Remaining, Rows
from lightning_lm.data.sources import Source, resolve_source
from lightning_lm.data.streams.batches import (
    StreamBatches,
    StreamedRows,
    StreamPosition,
    StreamProgress,
    require_training_by_steps,
)
from lightning_lm.data.tokenizers import (
    LEARNED_TOKENIZERS,
    learn_bpe,
    learn_characters,
    load_tokenizer,
    tokenizer_fingerprint,
)
from lightning_lm.data.widths import RoundedRows, RoundsWidths, gains_from_few_shapes
from lightning_lm.errors import UserError, require_at_least, require_share
from lightning_lm.lightning_internals import progress
from lightning_lm.randomness import numpy_rng
from lightning_lm.settings import (
    STREAMED_TEST_HASH,
    TRAIN_HASH,
    VAL_HASH,
    VAL_LEFT_OUT,
    differences,
    plain,
    seed_or_default,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SPLITS = ("train", "val", "test", "predict")


class LearnsTokenizers(Protocol):
    def learn_tokenizer(self, source: Source, kind: str, vocab_size: int) -> PreTrainedTokenizerBase: ...


def skipped_notes(skipped: Mapping[str, int], source: Source) -> list[str]:
    return [f"Skipped {count:,} × {kind} of {source}." for kind, count in skipped.items()]


def announce(splits: Mapping[str, Sized], unit: str) -> None:
    say("Data: " + ", ".join(f"{len(part):,} {unit} of {split}" for split, part in splits.items()) + ".")


@dataclass(frozen=True)
class ListedRows:
    """For `predict`: a batch is a list of the values, under `name`."""

    name: str
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values)

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        return {self.name: [self.values[row] for row in rows]}


class BaseDataModule(L.LightningDataModule):
    """The base class of every data module: sources, held-out splits, and loaders that resume exactly.

    A subclass implements `prepare`, which sets `tokenizer` and returns the rows of each split.

    `prepare` uses `divide`, or passes each held-out split through `leave_out`, so that no trained row is measured.

    Args:
        train: The training source: a file, folder, glob, `hf:NAME[@REVISION][:CONFIG][:SPLIT]` or `builtin:NAME`.
        val: The source for validation. Without it, `val_share` of `train` is held out.
        test: The source for the test that follows training.
        predict: The source for `predict`. Without it, `test` is used, and without that the training rows.
        val_share: The share of `train`'s documents to hold out when there is no `val`. 0 turns validation off.
        max_rows: The most sequences, examples, edits or tokens to keep of `train`: a seeded sample.
        max_eval_rows: The most to keep of `val`, and of `test`.
        tokenizer: A Hugging Face name or folder, "bpe" or "characters". By default the model's own, else "bpe".
        batch_size: Rows in a training batch on each device.
        eval_batch_size: Rows in any other batch on each device. By default `batch_size`.
        num_workers: Processes that read files and that load batches.
        seed: Decides every choice of rows and their order. By default the one given to `seed_everything`.
    """

    # Arguments that may change when a run resumes. Sources are compared by content instead.
    RESUMABLE: ClassVar[frozenset[str]] = frozenset({*SPLITS, "batch_size", "eval_batch_size", "num_workers"})
    # Other arguments that an evaluation of a checkpoint may change: no held-out row becomes a trained one.
    # `max_rows` is among them only where nothing is measured on "the trained rows", which it chooses.
    LEAVES_SPLIT: ClassVar[frozenset[str]] = frozenset({"max_eval_rows", "tokenizer", "vocab_size"})
    # Arguments that decide which text is read from `train`, and so what `val` and `test` are compared with.
    READS_TRAIN: ClassVar[frozenset[str]] = frozenset()
    # Further arguments that decide which part of that text is held out.
    DIVIDES_TRAIN: ClassVar[frozenset[str]] = frozenset({"seed", "val_share"})

    tokenizer: PreTrainedTokenizerBase
    streaming: bool = False  # Whether `prepare` returns the rows of a `TextStream`.

    def __init__(
        self,
        train: str | Path = "builtin:python-docs",
        val: str | Path | None = None,
        test: str | Path | None = None,
        predict: str | Path | None = None,
        val_share: float = 0.1,
        tokenizer: str | Path | None = None,
        batch_size: int = 8,
        eval_batch_size: int | None = None,
        num_workers: int = 0,
        seed: int | None = None,
        max_rows: int | None = None,
        max_eval_rows: int | None = None,
    ) -> None:
        super().__init__()
        require_share(val_share=val_share)
        require_at_least(1, batch_size=batch_size, eval_batch_size=eval_batch_size)
        require_at_least(1, max_rows=max_rows, max_eval_rows=max_eval_rows)
        require_at_least(0, num_workers=num_workers)
        require_passed_on_unchanged(self)
        self.seed = seed_or_default(seed)
        self.save_hyperparameters(logger=False)
        self.hparams.update(plain({**self.hparams, "seed": self.seed}))
        self.val_share = val_share
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size or batch_size
        self.num_workers = num_workers
        self.sources: dict[str, Source] = {}
        self.rows: dict[str, Rows] = {}
        self.left_out: dict[str, int] = {}  # By split: the held-out rows that overlap the training set.
        self._nothing_left: dict[str, str] = {}  # By split: the message for one that has no other rows.
        self.rows_from: dict[str, Any] = {}  # The fingerprint of the run whose rows it reuses, if it does.
        self.holds_out_share = False  # Whether `val_share` of `train` is kept from training.
        self.resumed_at = (0, 0)  # An epoch, and how many of its rows were seen before the run resumed.
        self._stream_progress = StreamProgress()

    def prepare(self) -> dict[str, Rows]:
        """Set `tokenizer`, and return the rows of each split, from `sources`."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if self.streaming and stage == "fit" and self.trainer is not None:
            require_training_by_steps(self.trainer)
            if not self.trainer.global_step:  # A new Trainer, which may be about to load a position.
                self._stream_progress = StreamProgress()
        if not self.rows.keys() - {"predict"}:
            self.sources = self.resolve_sources()
            self.left_out, self._nothing_left = {}, {}
            self.holds_out_share = self._keeps_share_from_training(stage)
            with uncaptured():  # A row that is left out raises an error on the way.
                self.rows = self.prepare()
        if stage != "fit" or self.trainer is None:  # Only `train_dataloader` can tell whether a fit is a resumed one.
            self._require_held_out_rows({"validate": ("val",), "test": ("test",), "predict": ()}.get(stage or ""))
        if stage in ("validate", "test") and {"validate": "val"}.get(stage, stage) not in self.rows:
            way_out = "val, or a val_share above 0" if stage == "validate" else "test"
            raise UserError(f"There is no data to {stage} on. Give the data module {way_out}.")
        if self.streaming and stage == "predict" and "predict" not in self.rows:
            raise UserError("With streaming=True the training rows have no end to predict to. Give predict, or test.")

    def refuse_with_streaming(self, **allowed: Any) -> None:
        """Refuse arguments that need all of `train` at once, unless each has the value that is given here."""
        for name, value in allowed.items():
            if self.streaming and self.hparams[name] != value:
                raise UserError(
                    f"{name}={self.hparams[name]!r} needs all of train at once, which streaming=True never has. "
                    f"Set {name}={value!r}, or streaming=False."
                )

    def _keeps_share_from_training(self, stage: str | None) -> bool:
        if not self.val_share:
            return False
        if "val" not in self.sources:
            return True
        # A run that held out a share keeps its training rows when it is measured on another `val`.
        trained_on = getattr(self.trainer and self.trainer.lightning_module, "trained_on", {})
        return stage != "fit" and bool(trained_on) and trained_on.get(VAL_HASH) is None

    def divide(
        self, examples: Mapping[str, Sequence[Example]], key: Callable[[Example], str], unit: str = "examples"
    ) -> dict[str, list[Example]]:
        """Return the examples of each split, given those of each source.

        It holds out `val_share` by whole keys, leaves out held-out examples whose key is in `train`, and applies
        `max_rows` and `max_eval_rows`.
        """
        examples = dict(examples)
        keys = {split: text_hashes(map(key, own)) for split, own in examples.items()}
        usable = {split: ~np.isin(own, keys["train"]) for split, own in keys.items()}
        for split in sorted(usable.keys() & {"val", "test"}):
            self.leave_out(split, ~usable[split], unit)
        usable |= {split: np.ones(len(keys[split]), bool) for split in usable.keys() - {"val", "test"}}
        if self.holds_out_share:
            distinct, numbers = np.unique(keys["train"], return_inverse=True)
            validates = held_out(len(distinct), self.val_share, self.seed, "different key")[numbers]
            usable["train"] = ~validates
            if "val" not in examples:
                examples["val"], usable["val"] = examples["train"], validates
        divided = {
            split: [own[place] for place in np.sort(self.sampled(split, usable[split]))]
            for split, own in examples.items()
            if usable[split].any()
        }
        announce(divided, unit)
        return divided

    def draws_from_train(self, split: str) -> bool:
        """Return whether a split's rows are a share of `train`, and not those of a source of its own."""
        return split in self.rows and not any(name.startswith(split) for name in self.sources)

    def leave_out(self, split: str, overlaps: np.ndarray, unit: str) -> np.ndarray:
        """Count the rows of a held-out split that overlap the training set, and return the mask of the others.

        A split with no other row is refused later, by the stage that needs it. `prepare` returns no rows for it.
        """
        self.note_overlaps(split, int(np.count_nonzero(overlaps)), len(overlaps), unit)
        return ~overlaps

    def note_overlaps(self, split: str, count: int, total: int, unit: str, needed: bool = True) -> None:
        """Say that `count` of `total` were left out. If they are `needed` and none remain, the split is unusable."""
        if not count:
            return
        self.left_out[split] = self.left_out.get(split, 0) + count
        say(f"Left out {count:,} of {total:,} {unit} of {split}, which overlap the training set.")
        if needed and count == total:
            self._nothing_left[split] = (
                f"All {count:,} {unit} of {split} overlap the training set, so nothing is held out. "
                f"{self._way_to_held_out_rows(split)}"
            )

    def _way_to_held_out_rows(self, split: str) -> str:
        if split not in self.sources:
            return "Remove the repeats from train, give a val source of other data, or set val_share=0."
        held_out = {file.content_hash for file in self.sources[split].files}
        for file in self.sources["train"].files:
            if file.content_hash in held_out:
                return f"{self.sources['train']} includes {file}: name the training files alone."
        return f"Give {split} a source of other data than {self.sources['train']}."

    def _require_held_out_rows(self, splits: tuple[str, ...] | None = None) -> None:
        for split, problem in self._nothing_left.items():
            if splits is None or split.startswith(splits):
                raise UserError(problem)

    def resolve_sources(self, splits: tuple[str, ...] = SPLITS) -> dict[str, Source]:
        named = [split for split in splits if self.hparams[split] is not None]
        return {split: resolve_source(self.hparams[split], split, sampled=self.streaming) for split in named}

    def source_to_predict(self) -> Source:
        """For a subclass whose `predict` needs none of the other splits."""
        self.sources = self.resolve_sources()
        return next(self.sources[split] for split in ("predict", "test", "train") if split in self.sources)

    def choose_tokenizer(
        self,
        reader: LearnsTokenizers | None = None,
        vocab_size: int = 1024,
        default: str = "bpe",
        texts: Iterable[str] = (),
    ) -> PreTrainedTokenizerBase:
        """Return the tokenizer that was named, else that of the model's weights, else one that is learned.

        It is learned from `texts`, or by a `reader` from the source `train`.
        """
        module = self.trainer.lightning_module if self.trainer else None
        required = module.required_tokenizer() if isinstance(module, RequiresTokenizer) else None
        name = self.hparams["tokenizer"]
        if name is not None and name not in LEARNED_TOKENIZERS:
            return load_tokenizer(name)
        if required is not None:
            if name is not None:
                say(f"No {name} tokenizer is learned: the model's weights come with their own.")
            return required
        if reader is not None:
            return reader.learn_tokenizer(self.sources["train"], name or default, vocab_size)
        if not (texts := list(texts)):
            raise UserError(
                f"{type(self).__name__} has no tokenizer. Give choose_tokenizer the texts to learn one from, set "
                "tokenizer to a Hugging Face name or folder, or use a module with a pretrained model."
            )
        return learn_bpe(texts, vocab_size) if (name or default) == "bpe" else learn_characters(texts)

    def row_limit(self, split: str) -> int | None:
        return None if split == "predict" else self.hparams["max_rows" if split == "train" else "max_eval_rows"]

    def sampled(self, split: str, usable: np.ndarray) -> np.ndarray:
        """Return the places of the `usable` candidates that the split's limit keeps, shuffled."""
        shuffled = numpy_rng(self.seed, split, "rows").permutation(len(usable))
        return shuffled[usable[shuffled]][: self.row_limit(split)]

    def content_hash(self, split: str) -> str | None:
        return self.sources[split].fingerprint if split in self.sources else None

    def fingerprint(self) -> dict[str, Any]:
        """Return everything that decides what is trained and validated on. A resumed run must have the same."""
        fingerprint = {
            TRAIN_HASH: self.content_hash("train"),
            VAL_HASH: self.content_hash("val"),
            **{name: value for name, value in self.hparams.items() if name not in self.RESUMABLE},
            "tokenizer (content hash)": tokenizer_fingerprint(self.tokenizer),
        }
        if "val" in self.left_out:
            fingerprint[VAL_LEFT_OUT] = self.left_out["val"]
        if self.streaming:
            fingerprint[STREAMED_TEST_HASH] = self.content_hash("test")
        return fingerprint

    def state_dict(self) -> dict[str, Any]:
        """Return a stream's position after the last optimizer step. Other rows need none. All ranks call this."""
        position = self._stream_position()
        return {"stream": position.as_plain(), "fingerprint": self.fingerprint()} if position else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "stream" not in state_dict or self.trainer is None or self.trainer.state.fn != "fit":
            return
        if changed := differences("data.", state_dict["fingerprint"], self.fingerprint()):
            raise UserError(f"The checkpoint is of another stream: {'; '.join(changed)}. Undo the change.")
        position = StreamPosition.from_plain(state_dict["stream"])
        position.require_divisible(self.trainer.world_size)
        self._stream_progress.restore(position)

    def teardown(self, stage: str) -> None:
        if stage == "fit" and (position := self._stream_position()):
            say(*position.notes())

    def _stream_position(self) -> StreamPosition | None:
        position = self._stream_progress.at(self.trainer.global_step) if self.trainer else None
        return position and position.of_all_ranks()

    def save_with_run(self, folder: Path) -> None:
        """Write what the run folder should keep of the data."""
        self.tokenizer.save_pretrained(folder / "tokenizer")

    @property
    def rows_per_batch(self) -> int:
        """Rows in one training batch, over all ranks."""
        return self.batch_size * (self.trainer.world_size if self.trainer else 1)

    def rows_seen(self, epoch: int, batches: int) -> int:
        """Return how many rows of `epoch` have been trained on after so many of its batches."""
        resumed_epoch, rows_before = self.resumed_at
        rows = min(batches * self.rows_per_batch, len(self.rows["train"]))
        return max(rows, rows_before if epoch == resumed_epoch else 0)

    def times_trained(self, epoch: int, batches: int) -> np.ndarray:
        """Return how often each training row has been seen after so many batches of `epoch`."""
        plan = self._plan("train")
        limit = self.trainer.num_training_batches if self.trainer else len(plan)
        per_epoch = int(min(limit * self.rows_per_batch, plan.rows))
        counts = np.full(plan.rows, epoch if per_epoch == plan.rows else 0)
        if per_epoch < plan.rows:  # `limit_train_batches` leaves out other rows in each epoch.
            for earlier in range(epoch):
                counts[plan.order(earlier)[:per_epoch]] += 1
        counts[plan.order(epoch)[: self.rows_seen(epoch, batches)]] += 1
        return counts

    def train_dataloader(self) -> Batches | StreamBatches:
        if (trainer := self.trainer) is not None and trainer.state.fn == "fit":
            if trainer.ckpt_path is None:
                self._require_held_out_rows(("test",) if trainer.limit_val_batches == 0 else None)
            else:
                say(*(f"The run goes on without {split}, of which no row is left." for split in self._nothing_left))
        if isinstance(rows := self.rows["train"], StreamedRows):
            if self._rounds_widths():
                rows = rows.with_rounded_widths()
            return StreamBatches(rows, self.batch_size, self.num_workers, self.trainer, self._stream_progress)
        return self._batches("train")

    def val_dataloader(self) -> Batches | list[Batches]:
        return self._batches("val") if "val" in self.rows else []

    def test_dataloader(self) -> Batches:
        return self._batches("test")

    def predict_dataloader(self) -> Batches:
        return self._batches("predict")

    def _plan(self, split: str) -> BatchPlan:
        ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        if split == "train":
            return BatchPlan(len(self.rows[split]), self.batch_size, *ranks, shuffle_seed=self.seed)
        return BatchPlan(len(self.rows[split]), self.eval_batch_size, *ranks)

    def _batches(self, split: str) -> Batches:
        training = split == "train" and self.trainer is not None
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        remaining = self._remaining if training else None
        rows = self.rows[split]
        if training and isinstance(rows, RoundsWidths) and self._rounds_widths():
            rows = RoundedRows(rows)
        return Batches(rows, self._plan(split), remaining, self.num_workers, pin_memory=on_gpu)

    def _rounds_widths(self) -> bool:
        if self.trainer is None:
            return False
        arguments = getattr(self.trainer.lightning_module, "hparams", {})
        return gains_from_few_shapes(self.trainer.strategy.root_device, bool(arguments.get("compile")))

    def _remaining(self) -> Remaining:
        trainer = self.trainer
        if trainer is None or not trainer.training:
            return Remaining(0, range(len(self._plan("train"))))
        done = progress(trainer).batches_fetched
        batches = range(done, int(trainer.num_training_batches))
        return Remaining(trainer.current_epoch, batches, self.rows_seen(trainer.current_epoch, done))
