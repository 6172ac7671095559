"""MMLU during training, for any module that holds a Hugging Face causal or encoder-decoder model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lightning as L
import torch

from lightning_lm.callbacks.host import language_model, required_tokenizer
from lightning_lm.callbacks.scheduled import ScheduledEvaluation, monitored_metrics
from lightning_lm.console import say
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.evaluation.mmlu.exam import Chat, Exam, LongPrompts, Protocol
from lightning_lm.evaluation.mmlu.questions import HUB_SOURCE, Split
from lightning_lm.models.causality import require_causal
from lightning_lm.training.metrics_log import log_table

STATE_FORMAT_VERSION = 1


class MMLU(ScheduledEvaluation):
    """A callback that measures the model on MMLU as it trains.

    It logs `mmlu/accuracy`, each category and subject, calibration error, and the change from the starting model.
    It also runs at the end of `fit` unless it just has, and in `validate` and `test`.

    Args:
        data: The original folder of CSV files, or `hf:cais/mmlu`.
        subjects: The subjects to ask. By default all.
        sample_size: A fixed, seeded sample of this many questions.
        split: Which questions. Only "val" may be monitored, so that "test" stays a test.
        shots: How many solved examples come before a question.
        chat_format: Wrap each prompt as a user's turn, in the tokenizer's "template" or in role "markers".
        long_prompts: What a prompt loses if it does not fit. lm-evaluation-harness does "cut_left".
        max_length: The most tokens of a prompt. By default the model's own limit.
        before_training: Also measure the starting model.
        every_n_steps: Measure at every multiple of this many optimizer steps, and at a validation only if a
            metric is monitored.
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
        super().__init__(before_training, every_n_steps, float32)
        self.protocol = Protocol(data, subjects, sample_size, split, shots, chat_format, long_prompts, max_length, seed)
        self.model_attr = model_attr
        self.tokenizer = tokenizer
        self._exam: Exam | None = None

    @property
    def exam(self) -> Exam:
        self._exam = self._exam or Exam(self.protocol)
        return self._exam

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "predict":
            _ = self.exam  # A mistake in the questions is reported before the model is loaded.
        if stage == "fit":
            self._refuse_choice_by_test_split(monitored_metrics(trainer))
        super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_FORMAT_VERSION, "before": self._before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("The checkpoint's MMLU state", state_dict["format_version"], STATE_FORMAT_VERSION)
        self._before = state_dict["before"]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._refuse_choice_by_test_split(monitored_metrics(trainer))  # The schedules are known only now.
        super().on_train_start(trainer, pl_module)

    def prepare(self, trainer: L.Trainer) -> None:
        model: Any = language_model(trainer.lightning_module, self.model_attr)
        tokenizer = required_tokenizer(trainer, self.tokenizer, "MMLU")
        if not model.config.is_encoder_decoder:
            require_causal(model)
        self.exam.prepare(model, tokenizer)
        say(*self.exam.notes)

    def metric_groups(self) -> list[str]:
        return ["mmlu"]

    def measure(self, trainer: L.Trainer, is_start: bool) -> dict[str, float]:
        model = language_model(trainer.lightning_module, self.model_attr)
        with self.arithmetic(trainer, model):
            loglikelihoods = self.exam.loglikelihoods(model)
        if is_start:
            correct = torch.from_numpy(self.exam.correct(loglikelihoods))
            self._before = {"exam": self.exam.fingerprint, "correct": correct}
            log_table(trainer, "mmlu_before", self.exam.rows(loglikelihoods), large=True)
        log_table(trainer, "mmlu", self.exam.rows(loglikelihoods), large=True)
        comparable = self._before.get("exam") == self.exam.fingerprint
        return self.exam.metrics(loglikelihoods, self._before["correct"].cpu().numpy() if comparable else None)

    def _refuse_choice_by_test_split(self, monitored: Iterable[str | None]) -> None:
        for name in monitored:
            if self.protocol.split == "test" and name and name.startswith("mmlu/"):
                raise UserError(
                    f"monitor={name!r} would choose weights by MMLU's test questions, which then are no longer a test. "
                    "Give MMLU split='val', and measure the chosen checkpoint with `lightning-lm mmlu RUN`."
                )
