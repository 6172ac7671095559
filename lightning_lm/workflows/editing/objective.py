"""The losses of edits: the one whose gradient is edited, and the one that trains the editor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.models.anatomy import stacks
from lightning_lm.models.flops import attention_flops, body_flops, forward_flops, reads_target
from lightning_lm.models.towers import of_text
from lightning_lm.workflows.editing.cases import Case, Item
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel, Factors

if TYPE_CHECKING:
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


def loss_flops(model: EditableModel, editor: "Editor", groups: Grouped) -> int:
    """Return the FLOPs of `edit_factors`, the editor and `editor_loss`, with their backward passes."""
    body = body_flops(model.model)
    if body is None:
        return 0
    names, own_stacks = list(body), of_text(model.model, stacks(model.model))
    behind_edit = names[min(map(names.index, model.layers)) :]  # The layers that the backward pass reaches.

    def positions(items: Items, layer: str) -> int:
        answers, prompts = sum(items.sizes), sum(len(item.prompt) for item in items.items)
        if not model.model.config.is_encoder_decoder:
            return prompts + answers - len(items.items)
        return answers if reads_target(layer) else prompts

    def linear(items: Items, layers: list[str]) -> int:
        head = forward_flops([model.split.linear]) * sum(items.sizes)
        return head + sum(body[name].forward * positions(items, name) for name in layers)

    def attention(item: Item) -> int:
        prompt, answer = len(item.prompt), len(item.answer)
        if not model.model.config.is_encoder_decoder:
            return attention_flops(own_stacks[0], prompt + answer - 1) * (prompt + answer - 1)
        encoder, decoder = own_stacks
        of_answer = attention_flops(decoder, prompt) + attention_flops(decoder, answer)
        return attention_flops(encoder, prompt) * prompt + of_answer * answer

    edits, kept = Items.of(groups, "edit"), Items.of(groups, *KEPT)
    with_gradient = Items.of(groups, "edit", *CHANGED, *KEPT)
    total = linear(kept, names) + linear(with_gradient, names) + linear(with_gradient, behind_edit)
    total += sum(map(attention, kept.items + with_gradient.items))
    total += 2 * sum(map(attention, with_gradient.items)) * len(behind_edit) // len(names)
    edited = Items.of(groups, *CHANGED, *KEPT)
    for name, shape in editor.shapes.items():  # An edit has a term for each position of its group.
        total += 6 * sum(shape) * positions(edits, name) * positions(edited, name) // max(1, len(groups))
    return total + editor.training_flops() * sum(len(one.prompt) + len(one.answer) - 1 for one in edits.items)
