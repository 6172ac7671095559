"""C, the mean of kkᵀ over the keys of ordinary text."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.workflows.editing.locating.blocks import Blocks

# Of C's mean eigenvalue. It keeps C invertible where the text has fewer distinct keys than a key has numbers.
RIDGE = 1e-3


def regularized(second_moment: Tensor, device: torch.device) -> Tensor:
    """Return C with its ridge, in float64, on the device if that has the type."""
    exact = second_moment.to(device if device.type == "cuda" else "cpu", torch.float64, copy=True)
    exact.diagonal().add_(RIDGE * exact.diagonal().mean())
    return exact


def inverse(second_moment: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(second_moment))


def second_moments(blocks: Blocks, passages: Sequence[list[int]], layers: Sequence[int]) -> dict[int, Tensor]:
    """Return each layer's C in float32, on the CPU. The passages are of one length."""
    sums: dict[int, Tensor] = {}

    def add(layer: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        keys = inputs[0].flatten(0, -2).float()
        if layer not in sums:
            sums[layer] = keys.new_zeros(keys.shape[1], keys.shape[1])
        sums[layer].addmm_(keys.T, keys)

    tokens = torch.tensor(passages)
    batches = tokens.split(rows_per_pass(blocks.model, tokens.shape[1]))
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks.matrices[layer].register_forward_pre_hook(partial(add, layer)))
        for batch in tqdm(batches, "Key statistics", leave=False, unit="batch", delay=2):
            blocks.run_up_to(blocks.matrices[max(layers)], batch)
    return {layer: (total / tokens.numel()).cpu() for layer, total in sums.items()}
