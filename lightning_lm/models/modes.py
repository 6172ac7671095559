"""Evaluating a model in the middle of someone's training, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_lm.errors import UserError
from lightning_lm.models.sharding import is_sharded
from lightning_lm.randomness import kept_torch_rng
from lightning_lm.torch_internals import without_mixed_precision


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each submodule's own mode and the random state come back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), kept_torch_rng(device_of(model)):
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Full float32 arithmetic, whatever the Trainer's precision: in 16 bits a few greedy choices in a hundred flip."""
    narrow = [(p, p.data) for p in model.parameters() if p.dtype in (torch.bfloat16, torch.float16)]
    if narrow and is_sharded(model):
        raise UserError(
            "A model sharded in 16 bits cannot be measured in float32. Train with precision='bf16-mixed', which keeps "
            "float32 weights, or, for a callback, set its float32=False."
        )
    try:
        for parameter, stored in narrow:
            with torch.inference_mode(False):
                parameter.data = stored.float()
        with torch.autocast(device_of(model).type, enabled=False), _exact_products(), without_mixed_precision(model):
            yield
    finally:
        for parameter, stored in narrow:
            parameter.data = stored


def reconcile_tf32_switches() -> None:
    """Set torch's older switch for float32 products to what `fp32_precision` says, which leaves the arithmetic alone.

    While the two differ, torch raises in whatever reads the older one, as Lightning does when it sets up a GPU.
    """
    gpu, cpu = _product_precisions()
    if cpu == "bf16":
        older = "medium"
    elif "tf32" in (gpu, cpu):
        older = "high"
    else:
        older = "highest"
    _set_product_precisions(older, gpu, cpu)


@contextmanager
def _exact_products() -> Iterator[None]:
    before = _product_precisions()
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The user has set only the newer switches.
        reconcile_tf32_switches()
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        _set_product_precisions(older, *before)


def _product_precisions() -> tuple[str, str]:
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]


def _set_product_precisions(older: str, gpu: str, cpu: str) -> None:
    torch.set_float32_matmul_precision(older)  # This sets the newer switches too.
    if _product_precisions() != (gpu, cpu):
        torch.backends.cuda.matmul.fp32_precision = gpu
        torch.backends.mkldnn.matmul.fp32_precision = cpu  # type: ignore[attr-defined]
