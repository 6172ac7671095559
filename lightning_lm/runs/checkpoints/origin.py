"""Answers "whose checkpoint is this?" for pruning: which run wrote it, and whether a saver gave it its name.

`CheckpointPruner` stamps each checkpoint of its run. Others are told apart by what they hold and by the order in
which they were written. Every doubt splits a run in two, which keeps more.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from lightning_lm.errors import require_known_format

STAMP_KEY = "lightning_lm_origin"
STAMP_FORMAT_VERSION = 1

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_VERSION = re.compile(r"-v[0-9]+(?=\.ckpt$)")  # What a ModelCheckpoint adds to a name that is taken.


@dataclass(frozen=True)
class Stamp:
    """What `CheckpointPruner` adds to a checkpoint. It is one JSON text, which can be read without unpickling."""

    run: str
    saved_as: str | None  # None if no saver asked for it.
    keeps: dict[str, Any]  # The run's keep_best, monitor, mode, keep_every_n_steps and milestones.
    measured: list[tuple[int, float]]  # The monitored metric by step.
    inherited: list[tuple[str, int]]  # The names and steps of the checkpoints that the run saved with no stamp.

    def text(self) -> str:
        return json.dumps({"format_version": STAMP_FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_text(cls, text: str) -> Self:
        entries = json.loads(text)
        require_known_format("A checkpoint's stamp", entries.pop("format_version"), STAMP_FORMAT_VERSION)
        return cls(**entries)


@dataclass(frozen=True)
class Origin:
    """What a checkpoint tells of the run that wrote it."""

    run: str | None = None  # The id in its stamp, or else that of its `RunRecorder`.
    by_hand: bool = False  # It was copied, renamed or saved outside its saver's series.
    traits: str = ""  # Whatever else stays the same through a run, such as the shapes of the weights.
    history: tuple[str, ...] = ()  # A log, which later checkpoints of the run extend.
    written: int = 0  # When, in nanoseconds.
    keeps: Mapping[str, Any] = field(default_factory=dict)
    measured: Mapping[int, float] = field(default_factory=dict)
    inherited: Sequence[tuple[str, int]] = ()
    stamped: bool = False


class HasOrigin(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def step(self) -> int: ...
    @property
    def origin(self) -> Origin: ...


Checkpoint = TypeVar("Checkpoint", bound=HasOrigin)


def name_pattern(name: str) -> str:
    """Return what the names of one saver's checkpoints have in common."""
    return _NUMBER.sub("#", _VERSION.sub("", name))


def is_numbered(name: str) -> bool:
    return bool(_NUMBER.search(name))


def is_savers_name(name: str, step: int, stock_names: Iterable[str]) -> bool:
    """Return whether a `Checkpointer` gives this name, or a `ModelCheckpoint` that has given `stock_names`."""
    return name == f"step-{step:06d}.ckpt" or name_pattern(name) in map(name_pattern, stock_names)


def by_run(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Divide the complete checkpoints of one trainer in one folder among their runs, each in the order of writing."""
    heirs = {(name, step): each.origin.run for each in checkpoints for name, step in each.origin.inherited}
    named: dict[str, list[Checkpoint]] = {}
    inferred: list[list[Checkpoint]] = []  # The run that wrote last is at the end.
    for each in sorted(checkpoints, key=lambda each: (each.origin.written, each.step)):
        run = each.origin.run or heirs.get((each.path.name, each.step))
        if run:
            named.setdefault(run, []).append(each)
            continue
        members = next((members for members in reversed(inferred) if _continues(each, members[-1])), [])
        inferred = [other for other in inferred if other is not members] + [[*members, each]]
    return [*named.values(), *inferred]


def _continues(later: HasOrigin, earlier: HasOrigin) -> bool:
    """Return whether one run can have written both, in this order."""
    history = earlier.origin.history
    if later.origin.traits != earlier.origin.traits or later.origin.history[: len(history)] != history:
        return False
    if later.step == earlier.step:  # As `last.ckpt` follows its original.
        return name_pattern(later.path.name) != name_pattern(earlier.path.name)
    return later.step > earlier.step
