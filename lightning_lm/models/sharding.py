"""Working with a model whose parameters FSDP2 may have sharded. Everything here is a no-op on a plain model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from lightning_lm.errors import UserError
from lightning_lm.models.deferred import DeferredTensor, computed, is_deferred, replace_tensors
from lightning_lm.torch_internals import without_mixed_precision

Result = TypeVar("Result")


def call_gathered(model: Any, function: Callable[[], Result]) -> Result:
    """Run `function` as if it were the model's forward pass, so that it can use the weights of the head.

    All ranks must call together. Inside, call `model.forward(...)` and not `model(...)`.
    """
    if not issubclass(type(model), FSDPModule):
        return function()
    if not hasattr(model, "run_as_forward"):
        model.run_as_forward = _run.__get__(model)
        register_fsdp_forward_method(model, "run_as_forward")
    needs_grad = torch.is_grad_enabled()
    # Weights are gathered in 16 bits for autocast's sake, so a measurement without autocast gets them as they are.
    is_exact = not needs_grad and not torch.is_autocast_enabled(next(model.parameters()).device.type)
    # FSDP2 keeps its buffers, and ones made in inference mode could not be used for training later.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(needs_grad),
        without_mixed_precision(model) if is_exact else nullcontext(),
    ):
        result = model.run_as_forward(function)
    if not needs_grad:
        model.reshard()
    return result


def _run(model: nn.Module, function: Callable[[], Result]) -> Result:
    return function()


@contextmanager
def on_meta_device(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> Iterator[None]:
    """Shard a model inside this. Its parameters are meta tensors meanwhile, and then get only this rank's rows."""
    parameters = dict(model.named_parameters())
    if not any(map(is_deferred, parameters.values())):
        yield
        return

    def outline(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return in_memory(tensor)

    replace_tensors(model, outline)
    yield
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    for name, parameter in model.named_parameters():
        local(parameter).copy_(computed(parameters.pop(name), row_range(len(parameter), mesh)))


def in_memory(tensor: Tensor) -> Tensor:
    """Return the tensor itself, or its value if it is deferred."""
    if isinstance(tensor, DTensor) and isinstance(own := local(tensor), DeferredTensor):  # After a bare `fully_shard`.
        mesh, placements = tensor.device_mesh, tensor.placements
        return DTensor.from_local(computed(own), mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return computed(tensor) if isinstance(tensor, DeferredTensor) or is_deferred(tensor) else tensor


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def require_unsharded(model: nn.Module, action: str) -> None:
    if is_sharded(model):
        raise UserError(
            f"A sharded model cannot {action}. Use one device or DDP, or load its checkpoint with from_run."
        )


def reshard(model: nn.Module) -> None:
    """Drop gathered copies of the parameters, which would not notice a change to the shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def row_range(rows: int, mesh: DeviceMesh) -> range:
    """The rows that this rank holds of a tensor sharded along its first dimension."""
    each = -(-rows // mesh.size())
    return range(rows)[mesh.get_local_rank() * each : (mesh.get_local_rank() + 1) * each]


def from_rows(rows: Tensor, shape: Any, mesh: DeviceMesh) -> DTensor:
    """The sharded tensor of `shape` of which this rank holds `rows`."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def laid_out_like(value: Tensor, reference: Tensor) -> Tensor:
    """`value`, sharded if `reference` is and whole if it is not."""
    if isinstance(value, DTensor):
        return value if isinstance(reference, DTensor) else value.full_tensor()
    if not isinstance(reference, DTensor) or value.shape != reference.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    # Every rank has the whole value, so each takes its own part with no communication.
    return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
