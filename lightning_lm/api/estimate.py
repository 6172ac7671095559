"""`lightning_lm.estimate`: the memory that a run will need on each GPU, before it is queued."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision

from lightning_lm.callbacks import EMA
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.randomness import kept_torch_rng
from lightning_lm.runs.checkpoints.size import checkpoint_bytes
from lightning_lm.torch_internals import fake_ranks
from lightning_lm.training.module import BaseModule
from lightning_lm.training.simulation.memory_log import AVERAGE
from lightning_lm.training.simulation.stand_in_data import serve_widest_batch
from lightning_lm.training.simulation.steps import STEPS, FirstRank, Simulation
from lightning_lm.training.strategy import FSDP2Strategy

# The Trainer's other arguments change no tensor of a training step.
_PASSED_ON = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "num_nodes", "sync_batchnorm")


@dataclass(frozen=True)
class Estimate:
    """The memory that a run needs on each device, and the size of its checkpoint, in bytes.

    Attributes:
        parts: One device's tensors at the peak of a training step, by what they are for.
        checkpoint: The tensors of one checkpoint, over all ranks.
        parameters: The module's number of parameters.
        trained_parameters: How many of those are trained.
        setting: The devices, strategy and precision, in words.
        notes: What the estimate assumes and leaves out, in sentences.
    """

    parts: Mapping[str, int]
    checkpoint: int
    parameters: int
    trained_parameters: int
    setting: str
    notes: tuple[str, ...]

    @property
    def peak(self) -> int:
        """The peak memory of each device: the sum of `parts`."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        rows = {f"  {part}": size for part, size in self.parts.items() if size}
        rows |= {"Peak of each device": self.peak, "Checkpoint": self.checkpoint}
        width = max(map(len, rows))
        heading = f"{self.parameters:,} parameters, {self.trained_parameters:,} of them trained. {self.setting}."
        table = [f"{name:<{width}} {_in_units(size):>12}" for name, size in rows.items()]
        return "\n".join([heading, "", *table, "", *self.notes])


def estimate(model: L.LightningModule, datamodule: L.LightningDataModule, devices: int = 1, **trainer: Any) -> Estimate:
    """Return the peak memory of each device and the checkpoint's size, from training steps on fake tensors.

    It needs no GPU, fetches no weights and writes no run. It works on copies, so its arguments can then be trained.

    Args:
        model: A module that builds its model in `configure_model`, as every `BaseModule` does.
        datamodule: The data module. Its `widest_batch` is used if it has one, and otherwise its first real batches.
        devices: The number of devices on each node.
        trainer: The other arguments of the run's `Trainer`. The devices are GPUs unless `accelerator` is "cpu".
    """
    require_at_least(1, devices=devices)
    _require_estimable(model)
    device_type = "cpu" if trainer.get("accelerator") == "cpu" else "cuda"
    callbacks = _as_list(trainer.get("callbacks"))
    averages = [callback for callback in callbacks if isinstance(callback, EMA)]
    on_device = [average for average in averages if not average.offload]
    model, datamodule, on_device = copy.deepcopy((model, datamodule, on_device))
    for average in on_device:
        average.start_step = 0
    notes = serve_widest_batch(datamodule)
    _skip_starting_weights(model)
    model.on_train_end = lambda: None  # type: ignore[method-assign]  # There is no result to check or to write.

    with ExitStack() as until:
        until.enter_context(_quiet())
        until.enter_context(kept_torch_rng(torch.device("cpu")))
        simulation = Simulation(device_type, trainer.get("accumulate_grad_batches", 1) > 1, until)
        faked = _trainer(trainer, devices, device_type, [simulation, *on_device])
        until.enter_context(fake_ranks(faked.world_size))
        faked.fit(model, datamodule=datamodule)
        for average in on_device:
            kept = [own for own in vars(average).values() if isinstance(own, dict)]
            simulation.label((tensor for own in kept for tensor in own.values()), AVERAGE)
        omitted = model.frozen_pretrained_names() if isinstance(model, BaseModule) else []
        return Estimate(
            parts=simulation.memory.peak_by_part(),
            checkpoint=checkpoint_bytes(model, faked.optimizers, bool(averages), omitted),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            trained_parameters=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
            setting=_setting(faked, device_type),
            notes=(*notes, *_left_out(model, callbacks, device_type)),
        )


def _require_estimable(model: L.LightningModule) -> None:
    if torch.distributed.is_initialized():
        raise UserError("estimate makes ranks of its own, and this process already is one. Call it before `fit`.")
    if quantization := model.hparams.get("quantization"):
        raise UserError(
            f"quantization={quantization!r} cannot be estimated, since bitsandbytes has no fake weights. Set it to "
            "null and dtype to 'bfloat16' for an upper bound."
        )


def _skip_starting_weights(model: L.LightningModule) -> None:
    """Keep the module from fetching weights in `prepare_data`. Of `init_from`, only the tokenizer decides a shape."""
    model.prepare_data = None  # type: ignore[assignment, method-assign]
    if isinstance(model, BaseModule) and model.hparams["init_from"] is not None:
        model.required_tokenizer()
        model.hparams["init_from"] = None


def _trainer(given: Mapping[str, Any], devices: int, device_type: str, callbacks: list[L.Callback]) -> L.Trainer:
    options = {name: given[name] for name in _PASSED_ON if name in given}
    plugins = [copy.deepcopy(plugin) for plugin in _as_list(given.get("plugins")) if isinstance(plugin, Precision)]
    if device_type == "cuda" and str(options.get("precision")) in ("16", "16-mixed"):
        if isinstance(given.get("strategy"), FSDP2Strategy):
            raise UserError("FSDP2 cannot train in precision 16-mixed. Use bf16-mixed or 32-true.")
        del options["precision"]  # On a CPU, Lightning would put bfloat16 in its place, which has no gradient scaler.
        plugins.append(MixedPrecision("16-mixed", "cpu"))
    return L.Trainer(
        **options,
        accelerator="cpu",
        devices=devices,
        strategy=_strategy(given.get("strategy", "auto"), devices * options.get("num_nodes", 1)),
        plugins=[*plugins, FirstRank()],
        callbacks=callbacks,
        max_steps=STEPS,
        limit_val_batches=0,
        limit_test_batches=0,
        log_every_n_steps=STEPS + 1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _strategy(strategy: Any, ranks: int) -> Any:
    if not isinstance(strategy, str):
        return copy.deepcopy(strategy)
    if strategy.startswith("ddp") or (strategy == "auto" and ranks > 1):
        # Not the kinds that start processes.
        return "ddp_find_unused_parameters_true" if strategy.endswith("_true") else "ddp"
    if strategy not in ("auto", "single_device"):
        raise UserError(f"strategy={strategy!r} cannot be estimated: expected 'auto', 'ddp' or an FSDP2Strategy.")
    return "auto"


def _setting(trainer: L.Trainer, device_type: str) -> str:
    ranks, device = trainer.world_size, "GPU" if device_type == "cuda" else "CPU rank"
    strategy = type(trainer.strategy).__name__.removesuffix("Strategy")
    devices = f"1 {device}" if ranks == 1 else f"{ranks} {device}s under {strategy}"
    return f"{devices}, in precision {trainer.precision}"


def _left_out(model: L.LightningModule, callbacks: list[L.Callback], device_type: str) -> Iterator[str]:
    if device_type == "cuda":
        yield "This counts tensors alone. Leave room for CUDA's context, NCCL's buffers and fragmentation."
    others = [type(callback).__name__ for callback in callbacks if not isinstance(callback, EMA)]
    yield (
        f"It leaves out validation, and these callbacks: {', '.join(others)}."
        if others
        else "It leaves out validation."
    )
    if model.hparams.get("compile"):
        yield "The steps were not compiled. Compiled ones usually keep fewer activations."


def _in_units(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.2f} MB"


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


@contextmanager
def _quiet() -> Iterator[None]:
    """What Lightning and the module say of the fake run, such as that it uses no GPU, is not true of the real one."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.filterwarnings("ignore", module="lightning\\.")
            yield
    finally:
        logging.disable(disabled)
