"""What one teacher-forced pass of a causal model says about each token of some sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.models.decoding import Sampling, greedy
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel


def rows_per_pass(model: nn.Module, length: int) -> int:
    """How many sequences to score at once. A CPU is faster with few, whose activations stay in its cache."""
    return max(1, (2048 if device_of(model).type == "cpu" else 16_384) // length)


def score_tokens(
    model: SplitModel,
    sequences: Sequence[Sequence[int]],
    *,
    argmax_from: int | None = None,
    log_p: bool = True,
    standardized: bool = False,
    sampling: Sampling | None = None,
) -> list[dict[str, Tensor]]:
    """For each sequence, CPU tensors in which entry t is about token t + 1.

    Args:
        model: A causal model.
        sequences: Token ids.
        argmax_from: Give `argmax`, the most likely token. Without `log_p`, entries start at this token.
        log_p: Give `log_p`, the token's log-probability.
        standardized: Give `standardized`: `log_p` less its mean under the model, over its deviation (Min-K%++).
        sampling: Give `sampler_log_p`, the token's log-probability under this sampler.
    """
    device = device_of(model.model)
    # Padding on the right is out of a causal model's sight, so it needs no mask.
    tokens = pad_sequence([torch.tensor(sequence, dtype=torch.long) for sequence in sequences], batch_first=True).to(
        device
    )
    first = 1 if log_p or argmax_from is None else argmax_from
    states = model.states(input_ids=tokens[:, :-1], use_cache=False)[0][:, first - 1 :]
    counts = [max(len(sequence) - first, 0) for sequence in sequences]
    real = (torch.arange(states.shape[1]) < torch.tensor(counts)[:, None]).to(states.device)
    targets = tokens[:, first:].to(states.device)[real][:, None]

    chunks = []
    for part, logits in model.logit_chunks(states[real]):
        scores = {} if argmax_from is None else {"argmax": greedy(logits)}
        if log_p:
            all_log_p = logits.log_softmax(-1)
            scores["log_p"] = all_log_p.gather(1, targets[part])[:, 0]
            if standardized:
                scores["standardized"] = _standardized(all_log_p, scores["log_p"])
        if sampling is not None:
            sampled = sampling.apply(logits).log_softmax(-1) if sampling.changes_logits else all_log_p
            scores["sampler_log_p"] = sampled.gather(1, targets[part])[:, 0]
        chunks.append(scores)
    columns = {name: torch.cat([chunk[name] for chunk in chunks]).cpu().split(counts) for name in chunks[0]}
    return [{name: column[row] for name, column in columns.items()} for row in range(len(sequences))]


def _standardized(all_log_p: Tensor, log_p: Tensor) -> Tensor:
    # Below this, probabilities add nothing, but would be slow subnormal numbers or make 0 × ∞.
    bounded = all_log_p.clamp(min=-60)
    probabilities = bounded.exp()
    mean = torch.linalg.vecdot(probabilities, bounded)
    variance = probabilities.mul_(bounded.sub_(mean[:, None]).square_()).sum(-1)
    return (log_p - mean) / variance.clamp(min=1e-8).sqrt()
