"""The optimizer, and the learning rate as a pure function of the step, so that a resumed run can change it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share

OptimizerName = Literal["adamw", "adam", "sgd"]
ScheduleName = Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "exponential"]


@dataclass(frozen=True)
class OptimizerSettings:
    name: OptimizerName
    learning_rate: float
    weight_decay: float
    betas: tuple[float, float]

    def __post_init__(self) -> None:
        require_choice("optimizer", self.name, get_args(OptimizerName))
        require_at_least(0, learning_rate=self.learning_rate, weight_decay=self.weight_decay)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"betas={self.betas}: expected two numbers from 0 up to, but not including, 1.")

    def groups(self, parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
        """The trainable parameters in two groups: biases and norms do not decay."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
        ]
        return [{**group, "lr": self.learning_rate} for group in groups if group["params"]]

    def build(self, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
        if not groups:
            raise UserError("The model has no trainable parameters. Unfreeze some, or use `validate` and not `fit`.")
        groups = [{**group, "initial_lr": group["lr"]} for group in groups]
        if self.name == "sgd":
            return torch.optim.SGD(groups, momentum=self.betas[0])
        kind = torch.optim.AdamW if self.name == "adamw" else torch.optim.Adam
        return kind(groups, betas=self.betas, fused=fused or None)


@dataclass(frozen=True)
class Schedule:
    name: ScheduleName
    warmup_steps: int
    cycles: int
    power: float
    decay_per_epoch: float
    decay_after_epoch: int
    drop_at_epoch: int | None

    def __post_init__(self) -> None:
        require_choice("schedule", self.name, get_args(ScheduleName))
        require_at_least(0, warmup_steps=self.warmup_steps, schedule_power=self.power, drop_at_epoch=self.drop_at_epoch)
        require_at_least(1, schedule_cycles=self.cycles)
        require_share(decay_per_epoch=self.decay_per_epoch)

    def multiplier(self, total_steps: float) -> Callable[[int, int], float]:
        """The factor on the learning rate, given the steps already taken and the epoch."""
        by_step = self._by_step(total_steps)

        def factor(step: int, epoch: int) -> float:
            decayed_epochs = max(epoch - self.decay_after_epoch, 0) if self.name == "exponential" else 0
            dropped = self.drop_at_epoch is not None and epoch >= self.drop_at_epoch
            return by_step(step) * self.decay_per_epoch**decayed_epochs * (0.1 if dropped else 1)

        return factor

    def _by_step(self, total_steps: float) -> Callable[[int], float]:
        from transformers.optimization import get_scheduler

        name = "constant_with_warmup" if self.name in ("constant", "exponential") else self.name
        if name != "constant_with_warmup" and not 0 <= total_steps < math.inf:
            raise UserError(f"schedule={self.name!r} needs an end. Set the Trainer's max_steps or max_epochs.")
        options: dict[str, dict[str, float]] = {
            "cosine_with_restarts": {"num_cycles": self.cycles},
            "polynomial": {"power": self.power, "lr_end": 0.0},
        }
        end = max(total_steps, self.warmup_steps + 1)
        scheduler: Any = get_scheduler(
            name,
            torch.optim.SGD([torch.zeros(1)], lr=1.0),
            self.warmup_steps,
            end,  # type: ignore[arg-type]
            options.get(name),
        )
        return lambda step: scheduler.lr_lambdas[0](min(step, end))  # Beyond its end, a cosine would climb again.
