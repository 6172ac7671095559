"""A mode in which weights, and all that is computed from them, are fake tensors, while the batch keeps its values.

Code may therefore branch on its batch and index by its masks as in a real step. A value that is read from a fake tensor
is 0, and a fake mask selects everything, which is the case that takes most memory.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.torch_internals import (
    NEEDS_VALUES,
    FakingMode,
    device_of_fake,
    in_fake_tensor_mode,
    is_fake,
    writes_to_arguments,
)
from lightning_lm.training.simulation.memory_log import COMMUNICATION, MemoryLog

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default

# A larger tensor is fake whatever it is made from, so that a mask of attention takes no memory either.
_MOST_REAL_VALUES = 2**22
_KEEP_THEIR_VALUES = (aten.arange, aten.linspace)
_UNINITIALIZED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_ONLY_CHANGE_VALUES = (aten.add_, aten.copy_, aten.fill_, aten.mul_, aten.normal_, aten.uniform_, aten.zero_)
_TRUE_OF_ZEROS = (aten.all, aten.allclose, aten.equal)


class FakeWeights(FakingMode):
    """Shows `log` every tensor that is made while the mode is active."""

    def __init__(self, device_type: str, log: MemoryLog) -> None:
        super().__init__(device_type)
        self.log = log
        self._layouts: dict[Any, Any] = {}  # Of the results of earlier calls. A model repeats its blocks.

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation is _DEVICE and is_fake(arguments[0]):
            return device_of_fake(arguments[0])
        options = options or {}
        inputs = list(_tensors((arguments, options)))
        if any(type(tensor) not in (Tensor, nn.Parameter) and not is_fake(tensor) for tensor in inputs):
            return NotImplemented  # A DTensor comes back with its local part.
        if in_fake_tensor_mode() or _is_on_meta(inputs, options):
            return operation(*arguments, **options)
        if operation.namespace == "c10d":
            result = self._collective(operation, arguments, options, inputs)
        elif any(map(is_fake, inputs)):
            result = self._from_fake_inputs(operation, arguments, options, inputs)
        else:
            result = self._from_real_inputs(operation, arguments, options, inputs)
        for tensor in _tensors(result):
            self.log.follow(tensor)
        return result

    def _collective(self, operation: Any, arguments: Any, options: Any, inputs: list[Tensor]) -> Any:
        self.log.label(inputs, COMMUNICATION)
        if not any(map(is_fake, inputs)):
            return operation(*arguments, **options)
        return _with_stand_ins(lambda tensor: torch.empty(0), _run, operation, arguments, options)

    def _from_real_inputs(self, operation: Any, arguments: Any, options: Any, inputs: list[Tensor]) -> Any:
        if operation.is_view or writes_to_arguments(operation) or operation.namespace != "aten":
            return operation(*arguments, **options)
        try:
            faked = self._faked(operation, arguments, options)
        except NEEDS_VALUES:
            return operation(*arguments, **options)
        may_be_weights = not inputs and operation.overloadpacket not in _KEEP_THEIR_VALUES
        for tensor in _tensors(faked):
            if tensor.numel() > _MOST_REAL_VALUES:
                return faked
            if may_be_weights and tensor.is_floating_point() and tensor.ndim and tensor.numel():
                return faked
        result = operation(*arguments, **options)
        return result.zero_() if operation.overloadpacket in _UNINITIALIZED else result

    def _from_fake_inputs(self, operation: Any, arguments: Any, options: Any, inputs: list[Tensor]) -> Any:
        is_view = operation.is_view or operation is aten._unsafe_view.default  # Whose schema does not say so.
        if is_view and is_fake(arguments[0]):
            return self.view_of_fake(operation, arguments, options)
        if operation.overloadpacket in _ONLY_CHANGE_VALUES:
            return arguments[0]
        if is_view or writes_to_arguments(operation):
            return self._faked(operation, arguments, options)
        if all(tensor.ndim == 0 for tensor in inputs):
            arguments, options = _replaced((arguments, options), _as_zeros)
            return self._from_real_inputs(operation, arguments, options, inputs)
        if operation is aten._grouped_mm.default:
            return self.as_fake(_grouped_product(*arguments, **options))
        if operation is aten.index.Tensor:
            indexed, indices = arguments[0], _positions_of_masks(arguments[1])
            if not any(map(is_fake, _tensors((indexed, indices)))):
                return self._from_real_inputs(operation, (indexed, indices), options, inputs)
            arguments = indexed, indices
        try:
            result = self._faked(operation, arguments, options)
        except NEEDS_VALUES:
            return _with_assumed_values(operation, arguments, options, inputs)

        def known(tensor: Tensor) -> Tensor:
            is_true = operation.overloadpacket in _TRUE_OF_ZEROS
            return tensor if tensor.ndim else torch.full((), int(is_true), dtype=tensor.dtype)

        return _replaced(result, known)

    def _faked(self, operation: Any, arguments: Any, options: Any) -> Any:
        """Return an operation's result as if all its inputs were fake."""
        key = operation, _described(arguments), _described(tuple(options.items()))
        if key in self._layouts:
            is_tuple, layouts = self._layouts[key]
            made = tuple(layout and self.new_fake(*layout) for layout in layouts)
            return made if is_tuple else made[0]
        result = _with_stand_ins(self.as_fake, self.run_on_fakes, operation, arguments, options)
        results = result if isinstance(result, tuple) else (result,)
        if not writes_to_arguments(operation) and _are_new(results, (arguments, options)):
            self._layouts[key] = results is result, [None if one is None else _described(one) for one in results]
        return result


def _described(value: Any) -> Any:
    """Return what of an argument can decide the layout of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value


def _are_new(results: tuple[Any, ...], inputs: Any) -> bool:
    """Return whether each result is None or a tensor with memory of its own."""
    if not all(one is None or isinstance(one, Tensor) for one in results):
        return False
    storages = [tensor.untyped_storage() for tensor in _tensors(results)]
    shared = [tensor.untyped_storage() for tensor in _tensors(inputs)]
    return len(set(map(id, storages)) - set(map(id, shared))) == len(storages)


def _run(operation: Any, arguments: Any, options: Any) -> Any:
    return operation(*arguments, **options)


def _with_stand_ins(
    stand_in: Callable[[Tensor], Tensor], run: Callable[..., Any], operation: Any, arguments: Any, options: Any
) -> Any:
    """Run an operation on stand-ins for its tensors. Where it returns one of those, return the original."""
    originals: dict[int, Tensor] = {}

    def noted(tensor: Tensor) -> Tensor:
        other = stand_in(tensor)
        originals[id(other)] = tensor
        return other

    arguments, options = _replaced((arguments, options), noted)
    return _replaced(run(operation, arguments, options), lambda tensor: originals.get(id(tensor), tensor))


def _with_assumed_values(operation: Any, arguments: Any, options: Any, inputs: list[Tensor]) -> Any:
    if operation.overloadpacket in _TRUE_OF_ZEROS:
        return True
    if any(tensor.numel() > _MOST_REAL_VALUES for tensor in inputs):
        raise UserError(
            f"The step calls {operation.overloadpacket}, whose result depends on the weights' values, so its memory "
            "cannot be estimated. Run a few real steps, and read perf/peak_memory_gb."
        )
    arguments, options = _replaced((arguments, options), _as_assumed)
    return operation(*arguments, **options)


def _grouped_product(first: Tensor, second: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Return the outline of the product that experts take. torch's own fake one refuses float32, unlike the real."""
    groups: tuple[int, ...] = ()
    if first.ndim == second.ndim:
        groups = (len(first if offs is None else offs),)
    return torch.empty(*groups, first.shape[-2], second.shape[-1], dtype=first.dtype, device="meta")


def _positions_of_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Return the indices with each mask as the positions that it selects, which give the result a known shape."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
        else:
            positions += _as_assumed(index).nonzero().unbind(1)
    return positions


def _as_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if is_fake(tensor) else tensor


def _as_assumed(tensor: Tensor) -> Tensor:
    if is_fake(tensor) and tensor.dtype == torch.bool:
        return torch.ones(tensor.shape, dtype=torch.bool)
    return _as_zeros(tensor)


def _is_on_meta(inputs: list[Tensor], options: dict[str, Any]) -> bool:
    if options.get("device") is not None:
        return options["device"].type == "meta"
    return any(not is_fake(tensor) and tensor.is_meta for tensor in inputs)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _replaced(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: _replaced(item, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, change) for item in value)
    return value
