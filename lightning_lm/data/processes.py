"""An ordered map that spreads over the job's CPUs once it proves to be long work.

The workers come from loky, which joblib carries. They are new interpreters, so they inherit no thread's locks as forks
would, and unlike those of `multiprocessing` they never run the user's script again.
"""

from __future__ import annotations

import multiprocessing
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Of CPU time, which a busy machine does not stretch. It is about what a worker needs to import torch and transformers.
SECONDS_ALONE = 5.0
# Each holds its own copy of the libraries, and one process reads for all of them.
_MOST_WORKERS = 16
_ITEMS_PER_WORKER = 2
# The workers are the parallelism, so their libraries start no pools of threads.
_WORKER_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_worker_function: Callable[[Any], Any]


def worker_count() -> int:
    """Return how many processes the job has CPUs for, by its affinity and its cgroup's quota."""
    import joblib

    if multiprocessing.current_process().daemon:  # It may have no children.
        return 1
    return min(joblib.cpu_count(), _MOST_WORKERS)


def map_in_processes(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield what `map` would, and raise what it would, with only a few items in memory at a time."""
    remaining = iter(items)
    working = 0.0
    for item in remaining:
        started = time.process_time()
        result = function(item)
        working += time.process_time() - started
        yield result
        if working >= SECONDS_ALONE:
            break
    else:
        return
    workers = worker_count()
    if workers > 1 and (pickled := _pickled(function)):
        yield from _map_with_workers(function, pickled, remaining, workers)
    else:
        yield from map(function, remaining)


def _pickled(function: Callable[[Item], Result]) -> bytes | None:
    import cloudpickle

    try:
        return cloudpickle.dumps(function)
    except Exception:  # A tokenizer with a step written in Python raises this very class, and stays in one process.
        return None


def _map_with_workers(
    function: Callable[[Item], Result], pickled: bytes, items: Iterator[Item], workers: int
) -> Iterator[Result]:
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(pickled,), env=_WORKER_ENVIRONMENT)
    try:
        ready = pool.submit(int)
        for item in items:  # No time is lost on their start, also if the work ends before it.
            yield function(item)
            if _has_started(ready):
                break
        pending: deque[Future[Result]] = deque()
        for future in _submitted(pool, items):
            pending.append(future)
            if len(pending) > _ITEMS_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=True)


def _has_started(ready: Future[int]) -> bool:
    """Workers that cannot load the function, whose module they may not find, leave all the work to this process."""
    return ready.done() and ready.exception() is None


def _submitted(pool: Any, items: Iterator[Item]) -> Iterator[Future[Any]]:
    """An error in reading the items waits for its turn, since an earlier item may have one too."""
    try:
        for item in items:
            yield pool.submit(_work_on, item)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _start_worker(pickled: bytes) -> None:
    global _worker_function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    _worker_function = pickle.loads(pickled)  # It comes from the parent, through their own pipe.


def _work_on(item: Any) -> Any:
    return _worker_function(item)
