"""Spares the last block's MLP the positions whose states nobody reads, which matters most for a shallow model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.sharding import is_sharded


def last_mlp(model: Any) -> nn.Module | None:
    """Return the MLP of a causal model's last block, if it has one. A sharded one could not try it alone."""
    if model.config.is_encoder_decoder or is_sharded(model):
        return None
    blocks = transformer_blocks(model)
    return getattr(blocks[-1], "mlp", None) if blocks else None


@contextmanager
def only_at_end(mlp: nn.Module, positions: int) -> Iterator[None]:
    """Have the MLP compute only the last `positions` of each row, and give 0 at the others."""
    skipped = 0

    def before(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal skipped
        skipped = max(0, arguments[0].shape[1] - positions)
        return arguments[0][:, skipped:].contiguous(), *arguments[1:]

    def after(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return F.pad(output, (0, 0, skipped, 0))

    with mlp.register_forward_pre_hook(before), mlp.register_forward_hook(after):
        yield
