"""Each row's loss."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.errors import UserError
from lightning_lm.workflows.distance_head.targets import Target

LossName = Literal["cross_entropy", "mse", "relative_mse", "asymmetric_mse", "kl"]


def choose_loss(name: LossName | None, target: Target) -> LossName:
    fitting: tuple[LossName, ...] = ("cross_entropy",) if target.classes else ("mse", "relative_mse", "asymmetric_mse")
    fitting = ("kl",) if target.target == "large_distribution" else fitting
    if name is not None and name not in fitting:
        raise UserError(
            f"loss={name!r} does not fit target={target.target!r} with bins={target.bins}: expected "
            f"{' or '.join(map(repr, fitting))}."
        )
    return name or fitting[0]


def row_losses(name: LossName, outputs: Tensor, labels: Tensor) -> Tensor:
    if name == "cross_entropy":
        return F.cross_entropy(outputs, labels.long(), reduction="none")
    error = outputs[:, 0] - labels
    if name == "relative_mse":
        return error.square() / labels.clamp(min=0.1)
    if name == "asymmetric_mse":
        return error.square() + (-error).clamp(min=0).square()
    return error.square()


def top_k_divergence(logits: Tensor, top_tokens: Tensor, top_log_p: Tensor) -> Tensor:
    """Return KL(large ‖ predicted) over the large model's top tokens, with all other tokens as one.

    This is a lower bound of the full KL.
    """
    log_p, tokens, q = logits.log_softmax(-1), top_tokens.long(), top_log_p.float().exp()
    rest_log_p = log_p.scatter(1, tokens, -torch.inf).logsumexp(-1)
    rest_q = (1 - q.sum(-1)).clamp(min=0)
    return (q * (top_log_p - log_p.gather(1, tokens))).sum(-1) + torch.xlogy(rest_q, rest_q) - rest_q * rest_log_p
