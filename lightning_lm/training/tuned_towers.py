"""Checkpoints of release 0.1.0, which counted a model's vision tower among what it tuned.

Text gave the tower no gradient, so its weights stayed the pretrained ones, and what a method had added to it stayed the
identity. Leaving both out changes no result.
"""

from typing import Any

from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.models.towers import is_within, tower_names
from lightning_lm.runs.checkpoints.record import EMA_STATE_KEY, RECORD_KEY


def forget_tuned_towers(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Rewrite such a checkpoint for a module that leaves its towers alone. Any other stays as it is."""
    record = checkpoint.get(RECORD_KEY, {})
    if record.get("format_version") != 1:
        return
    towers = [name for name in tower_names(module) if not _is_trained(module.get_submodule(name))]
    if not towers:
        return
    weights = checkpoint["state_dict"]
    for optimizer in checkpoint.get("optimizer_states", ()):
        _renumber(optimizer, weights, module, towers)
    for named in (weights, checkpoint.get("callbacks", {}).get(EMA_STATE_KEY, {}).get("average", {})):
        for name in [name for name in named if is_within(name, towers) and _is_added(name, module)]:
            del named[name]
    absent = [name for name in module.state_dict() if is_within(name, towers) and name not in weights]
    checkpoint[RECORD_KEY] = {**record, "omitted": list(dict.fromkeys([*record["omitted"], *absent]))}


def _is_trained(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def _is_added(name: str, module: nn.Module) -> bool:
    try:
        module.get_parameter(name)
    except AttributeError:
        return True
    return False


def _renumber(optimizer: dict[str, Any], weights: dict[str, Tensor], module: nn.Module, towers: list[str]) -> None:
    """An optimizer's state goes by each parameter's place among the trained ones: matrices first, then the rest."""
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    count = sum(len(group["params"]) for group in optimizer["param_groups"])
    if count == len(trained):
        return
    earlier = [name for name in weights if name in trained or is_within(name, towers)]
    earlier.sort(key=lambda name: weights[name].ndim < 2)
    if len(earlier) != count:
        raise UserError(
            "This checkpoint of lightning_lm 0.1.0 counts a vision tower among its trained weights, in a way that "
            "cannot be undone. Start a new run from it with init_from."
        )
    kept = [place for place, name in enumerate(earlier) if name in trained]
    optimizer["state"] = {new: optimizer["state"][old] for new, old in enumerate(kept) if old in optimizer["state"]}
