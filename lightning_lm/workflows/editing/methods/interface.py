"""What `lightning_lm.edit` asks of a method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from lightning_lm.workflows.editing.records import Record

if TYPE_CHECKING:
    from lightning_lm.workflows.editing.mass.edited_model import EditedModel

MakeEdits = Callable[[Sequence[Record]], None]


class Method(Protocol):
    """Ours are dataclasses of their settings. A method changes weights through `edited.add` alone."""

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        """Raise a `UserError` for a model or an edit that this method cannot serve. It is called before any work."""

    def prepare(self, edited: EditedModel) -> MakeEdits:
        """Do the work that all batches share, and return the function that makes one batch of edits."""
