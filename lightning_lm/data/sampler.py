"""Batches as a pure function of (seed, epoch, position, rank), so a run can resume anywhere with nothing saved."""

import atexit
import os
import signal
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_lm.randomness import numpy_rng

_GROUPS_PER_POOL = 50


class Rows(Protocol):
    """The rows of one split of a data module: any object with a length and a `batch` method."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Mapping[str, Any]:
        """Return the batch of the rows at these places. For none, padding that adds nothing to any loss or metric."""
        ...


class Remaining(NamedTuple):
    """The part of an epoch that is still to come. Rows before `first_row` were seen with another batch size."""

    epoch: int
    batches: range
    first_row: int = 0


@dataclass(frozen=True)
class BatchPlan:
    """Which rows each rank gets.

    An epoch's order is dealt out in turn, `batch_size` rows to each rank. An optimizer step therefore covers the same
    rows however it is divided into ranks and accumulation. No row is repeated to fill the last batch: a rank may get
    fewer rows, or none. With `lengths`, the order comes in groups of `group_size` rows of about one length.
    """

    rows: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    shuffle_seed: int | None = None
    lengths: np.ndarray | None = None
    group_size: int = 1

    def __len__(self) -> int:
        return -(-self.rows // (self.batch_size * self.world_size))

    def order(self, epoch: int) -> np.ndarray:
        if self.shuffle_seed is None:
            return np.arange(self.rows)
        rng = numpy_rng(self.shuffle_seed, "epoch", epoch)
        order = rng.permutation(self.rows)
        if self.lengths is None:
            return order
        # Sorted within pools, so that a row has other neighbours in each epoch. The odd rows come last.
        whole, odd = np.split(order, [self.rows - self.rows % self.group_size])
        pool = np.arange(len(whole)) // (_GROUPS_PER_POOL * self.group_size)
        groups = whole[np.lexsort((self.lengths[whole], pool))].reshape(-1, self.group_size)
        return np.r_[rng.permuted(rng.permutation(groups), axis=1).ravel(), odd]

    def draws(self, remaining: Remaining) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch, this rank's rows and their positions in the whole run."""
        order = self.order(remaining.epoch)
        for batch in remaining.batches:
            first = (batch * self.world_size + self.rank) * self.batch_size
            places = np.arange(max(first, remaining.first_row), min(first + self.batch_size, self.rows))
            yield order[places], places + remaining.epoch * self.rows


@dataclass(frozen=True)
class _SingleRows:
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.rows.batch(np.array([index]))


class _Fetch(Dataset):
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __getitem__(self, draw: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
        rows, run_positions = draw
        # Rows that draw anew in each epoch have `batch_at`, which keys the draws by these positions.
        batch = self.rows.batch_at(rows, run_positions) if hasattr(self.rows, "batch_at") else self.rows.batch(rows)
        return {**batch, "run_positions": torch.from_numpy(run_positions)}


def outlast_signals(worker: int) -> None:
    """Keep a signal to the whole group, or to every process of a job, from ending the worker before the run saves."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)


def _stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()  # torch's last resort is SIGTERM.


def with_workers_stopped(loader: DataLoader) -> Generator[Any, None, None]:
    """At exit, multiprocessing sends the workers SIGTERM and waits for them: for ever, unless they have gone."""
    iterator = iter(loader)
    # A child of multiprocessing runs finalizers. The main process must also get in before torch's own exit hook.
    stop = Finalize(None, _stop_workers, (iterator,), exitpriority=100)
    atexit.register(stop)
    try:
        yield from iterator
    finally:
        stop()
        atexit.unregister(stop)


class Batches:
    """The loader of every split. It is no `DataLoader`, so Lightning never swaps in a sampler that repeats rows.

    Each batch also has `run_positions`, one for each real row: the key for noise that must not depend on the ranks.
    """

    def __init__(
        self,
        rows: Rows,
        plan: BatchPlan,
        remaining: Callable[[], Remaining] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.rows = rows
        self.plan = plan
        self.remaining = remaining
        self.num_workers = num_workers
        self.pin_memory = pin_memory

    def __len__(self) -> int:
        return len(self.plan)

    @property
    def dataset(self) -> _SingleRows:
        """Each row as a batch of its own, for callbacks that look into a loader's data set."""
        return _SingleRows(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator reads the position at the first batch. Lightning calls `iter` before it has restored it.
        remaining = self.remaining() if self.remaining else Remaining(0, range(len(self)))
        loader = DataLoader(
            _Fetch(self.rows),
            batch_size=None,
            sampler=self.plan.draws(remaining),
            collate_fn=dict,
            num_workers=self.num_workers,
            worker_init_fn=outlast_signals,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Without one, the loader draws from torch's global generator.
        )
        yield from with_workers_stopped(loader) if self.num_workers else loader

    # With these two, Lightning knows that the loader resumes. The position is the Trainer's own.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        del state
