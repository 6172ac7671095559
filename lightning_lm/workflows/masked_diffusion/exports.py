"""What an export holds beside its network, and the arguments with which it opens again.

`diffusion.json` has the run's noise, sampler, window and kind of rows. An export of release 0.1.0 lacks it, as does a
masked LM from elsewhere, so those open with the default noise and sampler, and with no window.
"""

import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lm.errors import UserError
from lightning_lm.files import write_json
from lightning_lm.models.tuning.exports import whole_model_kind
from lightning_lm.workflows.masked_diffusion.blocks.causal import MASK_FILE
from lightning_lm.workflows.masked_diffusion.framing import RowStyle
from lightning_lm.workflows.masked_diffusion.images.modalities import Modalities
from lightning_lm.workflows.masked_diffusion.images.pictures import IMAGES_FORMAT_VERSION, ImageSetup
from lightning_lm.workflows.masked_diffusion.images.pretrained import CODES_FILE
from lightning_lm.workflows.masked_diffusion.mdlm_import import export_settings

DESCRIPTION_FORMAT_VERSION = 1
_DESCRIPTION, _DIT, _IMAGES = "diffusion.json", "dit.json", "images.json"
_OF_DIT = ("layers", "width", "head_size", "condition_width", "dropout", "parameterization", "time_conditioning")
_OF_RUN = (
    *("parameterization", "diffusion_steps", "noise", "sigma_min", "sigma_max", "noise_power", "time_sampling"),
    *("min_snr_gamma", "eval_draws", "sampler", "sampling_steps", "guidance", "guidance_schedule", "diffusion_block"),
    *(field.name for field in fields(Modalities)),
)


class Export(NamedTuple):
    arguments: dict[str, Any]  # For `MaskedDiffusionModule`.
    window: int | None
    was_prompted: bool
    rows: RowStyle


def describe(
    folder: Path,
    arguments: Mapping[str, Any],
    window: int | None,
    was_prompted: bool,
    rows: RowStyle,
    images: ImageSetup | None,
) -> None:
    """Write what the network's own files do not say."""
    description = {
        "format_version": DESCRIPTION_FORMAT_VERSION,
        "arguments": {name: arguments[name] for name in _OF_RUN},
        "window": window,
        "was_prompted": was_prompted,
        "rows": rows._asdict(),
    }
    write_json(folder / _DESCRIPTION, description)
    if images:
        write_json(folder / _IMAGES, {"format_version": IMAGES_FORMAT_VERSION, **images.state()})


def is_export(folder: Path) -> bool:
    return (folder / _DIT).is_file() or (folder / _DESCRIPTION).is_file() or whole_model_kind(folder) == "masked"


def read_export(folder: Path) -> Export:
    if not is_export(folder):
        raise UserError(f"{folder} holds no diffusion model: expected a {_DIT}, or the config.json of a masked LM.")
    network: dict[str, Any] = {"pretrained": folder}
    if shape := export_settings(folder / _DIT):
        network = {"mdlm_checkpoint": folder, **{name: shape[name] for name in _OF_DIT}}
    description = export_settings(folder / _DESCRIPTION, DESCRIPTION_FORMAT_VERSION)
    if not description:
        # A command's standard output may be its samples.
        print(f"{folder} records no noise schedule or sampler, so the defaults are used.", file=sys.stderr)
        return Export(network, window=None, was_prompted=False, rows=RowStyle())
    needed = {MASK_FILE: description["arguments"].get("diffusion_block"), CODES_FILE: (folder / _IMAGES).is_file()}
    for file, is_needed in needed.items():
        if "pretrained" in network and is_needed and not (folder / file).is_file():
            raise UserError(f"{folder} lacks {file}, which is a part of the model. Export the run again.")
    rows = RowStyle(**description["rows"])
    return Export(network | description["arguments"], description["window"], description["was_prompted"], rows)
