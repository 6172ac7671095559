"""Edits to learn from and to be judged on, each with its rephrasings and with prompts that must not change."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lm.console import say
from lightning_lm.data.choosing import text_ranks
from lightning_lm.data.datamodule import BaseDataModule, announce, skipped_notes
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.sampler import Rows
from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.data.widest import batch_of
from lightning_lm.errors import UserError, require_at_least, require_share
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.editing.cases import Case, EditBatch, EditRows, Encoder, Groups, Item
from lightning_lm.workflows.editing.overlap import TrainedPrompts
from lightning_lm.workflows.editing.records import Record, read_records

# No setting limits a record's length, so an estimate must assume one.
_ASSUMED_PROMPT, _ASSUMED_ANSWER = 32, 4


@dataclass(frozen=True)
class _MadeUpEdits:
    """Serves groups of `together` edits of the assumed length, each with all that training judges it on."""

    together: int

    def __len__(self) -> int:
        return 1

    def batch(self, rows: np.ndarray) -> EditBatch:
        item = Item([1] * _ASSUMED_PROMPT, [1] * _ASSUMED_ANSWER)
        case = Case(Record("", "", ""), item, rephrasings=[item], neighbours=[item], unrelated=[item])
        return {"groups": Groups([[case] * self.together for _ in rows])}


@dataclass(frozen=True)
class _SingleEdits:
    """Serves the rows of `predict`, which needs no unrelated records."""

    records: Sequence[Record]
    encoder: Encoder

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, rows: np.ndarray) -> EditBatch:
        return {"groups": Groups([[self.encoder.case(self.records[row])] for row in rows])}


class EditingDataModule(BaseDataModule):
    """The data module of an editor: edits, with their rephrasings and with prompts that must not change.

    It reads CounterFact, zsRE, KnowEdit and QAEdit as they are published. Shares are held out by subject.

    Args:
        train: A file, folder, glob, `hf:NAME[@REVISION][:CONFIG][:SPLIT]` or `builtin:facts`.
        test_share: The share of `train`'s subjects to test on when there is no `test`.
        edits_at_once: Train the editor on groups of this many edits, made together. `batch_size` counts groups.
        overfit_rows: Train and validate on the first so many records alone, to check that they can be learned.
        batch_size: Groups in a training batch on each device.
    """

    LEAVES_SPLIT = BaseDataModule.LEAVES_SPLIT | {"max_rows"}
    DIVIDES_TRAIN = BaseDataModule.DIVIDES_TRAIN | {"test_share", "overfit_rows"}

    def __init__(
        self,
        train: str | Path = "builtin:facts",
        *,
        test_share: float = 0.0,
        edits_at_once: int = 1,
        overfit_rows: int | None = None,
        batch_size: int = 16,
        **kwargs: Any,
    ) -> None:
        super().__init__(train=train, batch_size=batch_size, **kwargs)
        require_share(test_share=test_share)
        require_at_least(1, edits_at_once=edits_at_once, overfit_rows=overfit_rows)
        self._encoder: Encoder | None = None

    def _choose_encoder(self) -> Encoder:
        module: Any = self.trainer and self.trainer.lightning_module
        encoder = self._encoder
        if hasattr(module, "encoder"):
            if self.hparams["tokenizer"] is not None:
                raise UserError("tokenizer cannot be chosen here: it is the pretrained model's. Leave it out.")
            encoder = module.encoder
        elif encoder is None and self.hparams["tokenizer"] is not None:
            encoder = Encoder(load_tokenizer(self.hparams["tokenizer"]), False, None)
        if encoder is None:
            raise UserError("EditingDataModule needs an EditingModule in the Trainer, or a tokenizer.")
        if encoder != self._encoder:
            self._encoder, self.tokenizer, self.rows = encoder, encoder.tokenizer, {}
        return encoder

    def setup(self, stage: str | None = None) -> None:
        encoder = self._choose_encoder()
        if stage == "predict":
            records = read_records(self.source_to_predict(), Counter())
            for record in records:  # A prompt that is too long is found before any edit is made.
                encoder.case(record)
            self.rows["predict"] = _SingleEdits(records, encoder)
            return
        super().setup(stage)

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of edits, for `estimate`."""
        self._choose_encoder()
        together = self.hparams["edits_at_once"]
        return batch_of(self, _MadeUpEdits(together)), (
            f"Each device's batch is {self.batch_size * together:,} edits. Their prompts are taken to have "
            f"{_ASSUMED_PROMPT} tokens and their answers {_ASSUMED_ANSWER}: activations grow with longer ones."
        )

    def fingerprint(self) -> dict[str, Any]:
        """Return the data's fingerprint. With a `test` source, the subjects of `test_share` are trained on."""
        return super().fingerprint() | ({"test_share": 0.0} if "test" in self.sources else {})

    def prepare(self) -> dict[str, Rows]:
        assert self._encoder is not None
        options, records = self.hparams, self._read()
        rows = {}
        for split, own in records.items():
            edited = self.sampled(split, np.ones(len(own), bool))
            if options["overfit_rows"] and split != "test":
                edited = np.arange(min(options["overfit_rows"], len(own)))
            together = options["edits_at_once"] if split == "train" else 1
            rows[split] = EditRows(split, own, edited, self._encoder, self.seed, together)
            for record in own:  # A prompt that is too long is found now, and not in the middle of training.
                self._encoder.case(record, is_scored=split != "train")
                self._encoder.statement(record)
        announce({split: part.edited for split, part in rows.items()}, "edits")
        return dict(rows)

    def _read(self) -> dict[str, DiskList[Record]]:
        records = {}
        for split, source in self.sources.items():
            if split != "predict":
                records[split] = read_records(source, skipped := Counter[str]())
                say(*skipped_notes(skipped, source))
        in_source = TrainedPrompts(records["train"])
        records = {
            split: own if split == "train" else self._unseen(split, own, in_source) for split, own in records.items()
        }
        if self.hparams["overfit_rows"]:
            records["val"] = records["train"]
        else:
            records["train"], shares = self._hold_out(records["train"])
            trained = TrainedPrompts(records["train"])
            records |= {
                split: self._unseen(split, own, trained) for split, own in shares.items() if split not in records
            }
        return {split: own for split, own in records.items() if own or split not in self.left_out}

    def _hold_out(self, train: DiskList[Record]) -> tuple[DiskList[Record], dict[str, DiskList[Record]]]:
        """Return the records that are left to train on, and each share that is held out."""
        shares = {"val": self.val_share * self.holds_out_share}
        shares["test"] = 0 if "test" in self.sources else self.hparams["test_share"]
        topics = text_ranks(record.topic for record in train)
        shuffled = numpy_rng(self.seed, "hold out").permutation(topics.max() + 1)
        held_out = {}
        # From opposite ends, so that one share does not move the other.
        for split, order in (("val", shuffled), ("test", shuffled[::-1])):
            if shares[split]:
                held = np.isin(topics, order[: max(2, round(shares[split] * len(shuffled)))])
                held_out[split], train = train.select(held), train.select(~held)
                topics = topics[~held]
        return train, held_out

    def _unseen(self, split: str, records: DiskList[Record], trained: TrainedPrompts) -> DiskList[Record]:
        """Return the edits that were not trained on, each without the prompts that were."""
        records = records.select(self.leave_out(split, trained.has_edits(records), "edits"))
        unseen, counts = trained.removed_from(records)
        for unit, (overlapping, total) in counts.items():
            self.note_overlaps(split, overlapping, total, unit, needed=False)
        return unseen
