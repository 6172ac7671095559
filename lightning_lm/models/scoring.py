"""What one teacher-forced pass of a causal model says about each token of some sequences."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lm.models.decoding import Sampling, greedy
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel
from lightning_lm.torch_internals import works_as_cpu


def rows_per_pass(model: nn.Module, length: int) -> int:
    """Return the fastest number of sequences in a pass, memory aside. A CPU likes few, which stay in its cache."""
    return max(1, (2048 if works_as_cpu(device_of(model)) else 16_384) // length)


def score_tokens(
    model: SplitModel,
    sequences: Sequence[Sequence[int]],
    *,
    argmax_from: int | None = None,
    log_p: bool = True,
    standardized: bool = False,
    sampling: Sampling | None = None,
    budget: MemoryBudget | None = None,
) -> list[dict[str, np.ndarray]]:
    """For each sequence, arrays in which entry t is about token t + 1.

    Args:
        model: A causal model.
        sequences: Token ids.
        argmax_from: Give `argmax`, the most likely token. Without `log_p`, entries start at this token.
        log_p: Give `log_p`, the token's log-probability.
        standardized: Give `standardized`: `log_p` less its mean under the model, over its deviation (Min-K%++).
        sampling: Give `sampler_log_p`, the token's log-probability under this sampler. Both need `log_p`.
        budget: Divides the sequences into batches. By default it is made from what is free now.
    """

    def scored(batch: Sequence[Sequence[int]]) -> list[dict[str, np.ndarray]]:
        return _score_batch(model, batch, argmax_from, log_p, standardized, sampling)

    return (budget or MemoryBudget(model)).map(scored, sequences, max(map(len, sequences)))


def _score_batch(
    model: SplitModel,
    sequences: Sequence[Sequence[int]],
    argmax_from: int | None,
    log_p: bool,
    standardized: bool,
    sampling: Sampling | None,
) -> list[dict[str, np.ndarray]]:
    first = 1 if log_p or argmax_from is None else argmax_from
    wanted = [max(len(sequence) - first, 0) for sequence in sequences]
    counts = [max(count, 1) for count in wanted]  # A sequence with nothing to score may be alone in its batch.
    # Padding on the right is out of a causal model's sight, so it needs no mask.
    padded = np.zeros((len(sequences), first + max(counts)), np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    tokens = torch.from_numpy(padded).to(device_of(model.model))
    states = model.states(input_ids=tokens[:, :-1], use_cache=False)[0][:, first - 1 :]
    real = (torch.arange(states.shape[1]) < torch.tensor(counts)[:, None]).to(states.device)
    targets = tokens[:, first:].to(states.device)[real][:, None]

    chunks = []
    for part, logits in model.logit_chunks(states[real]):
        scores = {} if argmax_from is None else {"argmax": greedy(logits)}
        if log_p:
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
