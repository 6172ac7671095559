"""`sweep`: one run for each combination of some settings, and one page on them all."""

import json
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lm.api import launching
from lightning_lm.api.results import report
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.report import Report
from lightning_lm.report.wording import counted
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lock import RunLock
from lightning_lm.runs.sweep_folder import Grid, Point, SweepFolder
from lightning_lm.settings import plain

_MOST_POINTS = 1000
_SET_BY_THE_SWEEP = ("trainer.default_root_dir", "ckpt_path", "print_config")


@dataclass(frozen=True)
class Sweep:
    """The outcome of a sweep.

    Attributes:
        runs: The run of each point that is complete.
        failed: For the name of each other point, why it failed and where its log is.
        report: The page on the runs, if any has begun.
    """

    runs: list[RunFolder]
    failed: dict[str, str]
    report: Report | None

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_() if self.report else None


def sweep(
    recipe: str | Path | Sequence[str | Path],
    grid: Mapping[str, Sequence[Any]],
    to: str | Path,
    options: Sequence[str] = (),
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    metrics: Sequence[str] = (),
) -> Sweep:
    """Fit a recipe once for each combination of the grid's values. Called again, it does only what is missing.

    Args:
        recipe: A shipped recipe or a YAML file, or a list of a recipe and its overlays.
        grid: The values of each setting that is varied, as in `{"model.width": [32, 64]}`.
        to: A new folder, or that of the same sweep. It gets a run folder for each point.
        options: More of `fit`'s command line, as in `["--data.train", "my.txt"]`.
        jobs: The most points that run at once on this machine. By default there is one for each core or free GPU.
        slurm: Options of `sbatch`, which must include `time`. Each point is then a SLURM job.
        metrics: The metrics that the page plots against the settings. By default they are the workflow's main ones.
    """
    require_at_least(1, jobs=jobs)
    if slurm is not None and jobs is not None:
        raise UserError("jobs is for this machine, and SLURM decides how many of its jobs run at once. Leave it out.")
    folder = SweepFolder(Path(to))
    typed = folder.continued_grid(_typed(grid, options))
    cluster = None if slurm is None else launching.Cluster(slurm)
    points = folder.points(typed)
    if len({point.name.casefold() for point in points}) < len(points):
        raise UserError("Two of the grid's values differ only in letter case, so their folders might be one.")
    recipes = [recipe] if isinstance(recipe, str | Path) else recipe
    shared = [*(f"--config={name}" for name in recipes), *map(str, options)]
    arguments = {
        point.name: [*shared, *(f"--{key}={value}" for key, value in point.values.items())] for point in points
    }

    print(f"Checking {counted(len(points), 'point')}{'' if cluster else ', and preparing their data'}.", flush=True)
    checked = _checked(folder, arguments, is_local=cluster is None)
    folder.path.mkdir(parents=True, exist_ok=True)
    lock = RunLock(folder.path)
    if not lock.acquire():
        raise UserError(f"Another sweep is running in {folder.path}. End it first, or name another folder.")
    try:
        folder.write_record(typed, {name: found["settings"] for name, found in checked["points"].items()})
        every = [
            launching.Job(point, arguments[point.name], **checked["points"][point.name]["needs"]) for point in points
        ]
        missing = [job for job in every if not job.point.is_complete()]
        print(
            f"{len(missing):,} of {len(points):,} points are left to run. Their logs are in {folder.path / 'logs'}.",
            flush=True,
        )
        if missing:
            launching.run_all(missing, cluster or launching.Machine(every, checked["free_gpus"], jobs))
        page = _page(folder, metrics) if folder.runs() else None
    finally:
        lock.release()
    failed = {point.name: _failure(point) for point in points if not point.is_complete()}
    return Sweep([point.run for point in points if point.name not in failed], failed, page)


def _typed(grid: Mapping[str, Sequence[Any]], options: Sequence[str]) -> Grid:
    """Return the grid's values as they would be typed, once it is checked."""
    if not grid:
        raise UserError("The grid is empty: expected settings and their values, as in --grid model.width=32,64.")
    given = [str(word).removeprefix("--").partition("=")[0] for word in options if str(word).startswith("--")]
    if taken := [name for name in _SET_BY_THE_SWEEP if name in given or name in grid]:
        raise UserError(f"--{taken[0]} has no meaning for a sweep, which names and resumes its own runs. Leave it out.")
    typed = {}
    for key, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise UserError(f"The grid has {values!r} for {key}: expected a list of one or more values.")
        typed[key] = [value if isinstance(value, str) else json.dumps(value) for value in map(plain, values)]
        [(value, count)] = Counter(typed[key]).most_common(1)
        if count > 1:
            raise UserError(f"The grid has {value!r} twice for {key}. To repeat a run, vary seed_everything.")
        if key in given and key != "config":
            raise UserError(f"{key} is in the grid, and also an option of its own. Leave one out.")
    if (count := math.prod(map(len, typed.values()))) > _MOST_POINTS:
        raise UserError(f"The grid has {count:,} points: expected at most {_MOST_POINTS:,}. Divide it among sweeps.")
    return typed


def _checked(folder: SweepFolder, arguments: Mapping[str, list[str]], is_local: bool) -> dict[str, Any]:
    """Return what the command line finds of each point. It has its own process, which seeds itself and opens GPUs."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "points.json")
        file.write_text(json.dumps({"folder": str(folder.path), "points": arguments, "is_local": is_local}), "utf-8")
        if launching.start("lightning_lm.cli.sweep_check", [str(file)]).wait():
            raise UserError("No point has started, since checking them failed with the error above.")
        checked = json.loads(file.read_bytes())
    if "error" in checked:
        raise UserError(checked["error"])
    return checked


def _page(folder: SweepFolder, metrics: Sequence[str]) -> Report:
    """Write the page. A metric's name can be checked only now, and a wrong one must not cost the outcome."""
    try:
        return report(folder.path, folder.report_file, metrics)
    except UserError as error:
        if not metrics:
            raise
        print(f"{error} The page has the main metrics instead.", file=sys.stderr)
        return report(folder.path, folder.report_file)


def _failure(point: Point) -> str:
    """Return the last thing that a point's latest log says, and that log's name."""
    logs = sorted([*point.logs.glob("*.log"), *point.logs.glob("*_0_log.out")], key=lambda log: log.stat().st_mtime)
    if not logs:
        return "It never started."
    lines = logs[-1].read_text("utf-8", "replace").strip().splitlines()
    said = next((line for line in reversed(lines) if not line.startswith(("srun:", "Report:"))), "It said nothing.")
    return f"{said.removeprefix('lightning-lm: error: ')} (see {logs[-1]})"
