"""Scoring new text, from what a store would hold of it as far as the small model (and a third) can say."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.data import tokenizers
from lightning_lm.metrics.divergence import entropy, log_probabilities
from lightning_lm.models.decoding import greedy
from lightning_lm.models.loss import chunk_positions
from lightning_lm.models.modes import evaluating
from lightning_lm.models.split_model import SplitModel
from lightning_lm.workflows.distance_head.windows import FINAL, Window, Windowing, window_states

_ROWS_AT_ONCE = 4096


def scored_tokens(
    module: Any, models: Mapping[str, SplitModel], documents: Iterable[tuple[int, str]], block_size: int
) -> Iterator[dict[str, Any]]:
    """Yield a row for each predicted token of the numbered texts, with a `DistanceHeadModule`'s score."""
    for group in window_groups(documents, module.tokenizer, block_size):
        windows = [window for window, _ in group]
        numbers = iter(window_scores(module, models, windows).tolist())
        for window, texts in group:
            for position, (text, (doubt, score, _)) in enumerate(zip(texts, numbers, strict=False), window.position):
                yield dict(document=window.document, position=position, token=text, entropy=doubt, score=score)  # noqa: C408


def window_scores(module: Any, models: Mapping[str, SplitModel], windows: Sequence[Window]) -> np.ndarray:
    """Return [rows, 3]: the small model's entropy, the probe's score, and the small model's loss."""
    found = np.empty((sum(map(len, windows)), 3))
    next_tokens = torch.from_numpy(np.concatenate([window.tokens[1:] for window in windows])).long()
    # The store's states were made without autocast.
    with evaluating(module.model), torch.autocast(module.device.type, enabled=False):
        for rows, batch in probe_inputs(models, windows, module.model.columns, len(module.tokenizer)):
            batch = {name: values.to(module.device) for name, values in batch.items()}
            # A head that is padded beyond the vocabulary may have written an id with no text.
            targets = next_tokens[rows].clamp(max=len(module.tokenizer) - 1).to(module.device)
            losses = F.cross_entropy(batch["logits"], targets, reduction="none")
            found[rows] = torch.stack([batch["small_entropy"], module(batch), losses], dim=1).cpu().numpy()
    return found


def state_columns(columns: Sequence[str]) -> list[str]:
    """Return the small model's states that a probe of these columns needs."""
    return [FINAL, *(column for column in columns if column.startswith("layer_"))]


def probe_batch(states: Mapping[str, Tensor], logits: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """Return all that a probe may read of some rows. `tokens` are those that were read last."""
    made = {"logits": logits, "small_entropy": entropy(log_probabilities(logits)), "small_top": greedy(logits)}
    return {name: values.float() for name, values in states.items()} | made | {"token": tokens}


def window_groups(
    documents: Iterable[tuple[int, str]], tokenizer: Any, block_size: int
) -> Iterator[list[tuple[Window, list[str]]]]:
    """Yield the texts' windows in order, with their predicted tokens as text, a few thousand rows at a time."""
    windowing = Windowing(tokenizers.start_tokens(tokenizer), block_size)
    group: list[tuple[Window, list[str]]] = []
    for number, text in documents:
        pieces = tokenizers.text_pieces(text) if text.strip() else ()
        tokens = np.array([token for piece in pieces for token in tokenizers.encode(tokenizer, [piece])[0]], int)
        texts = tokenizers.token_texts(tokenizer, tokens)  # Not by window: one may end inside a character.
        for _, first, rows in windowing.plan(np.array([len(tokens)])).tolist():
            window = windowing.cut(tokens, number, first, rows)
            group.append((window, texts[window.position : window.position + rows]))
            if sum(len(member) for member, _ in group) >= _ROWS_AT_ONCE:
                yield group
                group = []
    if group:
        yield group


@torch.no_grad()
def probe_inputs(
    models: Mapping[str, SplitModel], windows: Sequence[Window], columns: Sequence[str], vocabulary: int
) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
    """Yield a few rows at a time: their places among the windows' rows, and a batch that a probe can read."""
    read = torch.from_numpy(np.concatenate([window.tokens[:-1] for window in windows]))
    third = window_states(models["third"], windows, [FINAL]) if "third" in columns else None
    # In float32 as for the store, whatever type the model runs in.
    head = models["small"].head
    head = replace(head, weight=head.weight.float(), bias=None if head.bias is None else head.bias.float())
    step = chunk_positions(vocabulary, head.weight.device)
    for rows, states in window_states(models["small"], windows, state_columns(columns)):
        if third is not None:  # Batches depend on the windows alone, so both models have the same.
            states["third"] = next(third)[1][FINAL]
        for part in (slice(at, at + step) for at in range(0, len(rows), step)):
            logits = head(states[FINAL][part].float())[:, :vocabulary]
            own = {name: values[part] for name, values in states.items()}
            yield rows[part], probe_batch(own, logits, read[rows[part]])
