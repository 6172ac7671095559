"""Keeps a run's folder: its settings, metrics, tables, summary and page."""

import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import WandbLogger

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.models.sharding import local, reshard
from lightning_lm.settings import plain
from lightning_lm.training import environment
from lightning_lm.training.metrics_log import MetricsLog, log_table
from lightning_lm.training.progress import validate_now, validates_during_fit
from lightning_lm.training.ranks import gathered
from lightning_lm.training.run_folder import RunFolder
from lightning_lm.training.run_lookup import run_of_checkpoint


class RunRecorder(L.Callback):
    """Makes the Trainer's `default_root_dir` a run folder, and ends `fit` with a validation.

    A folder that holds a run is refused, unless the Trainer resumes from one of its checkpoints.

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
        self._opened = False
        self._validated_step: int | None = None
        self._started = 0.0
        self._predictions: list[dict[str, Any]] = []

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = RunFolder(Path(trainer.default_root_dir))
        if self._log not in trainer.loggers:
            self._log, self._opened = MetricsLog(self.folder, trainer), False
            trainer.loggers = [self._log, *trainer.loggers]
        self._started = time.perf_counter()

    # The folder is opened once the checkpoint is restored and the checks of the data and the model have passed.

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._open(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._open(trainer)
            self._validated_step = trainer.global_step

    on_test_start = on_predict_start = on_fit_end = on_train_start

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._validated_step != trainer.global_step and validates_during_fit(trainer):
            validate_now(trainer)

    def on_predict_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any) -> None:
        if isinstance(outputs, list) and all(isinstance(row, dict) for row in outputs):
            self._predictions += [row for rows in gathered(outputs) for row in rows]

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        log_table(trainer, "predictions", self._predictions, large=True)
        say(f"Wrote {len(self._predictions):,} rows to {self.folder.path / 'tables' / 'predictions.jsonl'}")
        self._predictions = []

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        from lightning_lm.report import write_report

        reshard(pl_module)
        if not (self._opened and self._log and trainer.is_global_zero):
            return
        summary = self._log.final_values() | self._performance(trainer, stage)
        self.folder.write_summary({**self._earlier_performance(), **summary})
        done = [*self.folder.record().get("stages_done", []), plain(stage)]
        self.folder.update_record(finished=True, stages_done=list(dict.fromkeys(done)))
        if stage != "predict":
            report = write_report([self.folder], sections=getattr(pl_module, "report_sections", ()))
            self._announcement = ["", report.finding, f"Report: {report.path}"]
            if not self.quiet:
                self.announce()

    def announce(self) -> None:
        say(*self._announcement)

    def _open(self, trainer: L.Trainer, *_: Any) -> None:
        if self._opened:
            return
        origin = run_of_checkpoint(trainer.ckpt_path) if trainer.ckpt_path and trainer.state.fn == "fit" else None
        continues = origin is not None and origin.path.resolve() == self.folder.path.resolve()
        restarts = self.resume and not self.folder.record().get("finished")
        if trainer.strategy.broadcast(self.folder.holds_run() and not continues and not restarts):
            raise self.folder.occupied()
        self._opened = True
        if not (self._log and trainer.is_global_zero):
            return
        module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
        self.folder.update_record(
            id=next(
                (logger.version for logger in trainer.loggers if isinstance(logger, WandbLogger)), self.folder.id()
            ),
            module=_class_path(module),
            stage=plain(trainer.state.fn),
            finished=False,
            stages_done=[],
            parameters={
                "total": sum(p.numel() for p in module.parameters()),
                "trainable": sum(p.numel() for p in module.parameters() if p.requires_grad),
            },
            packages=environment.package_versions(),
            hardware=environment.hardware(trainer),
            data=data.fingerprint() if isinstance(data, BaseDataModule) else {},
            models=getattr(module, "revisions", {}),
        )
        self.folder.write_config(self.config or _config_of(trainer))
        # What was logged after the checkpoint is about to be logged again.
        self._log.start_with([row for row in origin.metrics() if row["step"] <= trainer.global_step] if origin else [])
        if isinstance(data, BaseDataModule):
            data.save_with_run(self.folder.path)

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
        return values


def _class_path(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def _config_of(trainer: L.Trainer) -> dict[str, Any]:
    names = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "precision")
    config: dict[str, Any] = {"trainer": {name: getattr(trainer, name) for name in names}}
    for key, part in (("model", trainer.lightning_module), ("data", getattr(trainer, "datamodule", None))):
        if part is not None:
            arguments = {name: _plain_or_repr(value) for name, value in part.hparams.items()}
            config[key] = {"class_path": _class_path(part), "init_args": arguments}
    return config


def _plain_or_repr(value: Any) -> Any:
    try:
        return plain(value)
    except UserError:  # Someone else's module may keep any object among its hyper-parameters.
        return repr(value)
