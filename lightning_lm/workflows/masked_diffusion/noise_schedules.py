"""Noise schedules, each defined by m(t), the probability that a token is masked at time t in [0, 1].

After MDLM (Sahoo et al. 2024). With σ = −ln(1 − m), the "linear" and "geometric" schedules are those shapes in σ.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_lm.errors import UserError, require_choice

NoiseName = Literal["loglinear", "cosine", "cosine_squared", "linear", "geometric", "polynomial"]

_NEVER_MASKED = 1e-3  # What the first three schedules leave visible at t = 1.
_LARGEST_SIGMA = 20.0
_BISECTIONS = 60


@dataclass(frozen=True)
class NoiseSchedule:
    """Times are float64 tensors on the CPU."""

    name: NoiseName = "loglinear"
    sigma_min: float = 1e-4
    sigma_max: float = _LARGEST_SIGMA
    power: float = 1.0

    def __post_init__(self) -> None:
        require_choice("noise", self.name, get_args(NoiseName))
        lowest = 0 if self.name == "linear" else 1e-12
        if not lowest <= self.sigma_min < min(self.sigma_max, 1) or self.power <= 0:
            raise UserError(
                f"sigma_min={self.sigma_min}, sigma_max={self.sigma_max}, noise_power={self.power}: expected "
                "0 < sigma_min < sigma_max, with sigma_min below 1, and a power above 0."
            )

    def masked(self, time: Tensor) -> Tensor:
        """m(t)"""
        if self.name == "loglinear":
            return (1 - _NEVER_MASKED) * time
        if self.name == "cosine":  # 1 − cos x, in a form that keeps its digits near 0.
            return (1 - _NEVER_MASKED) * 2 * torch.sin(math.pi / 4 * time) ** 2
        if self.name == "cosine_squared":
            return (1 - _NEVER_MASKED) * torch.sin(math.pi / 2 * time) ** 2
        if self.name == "linear":
            return -torch.expm1(-(self.sigma_min + time * (self.sigma_max - self.sigma_min)))
        if self.name == "geometric":
            return -torch.expm1(-(self.sigma_min ** (1 - time)) * self.sigma_max**time)
        return time**self.power

    def rate(self, time: Tensor) -> Tensor:
        """m′(t)"""
        with torch.inference_mode(False), torch.enable_grad():
            time = time.clone().requires_grad_()
            return torch.autograd.grad(self.masked(time).sum(), time)[0]

    def time(self, masked: Tensor) -> Tensor:
        """The t at which m(t) is `masked`, or the nearer end."""
        low = torch.zeros_like(masked)
        for halvings in range(1, _BISECTIONS):
            middle = low + 0.5**halvings
            low = torch.where(self.masked(middle) <= masked, middle, low)
        return low

    @property
    def ends(self) -> tuple[float, float]:
        """m(0) and m(1)"""
        first, last = self.masked(torch.tensor([0.0, 1.0], dtype=torch.float64)).tolist()
        return first, last


def sigma_of(masked: Tensor) -> Tensor:
    """What a network that is told the time is given."""
    return (-torch.log1p(-masked)).clamp(max=_LARGEST_SIGMA).float()
