"""Sharing work between ranks. Everything here also works in a single process."""

import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_LONGEST_WAIT = datetime.timedelta(hours=6)  # One rank may be reading a large corpus, or fetching a model.
_stop_checks: list[Callable[[], None]] = []


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


@contextmanager
def launched_ranks() -> Iterator[None]:
    """Join the other processes that `torchrun` has started, for work that has no Trainer. Each takes its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)  # Only small results are exchanged.
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_first_rank(function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 alone. Every rank gets its result, or its `UserError`."""
    result: Any = None
    if rank_and_size()[1] == 1:
        return function()
    if rank_and_size()[0] == 0:
        try:
            result = function()
        except UserError as error:
            result = error
    if isinstance(result := gathered(result)[0], UserError):
        raise result
    return result


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """Sums in place."""
    if rank_and_size()[1] > 1:
        dist.all_reduce(tensor)
    return tensor


def gathered(value: Item) -> list[Item]:
    """Every rank's value, in rank order."""
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def stopping_point() -> None:
    """Let a run that has had a signal stop here, in the middle of long work.

    All ranks call this equally often, and outside a model's forward pass, which FSDP2 could not leave half done.
    """
    for check in _stop_checks:
        check()


@contextmanager
def at_stopping_points(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` at every stopping point. It stops the work by raising, on all ranks or on none."""
    _stop_checks.append(check)
    try:
        yield
    finally:
        _stop_checks.remove(check)


def map_in_batches(
    function: Callable[[Sequence[Item]], Sequence[Result]],
    items: Sequence[Item],
    batch_size: int,
    label: str = "Scoring",
) -> list[Result]:
    """Return one result for each item, on every rank, with the work divided between the ranks and a progress bar.

    All ranks call `function` equally often, since a sharded model hangs otherwise. A rank with nothing left repeats
    the first item, and that result is dropped.
    """
    rank, size = rank_and_size()
    batch_size = max(1, min(batch_size, -(-len(items) // size)))
    rounds = []
    starts = range(0, len(items), batch_size * size)
    for start in tqdm(starts, label, leave=False, unit="batch", delay=2, disable=bool(rank)):
        stopping_point()
        batch = items[start + rank * batch_size : start + (rank + 1) * batch_size]
        rounds.append(list(function(batch or items[:1]))[: len(batch)])
    return [result for batches in zip(*gathered(rounds), strict=True) for batch in batches for result in batch]
