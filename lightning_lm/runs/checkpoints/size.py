"""How large a checkpoint will be, and whether the disk has room for one."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import lightning as L
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_lm.errors import UserError


def checkpoint_bytes(
    module: L.LightningModule, optimizers: Iterable[Optimizer], ema: bool = False, omitted: Iterable[str] = ()
) -> int:
    """Return the bytes of the tensors in a full checkpoint, over all ranks.

    Only shapes and types are read, so the module may be sharded, fake or on the meta device.

    Args:
        module: Its parameters are counted, and tied ones once. Buffers are not, since only `state_dict` tells which
            are saved, and in some strategies that gathers the model.
        optimizers: They need not have taken a step. One that is neither Adam nor SGD counts as having no state.
        ema: Whether the trained parameters have an average, which is kept in float32 at least.
        omitted: The names of the weights that the checkpoint leaves out.
    """
    left_out = set(omitted)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    total = _bytes({id(p): p for name, p in parameters.items() if name not in left_out}.values())
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            total += _moments(optimizer, group) * _bytes(p for p in group["params"] if p.requires_grad)
    if ema:
        total += _bytes((p for p in module.parameters() if p.requires_grad), least_each=4)
    return total


def require_room(folder: Path, needed: int, reclaimed: int = 0) -> None:
    """Refuse a folder whose disk cannot take one checkpoint. `reclaimed` bytes are freed before it is written."""
    existing = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
    free = shutil.disk_usage(existing).free + reclaimed
    if free < needed:
        raise UserError(
            f"A checkpoint of this run takes {_in_units(needed)}, and the disk of {folder} has {_in_units(free)} free. "
            "Free some space, or put the checkpoints on another disk (the Checkpointer's dirpath, or "
            "--trainer.default_root_dir)."
        )


def _bytes(tensors: Iterable[Tensor], least_each: int = 0) -> int:
    return sum(tensor.numel() * max(tensor.element_size(), least_each) for tensor in tensors if not is_lazy(tensor))


def _moments(optimizer: Optimizer, group: dict[str, object]) -> int:
    """Return how many tensors of a parameter's size the optimizer keeps for it."""
    if isinstance(optimizer, Adam | AdamW):
        return 3 if group["amsgrad"] else 2
    if isinstance(optimizer, SGD) and group["momentum"]:
        return 1
    return 0


def _in_units(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"
