"""The base of every workflow's LightningModule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import lightning as L
import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.files import folder_written_aside
from lightning_lm.metrics.ratio import Ratio
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.sharding import local, require_unsharded
from lightning_lm.randomness import kept_torch_rng, reseed_torch
from lightning_lm.settings import differences, plain, seed_or_default
from lightning_lm.training import checkpoint_format as saved_format
from lightning_lm.training.averaged_weights import keep_average
from lightning_lm.training.checkpoint_files import read_checkpoint, read_outline, verify
from lightning_lm.training.checkpoint_format import CheckpointRecord
from lightning_lm.training.evaluation_checks import check_split
from lightning_lm.training.metrics_log import log_at_once
from lightning_lm.training.optimizers import OptimizerName, OptimizerSettings, Schedule, ScheduleName
from lightning_lm.training.progress import align_logging_step, ends_step, total_steps
from lightning_lm.training.resume import data_position, prepare_resume
from lightning_lm.training.run_lookup import find_checkpoint
from lightning_lm.training.step_loss import StepLoss, diverged
from lightning_lm.training.strategy import FSDP2Strategy
from lightning_lm.training.throughput import Throughput, peak_operations, step_operations

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BaseModule(L.LightningModule):
    """A subclass implements `build_model` and `summed_loss`. It inherits exact resume, token weighting and FSDP2.

    Args:
        learning_rate: The peak rate.
        weight_decay: On matrices and embeddings, not on biases and norms.
        betas: Adam's. SGD takes the first as its momentum.
        optimizer: Which optimizer.
        schedule: What follows the warm-up. All but "constant" and "exponential" reach 0 at the last step.
        warmup_steps: Optimizer steps over which the rate rises from 0.
        schedule_cycles: For "cosine_with_restarts".
        schedule_power: For "polynomial".
        decay_per_epoch: For "exponential": the factor on the rate for each epoch after `decay_after_epoch`.
        decay_after_epoch: For "exponential".
        drop_at_epoch: From this epoch on (the first is 0), the rate is a tenth of the schedule's.
        init_from: A run or checkpoint whose weights and tokenizer start this run, with a fresh optimizer.
        compile: Compile each block with `torch.compile`.
        trust_remote_code: Let a hub model run its own code. Never read from a checkpoint.
        seed: Decides the initial weights and the dropout. By default the one given to `seed_everything`.
    """

    # Arguments that may change when a run resumes.
    RESUMABLE: ClassVar[frozenset[str]] = frozenset(
        "learning_rate weight_decay betas schedule warmup_steps schedule_cycles schedule_power decay_per_epoch "  # noqa: SIM905
        "decay_after_epoch drop_at_epoch init_from compile trust_remote_code".split()
    )

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase

    def __init__(
        self,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.95),
        optimizer: OptimizerName = "adamw",
        schedule: ScheduleName = "constant",
        warmup_steps: int = 0,
        schedule_cycles: int = 2,
        schedule_power: float = 1.0,
        decay_per_epoch: float = 0.95,
        decay_after_epoch: int = 0,
        drop_at_epoch: int | None = None,
        init_from: str | Path | None = None,
        compile: bool = False,
        trust_remote_code: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.seed = seed_or_default(seed)
        self.save_hyperparameters(ignore="trust_remote_code")
        self._hparams_initial = plain({**self.hparams, "seed": self.seed})
        self.hparams.update(self._hparams_initial)
        self.optimizer_settings = OptimizerSettings(optimizer, learning_rate, weight_decay, (betas[0], betas[1]))
        self.schedule = Schedule(
            schedule, warmup_steps, schedule_cycles, schedule_power, decay_per_epoch, decay_after_epoch, drop_at_epoch
        )
        self.trust_remote_code = trust_remote_code
        self.revisions: dict[str, str] = {}
        self.step_loss = StepLoss()
        self.evaluation_loss = Ratio()
        self._adopted: CheckpointRecord | None = None
        self._trained_on: dict[str, Any] = {}  # The fingerprint of the data behind loaded weights.
        self.inherited: list[str] = []  # Frozen weights that `init_from` has made other than the pretrained ones.
        self._as_built = True
        self._data_without_trainer: BaseDataModule | None = None
        self._rate_multiplier: Callable[[int, int], float]
        self.throughput = Throughput()

    # What a workflow provides.

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        """The model for `self.tokenizer`. With `saved`, all weights but its omitted ones are about to be replaced."""
        raise NotImplementedError

    def summed_loss(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The loss summed over this rank's tokens, and their number."""
        raise NotImplementedError

    def architecture(self) -> dict[str, Any]:
        """What `build_model` needs to rebuild the model from a checkpoint, in plain values."""
        return {}

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return None

    def frozen_pretrained_names(self) -> list[str]:
        """The weights that `build_model` can load again, and that checkpoints therefore leave out."""
        return []

    def has_given_weights(self) -> bool:
        """Whether `build_model` loads any, so that the model is worth measuring before it is trained."""
        return bool(self.revisions)

    def reported_parameters(self) -> list[nn.Parameter]:
        """Those that the run's record counts as the model's size."""
        return list(self.parameters())

    def tokens_in_loss(self, batch: dict[str, Any], count: Tensor) -> Tensor | int:
        """For `perf/tokens_per_second`, given what `summed_loss` has counted."""
        return count

    def training_operations(self, batch: dict[str, Any], tokens: Tensor | int) -> Tensor | int:
        """For `perf/arithmetic_share`. By default all positions pass the body, and the loss's tokens the head."""
        head = step_operations([self.model.get_output_embeddings()])  # type: ignore[operator]
        return (step_operations(self.model.modules()) - head) * batch["input_ids"].numel() + head * tokens

    # Building.

    @classmethod
    def from_run(cls, run: str | Path, ema: bool = True, trust_remote_code: bool = False, **changes: Any) -> Self:
        """The module of a run folder, checkpoint or part of a run's name: on the CPU, ready to evaluate."""
        path = find_checkpoint(run)
        verify(path)
        checkpoint = read_checkpoint(path)
        CheckpointRecord.read(checkpoint)
        module = cls(**{**checkpoint["hyper_parameters"], **changes, "trust_remote_code": trust_remote_code})
        checkpoint["state_dict"] = saved_format.evaluation_weights(checkpoint, ema)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.eval()

    def adopt(self, checkpoint: dict[str, Any]) -> None:
        """Take the tokenizer and architecture from a checkpoint that is about to be loaded, and not from the data."""
        self._adopted = CheckpointRecord.read(checkpoint)
        self.tokenizer = tokenizers.tokenizer_from_files(self._adopted.tokenizer, self.trust_remote_code)

    def required_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that existing weights were trained with. The data module asks before it learns one."""
        if hasattr(self, "tokenizer"):
            return self.tokenizer
        if self.hparams["init_from"] is None:
            required = self.pretrained_tokenizer()
        else:
            record = CheckpointRecord.read(read_outline(find_checkpoint(self.hparams["init_from"])))
            required = tokenizers.tokenizer_from_files(record.tokenizer, self.trust_remote_code)
        if required is not None:
            self.tokenizer = required
        return required

    @property
    def data(self) -> Any:
        """The Trainer's data module, if there is a Trainer."""
        return getattr(self._trainer, "datamodule", self._data_without_trainer)

    def build_for(self, data: BaseDataModule) -> None:
        """Build the model for a data module that is set up, with no Trainer."""
        self._data_without_trainer = data
        self._agree_on_tokenizer()
        self._build()

    def configure_model(self) -> None:
        if self._trainer is None:  # `load_from_checkpoint` builds in `on_load_checkpoint`.
            return
        strategy = self.trainer.strategy
        if isinstance(strategy, FSDPStrategy):
            raise UserError("strategy='fsdp' is FSDP1. Use lightning_lm.FSDP2Strategy, or the overlay trainer/fsdp.")
        self._agree_on_tokenizer()
        if not hasattr(self, "model"):
            self._build()
        if isinstance(strategy, FSDP2Strategy):
            strategy.shard(self.model)

    def _agree_on_tokenizer(self) -> None:
        required, of_data = self.required_tokenizer(), getattr(self.data, "tokenizer", None)
        if required is None and of_data is None:
            raise UserError(f"{type(self).__name__} needs a tokenizer. Give the Trainer a data module that has one.")
        fingerprint = tokenizers.tokenizer_fingerprint
        if required is None:
            self.tokenizer = self.data.tokenizer
        elif of_data is not None and of_data is not required and fingerprint(of_data) != fingerprint(required):
            raise UserError(
                f"The data's tokenizer ({len(of_data):,} tokens) is not the one that the model's weights were trained "
                f"with ({len(required):,} tokens). Leave the data module's tokenizer unset, and its setup to Trainer."
            )

    def _build(self) -> None:
        # On the CPU and from the seed alone, so that every rank and device starts from the same weights.
        cpu = torch.device("cpu")
        with kept_torch_rng(cpu), cpu:
            reseed_torch(cpu, self.seed, "weights")
            self.model = self.build_model(self._adopted)
        if self._adopted is not None:
            self.revisions = {**self._adopted.revisions, **self.revisions}
        elif self.hparams["init_from"] is not None:
            self._start_from(self.hparams["init_from"])
        self.model.train()  # `from_pretrained` leaves dropout off, and Lightning would too.
        if self.hparams["compile"]:
            for block in transformer_blocks(self.model):
                block.compile()

    def _start_from(self, run: str) -> None:
        source = type(self).from_run(run, trust_remote_code=self.trust_remote_code)
        weights, self._trained_on = source.state_dict(), source._trained_on
        current = self.state_dict()
        if changed := saved_format.shape_differences(weights, current):
            raise UserError(f"init_from={run!r} has another model: {changed[0]}. Give this run the same shape.")
        self.inherited = [name for name in self.frozen_pretrained_names() if not weights[name].equal(current[name])]
        self.load_state_dict(weights)
        # Another split would validate on the source's training rows.
        if self._trainer is not None and self.trainer.state.fn == "fit":
            check_split(self._trained_on, self.data, "fit")

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._as_built = False
        if getattr(getattr(self, "model", None), "is_quantized", False):
            # A quantized layer lists its scales, which are frozen, and will not take them back.
            scales = self.state_dict().keys() - dict(self.named_parameters(remove_duplicate=False)).keys()
            scales -= dict(self.named_buffers()).keys()
            state_dict = {name: value for name, value in state_dict.items() if name not in scales}
        return super().load_state_dict(state_dict, *args, **kwargs)

    # Training.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        scales_gradients = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = self.trainer.strategy.root_device.type in ("cpu", "cuda") and not scales_gradients
        return self.optimizer_settings.build(self.parameter_groups(), fused)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.optimizer_settings.groups(self.parameters())

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Mixed precision refuses to clip a fused optimizer, which is only right when there is a gradient scaler.
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def on_train_start(self) -> None:
        self._rate_multiplier = self.schedule.multiplier(total_steps(self.trainer))
        self._trained_on = self.data.fingerprint() if isinstance(self.data, BaseDataModule) else {}
        self._as_built = False
        self.throughput = Throughput(peak_operations(self.trainer))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.throughput.run()
        align_logging_step(self.trainer)
        micro_batch = batch_idx % self.trainer.accumulate_grad_batches
        reseed_torch(self.device, self.seed, self.global_step, micro_batch, self.global_rank)
        multiplier = self._rate_multiplier(self.global_step, self.current_epoch)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * multiplier

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss_sum, count = self.summed_loss(batch)
        loss = self.step_loss.add(self.trainer, loss_sum, count, batch_idx)
        self.throughput.tokens += (tokens := self.tokens_in_loss(batch, count))
        if self.throughput.peak or self.device.type == "cuda":
            self.throughput.operations += self.training_operations(batch, tokens)
        self.log("train/loss", self.step_loss.mean, batch_size=1)
        self.log("train/learning_rate", torch.tensor(self.trainer.optimizers[0].param_groups[0]["lr"]), batch_size=1)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # On a GPU, only at steps that wait for the device anyway.
        if self.device.type == "cpu" or self._logs_step(self.global_step + 1):
            self.step_loss.require_finite(self.global_step + 1)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if ends_step(self.trainer, batch_idx) and self._logs_step(self.global_step):
            # Lightning reads a progress bar's value again after every later batch, which on a GPU would wait.
            self.log("loss", self.step_loss.mean.cpu(), prog_bar=True, logger=False, batch_size=1)
            self.log_dict(self.throughput.take(self.trainer), batch_size=1)

    def on_train_end(self) -> None:
        if 0 < self.global_step < self._logging_interval and self.throughput.has_run:  # Too short to have logged.
            log_at_once(self.trainer, self.throughput.take(self.trainer))

    @property
    def _logging_interval(self) -> int:
        return self.trainer.log_every_n_steps or 50  # type: ignore[attr-defined]

    def _logs_step(self, step: int) -> bool:
        return step % self._logging_interval == 0

    # Evaluation.

    def on_validation_start(self) -> None:
        self.throughput.pause()
        stage = plain(self.trainer.state.fn)
        if stage == "fit" or self.trainer.ckpt_path is not None:  # A checkpoint was checked as it was loaded.
            return
        check_split(self._trained_on, self.data, stage)
        if self._as_built and not self.has_given_weights():
            say("Warning: the model has random weights. To measure a run, name it with --ckpt_path RUN.")

    on_test_start = on_predict_start = on_validation_start

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.evaluation_loss.update(*self.summed_loss(batch))

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        """The metrics of the evaluation that has just ended, the same on all ranks."""
        loss = self.evaluation_loss.take()
        return {f"{split}/loss": loss, f"{split}/perplexity": loss.exp()}

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.evaluation_metrics("val"), sync_dist=True, reduce_fx="max")

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.evaluation_metrics("test"), sync_dist=True, reduce_fx="max")

    # Checkpoints.

    def export(self, folder: str | Path) -> None:
        """Write the model as safetensors with its tokenizer, in the Hugging Face layout, to a new or empty folder."""
        require_unsharded(self, "be exported")
        with folder_written_aside(Path(folder)) as target:
            self.model.save_pretrained(target)  # type: ignore[operator]
            self.tokenizer.save_pretrained(target)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.step_loss.require_finite(self.global_step)
        finite = all(local(p).isfinite().all() for p in self.parameters() if p.requires_grad)
        if not self.trainer.strategy.reduce_boolean_decision(finite):
            raise diverged("weights", self.global_step)
        omitted = [name for name in self.frozen_pretrained_names() if name not in self.inherited]
        for name in omitted:
            del checkpoint["state_dict"][name]
        ours = isinstance(self.data, BaseDataModule)
        CheckpointRecord(
            module=next(kind for kind in type(self).__mro__ if kind.__module__.startswith("lightning_lm.")).__name__,
            architecture=self.architecture(),
            tokenizer=tokenizers.tokenizer_to_files(self.tokenizer),
            tokenizer_fingerprint=tokenizers.tokenizer_fingerprint(self.tokenizer),
            revisions=self.revisions,
            omitted=omitted,
            data=self.data.fingerprint() if ours else {},
            position=data_position(self.trainer, self.data) if ours else {},
        ).write(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "model"):
            self.adopt(checkpoint)
            self._build()
        record = CheckpointRecord.read(checkpoint)
        current, omitted = self.state_dict(), set(record.omitted)
        self.inherited = [name for name in self.frozen_pretrained_names() if name not in omitted]
        checkpoint["state_dict"].update({name: current[name] for name in record.omitted if name in current})
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if changed := self.changes_since(checkpoint, resuming) or saved_format.shape_differences(
            checkpoint["state_dict"], current
        ):
            raise UserError(
                f"The checkpoint belongs to another {'run' if resuming else 'model'}: {'; '.join(changed)}. "
                "Undo the change, or start a new run (init_from takes over the weights)."
            )
        self._trained_on = record.data
        if self._trainer is not None:
            keep_average(self.trainer, checkpoint)
            if resuming:
                prepare_resume(self.trainer, self.data, self.configure_optimizers().state_dict(), checkpoint)
            else:
                check_split(record.data, self.data, plain(self.trainer.state.fn))

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        """What differs from a checkpoint and must not: for its weights to mean the same, or for its run to go on."""
        record = CheckpointRecord.read(checkpoint)
        changed = differences("the revision of ", record.revisions, {**record.revisions, **self.revisions})
        if resuming:
            fixed = {
                name: value for name, value in checkpoint["hyper_parameters"].items() if name not in self.RESUMABLE
            }
            changed += differences("model.", fixed, self.hparams)
            changed += differences("data.", record.data, self.data.fingerprint() if record.data and self.data else {})
        if not changed and record.tokenizer_fingerprint != tokenizers.tokenizer_fingerprint(self.tokenizer):
            changed.append("the tokenizer differs")
        return changed
