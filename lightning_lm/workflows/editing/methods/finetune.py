"""Plain fine-tuning: Adam on one MLP matrix, with the loss on the target's tokens alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from lightning_lm.errors import require_at_least
from lightning_lm.models.anatomy import linear_shape
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.editing.low_rank import EditableModel
from lightning_lm.workflows.editing.mass.edited_model import EditedModel, added_to_outputs
from lightning_lm.workflows.editing.methods.interface import MakeEdits
from lightning_lm.workflows.editing.records import Record

_EDITS_IN_A_STEP = 32


@dataclass(frozen=True)
class FineTune:
    """Stops after the first epoch in which every target was already the likeliest continuation.

    Args:
        epochs: The most passes over a batch of edits.
        rate: Adam's rate, as a share of the root mean square of the matrix.
    """

    epochs: int = 25
    rate: float = 0.005

    def __post_init__(self) -> None:
        require_at_least(1, epochs=self.epochs)
        require_at_least(1e-9, rate=self.rate)

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        edited.require_layers(most=1)

    def prepare(self, edited: EditedModel) -> MakeEdits:
        return partial(self._make, edited, EditableModel(edited.model, {}))

    @torch.enable_grad()
    def _make(self, edited: EditedModel, model: EditableModel, records: Sequence[Record]) -> None:
        # With nothing to preserve ordinary text, a late layer does several times less damage than an early one.
        is_chosen = edited.given_layers is not None or edited.trace is not None
        layer = edited.layers(most=1)[0] if is_chosen else len(edited.blocks) - 2
        matrix: Any = edited.blocks.matrices[layer]
        items = [edited.encoder.item(record.prompt, record.target, record.place) for record in records]
        change = torch.zeros((linear_shape(matrix) or ())[::-1], device=matrix.weight.device, requires_grad=True)
        optimizer = torch.optim.Adam([change], lr=self.rate * float(matrix.weight.float().square().mean().sqrt()))

        def step(members: Sequence[int]) -> bool:
            """Take a step unless these edits all hold, and return whether they did."""
            own = [items[index] for index in members]
            logits = model.split.logits(model.states(own, [0] * len(own), {}))
            targets = torch.tensor([token for item in own for token in item.answer], device=logits.device)
            if (logits.argmax(-1) == targets).all():
                return True
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets).backward(inputs=[change])
            optimizer.step()
            return False

        with added_to_outputs(matrix, lambda: change):
            for epoch in tqdm(range(self.epochs), "Fine-tuning", leave=False, unit="epoch", delay=2):
                order = numpy_rng(edited.seed, "finetune", epoch).permutation(len(items)).tolist()
                held = [step(order[at : at + _EDITS_IN_A_STEP]) for at in range(0, len(order), _EDITS_IN_A_STEP)]
                if all(held):
                    break
        edited.add(edited.blocks.names[layer], change.detach())
