"""An exponential moving average of the weights, used wherever the model is evaluated."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import FSDPStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lm.console import say
from lightning_lm.errors import UserError, require_at_least, require_known_format
from lightning_lm.models.sharding import laid_out_like, local, reshard
from lightning_lm.runs.checkpoints.record import EMA_FORMAT_VERSION, EMA_STATE_KEY, WEIGHTS_ONLY_EMA_KEY
from lightning_lm.training.averaged_weights import weights_notice
from lightning_lm.training.strategy import FSDP2Strategy

_CASTS = (torch.float32, torch.bfloat16, torch.float16)  # Weights that were cast to one are still the same weights.


class EMA(L.Callback):
    """A callback that keeps an exponential moving average of the weights, and evaluates with it.

    After each optimizer step, average ← decay × average + (1 − decay) × weights, for the trainable parameters.

    Validation, test and prediction run on the average, in the hooks of other callbacks too, whatever their order.
    Then the training weights come back exactly. A full checkpoint's `state_dict` holds the training weights, and a
    weights-only checkpoint's holds the average. Each keeps the other set too.

    The average belongs to the weights that it followed or was loaded with. Any other weights are evaluated as they are.

    Args:
        decay: The share of the average that each update keeps.
        warmup: Use min(decay, (1 + n) / (10 + n)) at update n, so that the first weights are soon forgotten.
        start_step: The average starts from the weights after this many steps. Until then the weights are used.
        every_n_steps: Update only at every so many steps, with the same `decay`.
        offload: Keep the average in the CPU's memory.
    """

    def __init__(
        self,
        decay: float = 0.999,
        warmup: bool = True,
        start_step: int = 0,
        every_n_steps: int = 1,
        offload: bool = False,
    ) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"decay={decay}: expected a number from 0 up to, but not including, 1, such as 0.999.")
        require_at_least(0, start_step=start_step)
        require_at_least(1, every_n_steps=every_n_steps)
        self.decay = decay
        self.warmup = warmup
        self.start_step = start_step
        self.every_n_steps = every_n_steps
        self.offload = offload
        self.updates = 0
        self._average: dict[str, Tensor] = {}  # This rank's part of each, in float32 at least: bf16 would never move.
        self._loaded: dict[str, Tensor] = {}  # From a checkpoint, until the parameters' places are known.
        self._training_weights: dict[str, Tensor] | None = None
        self._module: L.LightningModule | None = None  # The one whose weights the average belongs to.
        self._checksums: list[set[int]] | None = None  # Of those weights, while no Trainer trains or loads them.
        self._notice = ""  # About the checkpoint that has just been loaded.
        self._step = 0
        self._restorer = _Restorer(self)

    @property
    def state_key(self) -> str:
        return EMA_STATE_KEY

    @contextmanager
    def averaged(self, pl_module: L.LightningModule) -> Iterator[None]:
        """Put the averaged weights into the module for a `with` block, as for sampling or saving."""
        if (self._average or self._loaded) and not self._belongs_to(pl_module):
            raise UserError(
                "This EMA is the average of other weights than the module has now. Load the checkpoint through the "
                "Trainer (ckpt_path), or with from_run."
            )
        swapped_here = self._training_weights is None
        self.swap_in(pl_module)
        try:
            yield
        finally:
            if swapped_here:
                self.swap_out(pl_module)

    def swap_in(self, pl_module: L.LightningModule) -> None:
        if self._training_weights is not None or not self._belongs_to(pl_module):
            return
        parameters = self._place(pl_module)
        if not self._average:
            return
        self._training_weights = {}
        for name, average in self._average.items():
            weights = local(parameters[name])
            self._training_weights[name] = weights.to(average.device, copy=True)
            weights.copy_(average)

    def swap_out(self, pl_module: L.LightningModule) -> None:
        if pl_module is not self._module:
            return
        parameters = _parameters(pl_module)
        for name, weights in (self._training_weights or {}).items():
            local(parameters[name]).copy_(weights)
        self._training_weights = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, FSDPStrategy):
            raise UserError("EMA cannot follow FSDP1's flat parameters. Use lightning_lm.FSDP2Strategy.")
        # First to swap in and last to swap out, but before the checkpoints are saved.
        others = [c for c in trainer.callbacks if c is not self and c is not self._restorer]  # type: ignore[attr-defined]
        savers = [callback for callback in others if isinstance(callback, Checkpoint)]
        rest = [callback for callback in others if callback not in savers]
        trainer.callbacks = [self, *rest, self._restorer, *savers]  # type: ignore[attr-defined]
        # Lightning tells no callback of a weights-only checkpoint, but every checkpoint passes the strategy.
        trainer.strategy.save_checkpoint = partial(self._save_checkpoint, trainer)  # type: ignore[method-assign]
        trainer.strategy.load_model_state_dict = partial(self._load_weights, trainer)  # type: ignore[method-assign]
        self._notice = ""
        if stage == "fit" and trainer.global_step == 0:
            self._begin(pl_module)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._note_weights(pl_module)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._belongs_to(pl_module):
            self._begin(pl_module)
        self._checksums = None
        self._step = trainer.global_step
        self._start_if_due(pl_module)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:  # Gradients are being accumulated.
            return
        self._step = trainer.global_step
        if not self._average:
            self._start_if_due(pl_module)
        elif (self._step - self.start_step) % self.every_n_steps == 0:
            self._update(pl_module)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.swap_in(pl_module)
        if trainer.state.fn == "fit":
            return
        if self._notice:
            say(self._notice)
        elif self._training_weights is not None:
            say("Using the EMA weights.")
        else:
            say("Using the module's weights as they are, since no average of them is at hand.")

    on_test_start = on_predict_start = on_validation_start

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.swap_out(pl_module)
        self._note_weights(pl_module)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if not self._belongs_to(pl_module):
            return
        parameters = self._place(pl_module)
        average = _as_saved(self._average, parameters, trainer)
        state = {"format_version": EMA_FORMAT_VERSION, "updates": self.updates, "average": average}
        checkpoint["callbacks"][self.state_key] = state
        if self._training_weights is not None:  # Someone saves in the middle of a validation.
            checkpoint["state_dict"].update(_as_saved(self._training_weights, parameters, trainer))

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["callbacks"].get(self.state_key, {})
        require_known_format("The checkpoint's EMA", state.get("format_version", 0), EMA_FORMAT_VERSION)
        self._loaded, self.updates = state.get("average", {}), state.get("updates", 0)

    def _save_checkpoint(self, trainer: L.Trainer, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if "callbacks" not in checkpoint and self._belongs_to(trainer.lightning_module):
            self._put_average_first(trainer, checkpoint)
        type(trainer.strategy).save_checkpoint(trainer.strategy, checkpoint, *arguments, **options)

    def _put_average_first(self, trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
        """Make a weights-only checkpoint load as the weights that were validated, in any module and any Trainer."""
        parameters = self._place(trainer.lightning_module)
        if not self._average:
            return
        training_weights = self._training_weights or {name: local(parameters[name]) for name in self._average}
        checkpoint[WEIGHTS_ONLY_EMA_KEY] = {
            "format_version": EMA_FORMAT_VERSION,
            "training_weights": _as_saved(training_weights, parameters, trainer),
        }
        rounded = {name: value.to(parameters[name].dtype) for name, value in self._average.items()}
        for name, value in _as_saved(rounded, parameters, trainer).items():
            if name in checkpoint["state_dict"]:
                checkpoint["state_dict"][name] = value

    def _load_weights(self, trainer: L.Trainer, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        type(trainer.strategy).load_model_state_dict(trainer.strategy, checkpoint, *arguments, **options)
        self._begin(trainer.lightning_module)
        self._notice = weights_notice(checkpoint, source=trainer.ckpt_path)

    def _begin(self, pl_module: L.LightningModule) -> None:
        """Forget the average of any earlier weights."""
        self._average, self._loaded, self.updates = {}, {}, 0
        self._module, self._checksums, self._training_weights = pl_module, None, None

    def _note_weights(self, pl_module: L.LightningModule) -> None:
        if pl_module is self._module and self._checksums is None:
            self._checksums = [{_checksum(part.to(dtype)) for dtype in _CASTS} for part in _parts(pl_module)]

    def _belongs_to(self, pl_module: L.LightningModule) -> bool:
        if pl_module is not self._module:
            return False
        if self._checksums is None or self._training_weights is not None:
            return True
        parts = _parts(pl_module)
        if len(parts) != len(self._checksums):
            return False
        comparable = (part if part.dtype in _CASTS else part.float() for part in parts)
        return all(_checksum(part) in known for part, known in zip(comparable, self._checksums, strict=True))

    def _start_if_due(self, pl_module: L.LightningModule) -> None:
        parameters = self._place(pl_module)
        if not self._average and self._step >= self.start_step:
            self._follow_new(parameters)

    def _follow_new(self, parameters: dict[str, nn.Parameter]) -> None:
        """Start an average for each trainable parameter that has none, as after a layer is unfrozen."""
        for name in _distinct(parameters):
            if parameters[name].requires_grad and name not in self._average:
                self._average[name] = self._kept(parameters[name], parameters[name])

    def _update(self, pl_module: L.LightningModule) -> None:
        parameters = _parameters(pl_module)
        self._follow_new(parameters)
        self.updates += 1
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates)) if self.warmup else self.decay
        weights = [local(parameters[name]).to(average) for name, average in self._average.items()]
        torch._foreach_lerp_(list(self._average.values()), weights, 1 - decay)

    def _place(self, pl_module: L.LightningModule) -> dict[str, nn.Parameter]:
        """Put a checkpoint's average where the parameters are, and return those."""
        parameters = _parameters(pl_module)
        for name in _distinct(parameters) if self._loaded else ():
            if name in self._loaded:
                self._average[name] = self._kept(laid_out_like(self._loaded[name], parameters[name]), parameters[name])
        self._loaded = {}
        return parameters

    def _kept(self, value: Tensor, parameter: Tensor) -> Tensor:
        device = "cpu" if self.offload else parameter.device
        with torch.inference_mode(False):
            return local(value).to(device, torch.promote_types(value.dtype, torch.float32), copy=True)


class _Restorer(L.Callback):
    """The EMA's other end in the Trainer's list of callbacks."""

    def __init__(self, ema: EMA) -> None:
        self.ema = ema

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.ema.swap_out(pl_module)

    on_test_end = on_predict_end = on_validation_end


def _parameters(pl_module: L.LightningModule) -> dict[str, nn.Parameter]:
    # Gathered copies would hide the shards, and would go on being used after the shards had changed.
    reshard(pl_module)
    return dict(pl_module.named_parameters(remove_duplicate=False))


def _distinct(parameters: dict[str, nn.Parameter]) -> list[str]:
    """Each parameter's first name."""
    names: dict[int, str] = {}
    for name, parameter in parameters.items():
        names.setdefault(id(parameter), name)
    return list(names.values())


def _parts(pl_module: L.LightningModule) -> list[Tensor]:
    return [local(parameter) for parameter in _parameters(pl_module).values()]


def _checksum(part: Tensor) -> int:
    """Return the sum of a tensor's bits, which is exact, and so the same on any device."""
    return int(part.reshape(-1).view(torch.int32 if part.element_size() == 4 else torch.int16).sum())


def _as_saved(values: dict[str, Tensor], parameters: dict[str, nn.Parameter], trainer: L.Trainer) -> dict[str, Tensor]:
    """Return the values under every name that a tied parameter has, so that they can be laid over `state_dict`."""
    by_parameter = {
        id(parameters[name]): _as_parameter(value, parameters[name], trainer) for name, value in values.items()
    }
    return {name: by_parameter[id(p)] for name, p in parameters.items() if id(p) in by_parameter}


def _as_parameter(part: Tensor, parameter: Tensor, trainer: L.Trainer) -> Tensor:
    if not isinstance(parameter, DTensor):
        return part
    sharded = DTensor.from_local(
        part, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    # Lightning's own strategy saves a callback's tensors from rank 0 only.
    return sharded if isinstance(trainer.strategy, FSDP2Strategy) else sharded.full_tensor().cpu()
