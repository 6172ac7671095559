"""Times two ways of doing the same work: each in a process of its own, in turns, with their results checked equal."""

import argparse
import importlib
import json
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import psutil
import torch

from benchmarks import RESULTS

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"  # Where the tests look for real data too.

# A side sets itself up, untimed, and returns the work to time. The work returns plain values to compare.
Side = Callable[[], Callable[[], Any]]


class Measurement(NamedTuple):
    seconds: float
    memory: int  # The peak, in bytes, above what the process held before the side set itself up.
    result: Any


def parser(description: str | None, turns: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=turns)
    return parser


def options(parser: argparse.ArgumentParser, **sizes: tuple[Any, Any]) -> argparse.Namespace:
    """Each size is an option, with one default for a CPU and one for a GPU. Other scripts' options are passed over."""
    on_gpu = parser.parse_known_args([word for word in sys.argv[1:] if word not in ("-h", "--help")])[0].device != "cpu"
    for name, (small, large) in sizes.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(small),
            default=large if on_gpu else small,
            help=f"{small}, or on a GPU {large}",
        )
    return parser.parse_known_args()[0]


def local_or_hub(name: str, hub: str) -> str:
    return str(SHARED_DATA / name) if (SHARED_DATA / name).exists() else hub


def trainer(options: argparse.Namespace, **settings: Any) -> L.Trainer:
    """One that only trains."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator=options.device, devices=1, **quiet, **settings)


def compare(name: str, baseline: str, ours: Side, theirs: Side, check: Callable[[Any, Any], None], turns: int) -> None:
    """Print the ratios of the medians, and keep them in `results.json`."""
    pairs = [[in_own_process(partial(measure, side)) for side in (ours, theirs)] for _ in range(turns)]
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
    record(name, {**figures, "baseline": baseline})


def record(name: str, entry: dict[str, Any]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps({**results, name: entry}, indent=2) + "\n")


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


def measure(side: Side) -> Measurement:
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
