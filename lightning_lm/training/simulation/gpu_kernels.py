"""The operations that keep other tensors for the backward pass on a GPU than on a CPU, as a GPU runs them.

Fake tensors claim to be on the CPU, since autograd cannot go through fake CUDA tensors on a machine with no GPU.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_lm.torch_internals import replaced_kernels

aten = torch.ops.aten

# Of the operations that CUDA's autocast casts and the CPU's does not, those that networks apply to their activations.
IN_FLOAT32 = (
    "exp",
    "expm1",
    "group_norm",
    "layer_norm",
    "log",
    "log1p",
    "log_softmax.int",
    "logsumexp",
    "pow.Tensor_Scalar",
    "reciprocal",
    "rms_norm",
    "rsqrt",
    "softmax.int",
    "softplus",
)
IN_WIDEST_TYPE = ("addcdiv", "addcmul")


def gpu_kernels() -> AbstractContextManager[None]:
    """Within this, operations on the CPU's tensors allocate as CUDA's do. Attention gives no values."""
    kernels: dict[tuple[str, str], Callable[..., Any]] = {
        ("scaled_dot_product_attention", "AutogradCPU"): _attention,
        ("dropout", "AutogradCPU"): _dropout,
    }
    for name in (*IN_FLOAT32, *IN_WIDEST_TYPE):
        kernels[name, "AutocastCPU"] = functools.partial(_autocast, name)
    return replaced_kernels(kernels)


def _autocast(name: str, *arguments: Any, **options: Any) -> Any:
    types = {value.dtype for value in arguments if isinstance(value, Tensor)}
    if name in IN_FLOAT32 or torch.float32 in types:
        arguments = tuple(map(_widened, arguments))
    with torch.autocast("cpu", enabled=False):
        return operator.attrgetter(name)(aten)(*arguments, **options)


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_narrow else value


def _dropout(values: Tensor, share: float, train: bool) -> Tensor:
    """A GPU keeps a byte for each value, where a CPU keeps a number."""
    return aten.native_dropout(values, share, True)[0] if train and share else values


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype)  # The kernels take a mask that is added.
    return _FusedAttention.apply(query, key, value, mask)


class _FusedAttention(torch.autograd.Function):
    """Allocates as flash and memory-efficient attention do. With dropout, a CPU would keep every attention weight."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        # The kernels write positions before heads, so that joining the heads copies nothing.
        *rows, heads, positions, _ = query.shape if query.ndim > 2 else (1, *query.shape)
        strides = torch.empty(*rows, positions, heads, value.shape[-1], device="meta").transpose(-2, -3).stride()
        output = torch.empty_strided((*query.shape[:-1], value.shape[-1]), strides[-query.ndim :], dtype=query.dtype)
        ctx.save_for_backward(query, key, value, mask, output, torch.empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, *_ = ctx.saved_tensors
        summed_for_query = torch.empty_like(query, dtype=torch.float32)
        gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        to_mask = query.new_empty(*query.shape[:-1], key.shape[-2]) if ctx.needs_input_grad[3] else None
        del summed_for_query
        return *gradients, None if to_mask is None else to_mask.sum_to_size(mask.shape)
