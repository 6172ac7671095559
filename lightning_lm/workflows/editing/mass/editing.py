"""The order of one call of `edit`: check, measure, make each batch of edits, and measure again."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from lightning_lm.console import say
from lightning_lm.errors import UserError
from lightning_lm.models.modes import evaluating
from lightning_lm.workflows.editing.locating.tracing import trace
from lightning_lm.workflows.editing.mass.conflicts import overlap_notes
from lightning_lm.workflows.editing.mass.damage import Damage, curve_point
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.mass.result import edit_metrics, failures
from lightning_lm.workflows.editing.methods.interface import Method
from lightning_lm.workflows.editing.records import Record

Row = dict[str, Any]

_MOST_POINTS = 10


@dataclass(frozen=True)
class Edited:
    metrics: dict[str, float]
    outcomes: list[Row]
    tables: dict[str, list[Row]]

    @property
    def loss_rise(self) -> float:
        rise = self.metrics["edit/text_loss_change"]
        return rise if math.isfinite(rise) else math.inf


class Editing:
    """Building it finds every fault in the input, and does no long work."""

    def __init__(self, edited: EditedModel, method: Method, records: Sequence[Record], length: int) -> None:
        self.edited, self.method, self.records = edited, method, records
        with frozen(edited.model):
            method.check(edited, records)
            self.damage = Damage(edited, records, length)
        edited.notes += [*overlap_notes(records), *self.damage.notes]

    def run(self, batch_size: int | None, facts_to_trace: Sequence[Record] | None) -> Edited:
        """Make the edits, which stay in force even after an error."""
        edited, damage, size = self.edited, self.damage, batch_size or len(self.records)
        batches = [self.records[at : at + size] for at in range(0, len(self.records), size)]
        curve, seconds = [], 0.0
        with frozen(edited.model):
            self._say_notes()
            if facts_to_trace is not None:
                edited.trace = trace(edited.blocks, edited.encoder, facts_to_trace, edited.seed)
                if edited.trace.is_weak:
                    say("Causal tracing found hardly any effect at the subject, so its choice of layers is a guess.")
            before = damage.before()
            if not np.isfinite(before.text_losses).all():
                raise UserError("The model's loss on ordinary text is not finite before any edit. Name a sound model.")
            make = self.method.prepare(edited)
            self._say_notes()
            bar = tqdm(batches, "Batches", leave=False, unit="batch", delay=2, disable=len(batches) == 1)
            for number, batch in enumerate(bar, start=1):
                start = time.perf_counter()
                make(batch)
                seconds += time.perf_counter() - start
                if is_on_curve(number, len(batches)):
                    curve.append(damage.on_the_way(number * size))
            say(f"Changed {', '.join(edited.changed)}.")
            after = damage.after()
        curve.append(curve_point(len(damage.records), after.rows[damage.earlier :], after.text_losses))
        scores, outcomes = damage.table(before, after), damage.outcomes(before, after)
        shown = ("place", "prompt", "target", "continuation")
        failed = [{name: row[name] for name in shown} for row in failures(outcomes)]
        tables = {"scores": scores, "curve": curve, "failed": failed}
        if edited.trace:
            tables["causal_trace"] = edited.trace.rows()
        return Edited(edit_metrics(scores) | {"perf/edit_seconds": seconds}, outcomes, tables)

    def _say_notes(self) -> None:
        say(*self.edited.notes)
        self.edited.notes.clear()


def is_on_curve(number: int, batches: int) -> bool:
    """Every batch before the last is, or of many batches the 1st, 2nd, 5th, 10th, 20th and so on."""
    return number < batches and (batches <= _MOST_POINTS or str(number).rstrip("0") in ("1", "2", "5"))


def require_not_wrecked(rise: float, earlier_rise: float, allowed: float, corpus: str) -> None:
    if rise + earlier_rise <= allowed:
        return
    found = f"rose by {rise:.2f} nats for each token" if math.isfinite(rise) else "is no longer finite"
    found += f", after {earlier_rise:.2f} from the earlier edits" if earlier_rise else ""
    raise UserError(
        f"The edits have wrecked the model, so they are undone and nothing is saved: its loss on {corpus} {found}, and "
        f"max_loss_rise is {allowed:g}. Make fewer edits, or use memit or alphaedit with a higher `preserve`. To keep "
        "such a model, pass --max-loss-rise inf."
    )


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout, and no gradient for any weight. A method may turn gradients on for tensors of its own."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.inference_mode(False), evaluating(model):
        try:
            model.requires_grad_(False)
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad_()
