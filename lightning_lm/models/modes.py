"""Evaluating a model in the middle of someone's training, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_lm.errors import UserError
from lightning_lm.models.sharding import is_sharded
from lightning_lm.randomness import kept_torch_rng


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
    matmul = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        for parameter, stored in narrow:
            with torch.inference_mode(False):
                parameter.data = stored.float()
        with torch.autocast(device_of(model).type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        for parameter, stored in narrow:
            parameter.data = stored
