"""The losses of edits: the one whose gradient is edited, and the one that trains the editor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.training.throughput import forward_flops
from lightning_lm.workflows.editing.cases import Case, Item
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel, Factors
from lightning_lm.workflows.editing.methods.mend import Editor

Grouped = Sequence[Sequence[Case]]
CHANGED, KEPT = ("edit", "rephrasings"), ("neighbours", "unrelated")


class Items(NamedTuple):
    """Some fields of every case, in order. Each has the number of its group and of its case."""

    items: list[Item]
    owners: list[int]
    cases: list[int]

    @classmethod
    def of(cls, groups: Grouped, *fields: str) -> "Items":
        found = cls([], [], [])
        owned_cases = [(owner, case) for owner, group in enumerate(groups) for case in group]
        for number, (owner, case) in enumerate(owned_cases):
            own = [item for field in fields for item in ([case.edit] if field == "edit" else getattr(case, field))]
            found.items.extend(own)
            found.owners.extend([owner] * len(own))
            found.cases.extend([number] * len(own))
        return found

    @property
    def sizes(self) -> list[int]:
        return [len(item.answer) for item in self.items]

    def targets(self, device: torch.device) -> Tensor:
        return torch.tensor([token for item in self.items for token in item.answer], dtype=torch.long, device=device)

    def summed_means(self, by_token: Tensor) -> Tensor:
        """Return the sum over cases of the mean over the case's items of the mean over the item's tokens."""
        cases, sizes = torch.tensor(self.cases), torch.tensor(self.sizes)
        return by_token @ (1 / (cases.bincount()[cases] * sizes)).repeat_interleave(sizes).to(by_token)

    def nll(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.targets(logits.device), reduction="none")


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """Return KL(before ‖ after) for each row of logits."""
    return F.kl_div(after.log_softmax(-1), before.log_softmax(-1), reduction="none", log_target=True).sum(-1)


def edit_factors(model: EditableModel, groups: Grouped, earlier: Edit) -> dict[str, Factors]:
    edits = Items.of(groups, "edit")
    return model.factors(edits.items, edits.owners, earlier, lambda logits: edits.summed_means(edits.nll(logits)))


def editor_loss(model: EditableModel, groups: Grouped, edit: Edit, edit_weight: float) -> Tensor:
    """Return the editor's loss, summed over cases.

    It includes the edit's own prompt: with rephrasings alone, success on that prompt decays.
    """
    changed, kept = Items.of(groups, *CHANGED), Items.of(groups, *KEPT)
    with torch.no_grad():
        before = model.split.logits(model.states(kept.items, kept.owners, {}))
    logits = model.split.logits(model.states(changed.items + kept.items, changed.owners + kept.owners, edit))
    answers, after = logits.split([sum(changed.sizes), sum(kept.sizes)])
    return edit_weight * changed.summed_means(changed.nll(answers)) + kept.summed_means(divergence(before, after))


def loss_flops(model: EditableModel, editor: Editor, groups: Grouped) -> int:
    """Return the FLOPs of `edit_factors`, the editor and `editor_loss`, with their backward passes."""
    edits = Items.of(groups, "edit")
    body = [(name, own) for name, own in model.model.named_modules() if own is not model.split.linear]
    first_edited = next(at for at, (name, _) in enumerate(body) if name in model.layers)

    def one_pass(items: Items, start: int = 0) -> int:
        answers, prompts = sum(items.sizes), sum(len(item.prompt) for item in items.items)
        total = forward_flops([model.split.linear]) * answers
        for name, layer in body[start:]:
            if not model.model.config.is_encoder_decoder:
                positions = prompts + answers - len(items.items)
            elif "decoder" in name:
                positions = answers
            else:
                positions = prompts
            total += forward_flops([layer]) * positions
        return total

    with_gradient = Items.of(groups, "edit", *CHANGED, *KEPT)
    passes = one_pass(Items.of(groups, *KEPT)) + one_pass(with_gradient) + one_pass(with_gradient, first_edited)
    return passes + editor.training_flops() * sum(len(one.prompt) + len(one.answer) - 1 for one in edits.items)
