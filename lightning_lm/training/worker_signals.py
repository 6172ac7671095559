"""Keeps the workers of a user's own `DataLoader` alive through a signal to the whole job, until the run has saved.

Torch raises an error in the main process, in the middle of its step, as soon as a worker dies.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning as L
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader

from lightning_lm.lightning_internals import replaced


@contextmanager
def workers_outlasting(trainer: L.Trainer, numbers: set[int]) -> Iterator[None]:
    """Make the workers of the loaders that a Trainer gets take these signals only from their parent."""
    process = trainer.strategy.process_dataloader
    with ExitStack() as changes:

        def with_lasting_workers(loader: Any) -> Any:
            loader = process(loader)
            if isinstance(loader, DataLoader) and loader.num_workers and not _outlasts(loader):
                own = loader.worker_init_fn
                changes.callback(setattr, loader, "worker_init_fn", own)
                if own is None and int(os.environ.get("PL_SEED_WORKERS", 0)):  # Lightning would have set it.
                    own = partial(pl_worker_init_function, rank=trainer.global_rank)
                loader.worker_init_fn = partial(_start_worker, numbers, own)
            return loader

        if hasattr(signal, "sigwaitinfo"):  # macOS and Windows cannot tell who sent a signal.
            changes.enter_context(replaced(trainer.strategy, "process_dataloader", with_lasting_workers))
        yield


def _outlasts(loader: DataLoader) -> bool:
    return getattr(loader.worker_init_fn, "func", None) is _start_worker


def _start_worker(numbers: set[int], own: Callable[[int], None] | None, worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=_exit_when_parent_asks, args=(numbers,), daemon=True).start()
    if own is not None:
        own(worker)


def _exit_when_parent_asks(numbers: set[int]) -> None:
    """Torch and multiprocessing end a worker with SIGTERM, and then wait for it."""
    while signal.sigwaitinfo(numbers).si_pid != os.getppid():
        pass
    os._exit(0)
