"""A tuned model as files: whole for transformers, in peft's layout, or as the trained weights alone."""

import copy
import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import write_json
from lightning_lm.models.tuning.methods import PEFT_METHODS, Method

EXPORT_FORMAT_VERSION = 2
DESCRIPTION, _WEIGHTS = "tuning.json", "tuning.safetensors"
_MERGEABLE = ("lora", "ia3", "layer_tuning", "full", "none")


def write_weights(
    model: Any,
    method: Method,
    folder: Path,
    merge: bool,
    description: dict[str, Any],
    inherited: list[str],
) -> None:
    """`description` lets this package rebuild the model. `inherited` names frozen weights that are not the base's."""
    name = method.method
    if merge and (name not in _MERGEABLE or getattr(model, "is_quantized", False)):
        raise UserError(
            f"A model tuned with {name!r} cannot be merged: only {', '.join(_MERGEABLE)} can, on a base that is not "
            "quantized. Export it without merging."
        )
    if merge or name in ("full", "none"):
        (copy.deepcopy(model).merge_and_unload() if name in PEFT_METHODS else model).save_pretrained(folder)
        return
    kept = set(inherited)
    if name in PEFT_METHODS:
        if kept:
            raise UserError(
                "The base has the weights of init_from and not those of pretrained, which peft's layout cannot say. "
                "Merge the export, or train with the pretrained model of that run."
            )
        model.save_pretrained(folder)
    own = {key: value for key, value in model.named_parameters() if value.requires_grad or key in kept}
    save_file({key: value.detach().cpu().contiguous() for key, value in own.items()}, folder / _WEIGHTS)
    write_json(folder / DESCRIPTION, {"format_version": EXPORT_FORMAT_VERSION, **description})


def read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} has no {DESCRIPTION}. A whole model loads with transformers' from_pretrained.")
    description = json.loads((folder / DESCRIPTION).read_bytes())
    require_known_format(folder / DESCRIPTION, description.pop("format_version"), EXPORT_FORMAT_VERSION)
    return description, load_file(folder / _WEIGHTS)
