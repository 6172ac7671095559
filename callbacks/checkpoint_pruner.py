"""Deletes the checkpoints that a run no longer needs, whichever callback saved them."""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm.callbacks.checkpointer import Checkpointer
from lightning_lm.console import say
from lightning_lm.errors import UserError
from lightning_lm.files import finished_name
from lightning_lm.lightning_internals import last_saved_step
from lightning_lm.runs.checkpoints.choice import Mode, Monitor
from lightning_lm.runs.checkpoints.files import checking_for_rank_zero
from lightning_lm.runs.checkpoints.inventory import KEEPING_RULES, Inventory, StoredCheckpoint
from lightning_lm.runs.checkpoints.origin import STAMP_KEY, Stamp, is_numbered, is_savers_name
from lightning_lm.runs.checkpoints.pruning import IsIntact, Policy, delete, linked_to, strip
from lightning_lm.runs.checkpoints.pruning_by_run import runs_in
from lightning_lm.settings import plain
from lightning_lm.training.divergence_signs import not_finite
from lightning_lm.training.progress import validates_during_fit
from lightning_lm.training.run_end import has_finished


class CheckpointPruner(L.Callback):
    """A callback that keeps the last n checkpoints, the best k and the milestones, and deletes the others.

    It works beside a `Checkpointer` or a `ModelCheckpoint`.
    It deletes only what its own run's savers wrote: never another run's checkpoint, a copy, or one saved by hand.
    It also keeps what `best_checkpoint` would name, what a `ModelCheckpoint` tracks, what a link leads to, and
    anything damaged. Nothing is deleted until those that count as kept have passed their checksums.

    Args:
        keep_last: How many of the newest steps to keep.
        keep_best: How many of the best by `monitor` to keep as well.
        monitor: A validation metric. A checkpoint has a score only if its own step was validated.
        mode: Whether a lower or a higher `monitor` is better.
        keep_every_n_steps: Also keep the checkpoints at multiples of this many optimizer steps.
        milestones: Also keep the checkpoints at these optimizer steps.
        strip_finished: When the run has finished, take the optimizer's state out of the kept checkpoints. The run
            can then be evaluated, exported and started from, but not resumed.
        dirpath: The folder to prune. By default that of each of the Trainer's checkpoint callbacks.
    """

    def __init__(
        self,
        keep_last: int = 2,
        keep_best: int = 0,
        monitor: str | None = None,
        mode: Mode = "min",
        keep_every_n_steps: int | None = None,
        milestones: Sequence[int] = (),
        strip_finished: bool = False,
        dirpath: str | Path | None = None,
    ) -> None:
        self.policy = Policy(
            keep_last, keep_best, monitor, mode, keep_every_n_steps, frozenset(milestones), keep_damaged=True
        )
        self.strip_finished = strip_finished
        self.dirpath = dirpath
        self._monitor = Monitor(monitor, mode) if monitor else None
        # A save at the end of a batch precedes that step's validation, and a weights-only save takes no stamp.
        self._measured: dict[int, float] = {}
        self._inventory = Inventory()
        self._saved = False
        self._marks: list[int] = []
        self._run: str | None = None
        self._inherited: list[tuple[str, int]] = []
        self._branched_at: Path | None = None
        self._stamping: L.Trainer | None = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.global_step == 0:
            self._measured, self._run, self._inherited, self._branched_at = {}, None, [], None
        if self._stamping is not trainer:
            # No hook of a callback sees a weights-only save, nor the name of any.
            self._stamping, strategy = trainer, trainer.strategy
            strategy.save_checkpoint = partial(self._save_stamped, trainer, strategy.save_checkpoint)  # type: ignore[method-assign]

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved, self._marks = False, _save_marks(trainer)
        if not self._folders(trainer):
            say("Warning: CheckpointPruner has nothing to prune. Add a checkpoint callback, or give it a dirpath.")

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._identify(trainer)
        if self._monitor and not validates_during_fit(trainer):
            raise UserError(f"monitor={self._monitor.name!r} needs a validation, and this run has none. Unset it.")

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._monitor is None or trainer.sanity_checking or trainer.state.fn != "fit":
            return
        if (value := self._monitor.observe(trainer)) is not None:
            self._measured[trainer.global_step] = value

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = True
        if self._monitor:
            # A run means its best by the first metric stamped. That must stay the Checkpointer's, whose hook is later.
            for saver in _checkpointers(trainer):
                saver.on_save_checkpoint(trainer, pl_module, checkpoint)
            self._monitor.stamp(checkpoint)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # By now the validation of the last save's step is over.
        self._prune_after_save(trainer)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._identify(trainer)
        self._prune_after_save(trainer)
        if self.strip_finished:
            with checking_for_rank_zero() as verify:
                if _acts(trainer) and has_finished(trainer):
                    self._strip(trainer, partial(self._inventory.is_intact, verify_sharded=verify))
        trainer.strategy.barrier()  # No rank goes on to load a checkpoint that is about to change.

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor.name, "measured": dict(self._measured)} if self._monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._monitor and self._monitor.name == state_dict["monitor"]:
            self._measured = dict(state_dict["measured"])

    def _identify(self, trainer: L.Trainer) -> None:
        """Take over the run that is resumed, unless this is a branch from the middle of it. Otherwise begin one."""
        if self._run or not trainer.is_global_zero:
            return
        self._run = secrets.token_hex(6)
        if trainer.ckpt_path is None or not Path(trainer.ckpt_path).exists():
            return
        resumed = Path(trainer.ckpt_path).resolve()
        found = self._inventory.at(resumed)
        folders = filter(Path.is_dir, self._folders(trainer))
        runs = [run for folder in folders for run in runs_in(self._inventory.of(folder))]
        own = [run for run in runs if found and (found in run.complete or (run.id and run.id == found.origin.run))]
        saved = [each for run in own for each in run.complete]
        later = [each for each in saved if each.step > trainer.global_step and each.resumable]
        if own and not any(map(self._inventory.is_intact, later)):
            self._run = own[0].id or self._run
            self._inherited = [(each.path.name, each.step) for each in saved if each.origin.run is None]
        else:
            self._branched_at = resumed

    def _save_stamped(
        self, trainer: L.Trainer, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        if self._run:
            name = Path(filepath).name
            # A resumed ModelCheckpoint may save the checkpoint of another run again, which does not make it ours.
            is_ours = _is_by_saver(trainer, name) and Path(filepath).resolve() != self._branched_at
            rules = {rule: getattr(self.policy, rule) for rule in KEEPING_RULES}
            checkpoint[STAMP_KEY] = Stamp(
                run=self._run,
                saved_as=name if is_ours else None,
                keeps=plain(rules | {"milestones": sorted(self.policy.milestones)}),
                measured=list(self._measured.items()),
                inherited=self._inherited,
            ).text()
        save(checkpoint, filepath, **options)

    def _prune_after_save(self, trainer: L.Trainer) -> None:
        marks = _save_marks(trainer)
        due = self._saved or marks != self._marks
        self._saved, self._marks = False, marks
        if due:
            with checking_for_rank_zero() as verify:
                if _acts(trainer):
                    self._prune(trainer, partial(self._inventory.is_intact, verify_sharded=verify))

    def _prune(self, trainer: L.Trainer, is_intact: IsIntact) -> None:
        for folder in filter(Path.is_dir, self._folders(trainer)):
            pinned = linked_to(folder.iterdir()) | _tracked_by_stock_savers(trainer)
            own = self._reached(folder, trainer)
            verdicts = self.policy.decide(own, is_intact, time.time(), pinned, self._measured)
            for checkpoint in (verdict.checkpoint for verdict in verdicts if not verdict.keep):
                try:
                    delete(checkpoint)
                except OSError as error:  # Not worth the run.
                    say(f"Warning: {checkpoint.path} could not be deleted: {error}.")

    def _strip(self, trainer: L.Trainer, is_intact: IsIntact) -> None:
        for folder in filter(Path.is_dir, self._folders(trainer)):
            # The newest comes last, so that a run which is killed here can be resumed, and finishes the job.
            for checkpoint in sorted(self._reached(folder, trainer), key=lambda checkpoint: checkpoint.step):
                # Rewriting a corrupt one would give its wrong bytes a right checksum.
                if not (checkpoint.complete and is_intact(checkpoint)):
                    continue
                if not checkpoint.plain:
                    say(f"Warning: {checkpoint.path} is not stripped: it cannot be read with weights_only=True.")
                    continue
                try:
                    strip(checkpoint)
                except (OSError, RuntimeError) as error:
                    say(f"Warning: {checkpoint.path} could not be stripped, and still loads: {error}.")

    def _reached(self, folder: Path, trainer: L.Trainer) -> list[StoredCheckpoint]:
        """Return the run's own checkpoints up to this step. Later ones are of an attempt that was given up."""
        runs = runs_in(self._inventory.of(folder))
        own = [each for run in runs if run.id and run.id == self._run for each in run.complete + run.incomplete]
        under_way = {saver.path_being_saved.name for saver in _checkpointers(trainer) if saver.path_being_saved}
        settled = [each for each in own if finished_name(each.path.name) not in under_way]
        return [each for each in settled if each.step <= trainer.global_step]

    def _folders(self, trainer: L.Trainer) -> list[Path]:
        of_savers = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        names = [str(name) for name in ([self.dirpath] if self.dirpath else of_savers) if name]
        for name in names:
            if "://" in name:
                raise UserError(f"dirpath={name!r}: expected a local folder. Save to one, or drop CheckpointPruner.")
        return sorted({Path(name).expanduser().resolve() for name in names})


def _acts(trainer: L.Trainer) -> bool:
    if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return False
    # The newest checkpoints of a run that has diverged are worthless, and must not displace the good ones.
    losses = {name: float(value) for name, value in trainer.callback_metrics.items() if "loss" in name}
    return not not_finite(losses)


def _is_by_saver(trainer: L.Trainer, name: str) -> bool:
    """Return whether a checkpoint that is being saved under this name is one of a series, and not made by hand."""
    stock = _stock_savers(trainer)
    if not stock and not _checkpointers(trainer):
        return is_numbered(name)  # The user's own saver.
    # A ModelCheckpoint notes a path before it saves there.
    paths = [path for saver in stock for path in (saver.best_model_path, saver.last_model_path, *saver.best_k_models)]
    return is_savers_name(name, trainer.global_step, ()) or name in {Path(path).name for path in paths}


def _checkpointers(trainer: L.Trainer) -> list[Checkpointer]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, Checkpointer)]


def _stock_savers(trainer: L.Trainer) -> list[ModelCheckpoint]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]


def _save_marks(trainer: L.Trainer) -> list[int]:
    """Return numbers that change with a weights-only save, which calls no hook, and as a background save ends."""
    finished = [saver.finished_saves for saver in _checkpointers(trainer)]
    return finished + [last_saved_step(saver) for saver in _stock_savers(trainer)]


def _tracked_by_stock_savers(trainer: L.Trainer) -> dict[Path, str]:
    paths = []
    for saver in _stock_savers(trainer):
        # With save_top_k=-1 it lists every checkpoint, and leaves the choice to this callback.
        paths += [saver.best_model_path, saver.last_model_path, *(saver.best_k_models if saver.save_top_k > 0 else ())]
    return {Path(path).resolve(): "tracked by a ModelCheckpoint" for path in paths if path}
