"""A pretrained causal model as the network of block diffusion: its mask's embedding, and its checks."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.models.loading import context_length, model_from_config
from lightning_lm.models.modes import evaluating
from lightning_lm.models.towers import freeze_towers
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.torch_internals import is_faking
from lightning_lm.workflows.masked_diffusion.blocks.denoiser import CausalDenoiser
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks

MASK_FILE = "mask_embedding.safetensors"
_PROBED_TOKENS, _PROBED_BLOCK = 64, 4
_WAY_OUT = "Name a model with plain attention, such as GPT-2, Pythia, Llama or Qwen."


def causal_model(base: Pretrained, size: int, config: str | None, dropout: float | None) -> Any:
    """Return the model with its pretrained weights, or with random ones from a checkpoint's `config`."""
    if base.config.is_encoder_decoder or _is_masked_lm(base.config):
        raise UserError(
            f"diffusion_block={size} needs a causal model or the DiT, and {base.name!r} is neither. Unset one."
        )
    model: Any
    if config is None:
        model = base.load("causal", dropout)
    else:
        model = model_from_config(config, "causal", trust_remote_code=base.trust_remote_code)
    freeze_towers(model)
    model.mask_embedding = nn.Parameter(_first_mask_embedding(model, base))
    return model


def _first_mask_embedding(model: Any, base: Pretrained) -> Tensor:
    """Return that of an export, and otherwise the mean of the tokens' embeddings."""
    if (Path(base.name) / MASK_FILE).is_file():
        return load_file(Path(base.name) / MASK_FILE)["mask_embedding"]
    layer = model.get_input_embeddings()
    return layer.weight.detach().mean(0) * getattr(layer, "embed_scale", 1.0)  # Gemma's layer scales its table.


def require_rows_fit(denoiser: CausalDenoiser, length: int) -> None:
    """Refuse rows that are too long, and a model that does not do as our mask and positions say."""
    model, kind = denoiser.model, denoiser.model.config.model_type
    if not denoiser.room:
        raise UserError(
            f"This {kind} model ignores an attention mask in some layers, or has no position ids: by its config it has "
            f"ALiBi, a state, or attention that is neither full nor sliding. {_WAY_OUT}"
        )
    if length > denoiser.room:
        what = "context" if denoiser.room == context_length(model) else "sliding window, which our mask would replace"
        raise UserError(f"block_size={length} is beyond the model's {what}: expected at most {denoiser.room}.")
    if not (is_faking() or _obeys_mask(denoiser, min(max(length, 9), _PROBED_TOKENS))):
        raise UserError(
            f"This {kind} model ignores an attention mask or position ids that it is given, as one with a built-in "
            f"causal mask, ALiBi, convolutions or a state does. Its bound would be wrong. {_WAY_OUT}"
        )


def _obeys_mask(denoiser: CausalDenoiser, length: int) -> bool:
    """Try one pass over all blocks, since a model may ignore a mask without a word."""
    device = denoiser.model.mask_embedding.device
    tokens = (denoiser.real_tokens // 2 + torch.arange(length, device=device) * 7 % 23)[None]
    segments, positions = torch.ones_like(tokens), torch.arange(length, device=device)[None]
    starts = list(range(1, length - _PROBED_BLOCK + 1, _PROBED_BLOCK))
    probe = CausalDenoiser(denoiser.model, denoiser.real_tokens, _PROBED_BLOCK)

    def states(chosen: list[int], masked: list[bool], row: int = length) -> Tensor:
        listed = [(start, tokens[0, start : start + _PROBED_BLOCK].tolist()) for start in chosen]
        blocks = Blocks._make(part.to(device) for part in Blocks.of([listed], _PROBED_BLOCK))
        hidden = torch.tensor(masked, device=device).repeat(len(chosen), 1)
        return probe.block_states(tokens[:, :row], segments[:, :row], positions[:, :row], blocks, hidden).float()

    def are_alike(found: Tensor, expected: Tensor) -> bool:
        return bool((found - expected).norm() <= max(1e-4, 4 * torch.finfo(denoiser.model.dtype).eps) * expected.norm())

    with evaluating(denoiser.model), torch.autocast(device.type, enabled=False):
        try:
            blank, shown = states(starts, [True] * 4), states(starts, [True, True, True, False])
            alone = states(starts[-1:], [True, True, True, False], starts[-1])
            plain = probe.states(tokens)[0, [start - 1 for start in starts]].float()
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes no such mask.
            return False
    sees_later_tokens = not torch.equal(blank[:, :3], shown[:, :3])
    return are_alike(blank[:, 0], plain) and are_alike(shown[-1], alone[0]) and sees_later_tokens


def _is_masked_lm(config: Any) -> bool:
    return any(name.endswith("ForMaskedLM") for name in config.architectures or ())
