"""Every use of torch's private names. Each says why no public one serves, and has a test that fails if it changes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)

# torch's manual ("Extending PyTorch") gives these as the way to see every operator, though their module is private.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

Subclass = TypeVar("Subclass", bound=Tensor)

# Fake tensors.

# What an operation on fake tensors raises if its result, or the shape of that, depends on their values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_CPU = torch.device("cpu")


class _CpuFakeTensorMode(FakeTensorMode):
    # torch would look for a GPU's driver at every operation, and install a stand-in for CUDA that outlives the mode.
    avoid_device_init = False


class FakingMode(TorchDispatchMode):
    """The base of a mode that runs some operations on fake tensors, which have a shape and a type but no memory.

    torch documents both kinds of mode, and exports neither. `device_type` is that of the device that is imitated.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self._fakes = _CpuFakeTensorMode(allow_fallback_kernels=False)

    def as_fake(self, tensor: Tensor) -> Tensor:
        """Return the tensor if it is fake, and otherwise a fake one that is laid out like it."""
        if is_fake(tensor):
            return tensor
        return self.new_fake(tensor.shape, tensor.stride(), tensor.dtype)

    def new_fake(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return FakeTensor(self._fakes, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), _CPU)

    def view_of_fake(self, operation: Any, arguments: Any, options: Any) -> Any:
        """Run an operation that only makes views, at a fraction of the cost of `run_on_fakes`."""
        with in_kernel_invocation_manager(self._fakes):
            views = operation(*arguments, **options)
        if isinstance(views, Tensor):
            return views if is_fake(views) else FakeTensor(self._fakes, views, _CPU)
        return [FakeTensor(self._fakes, view, _CPU) for view in views]

    def run_on_fakes(self, operation: Any, arguments: Any, options: Any) -> Any:
        result = self._fakes.dispatch(operation, (), arguments, options)
        # `Module.to` refuses a fake parameter to which there is a weak reference.
        self._fakes.fake_tensor_converter.tensor_memo.clear()
        return result


def device_of_fake(tensor: Any) -> torch.device:
    """Return `tensor.device` without the operator that it would run."""
    return tensor.fake_device


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def in_fake_tensor_mode() -> bool:
    """Return whether torch's own `FakeTensorMode` is active, as it is while a DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_faking() -> bool:
    """Return whether new weights are fake tensors, as in `lightning_lm.estimate`."""
    return in_fake_tensor_mode() or imitated_device_type() is not None


def imitated_device_type() -> str | None:
    """Return the type of the device that fake tensors stand for, or None outside an estimate."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, FakingMode))
    return next((mode.device_type for mode in modes), None)


def works_as_cpu(device: torch.device) -> bool:
    """Return whether to size work on a device for a CPU. Fake tensors are there even if they stand for a GPU's."""
    return device.type == "cpu" and imitated_device_type() != "cuda"


def writes_to_arguments(operation: Any) -> bool:
    """Return whether an operation works in place or has an `out`, which only its schema says."""
    return operation._schema.is_mutable


@contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """Be rank 0 of `count`, whose collectives send nothing. torch ships this backend with its test helpers."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - The import registers the backend.

    # The cache holds meshes, and would hand one of another process group to this one, or this one's to the next.
    _clear_sharding_prop_cache()
    with patch.object(sys, "excepthook", sys.excepthook):  # torch's own would put "[rank0]" before every traceback.
        torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=count)
    new_group = torch.distributed.new_group

    def new_fake_group(ranks: list[int] | None = None, *_: Any, **__: Any) -> Any:
        return new_group(ranks)  # A real backend would wait for the other ranks.

    try:
        with patch.object(torch.distributed, "new_group", new_fake_group):
            yield
    finally:
        torch.distributed.destroy_process_group()
        _clear_sharding_prop_cache()


@contextmanager
def replaced_kernels(kernels: Mapping[tuple[str, str], Callable[..., Any]]) -> Iterator[None]:
    """Register kernels by ATen operation and dispatch key. A public `Library` cannot be taken back at a set time."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for (name, key), kernel in kernels.items():
            library.impl(name, kernel, key)
        yield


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


def free_gathering_buffers_at_once(model: Any) -> None:
    """FSDP2 keeps each buffer while the next is filled, so that a GPU's streams overlap. A CPU has no streams."""
    model._set_unshard_async_op(True)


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
