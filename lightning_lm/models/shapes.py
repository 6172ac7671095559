"""GPT-2-style architectures from a shape or a parameter budget."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

BudgetCounts = Literal["non_embedding", "total"]


def width_for_budget(budget: float, layers: int, heads: int = 1, embedding_rows: int = 0) -> int:
    """The width, a multiple of `heads`, whose GPT-2 has nearest to `budget` parameters.

    GPT-2 of width E has L(12E² + 13E) + 2E parameters, and E more for each of the `embedding_rows` that are counted.
    """
    square, linear = 12 * layers, 13 * layers + 2 + embedding_rows
    exact = (math.sqrt(linear**2 + 4 * square * budget) - linear) / (2 * square)
    if exact < heads:
        raise UserError(
            f"parameter_budget={budget:g} is too few for {layers} layers and {heads} heads: expected at least "
            f"{square * heads**2 + linear * heads:,}. The budget is a count, as in 2e6."
        )
    below = int(exact // heads) * heads
    return min(below, below + heads, key=lambda width: abs(square * width**2 + linear * width - budget))


def gpt_config(
    layers: int, width: int, heads: int, positions: int, embedding_width: int | None, tied: bool, dropout: float
) -> PreTrainedConfig:
    """GPT-2's architecture. With a separate embedding width it is OPT's: the same blocks between two projections."""
    from transformers import GPT2Config, OPTConfig

    if width % heads:
        raise UserError(f"width={width} cannot be divided among heads={heads}: expected a multiple of {heads}.")
    shared = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
        "tie_word_embeddings": tied,
        "activation_function": "gelu_pytorch_tanh",  # GPT-2's function, in one kernel.
    }
    config: PreTrainedConfig
    if embedding_width in (None, width):
        config = GPT2Config(embd_pdrop=dropout, attn_pdrop=dropout, resid_pdrop=dropout)
    else:
        config = OPTConfig(word_embed_proj_dim=embedding_width, ffn_dim=4 * width, attention_dropout=dropout)
        config.dropout = dropout
    config.update(shared)
    return config
