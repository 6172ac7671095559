"""A bidirectional transformer with adaLN-zero and rotary positions: DiT (Peebles and Xie 2023) as MDLM lays it out.

Its parameters have the names and the order of MDLM's, so that its checkpoints can be imported. It runs on PyTorch's
own attention. Shapes: B rows, T positions, E the width.
"""

import json
import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_lm.errors import UserError, require_at_least, require_share
from lightning_lm.workflows.masked_diffusion.attention import Rule, attend, attention_mask

EXPORT_FORMAT_VERSION = 1
_TIME_FREQUENCIES = 128
_BASE = 10_000


@dataclass(frozen=True)
class DiTShape:
    ids: int  # The real tokens, and the mask token.
    layers: int
    width: int
    head_size: int
    condition_width: int = 128
    dropout: float = 0.0
    base_width: int | None = None  # For muP: the width at which it equals the standard parameterization.
    cells: int = 0  # Of an image's grid.

    def __post_init__(self) -> None:
        require_at_least(1, layers=self.layers, width=self.width, condition_width=self.condition_width)
        require_at_least(2, head_size=self.head_size, mup_base_width=self.base_width)
        require_share(dropout=self.dropout)
        if self.head_size % 2 or any(width % self.head_size for width in (self.width, self.base_width or 0)):
            raise UserError(
                f"head_size={self.head_size}: expected an even number that divides width={self.width}"
                f"{f' and mup_base_width={self.base_width}' if self.base_width else ''}."
            )


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulated(norm: nn.LayerNorm, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    if len(shift) == 1:  # With one condition for all rows, the norm's own kernel can do it all.
        weight = norm.weight * (1 + scale[0, 0])
        return F.layer_norm(states, norm.normalized_shape, weight, shift[0, 0].to(weight.dtype), norm.eps)
    return torch.addcmul(shift, norm(states), 1 + scale)


class _Block(nn.Module):
    def __init__(self, shape: DiTShape) -> None:
        super().__init__()
        width, self.head_size = shape.width, shape.head_size
        self.norm1 = nn.LayerNorm(width, bias=False)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.adaLN_modulation = _zero_linear(shape.condition_width, 6 * width)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(
        self, states: Tensor, condition: Tensor, cos: Tensor, signed_sin: Tensor, mask: Any, remember: Any = None
    ) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition)[:, None].chunk(6, -1)
        projected = self.attn_qkv(_modulated(self.norm1, states, shift, scale))
        query, key, value = projected.unflatten(-1, (3, -1, self.head_size)).unbind(2)
        query, key = (
            torch.addcmul(part * cos, part.roll(self.head_size // 2, -1), signed_sin).to(value.dtype)
            for part in (query, key)
        )
        keys_and_values = key.transpose(1, 2), value.transpose(1, 2)
        key, value = keys_and_values if remember is None else remember(*keys_and_values)
        attended = attend(query.transpose(1, 2), key, value, mask)
        states = torch.addcmul(states, gate, self.dropout(self.attn_out(attended.transpose(1, 2).flatten(2))))
        fed = self.mlp(_modulated(self.norm2, states, mlp_shift, mlp_scale))
        return torch.addcmul(states, mlp_gate, self.dropout(fed))


class DiT(nn.Module):
    """`forward` gives the states that `output_layer.linear` turns into logits."""

    def __init__(self, shape: DiTShape) -> None:
        super().__init__()
        self.shape = shape
        width, condition = shape.width, shape.condition_width
        # Under muP, embeddings keep the base width's scale and the head's input shrinks as the width grows.
        self.readout_multiplier = (shape.base_width or width) / width
        bound = (shape.base_width or width) ** -0.5
        self.vocab_embed = nn.ParameterDict({"embedding": torch.empty(shape.ids, width).uniform_(-bound, bound)})
        time_mlp = nn.Sequential(
            nn.Linear(2 * _TIME_FREQUENCIES, condition), nn.SiLU(), nn.Linear(condition, condition)
        )
        self.sigma_map = nn.ModuleDict({"mlp": time_mlp})
        self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.layers))
        self.output_layer: Any = nn.ModuleDict()
        self.output_layer["norm_final"] = nn.LayerNorm(width, bias=False)
        self.output_layer["linear"] = _zero_linear(width, shape.ids)
        self.output_layer["adaLN_modulation"] = _zero_linear(condition, 2 * width)
        if shape.cells:  # A mask token alone would not say which modality it hides, nor where in an image.
            self.place_embed = nn.Parameter(torch.empty(1 + shape.cells, width).uniform_(-bound, bound))
        self.recomputes_blocks = False
        self.trained_as: dict[str, Any] = {}  # What its outputs mean, for an export to record.

    def forward(
        self,
        tokens: Tensor,
        sigma: Tensor | None = None,
        rule: Rule | Tensor | None = None,
        positions: Tensor | None = None,
        places: Tensor | None = None,
        cache: Any = None,
    ) -> Tensor:
        """Return [B, T, E] states. With no `sigma` the time is not told, and with no `rule` all see all.

        With transformers' key-value `cache`, the rule is a [B, 1, T, keys] mask.
        """
        states = F.embedding(tokens, self.vocab_embed["embedding"])
        states = states if places is None else states + F.embedding(places, self.place_embed)
        device, head_size = tokens.device, self.shape.head_size
        angles = (torch.zeros(1, device=device) if sigma is None else sigma)[:, None] * _frequencies(
            _TIME_FREQUENCIES, device
        )
        condition = F.silu(self.sigma_map["mlp"](torch.cat([angles.cos(), angles.sin()], -1).to(states.dtype)))

        positions = torch.arange(tokens.shape[1], device=device)[None] if positions is None else positions
        angles = positions[..., None, None] * _frequencies(head_size // 2, device)
        rotation = torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)
        mask = attention_mask(rule, len(tokens), tokens.shape[1], head_size, device) if callable(rule) else rule
        for index, block in enumerate(self.blocks):
            remember = None if cache is None else partial(cache.update, layer_idx=index)
            arguments = states, condition, *rotation, mask, remember
            recompute = self.recomputes_blocks and self.training
            states = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)

        shift, scale = self.output_layer["adaLN_modulation"](condition)[:, None].chunk(2, -1)
        states = _modulated(self.output_layer["norm_final"], states, shift, scale)
        return states if self.readout_multiplier == 1 else states * self.readout_multiplier

    def gradient_checkpointing_enable(self, *_: Any) -> None:
        self.recomputes_blocks = True

    def save_pretrained(self, folder: Path) -> None:
        """Write MDLM's layout, which `mdlm_checkpoint` loads. muP's multiplier is folded into the head."""
        weights = {f"backbone.{name}": value.cpu() for name, value in self.state_dict().items()}
        weights["backbone.output_layer.linear.weight"] = (
            weights["backbone.output_layer.linear.weight"] * self.readout_multiplier
        )
        save_file(weights, folder / "model.safetensors")
        settings = {
            "format_version": EXPORT_FORMAT_VERSION,
            **asdict(self.shape),
            "base_width": None,
            **self.trained_as,
        }
        (folder / "dit.json").write_text(json.dumps(settings, indent=2))


def _frequencies(count: int, device: torch.device) -> Tensor:
    return torch.exp(-math.log(_BASE) / count * torch.arange(count, device=device, dtype=torch.float32))
