"""Writing a Hugging Face model as a folder, with all that its base model came with."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lightning_lm.errors import UserError

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Many licences ask that a derived model carry them.
_LICENCE = re.compile(r"(licen[cs]e|notice|use_policy)([._-].*)?", re.IGNORECASE)


def save_model(model: Any, folder: Path, **options: Any) -> None:
    """Write the weights, config and generation config, and the base's processor and licence files.

    `options` are those of `save_pretrained`.
    """
    if not hasattr(model, "save_pretrained"):  # A plain module has only its weights.
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
        return
    own = getattr(model, "generation_config", None)
    if own is None:
        model.save_pretrained(folder, **options)
    else:
        model.generation_config = type(own)()
        try:
            model.save_pretrained(folder, **options)
        finally:
            model.generation_config = own
        save_generation_config(own, folder)
    if base := getattr(model, "name_or_path", ""):
        for file in _companion_files(base, model.config):
            shutil.copyfile(file, folder / file.name)


def require_savable(model: Any, name: str) -> None:
    """Refuse a model that `from_pretrained` would not give back: a quantized one, or one with parts added."""
    from transformers import PreTrainedModel

    if getattr(model, "is_quantized", False):
        raise UserError(
            f"{name} is quantized, so a change to its weights cannot be saved. Use its unquantized weights."
        )
    if isinstance(model, PreTrainedModel):
        with torch.device("meta"):
            if type(model)(model.config).state_dict().keys() == model.state_dict().keys():
                return
    raise UserError(
        f"{name} has adapters, or is no Hugging Face model, so it cannot be saved as one. Export it with its adapters "
        "merged, and name that folder."
    )


def save_generation_config(config: Any, folder: Path) -> None:
    """Write it as it is. transformers refuses to save what it loads, such as a temperature without `do_sample`."""
    config.to_json_file(folder / "generation_config.json", use_diff=True)


def _companion_files(base: str, config: Any) -> list[Path]:
    if Path(base).is_dir():
        files = filter(Path.is_file, Path(base).iterdir())
        return [file for file in files if file.name in _PROCESSOR_FILES or _LICENCE.fullmatch(file.name)]
    from transformers.utils import cached_file

    found = []
    is_multimodal = config.get_text_config() is not config and not config.is_encoder_decoder
    for name in _PROCESSOR_FILES if is_multimodal else ():
        with suppress(OSError):  # A model has only some of them.
            found.append(Path(str(cached_file(base, name))))
    return found
