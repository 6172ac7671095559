"""What one teacher-forced pass of a causal model says about each token of some sequences."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.decoding import Sampling, greedy
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import map_in_batches
from lightning_lm.torch_internals import works_as_cpu

Item = TypeVar("Item")
Result = TypeVar("Result")

# A product with the head reads all its weights, so it gains from the rows of several passes.
_PASSES_IN_CALL = 8


def rows_per_pass(model: nn.Module, length: int) -> int:
    """Return the fastest number of sequences in a pass, memory aside. A CPU likes few, which stay in its cache."""
    return max(1, (2048 if works_as_cpu(device_of(model)) else 16_384) // length)


def map_by_length(
    function: Callable[[MemoryBudget, Sequence[Item]], Sequence[Result]],
    model: SplitModel,
    items: Sequence[Item],
    lengths: Sequence[int],
    most_rows: int | None = None,
) -> list[Result]:
    """Return a result for each item, on every rank. Each call has items of like length, and a budget for its passes."""
    found: dict[int, Result] = {}
    for alike in length_batches(lengths, sys.maxsize):
        rows = most_rows or rows_per_pass(model.model, lengths[alike[0]])
        own = partial(function, MemoryBudget(model, rows))
        found |= zip(alike, map_in_batches(own, [items[at] for at in alike], _PASSES_IN_CALL * rows), strict=True)
    return [found[index] for index in range(len(items))]


def score_tokens(
    model: SplitModel,
    sequences: Sequence[Sequence[int]],
    *,
    starts: Sequence[int] | None = None,
    argmax: bool = False,
    standardized: bool = False,
    sampling: Sampling | None = None,
    budget: MemoryBudget | None = None,
) -> list[dict[str, np.ndarray]]:
    """Return, for each sequence, arrays with an entry for each scored token: `log_p`, and those asked for.

    Args:
        model: A causal model.
        sequences: Token ids.
        starts: The first token of each sequence that is scored. By default its second.
        argmax: Give `argmax`, the most likely token.
        standardized: Give `standardized`: `log_p` less its mean under the model, over its deviation (Min-K%++).
        sampling: Give `sampler_log_p`, the token's log-probability under this sampler.
        budget: Divides the sequences into batches. By default it is made from what is free now.
    """

    def scored(batch: Sequence[int]) -> list[dict[str, np.ndarray]]:
        firsts = [1 if starts is None else starts[index] for index in batch]
        return _score_batch(model, [sequences[index] for index in batch], firsts, argmax, standardized, sampling)

    return (budget or MemoryBudget(model)).map(scored, range(len(sequences)), max(map(len, sequences)))


def greedy_until_wrong(
    model: SplitModel, sequences: Sequence[Sequence[int]], starts: Sequence[int], budget: MemoryBudget
) -> list[list[int]]:
    """Return the greedy tokens from each sequence's start, up to and with the first that is not the sequence's own.

    The head is applied to a few positions at a time, and only for the sequences that are still right.
    """

    def read(batch: Sequence[int]) -> list[Tensor]:
        tokens = right_padded([sequences[index][:-1] for index in batch])[0].to(device_of(model.model))
        count = tokens.shape[1] + 1 - min(starts[index] for index in batch)
        rows = zip(batch, model.last_states(count, input_ids=tokens, use_cache=False)[0], strict=True)
        own = [states[starts[index] - 1 : len(sequences[index]) - 1] for index, states in rows]
        return [states.clone() if model.separable else greedy(states) for states in own]

    def choices(parts: list[Tensor]) -> Iterator[int]:
        if not model.separable:
            return iter(torch.cat(parts).tolist())
        return (token for _, logits in model.logit_chunks(torch.cat(parts)) for token in greedy(logits).tolist())

    states = budget.map(read, range(len(sequences)), max(map(len, sequences)))
    written: list[list[int]] = [[] for _ in sequences]
    going, done = list(range(len(sequences))), 0
    while going:
        parts = [states[index][done : max(1, 2 * done)] for index in going]
        chosen, done, still_right = choices(parts), max(1, 2 * done), []
        for index, part in zip(going, parts, strict=True):
            tokens, source = [*written[index], *itertools.islice(chosen, len(part))], sequences[index][starts[index] :]
            wrong = next((at for at, token in enumerate(tokens) if token != source[at]), len(source))
            written[index] = tokens[: wrong + 1]
            if wrong == len(source) > done:
                still_right.append(index)
        going = still_right
    return written


def _score_batch(
    model: SplitModel,
    sequences: Sequence[Sequence[int]],
    firsts: list[int],
    argmax: bool,
    standardized: bool,
    sampling: Sampling | None,
) -> list[dict[str, np.ndarray]]:
    wanted = [max(len(sequence) - first, 0) for sequence, first in zip(sequences, firsts, strict=True)]
    counts = [max(count, 1) for count in wanted]  # A sequence with nothing to score may be alone in its batch.
    lows, highs = np.array(firsts)[:, None], np.add(firsts, counts)[:, None]
    # Padding on the right is out of a causal model's sight, so it needs no mask.
    padded = np.zeros((len(sequences), highs.max()), np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    tokens = torch.from_numpy(padded).to(device_of(model.model))
    states = model.last_states(tokens.shape[1] - min(firsts), input_ids=tokens[:, :-1], use_cache=False)[0]
    predicted = np.arange(1, padded.shape[1])
    real = torch.from_numpy((lows <= predicted) & (predicted < highs)).to(states.device)
    targets = tokens[:, 1:].to(states.device)[real][:, None]

    chunks = []
    for part, logits in model.logit_chunks(states[real]):
        scores = {"argmax": greedy(logits)} if argmax else {}
        all_log_p = logits.log_softmax(-1)
        scores["log_p"] = all_log_p.gather(1, targets[part])[:, 0]
        if sampling is not None:
            sampled = sampling.apply(logits).log_softmax(-1) if sampling.changes_logits else all_log_p
            scores["sampler_log_p"] = sampled.gather(1, targets[part])[:, 0]
        if standardized:
            scores["standardized"] = _standardized(all_log_p, scores["log_p"], scratch=logits)
        chunks.append(scores)
    columns = {name: torch.cat([chunk[name] for chunk in chunks]).cpu().numpy() for name in chunks[0]}
    starts = itertools.accumulate(counts[:-1], initial=0)
    parts = [slice(start, start + count) for start, count in zip(starts, wanted, strict=True)]
    return [{name: column[part] for name, column in columns.items()} for part in parts]


def _standardized(all_log_p: Tensor, log_p: Tensor, scratch: Tensor) -> Tensor:
    """Overwrites `all_log_p` and `scratch`."""
    # Below this, probabilities add nothing, but would be slow subnormal numbers or make 0 × ∞.
    all_log_p.clamp_(min=-60)
    probabilities = torch.exp(all_log_p, out=scratch)
    # Measured from the largest, a flat distribution's small variance is not lost in the difference below.
    top = all_log_p.amax(-1)
    mean = probabilities.mul_(all_log_p.sub_(top[:, None])).sum(-1)
    variance = probabilities.mul_(all_log_p).sum(-1) - mean.square()
    return (log_p - top - mean) / variance.clamp(min=1e-8).sqrt()
