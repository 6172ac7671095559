"""How fast a run trains: tokens a second, and on a GPU its peak memory and model FLOPs utilization (MFU)."""

import time

import lightning as L
import torch
from torch import Tensor

from lightning_lm.ranks import summed_over_ranks


class Throughput:
    """A count of tokens and FLOPs over time. The clock runs between batches too, but not in a validation.

    The counts stay on the device until they are taken.
    """

    def __init__(self, peak: float | None = None) -> None:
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
        if flops and self.peak:
            metrics["perf/mfu"] = flops / self._seconds / (self.peak * trainer.world_size)
        if device.type == "cuda":
            metrics["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        self.tokens, self.flops, self._seconds = 0, 0, 0.0
        self.run()
        return metrics
