"""How fast a run trains: tokens a second, and on a GPU its peak memory and model FLOPs utilization (MFU)."""

import re
import time
from collections.abc import Iterable

import lightning as L
import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor, nn

from lightning_lm.models.anatomy import linear_shape
from lightning_lm.ranks import summed_over_ranks

# Lightning matches a part of the name, and would give an L40S the peak of an L4, or an A4000 that of an A40.
_TAKEN_FOR_ANOTHER_CARD = re.compile(r"\b(L4|A40|A100|T4)0")


def forward_flops(layers: Iterable[nn.Module]) -> int:
    """Return the FLOPs of one position's forward pass: 2 for each weight of the linear layers."""
    return sum(2 * shape[0] * shape[1] for shape in map(linear_shape, layers) if shape)


def step_flops(layers: Iterable[nn.Module]) -> int:
    """Return the FLOPs of one position's forward and backward pass through the linear layers."""
    total = 0
    for layer in layers:
        forward = forward_flops([layer])
        total += 2 * forward  # The input's gradient costs as much as the forward pass.
        if forward and layer.weight.requires_grad:
            total += forward
    return total


def peak_flops(trainer: L.Trainer) -> int | None:
    """Return one device's peak FLOP/s at the run's precision, or None for a CPU or a card unknown to Lightning."""
    device = trainer.strategy.root_device
    if device.type == "cuda" and _TAKEN_FOR_ANOTHER_CARD.search(torch.cuda.get_device_name(device)):
        return None
    halves = {"bf16": torch.bfloat16, "16": torch.float16}
    weights = max(trainer.lightning_module.parameters(), key=Tensor.numel)
    return get_available_flops(device, halves.get(trainer.precision.split("-")[0], weights.dtype))


class Throughput:
    """A count of tokens and FLOPs over time. The clock runs between batches too, but not in a validation.

    The counts stay on the device until they are taken.
    """

    def __init__(self, peak: int | None = None) -> None:
        self.peak = peak
        self.tokens: Tensor | int = 0
        self.flops: Tensor | int = 0
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def has_run(self) -> bool:
        return bool(self._since or self._seconds)

    def run(self) -> None:
        self._since = self._since or time.perf_counter()

    def pause(self) -> None:
        if self._since:
            self._seconds += time.perf_counter() - self._since
        self._since = None

    def take(self, trainer: L.Trainer) -> dict[str, float]:
        """Return the `perf/` metrics since the last call, over all ranks. This waits for the device."""
        device = trainer.strategy.root_device
        counts = torch.stack([torch.as_tensor(own, device=device).float() for own in (self.tokens, self.flops)])
        tokens, flops = summed_over_ranks(counts).tolist()
        self.pause()
        metrics = {"perf/tokens_per_second": tokens / self._seconds}
        if flops:
            metrics["perf/flops_per_second"] = flops / self._seconds
        if self.peak:
            metrics["perf/mfu"] = flops / self._seconds / (self.peak * trainer.world_size)
        if device.type == "cuda":
            metrics["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        self.tokens, self.flops, self._seconds = 0, 0, 0.0
        self.run()
        return metrics
