"""Times two ways of doing the same work: each in a process of its own, in turns, with their results checked equal."""

import argparse
import importlib
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

RESULTS = Path(__file__).parent / "results.json"
# For a Trainer that only trains.
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

# A side sets itself up, untimed, and returns the work to time. The work returns plain values to compare.
Side = Callable[[], Callable[[], Any]]


class Measurement(NamedTuple):
    seconds: float
    memory: int  # The peak, in bytes, above what the process held before the side set itself up.
    result: Any


def parser(description: str | None, turns: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=turns)
    return parser


def compare(name: str, baseline: str, ours: Side, theirs: Side, check: Callable[[Any, Any], None], turns: int) -> None:
    """Print the ratios of the medians, and keep them in `results.json`."""
    pairs = [[in_own_process(partial(_measure, side)) for side in (ours, theirs)] for _ in range(turns)]
    for mine, other in pairs:
        check(mine.result, other.result)
    seconds = [statistics.median(side.seconds for side in sides) for sides in zip(*pairs, strict=True)]
    memory = [statistics.median(side.memory for side in sides) for sides in zip(*pairs, strict=True)]
    figures = {"speedup": round(seconds[1] / seconds[0], 2), "memory_ratio": round(memory[0] / memory[1], 2)}
    print(
        f"{name}: {figures['speedup']}× as fast as {baseline} ({seconds[0]:.2f} s against {seconds[1]:.2f} s), in "
        f"{figures['memory_ratio']} of the memory ({memory[0] / 1e6:.0f} MB against {memory[1] / 1e6:.0f} MB)",
        flush=True,
    )
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps({**results, name: {**figures, "baseline": baseline}}, indent=2) + "\n")


def in_own_process(function: Callable[[], Any]) -> Any:
    # Forked after the imports, which take longer than most of the work. The parent must not have used torch yet.
    for name in ("models.auto.tokenization_auto", "models.gpt2.modeling_gpt2", "optimization"):
        importlib.import_module(f"transformers.{name}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def _own_memory(process: psutil.Process) -> int:
    """Without the libraries' code, whose pages a forked process counts anew as it first runs them."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _measure(side: Side) -> Measurement:
    process = psutil.Process()
    before = peak = _own_memory(process)
    work = side()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, _own_memory(process))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    result = work()
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return Measurement(seconds, torch.cuda.max_memory_allocated() if on_gpu else max(peak - before, 1), result)
