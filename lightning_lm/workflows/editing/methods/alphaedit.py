"""AlphaEdit (Fang et al. 2025): MEMIT, with each change confined to the directions that ordinary keys hardly have.

The paper's cut-off of 0.02 for C's eigenvalues and its ρ of 10 suit the scale of one model's keys. Here the cut-off
is a share of the directions, and ρ a multiple of the eigenvalue at the cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lm.errors import require_at_least, require_share
from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.least_squares import LeastSquares
from lightning_lm.workflows.editing.locating.targets import TargetSearch
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.methods.interface import MakeEdits
from lightning_lm.workflows.editing.methods.memit import Spreading
from lightning_lm.workflows.editing.records import Record


@dataclass(frozen=True)
class AlphaEdit(TargetSearch):
    """Solves (P(KKᵀ + M) + ρI)Δᵀ = PKRᵀ for each layer, where M sums KKᵀ over the earlier batches.

    Args:
        null_share: P projects onto this share of C's eigenvectors, those of the least eigenvalues.
        preserve: ρ, as a multiple of a key's width times the mean of those eigenvalues.
    """

    null_share: float = 0.7
    preserve: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(null_share=self.null_share)
        require_at_least(1e-6, null_share=self.null_share, preserve=self.preserve)

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        edited.require_closed_form(records)

    def prepare(self, edited: EditedModel) -> MakeEdits:
        solvers = {}
        for layer, second_moment in edited.second_moments(edited.layers()).items():
            values, vectors = torch.linalg.eigh(statistics.regularized(second_moment, edited.blocks.device))
            rank = max(1, round(self.null_share * len(values)))
            ridge = edited.caution * self.preserve * len(values) * float(values[:rank].mean())
            solvers[layer] = null_space_solver(vectors[:, :rank], ridge)
            edited.notes.append(
                f"In layer {layer}, P has rank {rank:,} of {len(values):,}, with eigenvalues up to "
                f"{values[rank - 1]:.2g}, and ρ is {ridge:.2g}."
            )
        return Spreading(edited, self, solvers)


def null_space_solver(basis: Tensor, ridge: float) -> LeastSquares:
    """The paper's equation is least squares that starts from A⁻¹ = P / ρ. P projects onto the columns of `basis`."""
    return LeastSquares(basis @ basis.T / ridge)
