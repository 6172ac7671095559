"""Two optimizer steps of a real Trainer on fake weights, as rank 0 of any number of fake ranks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_lm.models.sharding import local
from lightning_lm.training.simulation.fake_weights import FakeWeights
from lightning_lm.training.simulation.gpu_kernels import gpu_kernels
from lightning_lm.training.simulation.memory_log import COMMUNICATION, GRADIENTS, OPTIMIZER, WEIGHTS, MemoryLog

STEPS = 2  # An optimizer has no state before the end of its first.
_CUDA_GRANULARITY = 512


class FirstRank(LightningEnvironment):
    """Rank 0 whatever the environment variables say, so that Lightning starts no process."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        """Leave the environment variables alone."""


class Simulation(L.Callback):
    """Makes the weights fake from when the data is set up, and labels the tensors in `memory` by what they are for.

    Args:
        device_type: "cuda" or "cpu", whose kernels are imitated.
        accumulates: Whether the real run accumulates gradients.
        until: Closing it ends the faking.
    """

    def __init__(self, device_type: str, accumulates: bool, until: ExitStack) -> None:
        self.device_type = device_type
        self.accumulates = accumulates
        self.until = until
        self.memory = MemoryLog(_CUDA_GRANULARITY if device_type == "cuda" else 1)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.until.enter_context(torch.compiler.set_stance("force_eager"))
        if self.device_type == "cuda":
            self.until.enter_context(gpu_kernels())
        self.until.enter_context(self.memory.following_resizes())
        self.until.enter_context(FakeWeights(self.device_type, self.memory))

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.label([*pl_module.parameters(), *pl_module.buffers()], WEIGHTS)
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            trainer.strategy.model.register_comm_hook(None, self._reduce_nothing)
        for optimizer in trainer.optimizers if self.device_type == "cuda" else ():
            for group in optimizer.param_groups:
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True  # torch's default on a GPU, whose temporaries are of all weights at once.
        self.memory.forget_peak()  # A model is built in the host's memory.

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, index: int) -> None:
        # The second batch is then a step's later one, which finds the gradients of the first and adds to them.
        trainer.accumulate_grad_batches = 2 if index and self.accumulates else 1

    def on_after_backward(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.label((parameter.grad for parameter in pl_module.parameters()), GRADIENTS)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        self.label(optimizer_state(trainer), OPTIMIZER)

    def label(self, values: Iterable[Any], part: str) -> None:
        self.memory.label((local(value) for value in values if isinstance(value, Tensor)), part)

    def _reduce_nothing(self, state: None, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP needs each bucket back, and a fake rank's collective returns nothing."""
        self.label([bucket.buffer()], COMMUNICATION)
        return noop_hook(state, bucket)


def optimizer_state(trainer: L.Trainer) -> Iterator[Any]:
    for optimizer in trainer.optimizers:
        for state in optimizer.state.values():
            yield from state.values()
