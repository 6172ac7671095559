"""Deferred tensors: a model is built without its weights taking memory, and each is computed when it is needed.

Inside `deferring()`, a large tensor is only the list of the writes that would fill it: a copy from a mapped file, or
random numbers from a saved state of the generator. Reading it replays that list into scratch memory. So any code that
builds a model works unchanged, and gives the very weights that it gives otherwise.

This is the idea of torchdistx's `deferred_init`. Plain meta tensors would not do, since they forget how they were
initialized, and transformers, peft and torch's own initializers skip work on them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_lm import torch_internals
from lightning_lm.models.recorded_writes import Contents, Held, Layout, Snapshot, Write
from lightning_lm.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only

# Smaller tensors are real: together they are a thousandth of a large model.
SMALLEST_DEFERRED = 2**13

aten = torch.ops.aten
_UNFILLED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_COPIES = (aten._to_copy, aten.clone)
_MAPPINGS = Path("/proc/self/maps")
_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


class DeferredTensor(Tensor):
    """A CPU tensor with no memory. Its storage carries its `contents`, which so follow views and `.data`."""

    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {}, None)

    def tolist(self) -> Any:
        return computed(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = computed(self).numpy(force=force)
        array.flags.writeable = False  # A write to this copy would be lost.
        return array

    def data_ptr(self) -> int:
        """Libraries compare addresses to find tied weights. These are unique, and beyond any real memory."""
        if (contents := _contents(self)) is None:
            return super().data_ptr()
        return 2**62 + id(contents) + int(self.storage_offset()) * self.dtype.itemsize

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _same_kind(self.detach().clone(), self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same_kind(computed(self), self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({list(self.shape)}, {self.dtype})"


_PLAIN_KINDS = (DeferredTensor, Tensor, nn.Parameter)


@contextmanager
def deferring() -> Iterator[None]:
    """Defer each large floating-point tensor that is made on the CPU."""
    if is_deferring() or torch_internals.is_faking():
        yield
        return
    token = _recorder.set(recorder := _Recorder())
    try:
        with recorder:
            yield
    except (RuntimeError, ValueError) as error:
        if "invalid python storage" in str(error) or "read-only" in str(error):
            error.add_note(
                "Under FSDP2, a large tensor has no memory while configure_model builds it. Change it with torch's "
                "operations, and hand it to other libraries in a later hook, such as on_fit_start."
            )
        raise
    finally:
        _recorder.reset(token)


def is_deferring() -> bool:
    recorder = _recorder.get()
    return recorder is not None and recorder.defers


def stop_deferring() -> None:
    """For the rest of `deferring()`, new tensors are real. Those that are deferred stay so."""
    if recorder := _recorder.get():
        recorder.defers = False


def is_deferred(tensor: Tensor) -> bool:
    return _contents(tensor) is not None


def deferred_tensor(shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
    """Return a tensor whose value is `read()`, which is called whenever it is needed, and never kept."""
    with torch_internals.without_modes():
        tensor = _new(torch.empty(tuple(shape), dtype=dtype, device="meta"))
        _record(tensor, read, (), {}, None, in_place=False)
    return tensor


def computed(tensor: Tensor, rows: range | None = None) -> Tensor:
    """Return the tensor's value, or that of some of its rows, in real memory. Of a file, only those rows are read."""
    with torch_internals.without_modes():
        value = _source(tensor, None)
        if rows is None:
            return value.read()
        return value.read_rows(slice(rows.start, rows.stop))


def replace_tensors(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Put `replace(tensor)` in the place of each parameter, buffer and plain tensor of a model. Ties are kept."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}  # With the old tensor, so that no other gets its id.
    for module in model.modules():
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        own |= module.named_buffers(recurse=False, remove_duplicate=False)
        own |= {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, old in own.items():
            if id(old) not in replaced:
                replaced[id(old)] = old, _same_kind(replace(old), old)
            if replaced[id(old)][1] is not old:
                setattr(module, name, replaced[id(old)][1])


def _same_kind(new: Tensor, old: Tensor) -> Tensor:
    if new is old or not isinstance(old, nn.Parameter):
        return new
    parameter = nn.Parameter(new.detach(), old.requires_grad)
    vars(parameter).update(vars(old))  # Such as muP's shapes.
    return parameter


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.defers = True
        # The real tensors that writes refer to, by their storage's address.
        self.held: dict[int, weakref.WeakSet[Held]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = operator.overloadpacket in (aten.normal_, aten.uniform_)
        if is_draw and isinstance(args[0], DTensor) and not (kwargs or {}).get("generator"):
            return _draw_as_on_one_device(operator, args[0], args[1:], kwargs or {})
        # A DTensor sees to its own operators, and finds their shapes on fake tensors.
        if any(kind not in _PLAIN_KINDS for kind in types) or torch_internals.is_faking():
            return operator(*args, **(kwargs or {}))
        return _dispatch(operator, args, kwargs or {}, self)


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any], recorder: _Recorder | None) -> Any:
    deferred = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and is_deferred(leaf)]
    if deferred:
        with recorder or nullcontext():  # In inference mode, operators such as `to` arrive whole.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return _view(operator, args, kwargs)
    written = torch_internals.written_arguments(operator, args, kwargs)
    if operator.namespace != "aten":  # Collectives do not declare what they write.
        written = [*written, *deferred]
    elif len(written) == 1 and written[0] is args[0] and is_deferred(args[0]):
        _record(args[0], operator, args[1:], kwargs, recorder, in_place=True)
        return args[0]
    elif not written and recorder and recorder.defers and (like := _large_result(operator, args, kwargs)) is not None:
        result = _new(like)
        if operator.overloadpacket in _COPIES:
            _record(result, aten.copy_.default, args[:1], {}, recorder, in_place=True)
        elif operator.overloadpacket not in _UNFILLED:
            _record(result, operator, args, kwargs, recorder, in_place=False)
        return result
    return _run_now(operator, args, kwargs, written, recorder)


def _view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Views only change a layout, so torch makes them as always, over the storage that holds nothing."""
    with torch_internals.plain_operators():
        result = operator(*args, **kwargs)
        if result is args[0] or not (isinstance(args[0], DeferredTensor) or is_deferred(args[0])):
            return result
        return tree_map_only(Tensor, lambda view: torch_internals.as_subclass(DeferredTensor, view), result)


def _run_now(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor], recorder: Any) -> Any:
    for tensor in written:
        if contents := _contents(tensor):
            contents.settle()
        elif recorder and tensor.is_cpu and tensor.layout == torch.strided:
            for held in recorder.held.pop(tensor.untyped_storage().data_ptr(), ()):
                held.tensor = held.tensor.clone()  # Earlier writes mean the earlier value.

    def real(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DeferredTensor) or is_deferred(tensor):
            return _source(tensor, None).read(shared=any(tensor is target for target in written))
        return tensor

    real_args, real_kwargs = tree_map_only(Tensor, real, (args, kwargs))
    return operator(*real_args, **real_kwargs)


def _large_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return a meta tensor like the operator's result, if that is worth deferring."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if str(kwargs.get("device") or "cpu") != "cpu" or kwargs.get("pin_memory"):
        return None
    if not all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors):
        return None
    is_factory = torch_internals.takes_device(operator)
    if not is_factory and sum(map(Tensor.numel, tensors)) < SMALLEST_DEFERRED:
        return None
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: Layout.of(tensor).on_meta(), (args, kwargs))
    try:
        result = operator(*meta_args, **(meta_kwargs | {"device": torch.device("meta")} if is_factory else meta_kwargs))
    except (RuntimeError, NotImplementedError):  # Its shape depends on values, or the real call is about to fail.
        return None
    is_plain = isinstance(result, Tensor) and result.layout == torch.strided and result.is_floating_point()
    return result if is_plain and result.numel() >= SMALLEST_DEFERRED else None


def _new(like: Tensor) -> Tensor:
    tensor = torch_internals.without_memory(DeferredTensor, like)
    storage: Any = tensor.untyped_storage()
    storage.contents = Contents(storage.nbytes())
    return tensor


def _record(target: Tensor, operator: Any, args: Any, kwargs: Any, recorder: _Recorder | None, in_place: bool) -> None:
    args, kwargs = tree_map_only(Tensor, lambda tensor: _source(tensor, recorder, for_later=True), (args, kwargs))
    contents = _contents(target)
    assert contents is not None
    contents.add(Write(Layout.of(target), operator, args, kwargs, in_place))


def _source(tensor: Tensor, recorder: _Recorder | None, for_later: bool = False) -> Snapshot | Held:
    if contents := _contents(tensor):
        return contents.snapshot(Layout.of(tensor))
    if isinstance(tensor, DeferredTensor):  # It was given real memory through `.data`.
        tensor = Layout.of(tensor).over(tensor.untyped_storage())
    held = Held(tensor.detach())
    if not for_later:
        return held
    # Memory can change behind torch's back, as a NumPy array's does. Only a mapped file is worth not copying.
    if recorder is not None and tensor.is_cpu and tensor.numel() >= SMALLEST_DEFERRED and _is_mapped_file(tensor):
        recorder.held.setdefault(tensor.untyped_storage().data_ptr(), weakref.WeakSet()).add(held)
    else:
        held.tensor = held.tensor.clone()
    return held


def _is_mapped_file(tensor: Tensor) -> bool:
    """Return whether Linux lists the tensor's memory as a file's, and not as one that is shared for writing."""
    address = tensor.data_ptr()
    for line in _MAPPINGS.read_text().splitlines() if _MAPPINGS.exists() else ():
        addresses, rights, _, _, inode, *_ = line.split()
        start, end = (int(number, 16) for number in addresses.split("-"))
        if start <= address < end:
            return inode != "0" and not {"w", "s"} <= set(rights)
    return False


def _draw_as_on_one_device(operator: Any, target: DTensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Ranks with one seed would otherwise fill their rows with the same numbers."""
    whole = operator(torch.empty(target.shape, dtype=target.dtype, device="cpu"), *args, **kwargs)
    return target.copy_(distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None))


def _contents(tensor: Tensor) -> Contents | None:
    if type(tensor) not in _PLAIN_KINDS or tensor.layout != torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "contents", None)
