"""A causal model as a list of blocks, each with the MLP output matrix that facts are written into."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import linear_shape, parts
from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel, require_isolation

_SERVED = "GPT-2, GPT-NeoX, Llama and Qwen, and models of their shapes"


class _Reached(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class Blocks:
    """Layers are numbered from 0. A key is the input of a layer's matrix, and a state the output of its block."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, device_of(model)
        found = {} if model.config.is_encoder_decoder else parts(model, "feed_forward_output")
        self.names, self.matrices = list(found), list(found.values())
        block_names = [re.sub(r"(\.\d+)\.\D*(\d\D*)?$", r"\1", name) for name in self.names]
        layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        if not found or len(set(block_names)) != len(found) or len(found) != layers:
            raise self._unsupported("is no causal model with one MLP in each block")
        if not all(map(linear_shape, self.matrices)):
            raise self._unsupported("has adapters, or MLP matrices that are no plain linear layers")
        if layers < 2:
            raise self._unsupported("has one block, and a fact needs a later one to be read by")
        self.blocks = [model.get_submodule(name) for name in block_names]
        self.split = SplitModel(model)

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def key_width(self) -> int:
        return max((linear_shape(matrix) or (0, 0))[0] for matrix in self.matrices)

    def require_closed_form(self) -> None:
        """Refuse a model whose block does not simply add its MLP's output, as one with a norm after the MLP."""
        tokens = [[1, 2]]
        before = self.states(tokens, 0)
        push = before.norm() * torch.linspace(-1, 1, before.shape[1], device=self.device)
        with self.matrices[0].register_forward_hook(lambda _, __, output: output + push.to(output)):
            moved = self.states(tokens, 0) - before
        if not (moved - push).norm() < 0.05 * push.norm():
            raise self._unsupported("scales or normalizes its MLP's output", "use the method finetune, or ")
        require_isolation(self.model, "Use the method finetune")

    def keys(self, sequences: Sequence[Sequence[int]], layer: int) -> Tensor:
        """Return the key at each sequence's last token."""
        return self._at_last_tokens(sequences, self.matrices[layer], of_input=True)

    def states(self, sequences: Sequence[Sequence[int]], layer: int) -> Tensor:
        """Return the state at each sequence's last token."""
        return self._at_last_tokens(sequences, self.blocks[layer], of_input=False)

    @torch.no_grad()
    def run_up_to(self, module: nn.Module, tokens: Tensor) -> None:
        """Run the model until the module and its hooks are done."""

        def stop(*_: Any) -> None:
            raise _Reached

        with module.register_forward_hook(stop), suppress(_Reached):
            self.model.forward(input_ids=tokens.to(self.device), use_cache=False)

    @contextmanager
    def starting_after(self, layer: int, output: Any) -> Iterator[None]:
        """Skip the blocks up to this one, which gives `output` instead."""
        with ExitStack() as patches:
            for block in self.blocks[: layer + 1]:
                patches.enter_context(mock.patch.object(block, "forward", lambda *_, **__: output))
            yield

    def _at_last_tokens(self, sequences: Sequence[Sequence[int]], module: nn.Module, of_input: bool) -> Tensor:
        seen: list[Tensor] = []
        found: dict[int, Tensor] = {}

        def keep(_: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
            seen.append(inputs[0] if of_input else hidden_of(output))

        with module.register_forward_hook(keep):
            for members in length_batches(list(map(len, sequences)), rows_per_pass(self.model, 1)):
                tokens, real = right_padded([sequences[index] for index in members])
                self.run_up_to(module, tokens)
                values = seen.pop().reshape(*tokens.shape, -1)  # OPT's MLP takes its rows flattened.
                found.update(zip(members, values[range(len(members)), real.sum(1) - 1].float(), strict=True))
        return torch.stack([found[index].to(self.device) for index in range(len(sequences))])

    def _unsupported(self, reason: str, way_out: str = "") -> UserError:
        return UserError(
            f"This {self.model.config.model_type} model {reason}, so this method cannot edit it. It serves {_SERVED}. "
            f"For this one, {way_out}train an editor: see `lightning-lm recipes`."
        )


def hidden_of(output: Any) -> Tensor:
    """Some families' blocks return a tuple that opens with the states."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden
