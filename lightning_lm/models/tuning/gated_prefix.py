"""UniPELT's prefix: learned keys and values in every self-attention, which a gate scales for each token.

They are joined inside the attention function and never enter the cache, so masks, positions, packing and generation
need not know of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional as F

_IMPLEMENTATION = "gated_prefix"


class GatedPrefix(nn.Module):
    def __init__(self, width: int, heads: int, head_size: int, length: int) -> None:
        super().__init__()
        self.keys = nn.Parameter(0.02 * torch.randn(length, heads, head_size))
        self.values = nn.Parameter(0.02 * torch.randn(length, heads, head_size))
        self.gate = nn.Linear(width, 1)
        self.enabled = True
        self.opening: Tensor | None = None  # The gate's value, from the attention's start to its use.


def add_prefixes(model: Any, attentions: Mapping[str, nn.Module], length: int) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    for attention in attentions.values():
        attention.prefix = GatedPrefix(config.hidden_size, heads, head_size, length).to(model.device)
        attention.register_forward_pre_hook(_open_gate, with_kwargs=True)
    for part in model.modules():  # T5's encoder and decoder have configs of their own.
        if hasattr(part, "config"):
            part.config._attn_implementation = _IMPLEMENTATION


@contextmanager
def without_prefixes(model: nn.Module) -> Iterator[None]:
    prefixes = [part for part in model.modules() if isinstance(part, GatedPrefix)]
    for prefix in prefixes:
        prefix.enabled = False
    try:
        yield
    finally:
        for prefix in prefixes:
            prefix.enabled = True


def _open_gate(attention: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    states, gate = arguments[0] if arguments else named["hidden_states"], attention.prefix.gate
    attention.prefix.opening = rearrange(gate(states.to(gate.weight.dtype)).sigmoid(), "b q 1 -> b 1 q 1")


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    key, value = (repeat(t, "b h k d -> b (h g) k d", g=query.shape[1] // t.shape[1]) for t in (key, value))
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    scores = query @ key.mT
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    for term in (position_bias, attention_mask):
        scores = scores if term is None else scores + term
    prefix = getattr(module, "prefix", None)  # Cross-attention has none.
    if prefix is None or not prefix.enabled:
        weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout, module.training)
        return (weights @ value).transpose(1, 2).contiguous(), None
    gate, prefix.opening = prefix.opening.to(value.dtype), None
    keys, values = (t.transpose(0, 1).to(value.dtype) for t in (prefix.keys, prefix.values))
    scores = torch.cat([gate * (query @ keys.mT), scores], dim=-1)
    weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout, module.training)
    length = len(prefix.keys)
    attended = gate * (weights[..., :length] @ values) + weights[..., length:] @ value
    return attended.transpose(1, 2).contiguous(), None
