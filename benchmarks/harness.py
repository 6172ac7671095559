"""Times several ways of doing the same work: each in a process of its own, in turns, with their results compared."""

import argparse
import importlib
import importlib.metadata
import json
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import psutil
import torch

from benchmarks import RESULTS
from benchmarks.flops import matmul_peak

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"  # Where the tests look for real data too.

# A side sets itself up, untimed, and returns the work to time. The work returns plain values to compare.
Side = Callable[[], Callable[[], Any]]


class Baseline(NamedTuple):
    """A real peer names the `package` that it comes from. An ablation of our own code has none."""

    label: str
    side: Side
    package: str | None = None


class Scaled(NamedTuple):
    """What work returns if it has done only a sample: its result, and the seconds that the whole would take."""

    result: Any
    seconds: float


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
    """Return a Trainer that only trains."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator=options.device, devices=1, **quiet, **settings)


def compare(
    name: str,
    ours: Side,
    baselines: Sequence[Baseline],
    check: Callable[[Any, Any], None],
    options: argparse.Namespace,
    flops: Callable[[], float] | None = None,
) -> Baseline:
    """Time ours and each baseline in turns. Record the ratios of the medians to the fastest baseline's, and return it.

    `flops` counts the work's useful FLOPs, in a process of its own.
    """
    turns, peaks = [], []
    for turn in range(options.turns):
        # Just before our first turn and just after our last, since a shared machine's speed drifts.
        if flops and turn == 0:
            peaks.append(peak(options))
        turns.append([measured(ours)])
        if flops and turn == options.turns - 1:
            peaks.append(peak(options))
        turns[-1] += [measured(baseline.side) for baseline in baselines]
    for mine, *others in turns:
        for other in others:
            check(mine.result, other.result)
    mine, *others = map(_medians, zip(*turns, strict=True))
    for baseline, other in zip(baselines, others, strict=True):
        print(f"  {baseline.label}: {other.seconds:.2f} s, {other.memory / 1e6:.0f} MB")
    baseline, other = min(zip(baselines, others, strict=True), key=lambda pair: pair[1].seconds)
    least = None
    if flops:
        print(f"  The matrix-product peak is {statistics.median(peaks) / 1e9:,.0f} GFLOP/s.")
        least = in_own_process(flops) / statistics.median(peaks)
    record(name, mine, other, baseline.label, baseline.package, least)
    return baseline


def peak(options: argparse.Namespace) -> float:
    return in_own_process(partial(matmul_peak, options.device))


def record(
    name: str, mine: Measurement, other: Measurement, baseline: str, package: str | None, least: float | None = None
) -> None:
    """Print an entry, and keep it in `results.json`. A memory of 0 was not measured.

    `least` is the time that the useful FLOPs would take at the peak, which bounds the speed-up.
    """
    entry = {
        "baseline": baseline,
        "peer": package and f"{package} {importlib.metadata.version(package)}",
        "speedup": round(other.seconds / mine.seconds, 2),
        "memory_ratio": round(mine.memory / other.memory, 2) if other.memory else None,
        "share_of_peak": least and round(least / mine.seconds, 3),
        "speedup_at_peak": least and round(other.seconds / least, 2),
        "seconds": round(mine.seconds, 3),
        "baseline_seconds": round(other.seconds, 3),
    }
    print(f"{name}: {json.dumps(entry)}", flush=True)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps({**results, name: entry}, indent=2) + "\n")


def fastest(what: str, sides: dict[Any, Side]) -> Any:
    """Return the key of the side that takes the least time, as a peer's expert would find its best setting."""
    seconds = {key: measured(side).seconds for key, side in sides.items()}
    print(f"  Seconds by {what}:", {key: round(own, 1) for key, own in seconds.items()}, flush=True)
    return min(seconds, key=seconds.__getitem__)


def measured(side: Side) -> Measurement:
    return in_own_process(partial(measure, side))


def in_own_process(function: Callable[[], Any]) -> Any:
    # Forked after the imports, which take longer than most of the work. The parent must not have used torch yet.
    for name in ("models.auto.tokenization_auto", "models.gpt2.modeling_gpt2", "optimization"):
        importlib.import_module(f"transformers.{name}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def measure(side: Side) -> Measurement:
    process = psutil.Process()
    before = peak = _own_memory(process)
    work = side()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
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
    if isinstance(result, Scaled):
        result, seconds = result
    return Measurement(seconds, torch.cuda.max_memory_allocated() if on_gpu else max(peak - before, 1), result)


def _medians(turns: Sequence[Measurement]) -> Measurement:
    seconds, memory, _ = zip(*turns, strict=True)
    return Measurement(statistics.median(seconds), statistics.median(memory), None)


def _own_memory(process: psutil.Process) -> int:
    """Return its resident bytes without the libraries' code, which a forked process counts anew as it first runs it."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)
