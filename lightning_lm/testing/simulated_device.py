"""A second device for a machine that has none. It computes on the CPU, and is as strict as CUDA about the difference.

Fake tensors would not do: they have no values for Lightning to log, and transformers takes other paths for them.
torch has no public way to add a device from Python, so this file uses its private names.
tests/contracts/test_devices.py fails if they change.
"""

import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from lightning_lm.torch_internals import NO_TORCH_FUNCTION, TorchDispatchMode, tree_leaves, tree_map_only, without_modes

aten = torch.ops.aten

_NAME = "simulated"
_MEMORY = 2**31  # Bytes, for whoever budgets by what is free.
# Their results are Python values, or have a shape that depends on values.
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class _DeviceTensor(Tensor):
    """A tensor on the simulated device. `host` holds its values."""

    host: Tensor
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, host: Tensor) -> "_DeviceTensor":
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=torch.device(_NAME, 0)
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        return _computed(operation, arguments, options or {})

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{_NAME} {self.host!r}"


class SimulatedDevice(TorchDispatchMode):
    """Inside this context the device exists, and mixing its tensors with the CPU's raises `AssertionError`.

    torch cannot forget a device, so make one only in a process that ends afterwards.
    While `watches` is true, `waits` collects each place at which CUDA would make the CPU wait for the device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.watches = False
        self.waits: list[str] = []
        self._kernels = _register(self._note_wait)

    def strategy(self) -> SingleDeviceStrategy:
        return _Strategy(torch.device(_NAME, 0), _Accelerator())

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        given = tree_leaves((arguments, options))
        if not any(_is_on_device(value) for value in given):
            return operation(*arguments, **options)
        _require_one_device(operation, arguments, given)
        if cause := _cause_of_wait(operation, arguments, options):
            self._note_wait(cause)
        return _computed(operation, arguments, options)

    def _note_wait(self, cause: str) -> None:
        if self.watches:
            self.waits.append(f"{cause}, at {_caller()}")


class _Strategy(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Leave the module on the device: after an error, moving it would raise another."""


class _Accelerator(CPUAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """Accept the simulated device, which needs no setup."""


def _register(note_wait: Callable[[str], None]) -> torch.library.Library:
    """Tell torch of the device. It shares the CPU's generator."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        mem_get_info=lambda device: (_MEMORY, _MEMORY),
        memory_allocated=lambda device: 0,
        memory_reserved=lambda device: 0,
        get_per_process_memory_fraction=lambda device: 1.0,
    )
    _setup_privateuseone_for_python_backend(_NAME, backend)
    torch.__future__.set_swap_module_params_on_conversion(True)  # Or `to` would untie tied weights.
    run_backward = torch.autograd._engine_run_backward

    def run_backward_in_this_thread(*arguments: Any, **options: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):  # Autograd has no thread for a device added so late.
            return run_backward(*arguments, **options)

    torch.autograd._engine_run_backward = run_backward_in_this_thread

    # `torch.tensor(values, device=...)` and indexing by a list go round the dispatch mode, through these two.
    def empty_strided(size: Any, stride: Any, dtype: Any = None, **_: Any) -> Tensor:
        with without_modes():
            return _DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))

    def copy_from(source: Tensor, target: _DeviceTensor, non_blocking: bool = False) -> Tensor:
        if source.numel():
            note_wait("a copy of Python values to the device")
        target.host.copy_(source)
        return target

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("empty_strided", empty_strided, "PrivateUse1")
    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    return kernels


def _is_on_device(value: Any) -> bool:
    return isinstance(value, _DeviceTensor) or (isinstance(value, torch.device) and value.type == _NAME)


def _computed(operation: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Return the result of the CPU's kernel, on the device unless another one is asked for."""
    originals = {id(one): one for one in tree_leaves((arguments, options)) if isinstance(one, Tensor)}
    originals |= {id(one.host): one for one in originals.values() if isinstance(one, _DeviceTensor)}
    stays = options.get("device") is None or _is_on_device(options["device"])
    arguments, options = tree_map_only(_DeviceTensor, lambda tensor: tensor.host, (arguments, options))
    if options.get("device") is not None:
        options = {**options, "device": torch.device("cpu")}
    if operation is aten.histc.default:  # Experts count their tokens with it, and only a GPU's kernel takes integers.
        result = operation(arguments[0].double(), *arguments[1:], **options).to(arguments[0].dtype)
    else:
        result = operation(*arguments, **options)

    def placed(host: Tensor) -> Tensor:
        original = originals.get(id(host))
        if original is not None and original.shape == host.shape:  # The operation was in place.
            return original
        return _DeviceTensor(host)

    return tree_map_only(Tensor, placed, result) if stays else result


def _require_one_device(operation: Any, arguments: Any, given: list[Any]) -> None:
    """CUDA takes the CPU's tensors only as single numbers, as indices, and to copy them."""
    if operation.overloadpacket in (aten._to_copy, aten.copy_) or not any(isinstance(x, _DeviceTensor) for x in given):
        return
    if operation.overloadpacket in _INDEXING and _is_on_device(arguments[0]):
        given = list(arguments[2:])
    on_cpu = [value for value in given if isinstance(value, Tensor) and not _is_on_device(value)]
    is_written = operation._schema.is_mutable and any(value is arguments[0] for value in on_cpu)
    if is_written or any(value.ndim for value in on_cpu):
        raise AssertionError(
            f"{operation.overloadpacket} mixes a tensor on the CPU with one on the device, at {_caller()}. Make it "
            "with device=self.device, register it as a buffer, or put it into the batch."
        )


def _cause_of_wait(operation: Any, arguments: Any, options: dict[str, Any]) -> str | None:
    kind = operation.overloadpacket
    if kind is aten._to_copy:
        return _cause_in_copy(arguments[0], options.get("device") or arguments[0], options.get("non_blocking", False))
    if kind is aten.copy_:
        return _cause_in_copy(arguments[1], arguments[0], any(arguments[2:]))
    if kind in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        if not all(map(_is_on_device, indices)):
            return "indexing by a tensor on the CPU"
        is_fill = kind is not aten.index and len(indices) == 1 and arguments[2].ndim == 0
        return "indexing by a mask" if any(index.dtype == torch.bool for index in indices) and not is_fill else None
    if kind is aten._local_scalar_dense:
        return "reading a value"
    if _READING_TAGS.intersection(operation.tags) and options.get("output_size") is None:
        return f"{kind}, which reads values"
    return None


def _cause_in_copy(source: Any, target: Any, non_blocking: bool) -> str | None:
    if non_blocking or _is_on_device(source) == _is_on_device(target):
        return None
    return "a copy to the CPU" if _is_on_device(source) else "a copy to the device without non_blocking=True"


def _caller() -> str:
    """Return the innermost line that is neither torch's nor this file's."""
    hidden = (str(Path(torch.__file__).parent) + "/", __file__)
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(hidden))
    return f"{frame.filename}:{frame.lineno} ({frame.line})"
