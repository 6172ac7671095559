"""Whether the job that was started can run a Trainer's settings: its number of tasks, and its cards' precisions."""

import os

import lightning as L
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import cluster_environment

# The least CUDA compute capability that has a precision in hardware, and the first cards with it.
_LEAST_CAPABILITY = {
    "bf16-mixed": ((8, 0), "an A100 or RTX 30"),
    "bf16-true": ((8, 0), "an A100 or RTX 30"),
    "transformer-engine": ((8, 9), "an L40, RTX 40 or H100"),
    "transformer-engine-float16": ((8, 9), "an L40, RTX 40 or H100"),
}


def check_job(trainer: L.Trainer) -> None:
    """Refuse a job that does not fit. Call it before the ranks join, since they would wait for one that is missing."""
    require_a_task_for_each_device(trainer)
    require_precision(trainer.precision, trainer.strategy.root_device)


def require_a_task_for_each_device(trainer: L.Trainer) -> None:
    """Lightning compares the two only for DDP, and under SLURM only with what the job asked for."""
    cluster = cluster_environment(trainer)
    if isinstance(cluster, SLURMEnvironment):
        launcher, option = "SLURM", "--ntasks-per-node"
        # Only srun sets these. A batch script is one process, however many tasks its job has.
        tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{what}", 1)) for what in ("TASKS", "NODES"))
    elif isinstance(cluster, TorchElasticEnvironment):
        launcher, option = "torchrun", "--nproc-per-node"
        tasks, nodes = cluster.world_size(), int(os.environ.get("GROUP_WORLD_SIZE", trainer.num_nodes))
    else:
        return
    if (tasks, nodes) == (trainer.num_devices * trainer.num_nodes, trainer.num_nodes):
        return
    settings = f"devices={trainer.num_devices} and num_nodes={trainer.num_nodes}"
    if launcher == "SLURM" and "SLURM_STEP_NUM_TASKS" not in os.environ:
        raise UserError(
            f"{settings} need a task for each device, and this is the job's only process. Start the command with "
            f"srun, in a job with {option}={trainer.num_devices}."
        )
    way_out = f"Start {option}={trainer.num_devices} on {trainer.num_nodes} node(s)"
    if tasks % nodes == 0:
        way_out += f", or set devices={tasks // nodes} and num_nodes={nodes}"
    raise UserError(
        f"{settings} need a task for each device, and {launcher} has started {tasks} on {nodes} node(s). {way_out}."
    )


def require_precision(precision: str, device: torch.device) -> None:
    """Refuse what a card lacks. Torch would emulate bfloat16 without a word, and slowly, or fail in the first step."""
    if device.type == "mps" and precision == "64-true":
        raise UserError("precision='64-true': Apple's GPUs have no float64. Use '32-true', or accelerator='cpu'.")
    if device.type != "cuda" or torch.version.hip or precision not in _LEAST_CAPABILITY:
        return
    least, cards = _LEAST_CAPABILITY[precision]
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < least:
        raise UserError(
            f"precision={precision!r} needs a card like {cards}, and the {torch.cuda.get_device_name(device)} has "
            f"compute capability {major}.{minor}. Use precision='32-true', or, without FSDP2, '16-mixed'."
        )
