"""The model that a method works on: its weights are changed in place, and can be put back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import is_transposed
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.blocks import Blocks
from lightning_lm.workflows.editing.locating.facts import encoded_fact, has_subject
from lightning_lm.workflows.editing.locating.tracing import Trace
from lightning_lm.workflows.editing.mass.conflicts import sharing_keys
from lightning_lm.workflows.editing.mass.corpus import Corpus
from lightning_lm.workflows.editing.records import Record

_MOST_LAYERS = 5
_MANY_EDITS = 100


@dataclass
class EditedModel:
    """`earlier` are the edits that the model already holds, which new ones should keep."""

    model: Any
    encoder: Encoder
    corpus: Corpus
    earlier: Sequence[Record] = ()
    seed: int = 0
    given_layers: Sequence[int] | None = None
    wants_trace: bool = False
    edits: int = _MANY_EDITS  # How many are to be made, in all batches.
    trace: Trace | None = None  # It is there by the time that a method prepares.
    notes: list[str] = field(default_factory=list)  # What a method has to tell the user.
    _originals: dict[str, Tensor] = field(default_factory=dict)
    _changes: dict[str, Tensor] = field(default_factory=dict)
    _hooks: list[Any] = field(default_factory=list)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.model)

    @property
    def changed(self) -> list[str]:
        """The names of the layers that were changed."""
        return list(self._changes)

    @property
    def caution(self) -> float:
        """The share of λ or ρ that applies. Few edits can afford less, and a common word's key needs that to move."""
        return min(1.0, max(0.1, (len(self.earlier) + self.edits) / _MANY_EDITS))

    def layers(self, most: int = _MOST_LAYERS) -> list[int]:
        """Return the layers to edit. By default they end a third of the way up, near those that the papers chose."""
        if self.given_layers is not None:
            return sorted(set(map(int, self.given_layers)))
        last = len(self.blocks) // 3
        count = min(most, last + 1)
        return self.trace.best_layers(count) if self.trace else list(range(last + 1 - count, last + 1))

    def require_layers(self, most: int | None = None) -> None:
        """Refuse a quantized model, and layers that it lacks or that are more than a method takes."""
        if getattr(self.model, "is_quantized", False):
            raise UserError(
                "The model's layers are quantized, and rounding would lose the edits. Edit its unquantized weights, "
                "and quantize the result."
            )
        layers, last = self.layers(most or _MOST_LAYERS), len(self.blocks) - 2
        if not layers or layers[0] < 0 or layers[-1] > last:
            raise UserError(f"layers={layers}: expected some of 0 to {last}, since a later block must read the edit.")
        if most and len(layers) > most:
            raise UserError(f"layers={layers}: this method edits {most} layer. Name one.")

    def require_closed_form(self, records: Sequence[Record], most_layers: int | None = None) -> None:
        """Refuse what ROME, MEMIT and AlphaEdit cannot do."""
        self.require_layers(most_layers)
        self.blocks.require_closed_form()
        first = [record for record in records if len(encoded_fact(record, self.encoder).contexts[0].head) == 1]
        if first:
            self.notes.append(
                f"{len(first):,} of the prompts open with a subject of one token, as {first[0].prompt!r} does. A "
                "text's first token hardly takes an edit, so put a word before the subject."
            )
        if sharing := sharing_keys([*filter(has_subject, self.earlier), *records]):
            self.notes.append(f"{sharing:,} edits read as another does up to the subject's end, so they share its key.")
        self.corpus.require_enough(self.blocks.key_width)

    def second_moments(self, layers: Sequence[int]) -> dict[int, Tensor]:
        """Return C for each layer, from the cache if it is there. Call it before any change."""
        passages = self.corpus.for_statistics(self.blocks.key_width)
        measured = cache(partial(statistics.second_moments, self.blocks, passages, layers))  # One pass serves all.

        def of(layer: int) -> Tensor:
            return self.corpus.cache.tensor("key_statistics", (digest(passages), layer), lambda: measured()[layer])

        return {layer: of(layer) for layer in layers}

    @torch.no_grad()
    def add(self, name: str, change: Tensor) -> None:
        """Add an [outputs, inputs] change to a linear layer. Changes are summed in float32, and rounded once."""
        layer: Any = self.model.get_submodule(name)
        is_first = name not in self._changes
        self._changes[name] = self._changes.get(name, 0) + change.to(layer.weight.device, torch.float32)
        if getattr(self.model, "is_quantized", False):
            if is_first:
                self._hooks.append(added_to_outputs(layer, lambda: self._changes[name]))
            return
        if is_first:
            self._originals[name] = layer.weight.detach().clone()
        total = self._changes[name]
        layer.weight.copy_(self._originals[name] + (total.T if is_transposed(layer) else total))

    @torch.no_grad()
    def undo(self) -> None:
        for name, original in self._originals.items():
            self.model.get_submodule(name).weight.copy_(original)
        for hook in self._hooks:
            hook.remove()
        self._originals, self._changes, self._hooks = {}, {}, []


def added_to_outputs(layer: nn.Module, change: Any) -> Any:
    """Return the hook that makes a layer act as if `change()` were added to its weight."""
    return layer.register_forward_hook(lambda _, inputs, output: output + (inputs[0].float() @ change().T).to(output))
