"""FSDP2 as a Lightning strategy: parameters, gradients and optimizer state are sharded over all ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import set_data_parallel_size
from lightning_lm.models.anatomy import untied_embeddings
from lightning_lm.models.deferred import deferring, replace_tensors, stop_deferring
from lightning_lm.models.free_memory import return_large_blocks_when_freed
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.modes import reconcile_tf32_switches
from lightning_lm.models.sharding import in_memory, laid_out_like, on_meta_device, reshard
from lightning_lm.runs.checkpoints.plugin import SafeCheckpointIO, load_together
from lightning_lm.runs.checkpoints.writing import BackgroundSave, write_sharded
from lightning_lm.torch_internals import free_gathering_buffers_at_once, works_as_cpu

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class FSDP2Strategy(ModelParallelStrategy):
    """A Lightning strategy that shards parameters, gradients and optimizer state over all ranks, with FSDP2.

    It runs on GPUs or CPUs. Its checkpoints load on any number of ranks, and in any strategy.

    The workflows shard themselves. In a module of your own, call `self.trainer.strategy.shard(self.model)` in
    `configure_model`. A model that is built there never takes its whole memory: each rank computes only its share.

    Args:
        activation_checkpointing: Recompute each block in the backward pass instead of keeping its activations.
        timeout_minutes: How long a rank waits for the others.
    """

    def __init__(self, activation_checkpointing: bool = False, timeout_minutes: float = 30) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timedelta(minutes=timeout_minutes))
        self.activation_checkpointing = activation_checkpointing
        self.checkpoint_io = SafeCheckpointIO()
        self._timeout_minutes = timeout_minutes
        self._saving_group: Any = None

    @property
    def mesh(self) -> DeviceMesh:
        return self.device_mesh["data_parallel"]

    def shard(self, model: nn.Module) -> None:
        """Shard each block and any untied embeddings, then the rest as one group. Once is enough."""
        if isinstance(model, FSDPModule):
            return
        if self.activation_checkpointing:
            # transformers' own switch leaves the names of the parameters as they are.
            model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        stop_deferring()
        with on_meta_device(model, self.mesh, self.root_device):
            for norm in (part for part in model.modules() if isinstance(part, _BATCH_NORMS)):
                fully_shard(norm, mesh=self.mesh)  # Its weights must keep the type of its running statistics.
            for part in (*untied_embeddings(model), *transformer_blocks(model), model):
                fully_shard(part, mesh=self.mesh, mp_policy=self._precision_policy())
        if works_as_cpu(self.root_device):
            free_gathering_buffers_at_once(model)

    def _precision_policy(self) -> MixedPrecisionPolicy:
        """Under autocast alone, each rank would keep a whole bfloat16 copy of the weights for the backward pass."""
        if self.precision_plugin.precision != "bf16-mixed":
            return MixedPrecisionPolicy()
        # Autocast casts what should be cast, and leaves masks and rotary tables alone.
        return MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning runs `configure_model` in this. What it has not sharded by the end is computed whole."""
        assert self.lightning_module is not None
        with deferring():
            yield
        replace_tensors(self.lightning_module, in_memory)

    def setup_environment(self) -> None:
        reconcile_tf32_switches()
        if self.root_device.type == "cpu":
            return_large_blocks_when_freed()
        assert self.cluster_environment is not None
        self.set_world_ranks()
        set_data_parallel_size(self, self.cluster_environment.world_size())
        super().setup_environment()

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        """Refuse to train what is not sharded: nothing averages its gradients, so the ranks would drift apart."""
        super().setup_optimizers(trainer)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        trained = {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}
        for name, weight in trainer.lightning_module.named_parameters():
            if id(weight) in trained and not isinstance(weight, DTensor) and self.world_size > 1:
                raise UserError(
                    f"FSDP2 trains only what is sharded, and {name} is not. Shard its module, or freeze it."
                )

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        agreeing = int(self.reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return agreeing == self.world_size if all else agreeing > 0

    # Checkpoints keep the keys and the optimizer's layout of an unsharded run.

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def prepare_background_saves(self) -> None:
        """Connect the ranks a second time, on the CPU, so that a saving thread never crosses training's messages."""
        if self._saving_group is not None:
            return
        try:
            self._saving_group = dist.new_group(backend="gloo", timeout=timedelta(minutes=self._timeout_minutes))
        except RuntimeError as error:
            raise UserError(
                f"The ranks cannot connect through gloo, which saving in the background needs ({error}). Name the "
                "network interface in GLOO_SOCKET_IFNAME, or set the Checkpointer's background to false."
            ) from error

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path = Path(self.broadcast(filepath))
        if isinstance(storage_options, BackgroundSave):
            self.prepare_background_saves()
            storage_options.start(partial(write_sharded, path=path, group=self._saving_group), checkpoint)
        else:
            write_sharded(checkpoint, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        return load_together(Path(checkpoint_path), self.lightning_module.trainer.state.fn == "fit", self.mesh)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        reshard(self.lightning_module)
        current = self.lightning_module.state_dict()
        saved = {name: _like(value, current.get(name)) for name, value in checkpoint["state_dict"].items()}
        self.lightning_module.load_state_dict(saved, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                index: {name: _like(value, parameters[index]) for name, value in entries.items()}
                for index, entries in saved["state"].items()
            }
            optimizer.load_state_dict({**saved, "state": state})


def _like(value: Any, reference: Any) -> Any:
    return laid_out_like(value, reference) if isinstance(value, Tensor) and isinstance(reference, Tensor) else value


def require_shardable(strategy: Strategy | None, quantization: str | None) -> None:
    """Refuse FSDP2 with quantization. Call it before loading the weights, which takes long for such a model."""
    if quantization and isinstance(strategy, FSDP2Strategy):
        raise UserError("FSDP2 cannot shard quantized weights. Use DDP, or set quantization to null.")
