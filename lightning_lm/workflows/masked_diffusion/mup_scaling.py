"""The maximal update parameterization (Yang et al. 2022) of the DiT, through the `mup` package.

`mup` keeps each parameter's shape on the parameter, where sharding loses it, and its readout layer fails under FSDP.
So shapes are kept here by name, and the DiT has the readout's multiplier as a number. Heads keep their size as the
width grows, so attention needs no rescaling.
"""

from dataclasses import replace
from typing import Any

import torch

from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.dit import DiT


def _mup() -> Any:
    try:
        import mup
    except ModuleNotFoundError as error:
        raise UserError("muP needs the mup package. In the checkout, run: pip install '.[mup]'") from error
    return mup


def rescale_new_model(model: DiT) -> dict[str, Any]:
    """Rescale a fresh model's biases as muP asks, and return each parameter's shape relative to the base width."""
    base_width = model.shape.base_width or model.shape.width
    with torch.device("meta"):
        base, wider = (DiT(replace(model.shape, width=width)) for width in (base_width, 2 * base_width))
    _mup().set_base_shapes(model, base, delta=wider, do_assert=False)
    # Taken off the parameters, they cannot end up in a checkpoint.
    return {name: vars(parameter).pop("infshape") for name, parameter in model.named_parameters()}


def scaled_groups(model: DiT, shapes: dict[str, Any], groups: list[dict[str, Any]], sgd: bool) -> list[dict[str, Any]]:
    """The optimizer's groups, divided further by how their rate and decay scale with the width."""
    for name, parameter in model.named_parameters():
        parameter.infshape = shapes[name]  # type: ignore[attr-defined]
    scaled = (_mup().MuSGD if sgd else _mup().MuAdam)(groups, impl=list)
    for parameter in model.parameters():
        del parameter.infshape  # type: ignore[attr-defined]
    return [group for group in scaled if group["params"]]
