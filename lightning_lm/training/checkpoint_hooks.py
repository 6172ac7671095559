"""What a workflow's module saves in a checkpoint, and how it is opened, resumed or started from one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from lightning_lm.arguments import added_arguments, is_ours, rebuilt
from lightning_lm.data import tokenizers
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.files import folder_written_aside
from lightning_lm.hub import keeping_commits
from lightning_lm.lightning_internals import attached_trainer
from lightning_lm.models.finite import require_sound_weights
from lightning_lm.models.saving import save_model
from lightning_lm.models.sharding import require_unsharded
from lightning_lm.runs import registry
from lightning_lm.runs.checkpoints import record as saved_format
from lightning_lm.runs.checkpoints.changes import (
    changed_models,
    changed_settings,
    recorded_commits,
    renamed_revisions,
    same_models_elsewhere,
)
from lightning_lm.runs.checkpoints.choice import verified, weights_content
from lightning_lm.runs.checkpoints.files import read_lazily, read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.exported_class import record_class
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.settings import differences, plain
from lightning_lm.training.averaged_weights import choose_weights, weights_notice
from lightning_lm.training.divergence import LOSS_WATCH_KEY, LossWatch
from lightning_lm.training.evaluation_checks import check_split
from lightning_lm.training.resume import data_position, prepare_resume
from lightning_lm.training.tuned_towers import forget_tuned_towers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Set while all of a Trainer's ranks call `from_run`, which may then divide the checksums among them.
_ranks_open_together = ContextVar("ranks_open_together", default=False)


class CheckpointHooks(L.LightningModule):
    """A part of `BaseModule`, which builds and trains the model."""

    RESUMABLE: ClassVar[frozenset[str]]
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    trust_remote_code: bool

    def __init__(self) -> None:
        super().__init__()
        self.revisions: dict[str, str] = {}
        self.commits: dict[str, str] = {}  # What each revision on the hub stands for in this run.
        self.loss_watch = LossWatch()
        self._resumed_watch: dict[str, Any] | None = None
        self._adopted: CheckpointRecord | None = None
        self.trained_on: dict[str, Any] = {}  # The fingerprint of the data behind loaded weights.
        self.inherited: list[str] = []  # Frozen weights that `init_from` has made other than the pretrained ones.
        self._as_built = True
        self._weights_are_chosen = False  # By `from_run`, for the checkpoint that is being loaded.
        self._data_without_trainer: BaseDataModule | None = None

    # What `BaseModule` provides.

    def _build(self) -> None:
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def require_not_diverged(self) -> None:
        raise NotImplementedError

    # What a workflow may provide.

    def architecture(self) -> dict[str, Any]:
        """Return what `build_model` needs to rebuild the model from a checkpoint, in plain values."""
        return {}

    def frozen_pretrained_names(self) -> list[str]:
        """Return the keys of `state_dict` that `build_model` loads again, and that checkpoints therefore leave out."""
        return []

    def weights_to_start_from(self, source: Self) -> dict[str, Any]:
        """Return this module's weights, given the module of the run that `init_from` names."""
        return source.state_dict()

    # Opening.

    @property
    def data(self) -> Any:
        """The Trainer's data module, if there is a Trainer."""
        return getattr(attached_trainer(self), "datamodule", self._data_without_trainer)

    @classmethod
    def from_run(cls, run: str | Path, ema: bool = True, trust_remote_code: bool = False, **changes: Any) -> Self:
        """Return the module of a run folder, checkpoint or part of a run's name: on the CPU, ready to evaluate.

        `changes` replace the run's arguments, as `pretrained=FOLDER` does for a model that has moved.
        """
        path = verified(find_checkpoint(run, ema), weights_content(ema), together=_ranks_open_together.get())
        checkpoint = read_lazily(path, weights_content(ema))
        module = cls._class_for(CheckpointRecord.read(checkpoint).module, path).from_arguments(
            {**checkpoint["hyper_parameters"], **changes, "trust_remote_code": trust_remote_code}
        )
        kept = {name: value for name, value in checkpoint["hyper_parameters"].items() if name not in changes}
        if not is_ours(type(module)) and (changed := differences("", kept, module.hparams)):
            raise UserError(f"{type(module).__name__} is not rebuilt as {path} records it: {'; '.join(changed)}.")
        notice = weights_notice(read_outline(path), ema, path)
        module._weights_are_chosen = True
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        require_sound_weights(module.trained_parameters(), str(path))
        rank_zero_only(print)(notice, file=sys.stderr)  # A command's standard output may be its samples.
        module._opened_from(path)
        return module.eval()

    def _opened_from(self, checkpoint: Path) -> None:
        """Read what a run keeps beside its checkpoints, once `from_run` has loaded the weights."""

    @classmethod
    def _class_for(cls, stored: str, path: Path) -> type[Self]:
        """Return this class for a checkpoint of itself or of a parent. A subclass's checkpoint needs that subclass."""
        if registry.is_or_extends(cls, stored):
            return cls
        kind = registry.required_class(stored, path)
        if not issubclass(kind, cls):
            raise UserError(f"{path} is of {kind.__name__}, which {cls.__name__} cannot open. Name a run of its own.")
        return kind

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Make the module for `from_run`. A workflow may take changes here that its constructor does not."""
        return rebuilt(cls, arguments)

    def adopt(self, checkpoint: dict[str, Any]) -> None:
        """Take the tokenizer and architecture from a checkpoint that is about to be loaded, and not from the data."""
        self._adopted = CheckpointRecord.read(checkpoint)
        self.commits.update(recorded_commits(checkpoint))
        self.trained_on = self._adopted.data
        self.tokenizer = tokenizers.tokenizer_from_files(self._adopted.tokenizer, self.trust_remote_code)

    def commits_to_keep(self, ckpt_path: str | os.PathLike[str] | None) -> dict[str, str]:
        """Return the run's commits, with those of the checkpoint that the Trainer was given. New ones are added."""
        if ckpt_path is not None and Path(ckpt_path).exists():  # It may have been pruned since it was loaded.
            self.commits.update(recorded_commits(read_outline(Path(ckpt_path))))
        return self.commits

    def moved_models(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments for `from_run` that name where this run has the checkpoint's pretrained model."""
        return same_models_elsewhere(checkpoint, self.hparams, self.revisions)

    def _start_from(self, run: str) -> None:
        path = find_checkpoint(run)
        moved = self.moved_models(read_outline(path))
        outside = _ranks_open_together.set(attached_trainer(self) is not None)
        try:
            source = type(self).from_run(path, trust_remote_code=self.trust_remote_code, **moved)
        finally:
            _ranks_open_together.reset(outside)
        weights, self.trained_on = self.weights_to_start_from(source), source.trained_on
        current = self.state_dict()
        if changed := saved_format.shape_differences(weights, current):
            raise UserError(f"init_from={run!r} has another model: {changed[0]}. Give this run the same shape.")
        self.inherited = [name for name in self.frozen_pretrained_names() if not weights[name].equal(current[name])]
        self.load_state_dict(weights)
        # Another split would validate on the source's training rows.
        if attached_trainer(self) is not None and self.trainer.state.fn == "fit":
            check_split(self.trained_on, self.data, "fit")

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._as_built = False
        if getattr(getattr(self, "model", None), "is_quantized", False):
            # A quantized layer lists its scales, which are frozen, and will not take them back.
            scales = self.state_dict().keys() - dict(self.named_parameters(remove_duplicate=False)).keys()
            scales -= dict(self.named_buffers()).keys()
            state_dict = {name: value for name, value in state_dict.items() if name not in scales}
        return super().load_state_dict(state_dict, *args, **kwargs)

    # Saving and loading.

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def omitted_weights(self) -> list[str]:
        """Return the names of the weights that a checkpoint leaves out."""
        return [name for name in self.frozen_pretrained_names() if name not in self.inherited]

    def export(self, folder: str | Path) -> None:
        """Write the model as safetensors with its tokenizer, in the Hugging Face layout, to a new or empty folder."""
        with self.exporting(folder) as target:
            save_model(self.model, target)
            self.tokenizer.save_pretrained(target)

    @contextmanager
    def exporting(self, folder: str | Path) -> Iterator[Path]:
        """Yield the folder to write an export to. It gets its name once it is whole, and records a user's class."""
        self.require_exportable()
        with folder_written_aside(Path(folder)) as target:
            yield target
            record_class(target, type(self), self.hparams)

    def require_exportable(self) -> None:
        require_unsharded(self, "be exported")
        require_sound_weights(self.trained_parameters(), f"this {type(self).__name__}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.require_not_diverged()
        checkpoint[LOSS_WATCH_KEY] = self.loss_watch.state_dict()
        omitted = self.omitted_weights()
        for name in omitted:
            del checkpoint["state_dict"][name]
        ours = isinstance(self.data, BaseDataModule)
        CheckpointRecord(
            module=registry.class_path(type(self)),
            architecture=self.architecture(),
            tokenizer=tokenizers.tokenizer_to_files(self.tokenizer),
            tokenizer_fingerprint=tokenizers.tokenizer_fingerprint(self.tokenizer),
            revisions=self.revisions,
            commits=self.commits,
            omitted=omitted,
            data=self.data.fingerprint() if ours else {},
            position=data_position(self.trainer, self.data) if ours else {},
        ).write(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "model"):
            self.adopt(checkpoint)
            with keeping_commits(self.commits):
                self._build()
        forget_tuned_towers(checkpoint, self)
        record = CheckpointRecord.read(checkpoint)
        self.commits.update(recorded_commits(checkpoint))
        current, omitted = self.state_dict(), set(record.omitted)
        self.inherited = [name for name in self.frozen_pretrained_names() if name not in omitted]
        checkpoint["state_dict"].update({name: current[name] for name in record.omitted if name in current})
        resuming = attached_trainer(self) is not None and self.trainer.state.fn == "fit"
        if changed := self.changes_since(checkpoint, resuming) or saved_format.shape_differences(
            checkpoint["state_dict"], current
        ):
            raise UserError(
                f"The checkpoint belongs to another {'run' if resuming else 'model'}: {'; '.join(changed)}. "
                "Undo the change, or start a new run (init_from takes over the weights)."
            )
        self.trained_on = record.data
        self.revisions = {**renamed_revisions(checkpoint, self.hparams), **self.revisions}
        if not self._weights_are_chosen:
            choose_weights(attached_trainer(self), checkpoint)
        self._weights_are_chosen = False
        if attached_trainer(self) is not None:
            if resuming:
                self._resumed_watch = checkpoint.get(LOSS_WATCH_KEY)
                prepare_resume(self.trainer, self.data, self.configure_optimizers().state_dict(), checkpoint)
            else:
                check_split(record.data, self.data, plain(self.trainer.state.fn))

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        """What differs from a checkpoint and must not: for its weights to mean the same, or for its run to go on."""
        record = CheckpointRecord.read(checkpoint)
        changed = changed_models(checkpoint, self.hparams, self.revisions, resuming)
        if resuming:
            fingerprint = self.data.fingerprint() if record.data and self.data else {}
            changed += changed_settings(checkpoint, self.hparams, self.RESUMABLE, fingerprint)
        elif attached_trainer(self) is not None:
            # Nothing says which of a user's arguments decide a figure, so all do but those that may change.
            added = added_arguments(type(self), checkpoint["hyper_parameters"])
            changed += differences(
                "model.", {name: added[name] for name in added.keys() - self.RESUMABLE}, self.hparams
            )
        if not registry.is_or_extends(type(self), record.module):
            changed.insert(0, f"it is of {record.module.rpartition('.')[2]}, and not of {type(self).__name__}")
        if not changed and record.tokenizer_fingerprint != tokenizers.tokenizer_fingerprint(self.tokenizer):
            changed.append("the tokenizer differs")
        return changed
