"""ROME (Meng et al. 2022, "Locating and Editing Factual Associations in GPT"): a rank-one change for each fact.

The original mixes a key from prefixed prompts with one from the bare prompt, by which one edit can wreck the model
(Gupta et al. 2024). Here one key serves throughout. Edits are always made one after another, and nothing protects
the earlier ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.facts import encoded_fact, mean_keys, written_prefixes
from lightning_lm.workflows.editing.locating.targets import TargetSearch, state_sizes
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.methods.interface import MakeEdits
from lightning_lm.workflows.editing.records import Record


@dataclass(frozen=True)
class Rome(TargetSearch):
    """Adds Δ = δ(C⁻¹k)ᵀ / (kᵀC⁻¹k) to one layer. Its h is the MLP's output, which is smaller than the block's."""

    rate: float = 0.5
    clip: float = 4.0

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        edited.require_closed_form(records, most_layers=1)

    def prepare(self, edited: EditedModel) -> MakeEdits:
        blocks, [layer] = edited.blocks, edited.layers(most=1)
        inverse = statistics.inverse(statistics.regularized(edited.second_moments([layer])[layer], blocks.device))
        prefixes = written_prefixes(blocks, edited.encoder, self.prefixes, edited.seed)

        def make(records: Sequence[Record]) -> None:
            for record in tqdm(records, "Editing", leave=False, unit="edit", delay=2):
                facts = [encoded_fact(record, edited.encoder, prefixes)]
                [delta] = self.deltas(blocks, facts, layer, state_sizes(blocks, facts, layer, of_mlp=True))
                edited.add(blocks.names[layer], rank_one_change(mean_keys(blocks, facts, layer)[0], delta, inverse))

        return make


def rank_one_change(key: Tensor, delta: Tensor, inverse: Tensor) -> Tensor:
    """Return the change that adds exactly `delta` at the key, and the least at ordinary keys. `inverse` is C⁻¹."""
    direction = inverse @ key.to(inverse)
    return torch.outer(delta.to(inverse), direction / (direction @ key.to(inverse)))
