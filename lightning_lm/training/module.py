"""The base of every workflow's LightningModule."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from lightning import Callback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn

from lightning_lm.arguments import require_passed_on_unchanged
from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.data.listed import is_filler
from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import align_logging_step, attached_trainer, set_logged_hyperparameters
from lightning_lm.metrics.ratio import Ratio
from lightning_lm.models.anatomy import stacks
from lightning_lm.models.compilation import compile_for_training
from lightning_lm.models.experts import AuxiliaryLoss
from lightning_lm.models.finite import LARGEST_SOUND_WEIGHT, largest_weight, unsound_weights
from lightning_lm.models.flops import batch_flops
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.mask_checks import without_packing_checks
from lightning_lm.models.modes import reconcile_tf32_switches
from lightning_lm.randomness import kept_torch_rng, reseed_torch
from lightning_lm.ranks import gathered, summed_over_ranks
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.settings import plain, seed_or_default
from lightning_lm.training.checkpoint_hooks import CheckpointHooks
from lightning_lm.training.divergence import LossWatch, diverged, require_finite_results
from lightning_lm.training.evaluation_checks import check_split
from lightning_lm.training.job_checks import check_job
from lightning_lm.training.metrics_log import log_at_once
from lightning_lm.training.optimizers import OptimizerName, OptimizerSettings, Schedule, ScheduleName
from lightning_lm.training.peaks import peak_flops
from lightning_lm.training.progress import ends_step, require_schedule_by_steps, total_steps
from lightning_lm.training.step_loss import StepLoss, counted
from lightning_lm.training.strategy import FSDP2Strategy
from lightning_lm.training.throughput import Throughput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BaseModule(CheckpointHooks):
    """The base class of every workflow's module, which brings exact resuming, token weighting and FSDP2.

    A subclass implements `build_model` and `summed_loss`.

    Args:
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of matrices and embeddings. Biases and norms have none.
        betas: Adam's betas. SGD takes the first as its momentum.
        optimizer: The optimizer's name.
        schedule: What follows the warm-up. All but "constant" and "exponential" reach 0 at the last step.
        warmup_steps: Optimizer steps over which the rate rises from 0.
        schedule_cycles: The number of cycles of the schedule "cosine_with_restarts".
        schedule_power: The power of the schedule "polynomial".
        decay_per_epoch: The factor of the schedule "exponential", for each epoch after `decay_after_epoch`.
        decay_after_epoch: The epoch after which the schedule "exponential" starts to decay.
        drop_at_epoch: From this epoch on (the first is 0), the rate is a tenth of the schedule's.
        init_from: A run or checkpoint whose weights and tokenizer start this run, with a fresh optimizer.
        compile: Compile each block's training passes with `torch.compile`.
        trust_remote_code: Let a hub model run its own code. Never read from a checkpoint.
        seed: Decides the initial weights and the dropout. By default the one given to `seed_everything`.
    """

    # Arguments that may change when a run resumes.
    RESUMABLE: ClassVar[frozenset[str]] = frozenset(
        "learning_rate weight_decay betas schedule warmup_steps schedule_cycles schedule_power decay_per_epoch "  # noqa: SIM905
        "decay_after_epoch drop_at_epoch init_from compile trust_remote_code".split()
    )
    # Arguments that hold the user's own text.
    HOLDS_TEXT: ClassVar[frozenset[str]] = frozenset()
    # Why a training step has to wait for the device, if it does. `testing.check_device` refuses waits without this.
    WAITS_BECAUSE: str | None = None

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
        require_passed_on_unchanged(self)
        self.seed = seed_or_default(seed)
        self.save_hyperparameters(ignore="trust_remote_code")
        self.hparams.update(plain({**self.hparams, "seed": self.seed}))
        # Loggers get these, and none of the user's text.
        logged = {name: value for name, value in self.hparams.items() if name not in self.HOLDS_TEXT}
        set_logged_hyperparameters(self, logged)
        self.optimizer_settings = OptimizerSettings(optimizer, learning_rate, weight_decay, (betas[0], betas[1]))
        self.schedule = Schedule(
            schedule, warmup_steps, schedule_cycles, schedule_power, decay_per_epoch, decay_after_epoch, drop_at_epoch
        )
        self.trust_remote_code = trust_remote_code
        self.step_loss = StepLoss()
        self._evaluation_means: defaultdict[str, Ratio] = defaultdict(Ratio)
        self._rate_multiplier: Callable[[int, int], float]
        self.throughput = Throughput()
        self._stacks: list[nn.Module] = []
        self._auxiliary_loss = AuxiliaryLoss(nn.Module())

    # What a workflow provides.

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        """Return the model for `self.tokenizer`. It becomes `self.model`, and is the part that FSDP2 shards.

        Create tensors on the default device and from torch's generator, and read no weight's value: the caller
        chooses the device, which may be "meta". Get pretrained weights from `load_pretrained`. With `saved`, all
        weights but its omitted ones are about to be replaced.
        """
        raise NotImplementedError

    def summed_loss(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the loss summed over the batch's tokens or examples, and their number."""
        raise NotImplementedError

    def summed_metrics(self, batch: Any) -> dict[str, tuple[Tensor, Tensor]]:
        """Return a sum and a count for "loss" and each other mean that is logged as `val/<name>` or `test/<name>`."""
        return {"loss": self.summed_loss(batch)}

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Return the tokenizer of the pretrained model, if the module starts from one."""
        return None

    def has_given_weights(self) -> bool:
        """Return whether `build_model` loads weights, so that the model is worth measuring before it is trained."""
        return bool(self.revisions)

    def reported_parameters(self) -> list[nn.Parameter]:
        """Return the parameters counted as the model's size in run.json."""
        return list(self.parameters())

    def tokens_in_loss(self, batch: Any, count: Tensor) -> Tensor | int:
        """Return a batch's tokens for `perf/tokens_per_second`. By default the `count` that `summed_loss` gave."""
        return count

    def training_flops(self, batch: Any, tokens: Tensor | int) -> Tensor | int:
        """Return the FLOPs of training on a batch, for `perf/mfu`, or 0 if they are unknown.

        By default all positions pass through the model's body, and `tokens` of them through its head.
        """
        return batch_flops(self.model, batch, tokens)

    # Building.

    def required_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Return the tokenizer that existing weights were trained with. The data module asks before it learns one."""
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

    def load_pretrained(self, base: Pretrained, **options: Any) -> Any:
        """Return `base.load(**options)`, and record the model's identity, so that no run goes on with another."""
        model = base.load(**options)
        self.revisions[base.name] = base.commit
        return model

    def build_for(self, data: BaseDataModule) -> None:
        """Build the model for a data module that is set up, with no Trainer."""
        self._data_without_trainer = data
        self._agree_on_tokenizer()
        self._build()

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Check the job: no other hook is called on every rank before the ranks join and the data is read."""
        check_job(self.trainer)
        reconcile_tf32_switches()
        return []

    def configure_model(self) -> None:
        if attached_trainer(self) is None:  # `load_from_checkpoint` builds in `on_load_checkpoint`.
            return
        strategy = self.trainer.strategy
        if isinstance(strategy, FSDPStrategy):
            raise UserError("strategy='fsdp' is FSDP1. Use lightning_lm.FSDP2Strategy, or the overlay trainer/fsdp.")
        # Lightning warns of any module with this hook beside a data module, though that is the hook's purpose.
        warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer` in `LightningModule` but")
        self._agree_on_tokenizer()
        if not hasattr(self, "model"):
            self._build()
        if isinstance(strategy, FSDP2Strategy):
            strategy.shard(self.model)
            sharded = set(map(id, self.model.parameters()))
            if apart := [name for name, p in self.named_parameters() if p.requires_grad and id(p) not in sharded]:
                raise UserError(f"FSDP2 trains only self.model, and {apart[0]} is outside it. Move it, or freeze it.")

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
                compile_for_training(block)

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
        if isinstance(self.data, BaseDataModule) and self.data.streaming:
            require_schedule_by_steps(self.schedule)
        self._rate_multiplier = self.schedule.multiplier(total_steps(self.trainer))
        self.trained_on = self.data.fingerprint() if isinstance(self.data, BaseDataModule) else {}
        self._as_built = False
        self._stacks, self._auxiliary_loss = stacks(self), AuxiliaryLoss(self.model)
        self.step_loss = StepLoss()
        self.loss_watch = LossWatch(
            self.global_step, math.log(len(self.tokenizer)), self._largest_weight(), self.device
        )
        if self._resumed_watch is not None:
            self.loss_watch.load_state_dict(self._resumed_watch)
            self._resumed_watch = None
        self.throughput = Throughput(peak_flops(self.trainer))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.throughput.run()
        align_logging_step(self.trainer)
        micro_batch = batch_idx % self.trainer.accumulate_grad_batches
        reseed_torch(self.device, self.seed, self.global_step, micro_batch, self.global_rank)
        multiplier = self._rate_multiplier(self.global_step, self.current_epoch)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * multiplier

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with without_packing_checks(self._stacks), self._auxiliary_loss.collected(batch):
            loss_sum, count = counted(batch, self.summed_loss(batch))
        auxiliary = self._auxiliary_loss.take()
        loss = self.step_loss.add(self.trainer, loss_sum, count, batch_idx, auxiliary)
        self.throughput.tokens += (tokens := 0 if is_filler(batch) else self.tokens_in_loss(batch, count))
        if self.throughput.peak or self.device.type != "cpu":
            self.throughput.flops += self.training_flops(batch, tokens)
        self.log("train/loss", self.step_loss.mean, batch_size=1)
        if auxiliary is not None:
            self.log("train/aux_loss", self.step_loss.auxiliary_mean, batch_size=1)
        # Not a group's rate, which muP and editing scale.
        rate = self.optimizer_settings.learning_rate * self._rate_multiplier(self.global_step, self.current_epoch)
        self.log("train/learning_rate", torch.tensor(rate), batch_size=1)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.loss_watch.observe(self.step_loss.mean, self.global_step)
        # On a GPU, only at steps that wait for the device anyway.
        if self.device.type == "cpu" or self._logs_step(self.global_step + 1):
            self._require_sound_losses(self.global_step + 1)

    def _require_sound_losses(self, step: int) -> None:
        if not self.step_loss.all_finite:
            raise diverged("Non-finite loss (NaN or infinity)", step, self.loss_watch.sound_step)
        self.loss_watch.require_no_blow_up(step)

    def require_not_diverged(self) -> None:
        """Stop the run if it has diverged. All ranks call this before each save, and after the last step."""
        self._require_sound_losses(self.global_step)
        largest = self._largest_weight()
        self.loss_watch.observe_weights(largest)
        if largest > LARGEST_SOUND_WEIGHT:
            raise diverged(
                "Non-finite weights, or ones that have blown up,", self.global_step, self.loss_watch.sound_step
            )

    def _largest_weight(self) -> float:
        return max(gathered(largest_weight(self.trained_parameters())))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if ends_step(self.trainer, batch_idx) and self._logs_step(self.global_step):
            # Lightning reads a progress bar's value again after every later batch, which on a GPU would wait.
            self.log("loss", self.step_loss.mean.cpu(), prog_bar=True, logger=False, batch_size=1)
            self.log_dict(self.throughput.take(self.trainer), batch_size=1)

    def on_train_end(self) -> None:
        self.require_not_diverged()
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
        self._evaluation_means.clear()
        stage = plain(self.trainer.state.fn)
        if stage == "fit":
            return
        if self._largest_weight() > LARGEST_SOUND_WEIGHT:
            raise unsound_weights(str(self.trainer.ckpt_path or f"this {type(self).__name__}"))
        if self.trainer.ckpt_path is not None:  # A checkpoint was checked as it was loaded.
            return
        check_split(self.trained_on, self.data, stage)
        if self._as_built and not self.has_given_weights():
            say("Warning: the model has random weights. To measure a run, name it with --ckpt_path RUN.")

    on_test_start = on_predict_start = on_validation_start

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        # FSDP2 keeps its buffers, and ones made in inference mode could not be used for training later.
        with torch.inference_mode(False), torch.no_grad():
            for name, summed in self.summed_metrics(batch).items():
                self._evaluation_means[name].to(self.device).update(*counted(batch, summed))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> list[dict[str, Any]]:
        """Return a row of `tables/predictions.jsonl` for each of the batch's examples."""
        raise UserError(f"{type(self).__name__} has no predict_step. Give it one that returns a list of dicts.")

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        """Return the metrics of the evaluation that has just ended, the same on all ranks."""
        metrics = {}
        for name, mean in self._evaluation_means.items():
            if name == "loss" or summed_over_ranks(mean.count.clone()):  # A mean of nothing is no figure.
                metrics[f"{split}/{name}"] = mean.take()
        return metrics

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, split: str) -> None:
        metrics = self.evaluation_metrics(split)
        if not self.trainer.sanity_checking:
            require_finite_results(self.trainer, metrics)
        self.log_dict(metrics, sync_dist=True, reduce_fx="max")
