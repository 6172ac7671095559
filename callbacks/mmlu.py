"""MMLU during training, for any module that holds a Hugging Face causal or encoder-decoder model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch

from lightning_lm.callbacks.host import evaluation_weights, find_tokenizer, language_model, starting_model
from lightning_lm.console import say
from lightning_lm.errors import UserError, require_at_least, require_known_format
from lightning_lm.evaluation.mmlu.exam import Chat, Exam, LongPrompts, Protocol
from lightning_lm.evaluation.mmlu.questions import HUB_SOURCE, Split
from lightning_lm.models.causality import require_causal
from lightning_lm.models.modes import evaluating, in_float32
from lightning_lm.runs.checkpoints.choice import Monitor
from lightning_lm.training.metrics_log import log_at_once, log_table
from lightning_lm.training.progress import ends_step

STATE_FORMAT_VERSION = 1


class MMLU(L.Callback):
    """Logs `mmlu/accuracy`, each category and subject, calibration error, and the change from the starting model.

    It also runs at the end of `fit` unless it just has, and in `validate` and `test`.

    Args:
        data: The original folder of CSV files, or `hf:cais/mmlu`.
        subjects: By default all.
        sample_size: A fixed, seeded sample of this many questions.
        split: Which questions. Only "val" may be monitored, so that "test" stays a test.
        shots: How many solved examples come before a question.
        chat_format: Wrap each prompt as a user's turn, in the tokenizer's "template" or in role "markers".
        long_prompts: What a prompt loses if it does not fit. lm-evaluation-harness does "cut_left".
        max_length: The most tokens of a prompt. By default the model's own limit.
        before_training: Also measure the starting model.
        every_n_steps: Measure at every multiple of this many optimizer steps, and not at each validation.
        float32: Measure in float32 whatever the training precision, which is slow on a GPU.
        model_attr: The module's attribute that holds the model: a Hugging Face one, or any that returns logits.
        tokenizer: A tokenizer or its name, if neither the module nor the data module has one as `tokenizer`.
        seed: Chooses the sample.
    """

    def __init__(
        self,
        data: str | Path = HUB_SOURCE,
        subjects: list[str] | None = None,
        sample_size: int | None = None,
        split: Split = "test",
        shots: int = 5,
        chat_format: Chat = "none",
        long_prompts: LongPrompts = "drop_examples",
        max_length: int | None = None,
        before_training: bool = True,
        every_n_steps: int | None = None,
        float32: bool = False,
        model_attr: str = "model",
        tokenizer: Any = None,
        seed: int = 0,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps)
        self.protocol = Protocol(data, subjects, sample_size, split, shots, chat_format, long_prompts, max_length, seed)
        self.before_training = before_training
        self.every_n_steps = every_n_steps
        self.float32 = float32
        self.model_attr = model_attr
        self.tokenizer = tokenizer
        self._exam: Exam | None = None
        self._prepared = False
        self._before: dict[str, Any] = {}  # The exam's fingerprint, and what the starting model had right.
        self._latest: tuple[int, dict[str, float]] = -1, {}  # A step of this fit, and its metrics.
        self._fitted: L.LightningModule | None = None

    @property
    def exam(self) -> Exam:
        self._exam = self._exam or Exam(self.protocol)
        return self._exam

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "predict":
            _ = self.exam  # A mistake in the questions is reported before the model is loaded.
        if stage == "fit":
            self._refuse_choice_by_test_split(_monitored_by_callbacks(trainer))
        self._prepared, self._latest = False, (-1, {})
        if stage == "fit" or pl_module is not self._fitted:
            self._before, self._fitted = {}, pl_module if stage == "fit" else None

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_FORMAT_VERSION, "before": self._before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("The checkpoint's MMLU state", state_dict["format_version"], STATE_FORMAT_VERSION)
        self._before = state_dict["before"]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._refuse_choice_by_test_split(config.monitor for config in trainer.lr_scheduler_configs)
        self._prepare(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Not at the start of training, when a later callback may have yet to open the run's folder.
        if self.before_training and trainer.global_step == batch_idx == 0:
            with starting_model(pl_module):
                loglikelihoods = self._loglikelihoods(trainer)
            correct = torch.from_numpy(self.exam.correct(loglikelihoods))
            self._before = {"exam": self.exam.fingerprint, "correct": correct}
            log_table(trainer, "mmlu_before", self.exam.rows(loglikelihoods), large=True)
            log_at_once(trainer, self._metrics(trainer, loglikelihoods))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *arguments: Any) -> None:
        stepped = ends_step(trainer, arguments[-1])
        if self.every_n_steps and stepped and trainer.global_step % self.every_n_steps == 0:
            self._measure_outside_validation(trainer)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        fitting = trainer.state.fn == "fit"
        if not trainer.sanity_checking and not (fitting and self.every_n_steps):
            step, metrics = self._latest
            if not fitting or step != trainer.global_step:
                metrics = self._metrics(trainer, self._loglikelihoods(trainer))
            # Every rank has the same values; Lightning warns unless they are reduced.
            pl_module.log_dict(metrics, sync_dist=True, reduce_fx="max")

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._measure_outside_validation(trainer)

    def _refuse_choice_by_test_split(self, monitored: Iterable[str | None]) -> None:
        for name in monitored:
            if self.protocol.split == "test" and name and name.startswith("mmlu/"):
                raise UserError(
                    f"monitor={name!r} would choose weights by MMLU's test questions, which then are no longer a test. "
                    "Give MMLU split='val', and measure the chosen checkpoint with `lightning-lm mmlu RUN`."
                )

    def _measure_outside_validation(self, trainer: L.Trainer) -> None:
        if self._latest[0] != trainer.global_step:
            with evaluation_weights(trainer):
                log_at_once(trainer, self._metrics(trainer, self._loglikelihoods(trainer)))

    def _prepare(self, trainer: L.Trainer) -> Any:
        model: Any = language_model(trainer.lightning_module, self.model_attr)
        if not self._prepared:
            if (tokenizer := find_tokenizer(trainer, self.tokenizer)) is None:
                raise UserError("MMLU needs a tokenizer, and the module has none as `tokenizer`. Give it one.")
            if not model.config.is_encoder_decoder:
                require_causal(model)
            self.exam.prepare(model, tokenizer)
            say(*self.exam.notes)
            self._prepared = True
        return model

    def _loglikelihoods(self, trainer: L.Trainer) -> np.ndarray:
        model = self._prepare(trainer)
        with evaluating(model), in_float32(model) if self.float32 else trainer.precision_plugin.forward_context():
            return self.exam.loglikelihoods(model)

    def _metrics(self, trainer: L.Trainer, loglikelihoods: np.ndarray) -> dict[str, float]:
        comparable = self._before.get("exam") == self.exam.fingerprint
        metrics = self.exam.metrics(loglikelihoods, self._before["correct"].cpu().numpy() if comparable else None)
        log_table(trainer, "mmlu", self.exam.rows(loglikelihoods), large=True)
        self._latest = trainer.global_step, metrics
        return metrics


def _monitored_by_callbacks(trainer: L.Trainer) -> Iterator[str]:
    """Lightning's savers and its early stopping name their metric as `monitor`, and ours hold a `Monitor`."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(name := getattr(callback, "monitor", None), str):
            yield name
        yield from (value.name for value in vars(callback).values() if isinstance(value, Monitor))
