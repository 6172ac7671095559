"""A sweep's folder: its grid, a run folder for each point, and their logs. Imports neither torch nor Lightning."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import write_json
from lightning_lm.runs.folder import RunFolder

SWEEP_FORMAT_VERSION = 1

Grid = Mapping[str, Sequence[str]]  # An option's name, without its dashes, and its values as they are typed.

_RECORD = "sweep.json"
_LONGEST_VALUE, _LONGEST_NAME = 40, 200


@dataclass(frozen=True)
class Point:
    """One combination of the grid's values."""

    values: Mapping[str, str]
    run: RunFolder

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def logs(self) -> Path:
        return self.run.path.parent / "logs" / self.name

    @property
    def status_file(self) -> Path:
        """Holds the exit status of the point's last attempt, once that has ended."""
        return self.logs / "status"

    def is_complete(self) -> bool:
        """Return whether it has trained and been tested. The record alone says "finished" between the two."""
        has_succeeded = self.status_file.is_file() and self.status_file.read_text(encoding="utf-8").strip() == "0"
        return has_succeeded and bool(self.run.record_so_far().get("finished"))


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def report_file(self) -> Path:
        return self.path / "comparison.html"

    def holds_sweep(self) -> bool:
        return (self.path / _RECORD).is_file()

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            version = record["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path / _RECORD} is damaged, or another program's. Name another folder.") from error
        require_known_format(self.path, version, SWEEP_FORMAT_VERSION)
        return record

    def write_record(self, grid: Grid, settings: Mapping[str, Mapping[str, Any]]) -> None:
        """Keep the grid, and each point's settings by its name."""
        record = {"format_version": SWEEP_FORMAT_VERSION, "grid": grid, "settings": settings}
        write_json(self.path / _RECORD, record)

    def points(self, grid: Grid) -> list[Point]:
        combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        return [Point(values, RunFolder(self.path / _point_name(values))) for values in combinations]

    def runs(self) -> list[RunFolder]:
        """Return the run of each point that has begun."""
        return [point.run for point in self.points(self.record()["grid"]) if point.run.holds_run()]

    def missing(self) -> list[str]:
        """Return the name of each point that has no run."""
        return [point.name for point in self.points(self.record()["grid"]) if not point.run.holds_run()]

    def continued_grid(self, grid: Grid) -> Grid:
        """Return the grid with its keys in the folder's order. It must keep each point that is complete."""
        if not self.holds_sweep():
            if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
                raise UserError(
                    f"{self.path} holds no sweep but other files, which are never overwritten. Name a new folder."
                )
            return grid
        earlier = self.record()["grid"]
        complete = [point.values for point in self.points(earlier) if point.is_complete()]
        if earlier.keys() != grid.keys() or any(values[key] not in grid[key] for values in complete for key in grid):
            was = " ".join(f"{key}={','.join(values)}" for key, values in earlier.items())
            raise self._another_sweep(f"its grid is {was}")
        return {key: grid[key] for key in earlier}

    def require_same_settings(self, name: str, settings: Mapping[str, Any]) -> None:
        """Refuse a point whose settings have changed. A module's argument that is newer than the sweep is ignored."""
        earlier = self.record()["settings"].get(name) if self.holds_sweep() else None
        if earlier is None:
            return
        for key in [*earlier, *(key for key in settings if key.startswith("trainer.callbacks."))]:
            if earlier.get(key) != settings.get(key):
                raise self._another_sweep(f"{key} was {earlier.get(key)!r} and is now {settings.get(key)!r}")

    def _another_sweep(self, reason: str) -> UserError:
        return UserError(
            f"{self.path} holds another sweep: {reason}. Name a new folder. A sweep goes on with the same command, "
            "or with more values in its grid."
        )


def _point_name(values: Mapping[str, str]) -> str:
    """Return a name such as `width=32-seed=0`, which stays the same when the grid gains values."""
    short = [key.rpartition(".")[2].replace("seed_everything", "seed") for key in values]
    keys = short if len(set(short)) == len(short) else list(values)
    parts = [
        f"{_as_name(key, _LONGEST_NAME)}={_as_name(value, _LONGEST_VALUE)}"
        for key, value in zip(keys, values.values(), strict=True)
    ]
    name = "-".join(parts)
    return name if len(name) <= _LONGEST_NAME else _as_name(name, _LONGEST_NAME)


def _as_name(text: str, longest: int) -> str:
    """Return the text if it is short and plain, and otherwise its plain ending with a digest of all of it."""
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)
    if plain == text and len(text) <= longest:
        return text
    return f"{plain[-longest:].strip('_.')}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
