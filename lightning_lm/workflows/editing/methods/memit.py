"""MEMIT (Meng et al. 2023, "Mass-Editing Memory in a Transformer"): many facts, spread over several MLP matrices.

Unlike there, the keys of earlier batches are kept as AlphaEdit keeps them, so that a later batch does not undo them,
and λ follows the width of a key and the number of edits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.errors import require_at_least
from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.facts import (
    bare_states,
    encoded_fact,
    has_subject,
    mean_keys,
    written_prefixes,
)
from lightning_lm.workflows.editing.locating.least_squares import LeastSquares
from lightning_lm.workflows.editing.locating.targets import TargetSearch, state_sizes
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.methods.interface import MakeEdits
from lightning_lm.workflows.editing.records import Record


@dataclass(frozen=True)
class Memit(TargetSearch):
    """Adds Δ = RKᵀ(λC + KKᵀ)⁻¹ to each layer.

    Args:
        preserve: λ, as a multiple of a key's width. More keeps ordinary text better, and makes edits weaker.
    """

    preserve: float = 1.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1e-6, preserve=self.preserve)

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        edited.require_closed_form(records)

    def prepare(self, edited: EditedModel) -> MakeEdits:
        moments = edited.second_moments(edited.layers()).items()
        solvers = {
            layer: self.solver(edited.caution * statistics.regularized(second_moment, edited.blocks.device))
            for layer, second_moment in tqdm(moments, "Inverting statistics", leave=False, unit="layer", delay=2)
        }
        return Spreading(edited, self, solvers)

    def solver(self, second_moment: Tensor) -> LeastSquares:
        return LeastSquares(statistics.inverse(self.preserve * len(second_moment) * second_moment))


class Spreading:
    """Finds the state that each fact needs at the last edited layer, and lets each layer make up its share."""

    def __init__(self, edited: EditedModel, search: TargetSearch, solvers: Mapping[int, LeastSquares]) -> None:
        self.edited, self.search, self.solvers = edited, search, solvers
        self.prefixes = written_prefixes(edited.blocks, edited.encoder, search.prefixes, edited.seed)
        self._keep_earlier()

    def __call__(self, records: Sequence[Record]) -> None:
        blocks, last = self.edited.blocks, max(self.solvers)
        facts = [encoded_fact(record, self.edited.encoder, self.prefixes) for record in records]
        deltas = self.search.deltas(blocks, facts, last, state_sizes(blocks, facts, last))
        targets = bare_states(blocks, facts, last) + deltas
        for done, (layer, solver) in enumerate(self.solvers.items()):
            residuals = (targets - bare_states(blocks, facts, last)) / (len(self.solvers) - done)
            self.edited.add(blocks.names[layer], solver.change(mean_keys(blocks, facts, layer), residuals))

    def _keep_earlier(self) -> None:
        """The papers store the sum of the earlier KKᵀ. From the edits themselves, it serves any layers and method."""
        with_subjects = filter(has_subject, self.edited.earlier)
        facts = [encoded_fact(record, self.edited.encoder, self.prefixes) for record in with_subjects]
        if without := len(self.edited.earlier) - len(facts):
            self.edited.notes.append(f"{without:,} of the earlier edits have no subject, so nothing protects them.")
        for layer, solver in self.solvers.items() if facts else ():
            solver.keep(mean_keys(self.edited.blocks, facts, layer))
