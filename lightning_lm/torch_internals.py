"""Every use of torch's private names. Each says why no public one serves, and has a test that fails if it changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# torch's manual ("Extending PyTorch") gives these as the way to see every operator, though their module is private.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

Subclass = TypeVar("Subclass", bound=Tensor)

# Fake tensors.


def is_faking() -> bool:
    """Return whether a `FakeTensorMode` is active, so that tensors have shapes and no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


# Tensor subclasses that see operators, for which torch has only private helpers.

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def without_memory(kind: type[Subclass], like: Tensor) -> Subclass:
    """Return a CPU tensor of class `kind` with the shape, strides and type of `like`, whose storage holds nothing."""
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu"))


def as_subclass(kind: type[Subclass], tensor: Tensor) -> Subclass:
    """Unlike `Tensor.as_subclass`, this runs no operator that a subclass or mode would see."""
    return Tensor._make_subclass(kind, tensor)


@contextmanager
def without_modes() -> Iterator[None]:
    """Hide operators from the active dispatch modes."""
    with _disable_current_modes():
        yield


@contextmanager
def plain_operators() -> Iterator[None]:
    """Hide operators from modes and from tensor subclasses."""
    with torch._C._DisableTorchDispatch():
        yield


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operator changes in place. Only its schema tells."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, Tensor)]


def takes_device(operator: Any) -> bool:
    return any(parameter.name == "device" and parameter.kwarg_only for parameter in operator._schema.arguments)


# FSDP2.


@contextmanager
def without_mixed_precision(model: nn.Module) -> Iterator[None]:
    """Gather a sharded model's weights in their own type, whatever its `MixedPrecisionPolicy`.

    FSDP2 takes a policy only while it shards, and then keeps buffers of that type for the gathered weights.
    """
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    groups = [state._fsdp_param_group for state in states if state._fsdp_param_group is not None]
    policies = {group: group.mp_policy for group in groups if group.mp_policy.param_dtype is not None}
    buffers: dict[Any, Any] = {}
    for group in policies:
        group.reshard()
        _set_policy(group, MixedPrecisionPolicy())
        buffers |= {parameter: _swap_gathered(parameter, [], None) for parameter in group.fsdp_params}
    try:
        yield
    finally:
        for group, policy in policies.items():
            group.reshard()
            _set_policy(group, policy)
        for parameter, kept in buffers.items():
            _swap_gathered(parameter, *kept)


def _set_policy(group: Any, policy: Any) -> None:
    group.mp_policy = policy
    group._init_mp_dtypes()


def _swap_gathered(parameter: Any, outputs: list[Tensor], whole: Tensor | None) -> tuple[list[Tensor], Tensor | None]:
    before = parameter.all_gather_outputs, vars(parameter).pop("_unsharded_param", None)
    parameter.all_gather_outputs = outputs
    if whole is not None:
        parameter._unsharded_param = whole
    return before
