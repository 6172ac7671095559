"""A tuned model as files: whole for transformers, in peft's layout, or as the trained weights alone."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import write_json
from lightning_lm.models.finite import require_sound_weights
from lightning_lm.models.loading import ModelKind, grow_vocabulary
from lightning_lm.models.saving import save_generation_config, save_model
from lightning_lm.models.towers import outside_towers
from lightning_lm.models.tuning.lora import merged, merged_copy
from lightning_lm.models.tuning.methods import MERGEABLE, PEFT_METHODS, Method

EXPORT_FORMAT_VERSION = 2
DESCRIPTION, _WEIGHTS = "tuning.json", "tuning.safetensors"


def write_weights(
    model: Any,
    method: Method,
    folder: Path,
    merge: bool,
    description: dict[str, Any],
    inherited: list[str],
) -> None:
    """Write a tuned model, with the `description` from which it is rebuilt.

    `inherited` names the frozen weights that are not the base's.
    """
    name = method.method
    if merge and not method.can_merge(model):
        raise UserError(
            f"A model tuned with {name!r} cannot be merged: only {', '.join(MERGEABLE)} can, on a base that is not "
            "quantized. Export it without merging."
        )
    if merge or name in ("full", "none"):
        save_model(merged_copy(model, folder) if name in PEFT_METHODS else model, folder)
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
    save_generation_config(model.generation_config, folder)
    write_json(folder / DESCRIPTION, {"format_version": EXPORT_FORMAT_VERSION, **description})


def is_export(folder: str | Path) -> bool:
    """Return whether the folder holds trained weights that need their base model."""
    return (Path(folder) / DESCRIPTION).is_file()


def whole_model_kind(folder: Path) -> ModelKind | None:
    """Return whether a folder holds a whole "causal" or "masked" language model, or None if it holds neither."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    file = folder / "config.json"
    if not file.is_file() or is_export(folder):
        return None
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}. Export or fetch the model again.") from error
    if not isinstance(config, dict) or config.get("is_encoder_decoder"):
        return None
    family, classes = config.get("model_type", ""), config.get("architectures") or []
    own_code = config.get("auto_map", {})
    # BERT's family has a class of each kind, so there the class that was saved decides.
    if MASKED.get(family) in classes or "AutoModelForMaskedLM" in own_code:
        return "masked"
    if CAUSAL.get(family) in classes or "AutoModelForCausalLM" in own_code:
        return "causal"
    if family in CAUSAL and family not in MASKED:
        return "causal"
    return None


def read_description(folder: Path) -> dict[str, Any]:
    if not is_export(folder):
        raise UserError(f"{folder} has no {DESCRIPTION}. A whole model loads with transformers' from_pretrained.")
    description = json.loads((folder / DESCRIPTION).read_bytes())
    require_known_format(folder / DESCRIPTION, description.pop("format_version"), EXPORT_FORMAT_VERSION)
    return description


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights = load_file(folder / _WEIGHTS)
    require_sound_weights(weights.values(), str(folder))
    return weights


def method_of(folder: Path) -> Method:
    arguments = read_description(folder)["arguments"]
    return Method(**{field.name: arguments[field.name] for field in fields(Method)})


def tuned_model(base: Any, tokenizer: Any, folder: Path) -> Any:
    """Return `base` with an export's tuning, which is merged into its weights where it can be, and then in float32."""
    description, method = read_description(folder), method_of(folder)
    grow_vocabulary(base, len(tokenizer))
    base.generation_config = type(base.generation_config).from_pretrained(folder)
    added = tokenizer.convert_tokens_to_ids(description["arguments"]["added_tokens"] or [])
    model = method.apply(base, added + (description.get("ends_to_train") or []))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        # 0.1.0 exported a tower's tuning too, which had never changed.
        for name, weights in outside_towers(model, read_weights(folder)).items():
            parameters[name].copy_(weights)
    if not method.can_merge(model):
        return model.eval()
    return (merged(model) if method.method in PEFT_METHODS else model).requires_grad_(True).eval()
