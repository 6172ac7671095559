"""Quiet Trainers on the CPU, and forked ranks on the loopback interface."""

import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, Literal

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only

from lightning_lm.training.strategy import FSDP2Strategy

StrategyName = Literal["single", "ddp", "fsdp"]
STRATEGIES: tuple[StrategyName, ...] = ("single", "ddp", "fsdp")
TIMEOUT_SECONDS = 120


def trainer(**options: Any) -> L.Trainer:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, Checkpoint) for callback in options.get("callbacks", []))
    return L.Trainer(**{"accelerator": "cpu", "enable_checkpointing": saves, **quiet, **options})


def strategy_options(strategy: StrategyName) -> dict[str, Any]:
    """Return a Trainer's arguments for a function that `run_as` calls."""
    if strategy == "single":
        return {"devices": 1}
    return {"devices": 2, "strategy": FSDP2Strategy() if strategy == "fsdp" else "ddp"}


def run_as(strategy: StrategyName, function: Callable[[], None]) -> None:
    if strategy == "single":
        function()
    elif any(in_processes(function, ranks=2)):
        raise AssertionError(f"The check failed on two ranks with {strategy}. Its traceback is printed above.")


def in_processes(function: Callable[[], Any], ranks: int = 1) -> list[int | None]:
    """Return the exit codes of `function` in forked processes. Several are the ranks of one group."""
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=_as_rank, args=(function, rank, ranks, scratch)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        if hung:
            raise AssertionError("A process hung. Every rank must make the same passes through the model.")
        return [process.exitcode for process in processes]


def _as_rank(function: Callable[[], Any], rank: int, ranks: int, scratch: str) -> None:
    gc.freeze()  # A collection would walk, and so copy, all of the parent's memory.
    torch.set_num_threads(1)  # A forked pool of threads hangs.
    if ranks > 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME=loopback)
        rank_zero_only.rank = rank  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=dist.FileStore(f"{scratch}/store", ranks), rank=rank, world_size=ranks)
    try:
        function()
    except SystemExit:  # Its code is the result.
        raise
    except BaseException:  # pytest's failures are no `Exception`.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
