"""Documents as windows that a model can read, and a model's states at chosen layers.

A row is one prediction: it has read `tokens[t]` and predicts `tokens[t + 1]`. Each token but a document's first is
predicted once, and that one too if the tokenizer has a start token.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel
from lightning_lm.models.towers import of_text

FINAL = "final"


def layer_column(layer: int | str) -> str:
    return f"layer_{layer}" if isinstance(layer, int) else layer


@dataclass(frozen=True)
class Window:
    document: int
    position: int  # In the document, of the first token that is predicted.
    opening: Sequence[int]  # Read first, and in no row: the start token of a later window, or a prompt.
    tokens: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens) - 1

    @property
    def inputs(self) -> list[int]:
        return [*self.opening, *self.tokens[:-1].tolist()]


@dataclass(frozen=True)
class Windowing:
    start: list[int]
    block_size: int

    def plan(self, lengths: np.ndarray) -> np.ndarray:
        """Return [windows, 3]: each window's document, its first row in that, and its number of rows."""
        room, rows = self.block_size - len(self.start), np.maximum(lengths + len(self.start) - 1, 0)
        pieces = -(-rows // room)
        document = np.repeat(np.arange(len(rows)), pieces)
        first = (np.arange(len(document)) - (pieces.cumsum() - pieces)[document]) * room
        return np.stack([document, first, np.minimum(rows[document] - first, room)], axis=1)

    def cut(self, tokens: np.ndarray, document: int, first: int, rows: int) -> Window:
        begin = first - len(self.start)
        if begin < 0:
            return Window(document, 0, [], np.concatenate([self.start, tokens[:rows]]))
        return Window(document, begin + 1, self.start, tokens[begin : begin + rows + 1])


def window_states(
    model: SplitModel, windows: Sequence[Window], columns: Sequence[str]
) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
    """Yield for each batch which of the windows' rows it holds, and their [rows, width] states in each column."""
    offsets = np.cumsum([0, *map(len, windows)])
    for members in length_batches([len(window.inputs) for window in windows], rows_per_pass(model.model, 1)):
        batch = [windows[index] for index in members]
        tokens, real = right_padded([window.inputs for window in batch])
        for row, window in zip(real, batch, strict=True):
            row[: len(window.opening)] = False
        states = layer_states(model, tokens.to(device_of(model.model)), columns)
        rows = np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in members])
        yield rows, {column: states[column][real.to(states[column].device)] for column in columns}


@torch.no_grad()
def layer_states(model: SplitModel, tokens: Tensor, columns: Sequence[str]) -> dict[str, Tensor]:
    with catching_layers(model.model, columns) as caught:
        # Padding on the right is out of a causal model's sight, so it needs no mask.
        caught[FINAL] = model.states(input_ids=tokens, use_cache=False)[0]
    return caught


@contextmanager
def catching_layers(model: Any, columns: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dictionary that has the latest pass's states at each numbered layer among the columns.

    It uses hooks, since transformers' `hidden_states` has the last block's output only after the last norm.
    """
    caught: dict[str, Tensor] = {}

    def before(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        caught[layer_column(0)] = (arguments[0] if arguments else named["hidden_states"]).clone()

    def after(column: str, _: Any, __: Any, output: Any) -> None:
        caught[column] = (output if isinstance(output, Tensor) else output[0]).clone()

    blocks = of_text(model, transformer_blocks(model)) if set(columns) - {FINAL} else []
    with ExitStack() as hooks:
        for depth, block in enumerate(blocks, start=1):
            if depth == 1 and layer_column(0) in columns:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            if layer_column(depth) in columns:
                hooks.enter_context(block.register_forward_hook(partial(after, layer_column(depth))))
        yield caught
