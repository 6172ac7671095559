"""Weights in the layout of MDLM's released files: a Lightning `.ckpt`, or safetensors."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.models.foreign_pickles import load_tensors_only
from lightning_lm.runs.checkpoints.record import shape_differences
from lightning_lm.settings import differences
from lightning_lm.workflows.masked_diffusion.dit import EXPORT_FORMAT_VERSION, DiT
from lightning_lm.workflows.masked_diffusion.images.pictures import IMAGES_FORMAT_VERSION, ImageSetup
from lightning_lm.workflows.masked_diffusion.images.pretrained import with_image_weights

_PREFIX = "backbone."


def load_mdlm_weights(model: DiT, path: str | Path, text_ids: int, codes: int) -> None:
    """Load the evaluation weights: a `.ckpt`'s average if it has one. Those of text alone gain any images'."""
    path = Path(path)
    file = path / "model.safetensors" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"mdlm_checkpoint={str(path)!r}: expected a .ckpt, a .safetensors file, or a folder with one.")
    weights = _read(file, [name for name, _ in model.named_parameters()])
    # The number of heads shows in no weight's shape, but in the rotary table, or in an export's settings.
    saved = export_settings(file.with_name("dit.json"))
    if (frequencies := weights.pop("rotary_emb.inv_freq", None)) is not None:
        saved["head_size"] = 2 * len(frequencies)
    current = {"head_size": model.shape.head_size, **model.trained_as}
    text_rows = model.shape.ids - codes
    if codes and "place_embed" not in weights and len(weights.get("vocab_embed.embedding", ())) == text_rows:
        weights = with_image_weights(weights, model.state_dict(), text_ids)
    changed = shape_differences(weights, model.state_dict())
    changed += differences("", {name: saved[name] for name in current if name in saved}, current)
    if changed:
        raise UserError(
            f"mdlm_checkpoint={str(path)!r} is of another model: {changed[0]}. Set its shape, its loss "
            "and the data's tokenizer to the checkpoint's."
        )
    model.load_state_dict(weights)
    model.output_layer["linear"].weight.data /= model.readout_multiplier


def exported_images(path: str | Path) -> ImageSetup | None:
    """What the image codes of an export stand for."""
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    return ImageSetup.restored(export_settings(folder / "images.json", IMAGES_FORMAT_VERSION))


def export_settings(file: Path, version: int = EXPORT_FORMAT_VERSION) -> dict[str, Any]:
    """Return what one of an export's JSON files holds, which is nothing if it is absent."""
    try:
        settings = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}. Export the run again.") from error
    require_known_format(file, settings.get("format_version", 0), version)
    return settings


def _read(file: Path, parameter_names: list[str]) -> dict[str, Tensor]:
    try:
        content: Any = load_file(file) if file.suffix == ".safetensors" else load_tensors_only(file)
    except SafetensorError as error:
        raise UserError(f"{file} is damaged: {error}. Fetch it again.") from error
    stored = content.get("state_dict", content)
    weights = {name.removeprefix(_PREFIX): value for name, value in stored.items() if name.startswith(_PREFIX)}
    if not weights:
        raise UserError(f"{file} has no weights named {_PREFIX}*: expected a checkpoint of MDLM's DiT.")
    if content.get("ema"):
        # An unnamed list in the order of the parameters. A learned noise schedule's would come last.
        names = [name for name in parameter_names if name in weights]
        if len(content["ema"]["shadow_params"]) < len(names):
            raise UserError(f"{file} has fewer averaged weights than parameters, so they cannot be matched.")
        weights |= dict(zip(names, content["ema"]["shadow_params"], strict=False))
    return weights
