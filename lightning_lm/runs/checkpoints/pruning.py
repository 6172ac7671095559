"""Which checkpoints stay, and how the others go: deletion and stripping that a kill cannot leave half done."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.files import remove, sync
from lightning_lm.runs.checkpoints.archives import replace_archive
from lightning_lm.runs.checkpoints.choice import Mode
from lightning_lm.runs.checkpoints.inventory import DELETING_PREFIX, StoredCheckpoint, footprint, load_plain
from lightning_lm.runs.checkpoints.record import without_optimizer
from lightning_lm.runs.checkpoints.sharded import open_folder

# Something incomplete that changed more recently may still be being written.
GRACE_SECONDS = 3600

_LAST_NAME = re.compile(r"last(-v[0-9]+)?\.ckpt")

IsIntact = Callable[[StoredCheckpoint], bool]


class Verdict(NamedTuple):
    checkpoint: StoredCheckpoint
    keep: bool
    reason: str


@dataclass(frozen=True)
class Policy:
    """What to keep of one run. Checkpoints of the same step, such as `last.ckpt` and its original, count as one.

    With `keep_damaged`, nothing under a checkpoint's full name goes unless it is whole and passes its checksums.
    """

    keep_last: int
    keep_best: int = 0
    monitor: str | None = None
    mode: Mode = "min"
    keep_every_n_steps: int | None = None
    milestones: frozenset[int] = frozenset()
    keep_damaged: bool = False

    def __post_init__(self) -> None:
        if not self.keep_last >= 1:
            raise UserError(f"keep_last={self.keep_last}: expected at least 1, since the newest checkpoint must stay.")
        require_at_least(0, keep_best=self.keep_best, milestones=min(self.milestones, default=0))
        require_at_least(1, keep_every_n_steps=self.keep_every_n_steps)
        require_choice("mode", self.mode, ("min", "max"))
        if self.keep_best and not self.monitor:
            raise UserError(f"keep_best={self.keep_best} needs a metric to rank by. Set monitor, such as 'val/loss'.")

    def decide(
        self,
        checkpoints: Sequence[StoredCheckpoint],
        is_intact: IsIntact,
        now: float,
        pinned: Mapping[Path, str] | None = None,
        measured: Mapping[int, float] | None = None,
    ) -> list[Verdict]:
        """A verdict for each checkpoint of one run, oldest first. Touches no file, except through `is_intact`.

        Args:
            checkpoints: All those of one run.
            is_intact: Reads a whole checkpoint, so it is asked only where the answer decides something.
            now: Seconds since the epoch.
            pinned: Checkpoints that stay whatever the policy, each with the reason.
            measured: The monitored metric by step, for checkpoints that do not carry it.
        """
        ordered = sorted(checkpoints, key=lambda checkpoint: (checkpoint.series, checkpoint.step, checkpoint.path))
        verdicts = self._verdicts(ordered, lambda _: True, now, pinned or {}, measured or {})
        if all(verdict.keep for verdict in verdicts):
            return verdicts
        return self._verdicts(ordered, is_intact, now, pinned or {}, measured or {})

    def _verdicts(
        self,
        checkpoints: list[StoredCheckpoint],
        is_intact: IsIntact,
        now: float,
        pinned: Mapping[Path, str],
        measured: Mapping[int, float],
    ) -> list[Verdict]:
        damaged: set[StoredCheckpoint] = set()

        def passes(checkpoint: StoredCheckpoint) -> bool:
            if not is_intact(checkpoint):
                damaged.add(checkpoint)
            return checkpoint not in damaged

        reasons: dict[StoredCheckpoint, str] = {}
        for series in {checkpoint.series for checkpoint in checkpoints}:
            members = [checkpoint for checkpoint in checkpoints if checkpoint.series == series]
            for checkpoint, reason in self._wanted(members, passes, measured):
                reasons.setdefault(checkpoint, reason)
        sound_series = {checkpoint.series for checkpoint in reasons if checkpoint not in damaged}

        def verdict(checkpoint: StoredCheckpoint) -> tuple[bool, str]:
            if checkpoint.kind == "unknown":
                return True, "cannot be told to be a checkpoint"
            if checkpoint in damaged:
                return True, "damaged or diverged, and not counted"
            if reason := reasons.get(checkpoint) or pinned.get(checkpoint.path):
                return True, reason
            if checkpoint.complete:
                spared = self.keep_damaged and not passes(checkpoint)
                return spared, "damaged or diverged, and not counted" if spared else "older than those kept"
            if checkpoint.in_doubt:
                return True, "saved by fewer ranks, or incomplete"
            if now - checkpoint.footprint.changed < GRACE_SECONDS:
                return True, "incomplete, but changed in the last hour"
            if checkpoint.kind == "leftover" and sound_series:
                return False, "left over from an interrupted save or deletion"
            if checkpoint.series not in sound_series:
                return True, "incomplete, but no complete one is beside it"
            return self.keep_damaged, "incomplete"

        return [Verdict(checkpoint, *verdict(checkpoint)) for checkpoint in checkpoints]

    def _wanted(
        self, series: list[StoredCheckpoint], passes: IsIntact, measured: Mapping[int, float]
    ) -> Iterator[tuple[StoredCheckpoint, str]]:
        """The checkpoints of one series that some rule keeps, with that rule in words."""

        def leading(values: Mapping[StoredCheckpoint, float], mode: Mode, count: int) -> list[StoredCheckpoint]:
            ranks = {each: (value if mode == "min" else -value, -each.step) for each, value in values.items()}
            places: set[tuple[float, int]] = set()
            chosen = []
            for each in sorted(ranks, key=ranks.__getitem__):
                if (len(places) < count or ranks[each] in places) and passes(each):
                    places.add(ranks[each])
                    chosen.append(each)
            return chosen

        def newest(among: Iterable[StoredCheckpoint], count: int) -> list[StoredCheckpoint]:
            return leading({each: each.step for each in among}, "max", count)

        complete = [each for each in series if each.complete]
        recent = newest(complete, self.keep_last)
        for each in recent:
            yield each, "the newest" if self.keep_last == 1 else f"one of the newest {self.keep_last}"
        if not recent:  # All are damaged, and `passes` has noted that of each.
            return
        # `best_checkpoint` and `last_checkpoint` see only the plain ones, and may follow any metric that is stamped.
        plain = [each for each in complete if each.plain]
        for metric in sorted({metric for each in complete for metric in each.scores}):
            for among in (complete, plain, [each for each in plain if each.left_out == recent[0].left_out]):
                for each in leading({one: one.scores[metric] for one in among if metric in one.scores}, metric[1], 1):
                    yield each, f"the best by {metric[0]} ({each.scores[metric]:.6g})"
        for each in newest(plain, 1):
            yield each, "the newest that loads with weights_only=True"
        for among in (complete, plain):
            for each in newest((one for one in among if one.resumable), 1):
                yield each, "the newest that a run can resume from"
        if self.monitor:
            known = {each: each.scores.get((self.monitor, self.mode), measured.get(each.step)) for each in complete}
            for each in leading({one: v for one, v in known.items() if v is not None}, self.mode, self.keep_best):
                yield each, f"one of the best {self.keep_best} by {self.monitor}"
        trackers = newest((each for each in complete if each.tracked), 1)
        tracked = {name: key for each in trackers for name, key in each.tracked.items()}
        for each in series:  # Even an incomplete one: its weights may be whole.
            if each.path.name in tracked:
                yield each, f"its saver's {tracked[each.path.name]}"
        for each in complete:
            if _LAST_NAME.fullmatch(each.path.name):
                yield each, "named as the last"
            elif each.step in self.milestones or (self.keep_every_n_steps and each.step % self.keep_every_n_steps == 0):
                yield each, "a milestone"


def linked_to(paths: Iterable[Path]) -> dict[Path, str]:
    """Pins for all that the links among `paths` lead to or into. They match paths that hold no link themselves."""
    pins: dict[Path, str] = {}
    for link in paths:
        if link.is_symlink():
            target = Path(os.path.realpath(link))
            # A link from one part of a checkpoint to another is no reason to keep it.
            needed = {target, *target.parents} - set(link.parents)
            pins |= dict.fromkeys(needed, f"the link {link.name} leads to it")
    return pins


def delete(checkpoint: StoredCheckpoint) -> bool:
    """Delete a checkpoint, unless it has gone or been rewritten since it was listed. Returns whether it did."""
    path = checkpoint.path
    try:
        if path.is_symlink() or footprint(path) != checkpoint.footprint:
            return False
        if path.is_dir():
            path = path.rename(path.with_name(DELETING_PREFIX + secrets.token_hex(4)))
            sync(path.parent)
    except FileNotFoundError:
        return False
    remove(path)
    return True


def strip(checkpoint: StoredCheckpoint) -> None:
    """Take the optimizer's state out of a plain checkpoint. At every moment it loads, with the same weights."""
    if checkpoint.kind == "sharded":
        folder = open_folder(checkpoint.path)
        folder.keep_only(without_optimizer(folder.index["checkpoint"]))
        return
    stored = load_plain(checkpoint.path)
    if (kept := without_optimizer(stored)).keys() != stored.keys():
        replace_archive(kept, checkpoint.path)
