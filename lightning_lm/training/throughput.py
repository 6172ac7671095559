"""How fast a run trains: tokens a second, and on a GPU its peak memory and its share of the card's arithmetic."""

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


def forward_operations(layers: Iterable[nn.Module]) -> int:
    """For one position: a multiplication and an addition for each weight of the linear ones."""
    return sum(2 * shape[0] * shape[1] for shape in map(linear_shape, layers) if shape)


def step_operations(layers: Iterable[nn.Module]) -> int:
    """For one position: forward, as much again for the input's gradient, and again for a trained weight's."""
    return sum(
        operations * (2 + bool(layer.weight.requires_grad))
        for layer in layers
        if (operations := forward_operations([layer]))
    )


def peak_operations(trainer: L.Trainer) -> int | None:
    """A second, of one device at the run's precision. None for a CPU, and for a card that Lightning does not know."""
    device = trainer.strategy.root_device
    if device.type == "cuda" and _TAKEN_FOR_ANOTHER_CARD.search(torch.cuda.get_device_name(device)):
        return None
    halves = {"bf16": torch.bfloat16, "16": torch.float16}
    weights = max(trainer.lightning_module.parameters(), key=Tensor.numel)
    return get_available_flops(device, halves.get(trainer.precision.split("-")[0], weights.dtype))


class Throughput:
    """Counts stay on the device until they are taken. The clock runs between batches too, but not in a validation."""

    def __init__(self, peak: int | None = None) -> None:
        self.peak = peak
        self.tokens: Tensor | int = 0
        self.operations: Tensor | int = 0
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def has_run(self) -> bool:
        return bool(self._since or self._seconds)

    def run(self) -> None:
        self._since = self._since or time.perf_counter()

    def pause(self) -> None:
        self._seconds += time.perf_counter() - self._since if self._since else 0
        self._since = None

    def take(self, trainer: L.Trainer) -> dict[str, float]:
        """Since the last call, over all ranks. This waits for the device."""
        device = trainer.strategy.root_device
        counts = torch.stack([torch.as_tensor(own, device=device).float() for own in (self.tokens, self.operations)])
        tokens, operations = summed_over_ranks(counts).tolist()
        self.pause()
        metrics = {"perf/tokens_per_second": tokens / self._seconds}
        if operations:
            metrics["perf/operations_per_second"] = operations / self._seconds
        if self.peak:
            metrics["perf/arithmetic_share"] = operations / self._seconds / (self.peak * trainer.world_size)
        if device.type == "cuda":
            metrics["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        self.tokens, self.operations, self._seconds = 0, 0, 0.0
        self.run()
        return metrics
