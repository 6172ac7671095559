"""Cross-entropy through an output head, a few positions at a time, so that a batch's logits never exist at once.

Shapes: N positions, E the width of a state, V the vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.torch_internals import works_as_cpu

# A CPU multiplies by a large head a quarter faster in slices of this many ids, whose logits stay in its cache.
_IDS_AT_ONCE = 512
# For so few, as in decoding, it is up to twice as fast with the head as the left factor.
_FEW_POSITIONS = 5


def chunk_positions(vocab_size: int, device: torch.device) -> int:
    """Enough for an efficient product with the head. Beyond that, a CPU is faster while the logits fit its cache."""
    return max(256, 2**19 // vocab_size) if works_as_cpu(device) else min(16_384, max(1024, 2**28 // vocab_size))


def _is_sliced(weight: Tensor) -> bool:
    return works_as_cpu(weight.device) and weight.dtype == torch.float32 and len(weight) > 8 * _IDS_AT_ONCE


def _product(states: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """states Wᵀ, with no gradient."""
    size = _IDS_AT_ONCE if _is_sliced(weight) else len(weight)
    for rows, logits in zip(weight.split(size), out.split(size, 1), strict=True):
        torch.mm(states, rows.T, out=logits)
    return out


@dataclass(frozen=True)
class Head:
    """logits = softcap · tanh(scale · (states Wᵀ + b) / softcap), or without the cap."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, states: Tensor) -> Tensor:
        needs_linear = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if needs_linear or states.ndim != 2 or not _is_sliced(self.weight):
            return self.finish(F.linear(states, self.weight, self.bias).float())
        if len(states) <= _FEW_POSITIONS:
            linear = (self.weight @ states.T).T.contiguous()
        else:
            linear = _product(states, self.weight, states.new_empty(len(states), len(self.weight)))
        return self.finish(linear if self.bias is None else linear.add_(self.bias))

    def finish(self, linear: Tensor) -> Tensor:
        scaled = linear if self.scale == 1 else linear * self.scale
        return scaled if self.softcap is None else torch.tanh(scaled / self.softcap) * self.softcap


def chunked_cross_entropy(
    states: Tensor, head: Head, targets: Tensor, weights: Tensor | None = None, chunk: int | None = None
) -> tuple[Tensor, Tensor]:
    """The (weighted) sum of −ln p(target), and each position's own unweighted −ln p, which has no gradient.

    Args:
        states: [N, E].
        head: The output head.
        targets: [N].
        weights: [N].
        chunk: Positions at a time. By default chosen from the vocabulary's size.
    """
    chunk = chunk or chunk_positions(len(head.weight), states.device)
    return _ChunkedCrossEntropy.apply(
        states, head.weight, head.bias, head, targets, weights, chunk, torch.is_grad_enabled()
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while a chunk's logits are at hand, so none is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        weights: Tensor | None,
        chunk: int,
        with_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        device = states.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        gradients = [
            torch.zeros_like(tensor, dtype=exact) if with_grad and needed and tensor is not None else None
            for tensor, needed in zip((states, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        to_states, to_weight, to_bias = gradients
        losses = torch.empty(len(states), dtype=exact, device=device)
        buffer = torch.empty(min(chunk, len(states)), len(weight), dtype=dtype, device=device)
        with torch.autocast(device.type, enabled=False):
            states, weight = states.to(dtype), weight.to(dtype)
            for start in range(0, len(states), chunk):
                part = slice(start, start + chunk)
                wanted = targets[part, None]
                linear = _product(states[part], weight, buffer[: len(wanted)]).to(exact)
                logits = head.finish(linear if bias is None else linear.add_(bias))
                slope = None if head.softcap is None else 1 - (logits / head.softcap).square()
                log_p = torch.log_softmax(logits, -1, out=logits)
                losses[part] = -log_p.gather(1, wanted)[:, 0]
                if all(gradient is None for gradient in gradients):
                    continue
                error = log_p.exp_().scatter_add_(1, wanted, log_p.new_full(wanted.shape, -1))
                if slope is not None:
                    error.mul_(slope)
                if weights is not None:
                    error.mul_(weights[part, None])
                if to_bias is not None:
                    to_bias += error.sum(0)
                error = error.to(dtype)
                if to_states is not None:
                    to_states[part] = error @ weight
                if to_weight is not None and dtype == exact:
                    to_weight.addmm_(error.T, states[part])
                elif to_weight is not None:
                    to_weight += error.T @ states[part]
        ctx.gradients, ctx.scale = gradients, head.scale
        ctx.mark_non_differentiable(losses)
        return (losses if weights is None else losses * weights).sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place to spare a copy of the head's gradient, so there can be no second backward pass.
        gradients = ctx.gradients
        del ctx.gradients
        return *(None if g is None else g.mul_(upstream * ctx.scale) for g in gradients), *[None] * 5
