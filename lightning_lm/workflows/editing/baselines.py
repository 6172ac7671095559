"""The baselines: gradient descent on the same weights until the edit holds, with or without a KL penalty.

Each step is a low-rank term, so a batch holds many edits here too. That rules out Adam. A step is sized to lower the
loss by a set number of nats to first order, so no rate has to be tuned for each model.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lm.models.modes import device_of
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel, Term, summed
from lightning_lm.workflows.editing.objective import Grouped, Items, divergence


@dataclass(frozen=True)
class FineTuning:
    model: EditableModel
    nats: float
    steps: int
    kl_weight: float

    def __call__(self, groups: Grouped, edit: Edit) -> Edit:
        """Return `edit` with each group's own on top of it. A group stops as soon as all its edits hold."""
        spares = Items.of(groups, "spare")
        with torch.no_grad():
            penalized = self.kl_weight and spares.items
            read = self.model.states(spares.items, spares.owners, edit).split(spares.sizes) if penalized else ()
        unfinished = set(range(len(groups)))
        for _ in range(self.steps):
            before = [states for states, owner in zip(read, spares.owners, strict=False) if owner in unfinished]
            step, wanted = self._step(
                [group if at in unfinished else [] for at, group in enumerate(groups)], edit, before
            )
            if not (unfinished := set(wanted.nonzero()[:, 0].tolist())):
                break
            edit = summed(edit, step)
        return edit

    def _step(self, groups: Grouped, edit: Edit, before: list[Tensor]) -> tuple[Edit, Tensor]:
        """Return one gradient step, and the fall in loss that it aims at for each group: 0 where all edits hold."""
        edits, spares = Items.of(groups, "edit"), Items.of(groups, *["spare"] * bool(before))
        wanted = torch.zeros(len(groups))

        def loss(logits: Tensor) -> Tensor:
            answers, after = logits.split([sum(edits.sizes), sum(spares.sizes)])
            nll, hits = edits.nll(answers), answers.argmax(-1) == edits.targets(answers.device)
            pieces = nll.detach().cpu().split(edits.sizes), hits.cpu().split(edits.sizes)
            for owner, own_nll, own_hits in zip(edits.owners, *pieces, strict=True):
                wanted[owner] += 0 if own_hits.all() else min(self.nats, float(own_nll.mean()) / 2)
            if not before:
                return edits.summed_means(nll)
            penalty = spares.summed_means(divergence(self.model.split.logits(torch.cat(before)), after))
            return edits.summed_means(nll) + self.kl_weight * penalty

        factors = self.model.factors(edits.items + spares.items, edits.owners + spares.owners, edit, loss)
        with torch.autocast(device_of(self.model.model).type, enabled=False):  # Squares overflow float16.
            gradient = {name: own.term(len(groups)).compact() for name, own in factors.items()}
            squared_norm = torch.stack([((u @ u.mT) * (d @ d.mT)).sum((1, 2)) for u, d in gradient.values()]).sum(0)
        rate = (wanted.to(squared_norm.device) / squared_norm.clamp(min=1e-20))[:, None, None]
        return {name: Term(u, -rate * d) for name, (u, d) in gradient.items()}, wanted
