"""The change to a matrix that moves its outputs at some keys, and least disturbs those at all others.

Shapes: N keys, I and O the matrix's inputs and outputs. Rows are keys, so the papers' KKᵀ is KᵀK here.
"""

import torch
from torch import Tensor

_KEYS_AT_ONCE = 1024


class LeastSquares:
    """Holds A⁻¹ in float64, where A is the method's own term plus KᵀK of every key that it was told to keep.

    Woodbury's identity updates it, so a small batch of edits costs I² and not I³.
    """

    def __init__(self, inverse: Tensor) -> None:
        self.inverse = inverse

    def keep(self, keys: Tensor) -> None:
        """Make later changes leave the outputs at these [N, I] keys alone."""
        for part in keys.to(self.inverse).split(_KEYS_AT_ONCE):
            spread = part @ self.inverse
            overlaps = spread @ part.T + torch.eye(len(part)).to(spread)
            self.inverse.addmm_(spread.T, torch.linalg.solve(overlaps, spread), alpha=-1)

    def change(self, keys: Tensor, residuals: Tensor) -> Tensor:
        """Return the [O, I] change RᵀK(A + KᵀK)⁻¹, which adds about `residuals` at `keys`. Those are then kept."""
        self.keep(keys)
        return residuals.to(self.inverse).T @ (keys.to(self.inverse) @ self.inverse)
