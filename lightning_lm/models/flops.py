"""The floating-point operations (FLOPs) that a model needs, as MFU counts them (Chowdhery et al. 2022, appendix B).

With every weight trained, a token costs 6W + 12·L·d·T: W weights in the linear layers that it passes, and L layers of
attention of width d over rows of T. A causal mask earns no discount, and recomputation does not count.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lm.models.anatomy import linear_shape, stacks
from lightning_lm.models.experts import expert_counts
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.towers import of_text, text_modules

_IN_EXPERTS = re.compile(r"\.experts(\.|$)")
# An encoder-decoder's keys and values for the decoder are made of the encoder's positions.
_READS_SOURCE = re.compile(r"\.(EncDecAttention|encoder_attn|cross_attn)\.[kv](_proj)?(\.|$)")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Flops(NamedTuple):
    """What one position costs in a layer."""

    forward: int
    step: int  # With the input's gradient, and the weights' if they are trained. Each costs a forward pass.


def _matrix_flops(weights: int, is_trained: bool) -> Flops:
    return Flops(2 * weights, (6 if is_trained else 4) * weights)


def _linear_flops(layer: Any) -> Flops:
    shape = linear_shape(layer)
    return _matrix_flops(shape[0] * shape[1], layer.weight.requires_grad) if shape else Flops(0, 0)


def forward_flops(layers: Iterable[nn.Module]) -> int:
    """Return the FLOPs of one position's forward pass: 2 for each weight of the linear layers."""
    return sum(_linear_flops(layer).forward for layer in layers)


def step_flops(layers: Iterable[nn.Module]) -> int:
    """Return the FLOPs of one position's forward and backward pass through the linear layers."""
    return sum(_linear_flops(layer).step for layer in layers)


def body_flops(model: Any) -> dict[str, Flops] | None:
    """Return a position's cost in each layer of a Hugging Face model, but for its head and its towers.

    Experts count by the share of them that a token passes. The result is None if the config does not give that.
    """
    experts, active = expert_counts(model.config.get_text_config())
    head = model.get_output_embeddings()
    of_head = set() if head is None else set(head.modules())
    costs = {}
    for name, layer in text_modules(model).items():
        if layer in of_head:
            continue
        cost, is_routed = _linear_flops(layer), bool(_IN_EXPERTS.search(name))
        if not cost.forward and experts:  # Routers and fused experts hold their matrices themselves.
            own = [p for key, p in layer.named_parameters(recurse=False) if p.ndim > 1 and "bias" not in key]
            own = [matrix for matrix in own if is_routed or len(matrix) == experts]
            is_routed = is_routed or any(matrix.ndim == 3 for matrix in own)
            cost = _matrix_flops(sum(matrix.numel() for matrix in own), any(matrix.requires_grad for matrix in own))
        if is_routed:
            if not (experts and active):
                return None
            cost = Flops(cost.forward * active // experts, cost.step * active // experts)
        costs[name] = cost
    return costs


def attention_flops(stack: Any, keys: int) -> int:
    """Return the FLOPs of one query's forward pass through a stack's attention. The backward pass takes twice these."""
    config = stack.config
    heads = getattr(config, "num_attention_heads", None)
    if not heads:  # A recurrent model.
        return 0
    head_size = getattr(config, "head_dim", None) or getattr(config, "d_kv", None) or config.hidden_size // heads
    widths = heads * (getattr(config, "qk_head_dim", head_size) + getattr(config, "v_head_dim", head_size))
    unnamed = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [unnamed] * len(transformer_blocks(stack))
    attending = [kind for kind in kinds if "attention" in kind and kind != "linear_attention"]
    windows = [getattr(config, _WINDOWS.get(kind, ""), None) or keys for kind in attending]
    return 2 * widths * sum(min(keys, window) for window in windows)


def batch_flops(model: Any, batch: Any, scored: Tensor | int) -> Tensor | int:
    """Return the FLOPs of training a Hugging Face model on a batch, of which `scored` positions reach the head.

    It is 0, for unknown, with another kind of model or a batch that has no `input_ids`.
    """
    is_known = hasattr(model, "get_output_embeddings") and isinstance(batch, Mapping) and "input_ids" in batch
    body = body_flops(model) if is_known else None
    if body is None:
        return 0
    head = step_flops([model.get_output_embeddings()]) * scored
    source, own_stacks = batch["input_ids"], of_text(model, stacks(model))
    if not model.config.is_encoder_decoder:
        attention = sum(attention_flops(stack, source.shape[-1]) for stack in own_stacks)
        return (sum(cost.step for cost in body.values()) + 3 * attention) * source.numel() + head
    if "labels" not in batch:
        return 0
    target, (encoder, decoder) = batch["labels"], own_stacks
    attention = attention_flops(encoder, source.shape[-1]) * source.numel()
    attention += sum(attention_flops(decoder, read.shape[-1]) for read in (source, target)) * target.numel()
    linear = sum(cost.step * (target if reads_target(name) else source).numel() for name, cost in body.items())
    return linear + 3 * attention + head


def unpadded_flops(model: Any, positions: int, lengths: Iterable[int], scored: Tensor | int) -> Tensor | int:
    """Return the FLOPs of training a causal model on one row, in which sequences of these lengths attend apart."""
    body = sum(cost.step for cost in (body_flops(model) or {}).values())
    own_stacks = of_text(model, stacks(model))
    attention = sum(attention_flops(stack, length) * length for length in lengths for stack in own_stacks)
    return body * positions + 3 * attention + step_flops([model.get_output_embeddings()]) * scored


def reads_target(layer: str) -> bool:
    """Return whether the layer of this name, in an encoder-decoder, runs at the decoder's positions."""
    return "decoder" in layer.split(".") and not _READS_SOURCE.search(layer)
