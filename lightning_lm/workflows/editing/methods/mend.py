"""MEND's network (Mitchell et al. 2022, "Fast Model Editing at Scale"): from a gradient's factors to a better update.

Unlike there, each layer has running statistics of its own, and they move once for each optimizer step, so that
neither ranks nor accumulation change the result.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.models.finite import DivergedError
from lightning_lm.models.flops import step_flops
from lightning_lm.ranks import summed_over_ranks
from lightning_lm.workflows.editing.cases import Case
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel, Factors, is_sound_edit, summed
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.methods.interface import MakeEdits
from lightning_lm.workflows.editing.objective import Grouped, edit_factors
from lightning_lm.workflows.editing.records import Record

_BLOCKS = 2
_FIRST_STEP = 1e-4
_EDITS_IN_A_PASS = 128


class _SharedBlock(nn.Module):
    """Computes UVz + b, for all layers of one shape."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width)
        nn.init.xavier_uniform_(self.down.weight)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, z: Tensor) -> Tensor:
        return self.up(self.down(z))


class _Layer(nn.Module):
    """Holds one edited layer's parameters and running statistics, which start as a standard variable's."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(_BLOCKS * width)), nn.Parameter(torch.zeros(_BLOCKS * width))
        self.step = nn.Parameter(torch.tensor(_FIRST_STEP))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.observed: Tensor | None = None  # Σ 1, Σ (z − mean) and Σ (z − mean)², since the last update.

    def observe(self, z: Tensor) -> None:
        centred = z - self.mean
        sums = torch.stack([torch.full_like(self.mean, len(z)), centred.sum(0), centred.square().sum(0)])
        self.observed = sums if self.observed is None else self.observed + sums

    def update(self, across_ranks: bool) -> None:
        sums = self.mean.new_zeros(3, len(self.mean)) if self.observed is None else self.observed
        tokens, first, second = summed_over_ranks(sums) if across_ranks else sums
        total = (self.count + tokens).clamp(min=1)
        variance = (self.count * self.variance + second) / total - (first / total).square()
        self.variance.copy_(torch.where(total > 1, variance.clamp(min=0), 1))
        self.mean += first / total
        self.count += tokens[0].long()


class Editor(nn.Module):
    def __init__(self, shapes: Mapping[str, tuple[int, int]], rank: int) -> None:
        super().__init__()
        self.shapes = dict(shapes)
        blocks = {
            shape: nn.ModuleList(_SharedBlock(sum(shape), rank) for _ in range(_BLOCKS))
            for shape in dict.fromkeys(shapes.values())
        }
        self.shared = nn.ModuleDict({"{}x{}".format(*shape): own for shape, own in blocks.items()})
        self.layers = nn.ModuleDict({name.replace(".", "-"): _Layer(sum(shape)) for name, shape in shapes.items()})

    @property
    def steps(self) -> list[nn.Parameter]:
        return [self._layer(name).step for name in self.shapes]

    @property
    def has_statistics(self) -> bool:
        return any(self._layer(name).count > 0 for name in self.shapes)

    def forward(self, factors: Mapping[str, Factors], groups: int) -> Edit:
        """Return the edit W ← W − a Σ d̃ũᵀ for each layer and group."""
        edit = {}
        for name, (u, d, group) in factors.items():
            layer, shape = self._layer(name), self.shapes[name]
            z = (torch.cat([u, d], dim=1) - layer.mean) / (layer.variance.sqrt() + 1e-7)
            blocks = self.shared["{}x{}".format(*shape)].children()
            for block, scale, shift in zip(blocks, layer.scale.chunk(_BLOCKS), layer.shift.chunk(_BLOCKS), strict=True):
                change = torch.addcmul(shift, scale, block(z))
                z = z + torch.where(change >= 0, change, 0)  # relu has no gradient at 0, which is where this starts.
            u, d = z.split(shape, dim=1)
            edit[name] = Factors(u, -layer.step * d, group).term(groups)
        return edit

    def training_flops(self) -> int:
        """Return the FLOPs of training on one token's factors in every edited layer."""
        return sum(step_flops(self.shared["{}x{}".format(*shape)].modules()) for shape in self.shapes.values())

    def observe(self, factors: Mapping[str, Factors]) -> None:
        for name, (u, d, _) in factors.items():
            self._layer(name).observe(torch.cat([u, d], dim=1))

    def update_statistics(self, across_ranks: bool = True, discard: bool = False) -> None:
        """Take in what was observed since the last call."""
        for layer in map(self._layer, self.shapes):
            if not discard:
                layer.update(across_ranks)
            layer.observed = None

    def _layer(self, name: str) -> _Layer:
        return self.layers[name.replace(".", "-")]  # type: ignore[return-value]


class Mend:
    """A trained editor as a method."""

    def __init__(self, model: EditableModel, editor: Editor) -> None:
        self.model, self.editor = model, editor

    def check(self, edited: EditedModel, records: Sequence[Record]) -> None:
        if edited.given_layers is not None or edited.wants_trace:
            raise UserError("An editor changes the layers that it was trained for. Leave out layers and trace.")

    def prepare(self, edited: EditedModel) -> MakeEdits:
        def make(records: Sequence[Record]) -> None:
            cases = [
                Case(record, edited.encoder.item(record.prompt, record.target, record.place)) for record in records
            ]
            edit = self.at_once(cases)
            if not edited.changed:  # Later, it is the earlier edits that blew up, and the damage will show that.
                require_sound(edit)
            for name, term in edit.items():
                edited.add(name, term.change()[0])

        return make

    def by_groups(self, groups: Grouped, earlier: Edit) -> Edit:
        """Return each group's edit, on top of an earlier one."""
        factors = edit_factors(self.model, groups, earlier)
        with torch.inference_mode(False), torch.no_grad():  # The next edit may take a gradient through this one.
            return summed(earlier, self.editor(factors, len(groups)))

    def at_once(self, cases: Sequence[Case]) -> Edit:
        edit: Edit = {}
        for start in range(0, len(cases), _EDITS_IN_A_PASS):
            edit = summed(edit, self.by_groups([cases[start : start + _EDITS_IN_A_PASS]], {}))
        return edit


def require_sound(edit: Edit) -> None:
    if not is_sound_edit(edit):
        raise DivergedError(
            "The edit is non-finite or has blown up, so it is not made.",
            "If the editor has diverged, use an earlier checkpoint. Otherwise make fewer edits in sequence.",
        )
