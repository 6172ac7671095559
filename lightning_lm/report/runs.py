"""A run folder, read once for all the sections of a page."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.migrations import without_outdated

# Pages get passed around more freely than run folders do.
_CREDENTIAL_KEYS = frozenset({"token", "hf_token", "api_key", "password"})
# What other projects call the losses that a page draws. The first name that a run has logged counts.
_OTHER_NAMES = {
    "train/loss": ("train_loss", "train_loss_step", "train_loss_epoch", "train/loss_step", "train/loss_epoch"),
    "val/loss": ("val_loss", "val_loss_epoch", "val/loss_epoch"),
    "test/loss": ("test_loss", "test_loss_epoch", "test/loss_epoch"),
}


class _ReportedFolder(RunFolder):
    """A run folder as sections read it: each asks for the tables that it can show, and most runs have only some."""

    def table(self, name: str) -> list[dict[str, Any]]:
        return super().table(name) if name in self.table_names() else []


@dataclass(frozen=True)
class LoadedRun:
    """A run as sections read it. Its tables stay on disk: `folder.table(name)` reads one, or is empty."""

    folder: RunFolder
    name: str
    record: Mapping[str, Any]
    settings: Mapping[str, Any]  # config.yaml by dotted key, such as "model.width"
    history: Mapping[str, Mapping[int, float]]  # metric → step → value, in order of step
    final: Mapping[str, float]
    finished: bool
    steps: int | None

    @property
    def stage(self) -> str:
        return self.record.get("stage") or "fit"

    @property
    def only_measures(self) -> bool:
        """Whether the run measured a model that it did not train."""
        return self.stage != "fit"

    @property
    def not_finite(self) -> list[str]:
        """The metrics by which the run's last evaluation showed it to be broken."""
        return self.record.get("not_finite", [])

    @property
    def parameters(self) -> int | None:
        return (self.record.get("parameters") or {}).get("total")

    def last_step_of(self, metric: str) -> int | None:
        """When the final value was measured: in a killed run, that is before the last step."""
        return max(self.history.get(metric, ()), default=None)


def load_runs(folders: Sequence[RunFolder]) -> list[LoadedRun]:
    """Read each distinct folder. Runs whose folders share a name are named by as much of the path as differs."""
    distinct = {folder.path.resolve(): folder for folder in folders}
    names = [path.name for path in distinct]
    if len(set(names)) < len(names):
        shared = os.path.commonpath([path.parent for path in distinct])
        names = [path.relative_to(shared).as_posix() for path in distinct]
    return [_load_run(folder, name) for folder, name in zip(distinct.values(), names, strict=True)]


def _load_run(folder: RunFolder, name: str) -> LoadedRun:
    record, summary = folder.record(), folder.summary()
    by_step: dict[str, dict[int, float]] = defaultdict(dict)
    latest: dict[str, float] = {}
    for row in without_outdated(folder.metrics(), record):
        latest.update(row)
        if "step" in row:
            for metric, value in row.items():
                by_step[metric][int(row["step"])] = value
    if "val/loss_before" in latest and (record.get("stage") or "fit") == "fit":  # That is where the curve starts.
        by_step["val/loss"].setdefault(0, latest["val/loss_before"])
    finished = bool(record.get("finished", bool(summary)))
    # A run that was resumed and then killed still has the summary of its earlier end.
    final = {**latest, **summary} if finished else {**summary, **latest}
    for metric, others in _OTHER_NAMES.items():
        logged = next((other for other in others if other in final), None)
        if logged and metric not in final:
            final[metric], by_step[metric] = final[logged], by_step[logged]
    steps = final.pop("step", None)
    final.pop("epoch", None)
    return LoadedRun(
        folder=_ReportedFolder(folder.path),
        name=name,
        record=record,
        settings=dict(flatten(folder.config() or {})),
        history={metric: dict(sorted(by_step[metric].items())) for metric in final if metric in by_step},
        final=final,
        finished=finished,
        steps=None if steps is None else int(steps),
    )


def flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Dotted keys, as on the command line: without `class_path` and `init_args`, and with callbacks by class."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from flatten(child, path if path and key in ("class_path", "init_args") else (*path, str(key)))
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        names: list[str] = []
        for index, item in enumerate(value):
            name = str(item.get("class_path", index) if isinstance(item, Mapping) else index).rpartition(".")[2]
            yield from flatten(item, (*path, f"{name}[{names.count(name)}]" if name in names else name))
            names.append(name)
    elif path:
        yield ".".join(path), "(hidden)" if path[-1] in _CREDENTIAL_KEYS and isinstance(value, str) else value
