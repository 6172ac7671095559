"""Keeps a run's folder: its settings, metrics, tables, summary and page."""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import WandbLogger
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_lm import __version__
from lightning_lm.arguments import constructor_arguments
from lightning_lm.callbacks.checkpointer import Checkpointer
from lightning_lm.capabilities import Reports
from lightning_lm.console import say
from lightning_lm.console_capture import uncaptured
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.data.listed import is_filler
from lightning_lm.errors import UserError
from lightning_lm.files import naming_full_disk, sync
from lightning_lm.lightning_internals import validate_now
from lightning_lm.models.finite import DivergedError
from lightning_lm.models.sharding import local, reshard
from lightning_lm.ranks import gathered
from lightning_lm.runs.checkpoints.choice import best_score
from lightning_lm.runs.checkpoints.inventory import Inventory
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lock import RunLock
from lightning_lm.runs.lookup import run_of_checkpoint
from lightning_lm.runs.migrations import first_release, held_out_entries, without_outdated
from lightning_lm.runs.ownership import require_own_run_folder
from lightning_lm.runs.registry import class_path
from lightning_lm.settings import plain
from lightning_lm.training import environment
from lightning_lm.training.divergence import require_sound_module
from lightning_lm.training.divergence_signs import not_finite
from lightning_lm.training.metrics_log import MetricsLog, final_values, log_table
from lightning_lm.training.module import BaseModule
from lightning_lm.training.progress import validates_during_fit
from lightning_lm.training.run_end import has_finished, is_at_end, stopped_early

# Settings that no step of training depends on. The content of `train` and `val` is checked by the module.
_ARGUMENT = re.compile(r"(model|data)\.\w+")
_COMMAND_LINE_DEFAULTS = {"seed_everything": 0, "checkpoints.mode": "min", "trainer.enable_model_summary": False}
_BESIDE_TRAINING = re.compile(
    r"data\.(train|val|test|predict|eval_batch_size|num_workers)$|trainer\.(max_time$|enable_)"
)


class RunRecorder(L.Callback):
    """A callback that makes the Trainer's `default_root_dir` a run folder, and ends `fit` with a validation.

    A folder that holds a run is refused, unless the Trainer resumes from one of its checkpoints. So is one in which
    the run would replace a file of the user's.

    Args:
        resume: Also let a run that was stopped before its first checkpoint start again in its folder.
        config: What to write as `config.yaml`. By default the modules' hyper-parameters.
        quiet: Do not print the finding and the page's path after each stage. `announce` prints the latest.
    """

    def __init__(self, resume: bool = False, config: dict[str, Any] | None = None, quiet: bool = False) -> None:
        self.quiet = quiet
        self._announcement: list[str] = []
        self.resume = resume
        self.config = config
        self._log: MetricsLog | None = None
        self._opened = self._trained = False
        self._lock: RunLock | None = None
        self._finished = True
        self._best: dict[str, float] = {}
        self._not_finite: list[str] = []
        # What a checkpoint keeps of its run: the id, the settings in force, and their changes so far.
        self._identity: dict[str, Any] = {}
        self._resumed: dict[str, Any] = {}
        self._validated_step: int | None = None
        self._started = 0.0
        self._predictions: list[dict[str, Any]] = []

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = RunFolder(trainer.default_root_dir)
        self._refuse_others_folder(trainer, pl_module)
        self._resumed, self._trained = {}, False
        if self._log not in trainer.loggers:
            self._finished, self._best, self._not_finite = True, {}, []
            self._log, self._opened = MetricsLog(self.folder, trainer), False
            trainer.loggers = [self._log, *trainer.loggers]
        self._started = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return self._identity

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # A resumed run never logs these rows again, so they must outlast a power cut if the checkpoint does.
        if trainer.is_global_zero and self._opened:
            sync(self.folder.metrics_file)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._resumed = checkpoint["callbacks"].get(self.state_key, {})
        if is_at_end(trainer, checkpoint):  # Here, before any other callback has begun to rewrite the run's files.
            self._refuse_unused_settings(trainer, checkpoint["global_step"])
        elif self._resumed and stopped_early(trainer, checkpoint) and not self._training_changes(trainer):
            trainer.should_stop = True

    # The folder is opened once the checkpoint is restored and the checks of the data and the model have passed.

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._trained = True
        self._open(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._open(trainer)
            self._validated_step = trainer.global_step

    def on_test_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._open(trainer)

    on_predict_start = on_test_start

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._trained:  # A time limit that is used up, too, leaves no step to take.
            self._refuse_unused_settings(trainer, trainer.global_step)
        self._open(trainer)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, DivergedError) and self._opened and trainer.is_global_zero:
            self.folder.update_record(finished=False)  # It may be the test that follows a finished fit.
        self._unlock()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        require_sound_module(trainer)
        if self._validated_step != trainer.global_step and validates_during_fit(trainer):
            validate_now(trainer)

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if isinstance(outputs, list) and all(isinstance(row, dict) for row in outputs):
            rows = [] if is_filler(batch) else apply_to_collection(outputs, (Tensor, np.ndarray, np.generic), plain)
            self._predictions += [row for own in gathered(rows) for row in own]
        elif isinstance(pl_module, BaseModule):
            raise UserError(f"predict_step gave a {type(outputs).__name__}: expected a list with a dict for each row.")

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        log_table(trainer, "predictions", self._predictions, large=True)
        if self._predictions:
            say(f"Wrote {len(self._predictions):,} rows to {self.folder.path / 'tables' / 'predictions.jsonl'}")
        else:
            say("No predictions are written, since predict_step gave no list of dicts.")
        self._predictions = []

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        reshard(pl_module)
        if self._opened and self._log and trainer.is_global_zero:
            self._close(trainer, self._log, plain(stage))
        self._unlock()

    def announce(self) -> None:
        say(*self._announcement)

    def _close(self, trainer: L.Trainer, log: MetricsLog, stage: str) -> None:
        from lightning_lm.report import write_report

        earlier, performance = self._earlier_performance(), self._performance(trainer, stage)
        entries: dict[str, Any] = {}
        if stage == "fit":
            self._finished, entries["step"] = has_finished(trainer), trainer.global_step
            savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, Checkpointer)]
            self._best = next((best_score(str(saver.dirpath)) for saver in savers if saver.monitors), {})
            if not self._trained:
                performance |= earlier
        elif stage == "test":
            data = getattr(trainer, "datamodule", None)
            entries["test_data"] = data.content_hash("test") if isinstance(data, BaseDataModule) else None
        self._not_finite = (
            [] if isinstance(trainer.lightning_module, BaseModule) else not_finite(final_values(log.rows))
        )
        rows = without_outdated(log.rows, self.folder.record())
        self.folder.write_summary(earlier | final_values(rows) | self._best | performance)
        done = self.folder.record().get("stages_done", [])
        if not self._not_finite and (stage != "fit" or self._finished):
            done.append(stage)
        self.folder.update_record(
            finished=self._finished and not self._not_finite,
            not_finite=self._not_finite,
            stages_done=list(dict.fromkeys(done)),
            **entries,
        )
        if stage != "predict":
            module = trainer.lightning_module
            sections = module.report_sections if isinstance(module, Reports) else ()
            report = write_report([self.folder], sections=sections)
            self._announcement = ["", report.finding, *self._caveats(trainer), f"Report: {report.path}"]
            if not self.quiet:
                self.announce()

    def _caveats(self, trainer: L.Trainer) -> Iterator[str]:
        step = trainer.global_step
        if not self._finished:
            yield f"The run stopped at step {step}, before its end. To go on, resume it, with a longer max_time if set."
        if self._best.get("best/step", step) != step and (trainer.state.fn == "fit" or not trainer.ckpt_path):
            yield (
                f"These numbers are of the last weights, at step {step}. The run's name means its best checkpoint, at "
                f"step {self._best['best/step']}: to measure that, validate or test with --ckpt_path {self.folder.path}"
            )

    def _refuse_others_folder(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        problem = None
        if trainer.is_global_zero:
            try:
                require_own_run_folder(self.folder.path)
                self.folder.require_run_of(type(module))
            except UserError as error:
                problem = str(error)
        if problem := trainer.strategy.broadcast(problem):
            raise UserError(problem)

    def _open(self, trainer: L.Trainer) -> None:
        if self._lock is None:
            self._lock = RunLock(self.folder.path)
            if not trainer.strategy.broadcast(trainer.is_global_zero and self._lock.acquire()):
                raise UserError(f"Another job is writing to {self.folder.path}. End it first, or name another folder.")
        if self._opened:
            return
        origin = run_of_checkpoint(trainer.ckpt_path) if trainer.ckpt_path and trainer.state.fn == "fit" else None
        # By its id, a run knows its checkpoints wherever they are kept.
        if self._resumed and self._resumed["id"] == self.folder.record_so_far().get("id"):
            origin = self.folder
        continues = origin is not None and origin.path.resolve() == self.folder.path.resolve()
        occupied = trainer.is_global_zero and self.folder.holds_run() and not (continues or self._restarts(trainer))
        if trainer.strategy.broadcast(occupied):
            raise self.folder.occupied()
        self._opened = True
        if not (self._log and trainer.is_global_zero):
            return
        module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
        in_wandb = (logger.version for logger in trainer.loggers if isinstance(logger, WandbLogger) and not continues)
        reported = list(getattr(module, "reported_parameters", module.parameters)())
        changes = self._resumed.get("changes", []) + self._changes(trainer)
        self._identity = {
            "id": next(in_wandb, self.folder.id()),
            "settings": self._settings(trainer),
            "changes": changes,
        }
        earlier = origin.record() if origin else {}
        self.folder.update_record(
            **held_out_entries(earlier, _left_out(trainer), trainer.global_step if self._trained else None),
            id=self._identity["id"],
            changes=changes,
            module=class_path(type(module)),
            has_own_sections=isinstance(module, Reports),
            stage=plain(trainer.state.fn),
            finished=False,
            not_finite=[],
            stages_done=[],
            parameters={
                "total": sum(p.numel() for p in reported),
                "trainable": sum(p.numel() for p in reported if p.requires_grad),
            },
            began_with=first_release(earlier) or __version__,
            packages=environment.package_versions(),
            hardware=environment.hardware(trainer),
            data=data.fingerprint() if isinstance(data, BaseDataModule) else {},
            models=getattr(module, "revisions", {}),
            commits=module.commits if isinstance(module, BaseModule) else {},
        )
        self.folder.write_config(self.config or _config_of(trainer))
        # What was logged after the checkpoint is about to be logged again.
        self._log.start_with([row for row in origin.metrics() if row["step"] <= trainer.global_step] if origin else [])
        if isinstance(data, BaseDataModule):
            with naming_full_disk(self.folder.path):
                data.save_with_run(self.folder.path)

    def _unlock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def _restarts(self, trainer: L.Trainer) -> bool:
        """Return whether the folder holds only an attempt that left nothing to resume from."""
        if (
            not self.resume
            or trainer.state.fn != "fit"
            or trainer.ckpt_path
            or self.folder.record_so_far().get("finished")
        ):
            return False
        of_savers = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        folders = filter(Path.is_dir, {self.folder.checkpoints, *(Path(name) for name in of_savers if name)})
        inventory = Inventory()
        return not any(each.complete and inventory.is_intact(each) for path in folders for each in inventory.of(path))

    def _settings(self, trainer: L.Trainer) -> dict[str, Any]:
        """Return the settings by dotted key, without the loggers', which may hold credentials."""
        from lightning_lm.report.runs import flatten

        settings = flatten(self.config or _config_of(trainer))
        return json.loads(json.dumps({k: v for k, v in settings if not k.startswith("trainer.logger")}, default=str))

    def _changes(self, trainer: L.Trainer) -> list[dict[str, Any]]:
        if not self._resumed:
            return []
        was, now = self._resumed["settings"], self._settings(trainer)
        # A script records only a few of the Trainer's settings, and the command line all.
        defaults = {f"trainer.{name}": value for name, value in constructor_arguments(L.Trainer).items()}
        defaults |= _COMMAND_LINE_DEFAULTS
        # An argument that only one side has belongs to another release, and was not changed by the user.
        names = [name for name in was | now if (name in was and name in now) or not _ARGUMENT.fullmatch(name)]
        return [
            {"step": trainer.global_step, "setting": name, "was": was.get(name), "now": now.get(name)}
            for name in names
            if was.get(name, defaults.get(name)) != now.get(name, defaults.get(name))
        ]

    def _training_changes(self, trainer: L.Trainer) -> list[dict[str, Any]]:
        return [change for change in self._changes(trainer) if not _BESIDE_TRAINING.match(change["setting"])]

    def _refuse_unused_settings(self, trainer: L.Trainer, step: int) -> None:
        if changes := self._training_changes(trainer):
            phrases = "; ".join("{setting} was {was!r} and is now {now!r}".format(**change) for change in changes)
            raise UserError(
                f"The run takes no step after step {step}, so these settings would be recorded and never used: "
                f"{phrases}. Undo the change, make the run longer, or start a new run."
            )

    def _earlier_performance(self) -> dict[str, float]:
        return {name: value for name, value in self.folder.summary().items() if name.startswith("perf/")}

    def _performance(self, trainer: L.Trainer, stage: str) -> dict[str, float]:
        parameters = list(trainer.lightning_module.parameters())
        values = {
            f"perf/{plain(stage)}_seconds": time.perf_counter() - self._started,
            "perf/parameter_share": sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters),
        }
        if trainer.strategy.root_device.type == "cuda":
            values["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated(trainer.strategy.root_device) / 1e9
        elif sys.platform != "win32":
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            values["perf/peak_memory_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
        return values


def _left_out(trainer: L.Trainer) -> dict[str, int]:
    """Return, for each split, how many held-out rows were left out because they overlap the training set."""
    data = getattr(trainer, "datamodule", None)
    return plain(data.left_out) if isinstance(data, BaseDataModule) else {}


def _config_of(trainer: L.Trainer) -> dict[str, Any]:
    names = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "precision")
    config: dict[str, Any] = {"trainer": {name: getattr(trainer, name) for name in names}}
    for key, part in (("model", trainer.lightning_module), ("data", getattr(trainer, "datamodule", None))):
        if part is not None:
            arguments = {name: _plain_or_repr(value) for name, value in part.hparams.items()}
            config[key] = {"class_path": class_path(type(part)), "init_args": arguments}
    return config


@uncaptured()
def _plain_or_repr(value: Any) -> Any:
    try:
        return plain(value)
    except UserError:  # Someone else's module may keep any object among its hyper-parameters.
        return repr(value)
