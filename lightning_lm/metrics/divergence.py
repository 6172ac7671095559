"""Entropy and Jensen–Shannon divergence of next-token distributions, in nats."""

import math

import torch
from torch import Tensor

# Below this, probabilities add nothing, but would be slow subnormal numbers or make 0 × ∞.
_LEAST_LOG_P = -60.0


def jensen_shannon(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    """Return the Jensen–Shannon divergence of two distributions, in nats: from 0 to ln 2, with no square root.

    It is ½KL(p‖m) + ½KL(q‖m), with m = (p + q)/2.

    Args:
        logits_p: The logits of p, in the last dimension.
        logits_q: The logits of q, over the same vocabulary.
    """
    if logits_p.shape[-1] != logits_q.shape[-1]:
        raise ValueError(f"The logits have {logits_p.shape[-1]} and {logits_q.shape[-1]} entries: expected as many.")
    return compare(log_probabilities(logits_p), log_probabilities(logits_q))[2]


def log_probabilities(logits: Tensor) -> Tensor:
    """Return the log-softmax, in float32 at least."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def entropy(log_p: Tensor) -> Tensor:
    log_p = log_p.clamp(min=_LEAST_LOG_P)
    return -(log_p.exp() * log_p).sum(-1)


def compare(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entropy of p, that of q, and their Jensen–Shannon divergence."""
    log_p, log_q = log_p.clamp(min=_LEAST_LOG_P), log_q.clamp(min=_LEAST_LOG_P)
    p, q = log_p.exp(), log_q.exp()
    log_m = (p + q).mul_(0.5).log_()
    # Not H(m) − (H(p) + H(q))/2, in which a small divergence is lost between large entropies.
    divergence = (log_p - log_m).mul_(p).addcmul_(q, log_q - log_m).sum(-1) / 2
    return -(p * log_p).sum(-1), -(q * log_q).sum(-1), divergence.clamp(0, math.log(2))
