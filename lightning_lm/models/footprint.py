"""The memory that a forward pass without gradients takes, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch

# Norms, attention scores and logits are in float32 whatever the weights are.
_FLOAT32 = 4
# How many tensors of each kind are alive together.
_STATES, _FEED_FORWARD_STATES, _ATTENTION_SCORES, _LOGITS = 8, 4, 3, 4
# Top-p sorts a row's last logits in float64.
_BYTES_TO_DRAW = 48
_USUAL_HEAD_SIZE = 64


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model that decide its memory. Sliding windows and fused attention take less than is counted."""

    layers: int = 0
    width: int = 0
    feed_forward_width: int = 0
    heads: int = 0
    key_value_heads: int = 0
    key_and_value_size: int = 0
    vocabulary: int = 0

    @classmethod
    def of(cls, config: Any) -> "Footprint":
        config = config.get_text_config()
        width = _size(config, "hidden_size")
        heads = _size(config, "num_attention_heads") or max(1, width // _USUAL_HEAD_SIZE)
        key_size = _size(config, "qk_head_dim", "head_dim", "d_kv") or width // heads
        dense = _size(config, "intermediate_size", "n_inner", "ffn_dim", "d_ff") or 4 * width
        routed = _size(config, "num_experts_per_tok") * (_size(config, "moe_intermediate_size") or dense)
        return cls(
            layers=_size(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers"),
            width=width,
            feed_forward_width=max(dense, routed),
            heads=heads,
            key_value_heads=_size(config, "num_key_value_heads") or heads,
            key_and_value_size=key_size + (_size(config, "v_head_dim") or key_size),
            vocabulary=_size(config, "vocab_size"),
        )

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of one token's keys and values, in all layers."""
        return self.layers * self.key_value_heads * self.key_and_value_size * dtype.itemsize

    def row_bytes(self, tokens: int, cached: int, dtype: torch.dtype) -> int:
        """Return the peak, without logits, of a row that reads `tokens` in a pass and ends with `cached` in a cache."""
        seen = max(tokens, cached)
        states = _STATES * self.width * _FLOAT32 + _FEED_FORWARD_STATES * self.feed_forward_width * dtype.itemsize
        scores = _ATTENTION_SCORES * self.heads * seen * _FLOAT32
        # The layer at work copies its keys and values, to lengthen them and to repeat them for each head.
        copies = 2 * self.heads * self.key_and_value_size * dtype.itemsize
        drawing = _BYTES_TO_DRAW * self.vocabulary
        return cached * self.cache_bytes(dtype) + tokens * (states + scores) + seen * copies + drawing

    def logit_bytes(self, positions: int) -> int:
        """Return the bytes of so many positions' logits, with what scoring makes of them."""
        return _LOGITS * positions * self.vocabulary * _FLOAT32


def _size(config: Any, *names: str) -> int:
    """Return the first of these sizes that a config has, or 0. Where layers differ, it is the largest layer's."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        sizes = [size for value in values for size in (value if isinstance(value, list | tuple) else [value]) if size]
        if sizes:
            return int(max(sizes))
    return 0
