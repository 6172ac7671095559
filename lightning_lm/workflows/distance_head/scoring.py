"""What the store would hold of new text, as far as the small model (and a third) can say."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.metrics.divergence import entropy, log_probabilities
from lightning_lm.models.decoding import greedy
from lightning_lm.models.split_model import SplitModel
from lightning_lm.workflows.distance_head.windows import FINAL, Window, Windowing, window_states

_ROWS_AT_ONCE = 4096


def window_groups(documents: Iterable[tuple[int, str]], tokenizer: Any, block_size: int) -> Iterator[list[Window]]:
    """The numbered texts' windows in order, a few thousand rows at a time."""
    windowing = Windowing(tokenizers.start_tokens(tokenizer), block_size)
    group: list[Window] = []
    for number, text in documents:
        pieces = tokenizers.text_pieces(text) if text.strip() else ()
        tokens = np.array([token for piece in pieces for token in tokenizers.encode(tokenizer, [piece])[0]], int)
        for _, first, rows in windowing.plan(np.array([len(tokens)])).tolist():
            group.append(windowing.cut(tokens, number, first, rows))
            if sum(map(len, group)) >= _ROWS_AT_ONCE:
                yield group
                group = []
    if group:
        yield group


@torch.no_grad()
def probe_inputs(
    models: Mapping[str, SplitModel], windows: Sequence[Window], columns: Sequence[str], vocabulary: int
) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
    """A few rows at a time: their places among the windows' rows, and a batch that a probe can read."""
    layers = [FINAL, *(column for column in columns if column.startswith("layer_"))]
    third = window_states(models["third"], windows, [FINAL]) if "third" in columns else None
    for rows, states in window_states(models["small"], windows, layers):
        if third is not None:  # Batches depend on the windows alone, so both models have the same.
            states["third"] = next(third)[1][FINAL]
        for part, logits in models["small"].logit_chunks(states[FINAL]):
            logits = logits[:, :vocabulary]
            made = {"logits": logits, "small_entropy": entropy(log_probabilities(logits)), "small_top": greedy(logits)}
            yield rows[part], {name: values[part].float() for name, values in states.items()} | made
