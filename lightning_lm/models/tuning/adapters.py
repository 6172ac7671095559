"""Small modules that are hooked onto a frozen model's parts, so that its own weights keep their names.

- Bottleneck adapters: Houlsby et al. 2019, and Pfeiffer et al. 2021.
- The scaled parallel adapter: He et al. 2022, "Towards a Unified View of Parameter-Efficient Transfer Learning".
- Compacter: Karimi Mahabadi et al. 2021.
- The gates of UniPELT: Mao et al. 2022. There a gate is averaged over the sequence, which would let a causal model
  see later tokens. Here each token has its own.

Each adds exactly 0 at the start. They are small, and stay in float32 whatever the model's type.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.models.modes import device_of


class Bottleneck(nn.Module):
    """scale · up(activation(down(x))), times a learned gate of x if `gated`."""

    def __init__(
        self, down: nn.Module, activation: nn.Module, up: nn.Module, scale: float = 1.0, gate: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.down, self.activation, self.up, self.scale, self.gate = down, activation, up, scale, gate

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(next(self.parameters()).dtype)
        change = self.scale * self.up(self.activation(self.down(inputs)))
        return change if self.gate is None else change * self.gate(inputs).sigmoid()


def bottleneck(width: int, size: int, scale: float = 1.0, gated: bool = False) -> Bottleneck:
    up = _zeroed(nn.Linear(size, width))
    return Bottleneck(nn.Linear(width, size), nn.ReLU(), up, scale, nn.Linear(width, 1) if gated else None)


def gated_lora(inputs: int, outputs: int, rank: int, alpha: float, dropout: float) -> Bottleneck:
    down = nn.Sequential(nn.Dropout(dropout), nn.Linear(inputs, rank, bias=False))
    return Bottleneck(
        down, nn.Identity(), _zeroed(nn.Linear(rank, outputs, bias=False)), alpha / rank, nn.Linear(inputs, 1)
    )


class KroneckerLinear(nn.Module):
    """A linear layer whose weight is Σᵢ ruleᵢ ⊗ (leftᵢ rightᵢ). The rule is shared, so it is asked for and not held."""

    def __init__(self, inputs: int, outputs: int, rule: Callable[[], Tensor], rank: int, zero: bool) -> None:
        super().__init__()
        self.rule, dimension = rule, len(rule())
        self.left = nn.Parameter(torch.randn(dimension, inputs // dimension, rank) / math.sqrt(inputs * rank))
        self.right = nn.Parameter(torch.randn(dimension, rank, outputs // dimension) * (not zero))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = einsum(self.rule(), self.left @ self.right, "i a b, i c d -> a c b d")
        return F.linear(inputs, rearrange(blocks, "a c b d -> (b d) (a c)"), self.bias)


def compacter(width: int, size: int, rule: Callable[[], Tensor], rank: int) -> Bottleneck:
    return Bottleneck(
        KroneckerLinear(width, size, rule, rank, False), nn.GELU(), KroneckerLinear(size, width, rule, rank, True)
    )


def attach(part: nn.Module, adapter: nn.Module, beside: bool) -> None:
    """Add to the part's output what the adapter makes of that output, or with `beside` of the part's input."""
    part.add_module("adapter", adapter.to(device_of(part)))  # A quantized base is loaded straight onto the GPU.
    part.register_forward_hook(_add_beside if beside else _add_after)


def _add_after(part: Any, _: Any, output: Tensor) -> Tensor:
    return output + part.adapter(output).to(output.dtype)


def _add_beside(part: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + part.adapter(inputs[0]).to(output.dtype)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
