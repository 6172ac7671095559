"""Pretrained VQ models behind one interface: [n, channels, size, size] values in [−1, 1], to codes and back."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_lm.errors import UserError
from lightning_lm.hub import model_commit
from lightning_lm.models.identity import model_revision, what_differs
from lightning_lm.randomness import kept_torch_rng

# Where diffusers' pipelines keep theirs.
_SUBFOLDERS = ("", "vqvae", "movq", "vq_model")


@dataclass(frozen=True)
class VQNetwork:
    name: str
    commit: str
    model: Any
    side: int  # Pixels of a code's square.
    channels: int
    codes: int
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] | None

    @torch.no_grad()
    def run(self, function: Any, inputs: Tensor) -> Tensor:
        """Run in float32, on this process's GPU if it uses one."""
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        self.model.to(device)
        with torch.autocast(device.type, enabled=False):
            return torch.cat([function(part.to(device)).cpu() for part in inputs.split(16)])


def _file_states(name: str) -> tuple[tuple[str, int, int], ...]:
    """Return what changes with a local model's files, so that a cached identity is not served for other ones."""
    folders = [Path(name, subfolder) for subfolder in _SUBFOLDERS if Path(name, subfolder).is_dir()]
    files = sorted(file for folder in folders for file in folder.iterdir() if file.is_file())
    return tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)


@lru_cache(maxsize=1)
def _located(name: str, commit: str | None, file_states: object) -> tuple[dict[str, Any], str, str]:
    from transformers.utils import cached_file

    local = Path(name).is_dir()
    for subfolder in _SUBFOLDERS:
        try:
            file = Path(str(cached_file(name, "config.json", subfolder=subfolder, revision=None if local else commit)))
            config = json.loads(file.read_bytes())
        except OSError:
            continue
        if config.get("_class_name") == "VQModel" or config.get("model_type") == "chameleon":
            return config, subfolder, model_revision(file.parent) if local else file.parents[bool(subfolder)].name
    raise UserError(
        f"image_tokenizer={name!r}: expected 'pixels', 'kmeans', or the Hugging Face name or folder of a diffusers "
        "VQModel or a Chameleon model. Check its spelling, your connection and your access to it."
    )


def vq_shape(name: str) -> tuple[int, int]:
    """Return the pixels along a code's square and the number of codes, from the model's config alone."""
    config = _located(name, None, _file_states(name))[0]
    if config.get("model_type") == "chameleon":
        from transformers import ChameleonVQVAEConfig

        vq: Any = ChameleonVQVAEConfig(**config.get("vq_config") or {})
        return 2 ** (len(vq.channel_multiplier) - 1), vq.num_embeddings
    return 2 ** (len(config["block_out_channels"]) - 1), config["num_vq_embeddings"]


def load_vq(name: str, commit: str | None = None) -> VQNetwork:
    if commit is not None and Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"The run's VQ model is no longer in {name}. Put it back, or put a link to it there.")
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    _, subfolder, found = _located(name, model_commit(name, commit), _file_states(name))
    if commit is not None and (part := what_differs(commit, found)):
        raise UserError(
            f"{name} holds another VQ model than the one that this run was made with: it differs in its {part}. "
            "Put that one back."
        )
    return _loaded(name, subfolder, found)


@lru_cache(maxsize=1)
def _loaded(name: str, subfolder: str, commit: str) -> VQNetwork:
    options = {"revision": None if Path(name).is_dir() else commit}
    with kept_torch_rng(torch.device("cpu")), torch.inference_mode(False):
        if _located(name, commit, _file_states(name))[0].get("model_type") == "chameleon":
            return _chameleon(name, commit, options)
        return _diffusers(name, commit, {"subfolder": subfolder, **options})


def _diffusers(name: str, commit: str, options: dict[str, Any]) -> VQNetwork:
    try:
        from diffusers import VQModel
    except ModuleNotFoundError as error:
        raise UserError(f"image_tokenizer={name!r} needs diffusers: pip install 'lightning_lm[vq]'") from error
    try:
        model: Any = VQModel.from_pretrained(name, use_safetensors=True, **options).float().eval()
    except OSError as error:
        raise UserError(f"image_tokenizer={name!r} needs its weights as safetensors: {error}") from error
    # aMUSEd's model, which is marked by this setting, was trained on values in [0, 1].
    unit = bool(model.config.lookup_from_codebook)

    def encode(images: Tensor) -> Tensor:
        return model.quantize(model.encode((images + 1) / 2 if unit else images).latents)[2][2].reshape(len(images), -1)

    def decode(codes: Tensor) -> Tensor:
        latents = model.quantize.get_codebook_entry(codes.flatten(), (*codes.shape, model.quantize.vq_embed_dim))
        images = model.decode(latents).sample
        return 2 * images - 1 if unit else images

    side = 2 ** (len(model.config.block_out_channels) - 1)
    return VQNetwork(
        name, commit, model, side, model.config.in_channels, model.config.num_vq_embeddings, encode, decode
    )


def _chameleon(name: str, commit: str, options: dict[str, Any]) -> VQNetwork:
    from transformers import ChameleonConfig, ChameleonVQVAE

    config: Any = ChameleonConfig.from_pretrained(name, **options).vq_config
    # Only the VQ model's own weights are read, and not the language model's.
    options |= {"config": config, "key_mapping": {r"^(model\.)?vqmodel\.": ""}, "output_loading_info": True}
    found: Any = ChameleonVQVAE.from_pretrained(name, dtype=torch.float32, **options)
    model, loaded = found
    if loaded["missing_keys"]:
        raise UserError(f"{name} has no weights for the VQ model's {min(loaded['missing_keys'])}. Name one that has.")

    def encode(images: Tensor) -> Tensor:
        return model.encode(images).image_tokens.reshape(len(images), -1)

    side = 2 ** (len(config.channel_multiplier) - 1)
    return VQNetwork(name, commit, model.eval(), side, config.in_channels, config.num_embeddings, encode, None)
