"""What a user means by RUN: a run folder, a checkpoint, or a part of one run's name."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from lightning_lm.errors import UserError, suggest
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.sweep_folder import SweepFolder

RUNS = Path("runs")

Runs = str | Path | RunFolder | Iterable[str | Path | RunFolder]


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or (path.suffix == ".ckpt" and path.is_dir())


def run_of_checkpoint(checkpoint: str | Path) -> RunFolder | None:
    folder = RunFolder(Path(checkpoint).absolute().parent.parent)
    return folder if Path(checkpoint).absolute().parent == folder.checkpoints and folder.record_so_far() else None


def names_a_run(name: str) -> bool:
    """Return whether MODEL is the path of a run or a checkpoint. It is never matched by a part of a run's name."""
    path = Path(name)
    if (path / "config.json").is_file() and not (path / "checkpoints").exists():
        return False  # A model, with the scores that `edit` leaves beside it.
    return is_checkpoint(path) or RunFolder(path).holds_run() or any(path.glob("*.ckpt"))


def may_be_export(name: str | Path) -> bool:
    """Return whether a name is that of a folder which is no run and no checkpoint."""
    return Path(name).is_dir() and not names_a_run(str(name))


def find_run(run: str | Path) -> RunFolder:
    """The folder that RUN names. Parts of names are looked for under `runs/`."""
    path = Path(run)
    if is_checkpoint(path):
        if folder := run_of_checkpoint(path):
            return folder
        raise UserError(f"{str(run)!r} is not in a run's checkpoints folder: expected a run. Name the run's folder.")
    if RunFolder(path).holds_run():
        return RunFolder(path)
    if path.is_dir():
        raise UserError(f"The folder {str(run)!r} holds no run: expected a run.json in it. Name one run's own folder.")
    names = sorted(folder.name for folder in RUNS.glob("*") if RunFolder(folder).holds_run())
    matches = [name for name in names if name == str(run)] or [name for name in names if str(run) in name]
    if len(matches) > 1:
        raise UserError(f"{str(run)!r} matches {len(matches)} runs: {', '.join(matches)}. Give more of one name.")
    if not matches:
        raise UserError(
            f"There is no run {str(run)!r}: expected a run folder, a checkpoint, or a part of a name in {RUNS}/."
            f"{suggest(str(run), names)}"
        )
    return RunFolder(RUNS / matches[0])


def find_runs(runs: Runs) -> list[RunFolder]:
    """Return the runs that some names stand for. Beside RUN, each may be a sweep, a folder of runs or a glob."""
    names = [runs] if isinstance(runs, str | Path | RunFolder) else list(runs)
    found = [run for name in names for run in _runs_of(name.path if isinstance(name, RunFolder) else Path(name))]
    if not found:
        raise UserError(f"There is no run in {list(map(str, names))}: expected run folders, or a sweep that has begun.")
    return found


def _runs_of(path: Path) -> list[RunFolder]:
    if SweepFolder(path).holds_sweep():
        return SweepFolder(path).runs()
    if not os.path.lexists(path) and (matches := sorted(glob.glob(str(path)))):  # noqa: PTH207
        return [run for match in matches for run in _runs_of(Path(match))]
    if path.exists() and not RunFolder(path).holds_run():
        if SweepFolder(path.parent).holds_sweep():  # Its logs and its page, which `DIR/*` names too.
            return []
        if inside := [RunFolder(entry) for entry in sorted(path.glob("*")) if RunFolder(entry).holds_run()]:
            return inside
    return [find_run(path)]


def find_checkpoint(run: str | Path, ema: bool = True) -> Path:
    """The checkpoint that RUN names. A folder means its best where a metric was monitored, and otherwise its last.

    `ema` says which of its weights must be intact.
    """
    from lightning_lm.runs.checkpoints.choice import best_checkpoint  # It imports torch, which `report` can spare.

    if is_checkpoint(Path(run)):
        return Path(run)
    folder = Path(run) if any(Path(run).glob("*.ckpt")) else find_run(run).path
    if checkpoint := best_checkpoint(folder, ema):
        return checkpoint
    raise UserError(f"The run {str(folder)!r} has no complete checkpoint. Name a run that was fitted, and saved one.")
