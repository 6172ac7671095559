"""Edits as low-rank terms on the outputs of linear layers, so that each row of a batch can have its own.

Shapes: G groups, each with its own edit; K terms; I and O a layer's inputs and outputs; N tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.data.widths import gains_from_few_shapes, widened
from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import is_transposed, linear_shape, matching_in_text, parts
from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.loading import context_length
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel
from lightning_lm.workflows.editing.cases import Item

# Beyond this, as after many edits, a copy of a group's terms for each of its rows costs more than the products.
_TERMS_WORTH_COPYING = 64
# For the root mean square of a change. That of a pretrained matrix itself is seldom above 1.
_LARGEST_SOUND_CHANGE = 1e3


class Term(NamedTuple):
    """A low-rank change Σₖ dₖuₖᵀ to one weight, for each group."""

    u: Tensor  # [G, K, I]
    d: Tensor  # [G, K, O]

    def change(self) -> Tensor:
        """Return the change to the weight as a [G, O, I] matrix."""
        return self.d.mT @ self.u

    def outputs(self, inputs: Tensor, owners: Tensor | None) -> Tensor:
        """Return what the change adds for each row of `inputs`, which has the terms of group `owners[row]`."""
        inputs = inputs.to(self.u.dtype)
        if owners is None or len(self.u) == 1:
            return inputs @ self.u[0].mT @ self.d[0]
        inputs = inputs.reshape(len(owners), -1, inputs.shape[-1])
        if self.u.shape[1] <= _TERMS_WORTH_COPYING:
            return inputs @ self.u[owners].mT @ self.d[owners]
        by_group = [inputs[owners == group] @ self.u[group].mT @ self.d[group] for group in owners.unique().tolist()]
        return torch.cat(by_group)[owners.argsort(stable=True).argsort()]

    def compact(self) -> "Term":
        """Return the same change in fewer terms, if it has far more than its rank can be."""
        (groups, terms, inputs), outputs = self.u.shape, self.d.shape[2]
        if terms <= 1.5 * min(inputs, outputs):
            return self
        identity = torch.eye(min(inputs, outputs), dtype=self.u.dtype, device=self.u.device).expand(groups, -1, -1)
        return Term(identity, self.change().mT) if inputs <= outputs else Term(self.change(), identity)


Edit = Mapping[str, Term]  # By layer. An empty one changes nothing.


class Factors(NamedTuple):
    """A layer's gradient is Σ duᵀ over these tokens: u its input, and d the gradient at its output."""

    u: Tensor  # [N, I]
    d: Tensor  # [N, O]
    group: Tensor  # [N]

    def term(self, groups: int) -> Term:
        order, sizes = self.group.argsort(stable=True), self.group.bincount(minlength=groups).tolist()
        return Term(*(pad_sequence(list(values[order].split(sizes)), batch_first=True) for values in (self.u, self.d)))


def summed(first: Edit, second: Edit) -> Edit:
    if not first:
        return second
    return {
        name: Term(*(torch.cat(pair, dim=1) for pair in zip(term, second[name], strict=True))).compact()
        for name, term in first.items()
    }


def is_sound_edit(edit: Edit) -> bool:
    """Return whether no term's change to its weight is non-finite, or so large that it can only have blown up."""
    for u, d in edit.values():
        root_mean_squares = u.detach().float().square().mean(2).sqrt() * d.detach().float().square().mean(2).sqrt()
        if not (root_mean_squares <= _LARGEST_SOUND_CHANGE).all():
            return False
    return True


def edited_layers(model: Any, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    """Return the layers to edit, by name.

    By default these are the feed-forward matrices of the last three blocks, or of the last two of encoder and decoder.
    """
    modules = dict(model.named_modules())
    if patterns:
        names = matching_in_text(model, modules, [pattern.removesuffix(".weight") for pattern in patterns])
        if wrong := [
            name for name in names if not linear_shape(modules[name]) or modules[name] is model.get_output_embeddings()
        ]:
            raise UserError(
                f"target_modules has {wrong[0]}, a {type(modules[wrong[0]]).__name__}, which is no linear layer inside "
                "the model. Name a matrix such as 'h.5.mlp.c_proj'."
            )
        return {name: modules[name] for name in names}
    found = parts(model, "feed_forward_input") | parts(model, "feed_forward_output")
    if not found:
        raise UserError(
            f"The feed-forward layers of a {model.config.model_type} model cannot be found. "
            "Name some in target_modules."
        )
    stacks: dict[str, dict[int, list[str]]] = {}
    for name in filter(found.__contains__, modules):
        words = name.split(".")
        at = next(index for index, word in enumerate(words) if word.isdigit())
        stacks.setdefault(".".join(words[:at]), {}).setdefault(int(words[at]), []).append(name)
    last = 2 if model.config.is_encoder_decoder else 3
    return {
        name: modules[name] for stack in stacks.values() for block in list(stack.values())[-last:] for name in block
    }


class EditableModel:
    """A frozen language model, whose weights are never touched."""

    def __init__(self, model: Any, layers: Mapping[str, nn.Module]) -> None:
        self.model, self.split, self.layers = model, SplitModel(model), layers

    @contextmanager
    def applied(
        self, edit: Edit, owners: Tensor | None = None, seen: dict[str, list[Any]] | None = None
    ) -> Iterator[None]:
        """Apply group `owners[r]`'s edit to row r. `seen` collects each layer's input and output, for a gradient."""

        def change(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            if name in edit:
                output = output + edit[name].outputs(inputs[0], owners).reshape(output.shape).to(output.dtype)
            if seen is not None:
                seen[name].append((inputs[0], output.requires_grad_(), owners))
            return output

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(change, name)))
            yield

    def states(
        self, items: Sequence[Item], owners: Sequence[int], edit: Edit, seen: dict[str, list[Any]] | None = None
    ) -> Tensor:
        """Return the states that the head reads for each token of each item's answer, in order."""
        self.model.eval()
        device = device_of(self.model)
        found: dict[int, Tensor] = {}
        lengths = [len(item.prompt) + len(item.answer) for item in items]
        for members in length_batches(lengths, rows_per_pass(self.model, 1), least_fill=0.6):
            inputs, firsts = self._inputs([items[index] for index in members])
            if gains_from_few_shapes(device):
                inputs = {name: widened(value, context_length(self.model)) for name, value in inputs.items()}
            with self.applied(edit, torch.tensor([owners[index] for index in members], device=device), seen):
                states, _ = self.split.states(
                    **{name: value.to(device) for name, value in inputs.items()}, use_cache=False
                )
            sizes = [len(items[index].answer) for index in members]
            rows = [row for row, size in enumerate(sizes) for _ in range(size)]
            places = [first + at for first, size in zip(firsts, sizes, strict=True) for at in range(size)]
            found.update(zip(members, states[rows, places].split(sizes), strict=True))
        return torch.cat([found[index] for index in range(len(items))])

    def factors(
        self, items: Sequence[Item], owners: Sequence[int], edit: Edit, loss: Callable[[Tensor], Tensor]
    ) -> dict[str, Factors]:
        """Return the factors of the gradient of `loss`, which is a function of the answers' logits.

        Tokens that add nothing to the gradient are left out.
        """
        seen: dict[str, list[Any]] = {name: [] for name in self.layers}
        # Lightning validates in inference mode.
        with torch.inference_mode(False), torch.enable_grad():
            value = loss(self.split.logits(self.states(items, owners, edit, seen)))
            outputs = [output for calls in seen.values() for _, output, _ in calls]
            gradients = iter(torch.autograd.grad(value, outputs, materialize_grads=True))
            factors = {}
            for name, calls in seen.items():
                pieces = []
                for inputs, _, rows in calls:
                    u, d = (values.detach().flatten(0, -2).float() for values in (inputs, next(gradients)))
                    kept = (u != 0).any(1) & (d != 0).any(1)
                    pieces.append((u[kept], d[kept], rows.repeat_interleave(len(u) // len(rows))[kept]))
                factors[name] = Factors(*map(torch.cat, zip(*pieces, strict=True)))
        return factors

    def edited_weights(self, edit: Edit) -> dict[str, Tensor]:
        """Return copies of the edited weights with the first group's edit, by their names in the model's state."""
        weights = {}
        for name, term in edit.items():
            weight: Any = self.layers[name].weight
            change = term.change()[0]
            weights[f"{name}.weight"] = (weight + (change.T if is_transposed(self.layers[name]) else change)).to(
                weight.dtype
            )
        return weights

    def _inputs(self, items: Sequence[Item]) -> tuple[dict[str, Tensor], list[int]]:
        """Return the model's inputs, and for each item the position that predicts its answer's first token."""
        if not self.model.config.is_encoder_decoder:  # Padding on the right is out of a causal model's sight.
            return {"input_ids": right_padded([one.prompt + one.answer[:-1] for one in items])[0]}, [
                len(one.prompt) - 1 for one in items
            ]
        tokens, real = right_padded([one.prompt for one in items])
        decoded, _ = right_padded([[self.model.config.decoder_start_token_id, *one.answer[:-1]] for one in items])
        return {"input_ids": tokens, "attention_mask": real.long(), "decoder_input_ids": decoded}, [0] * len(items)
