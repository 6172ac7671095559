"""Which checkpoint a folder means: its newest complete one, or its best."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import lightning as L

from lightning_lm.console import say
from lightning_lm.errors import UserError, require_choice, suggest
from lightning_lm.ranks import gathered, rank_and_size
from lightning_lm.runs.checkpoints.archives import DamagedCheckpointError
from lightning_lm.runs.checkpoints.files import Content, read_outline, verify, verify_lengths
from lightning_lm.runs.checkpoints.record import RECORD_KEY
from lightning_lm.settings import VAL_LEFT_OUT

# In a checkpoint: {metric name: {"mode": "min" or "max", "value": its value for these very weights}}.
SCORES_KEY = "lightning_lm_scores"

Mode = Literal["min", "max"]

# The sharded checkpoints that a process has passed over. The ranks that it starts must make the same choice.
_DAMAGED_VARIABLE = "LIGHTNING_LM_DAMAGED_CHECKPOINTS"
# For each checkpoint that was chosen before its checksums were read, those that come next.
_next_choices: dict[Path, list[Path]] = {}


@dataclass
class Monitor:
    """Follows one metric, and writes it into a checkpoint only if it was measured at that checkpoint's step."""

    name: str
    mode: Mode
    _measured: tuple[int, float] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("min", "max"))

    def observe(self, trainer: L.Trainer) -> float | None:
        """Call at the end of a validation. Returns the value if it is finite."""
        if self.name not in trainer.callback_metrics:
            raise UserError(
                f"monitor={self.name!r}: no such metric was logged by the end of a validation."
                f"{suggest(self.name, trainer.callback_metrics)}"
            )
        value = float(trainer.callback_metrics[self.name])
        self._measured = (trainer.global_step, value) if math.isfinite(value) else None
        return self._measured and value

    def stamp(self, checkpoint: dict[str, Any]) -> None:
        if self._measured and self._measured[0] == checkpoint["global_step"]:
            checkpoint.setdefault(SCORES_KEY, {})[self.name] = {"mode": self.mode, "value": self._measured[1]}


def left_out_of_val(checkpoint: Mapping[str, Any]) -> int:
    """Return how many validation rows a checkpoint's scores leave out. A run of 0.1.0 counted them until it resumed."""
    return checkpoint.get(RECORD_KEY, {}).get("data", {}).get(VAL_LEFT_OUT, 0)


def last_checkpoint(folder: str | Path) -> Path | None:
    """Return the newest complete checkpoint of a run, or None: a value for `Trainer.fit(ckpt_path=...)`.

    A checkpoint without the optimizer's state is chosen only if all are so. A damaged one is passed over with a
    warning. With several ranks, a sharded checkpoint's files are not read here: the ranks share that work as they load
    it, and pass over a damaged one then.

    Args:
        folder: A run folder, or a folder of checkpoints.
    """
    outlines = sorted(_newest_first(Path(folder)), key=lambda pair: not pair[1]["resumable"])
    return _first_intact([path for path, _ in outlines], "all")


def best_checkpoint(folder: str | Path, ema: bool = True) -> Path | None:
    """Return a run's best complete checkpoint by its monitored metric, the newest if it monitors none, or None.

    Args:
        folder: A run folder, or a folder of checkpoints.
        ema: Check the averaged weights for damage, if there are any, and not the training weights. Nothing else of a
            checkpoint is checked.
    """
    outlines = _newest_first(Path(folder))
    comparable = [(path, outline) for path, outline in outlines if outline["left_out"] == outlines[0][1]["left_out"]]
    scored = [(path, outline[SCORES_KEY]) for path, outline in comparable if outline.get(SCORES_KEY)]
    ranked: list[Path] = []
    if scored:
        name, latest = next(iter(scored[0][1].items()))
        values = {path: scores[name]["value"] for path, scores in scored if name in scores}
        ranked = sorted(values, key=values.__getitem__, reverse=latest["mode"] == "max")
    return _first_intact(ranked + [path for path, _ in outlines if path not in ranked], weights_content(ema))


def weights_content(ema: bool) -> Content:
    return "ema_weights" if ema else "training_weights"


def verified(path: Path, content: Content, together: bool = False) -> Path:
    """Return the checkpoint once it has passed `verify`, or the next in line if it was chosen unread and fails."""
    candidates = [path, *_next_choices.get(path.resolve(), ())]
    *earlier, last = gathered(candidates)[0] if together else candidates
    for candidate in earlier:
        try:
            verify(candidate, content, together)
        except DamagedCheckpointError as error:
            _pass_over(error)
            _note_damage(candidate, content)
        else:
            return candidate
    verify(last, content, together)
    return last


def best_score(folder: str | Path) -> dict[str, float]:
    """The step and the monitored value of `best_checkpoint`, as entries of a summary. Empty if it has no score."""
    path = best_checkpoint(folder)
    outline = read_outline(path) if path else {}
    scores = {f"best/{name}": score["value"] for name, score in outline.get(SCORES_KEY, {}).items()}
    return {"best/step": outline["global_step"], **scores} if scores else {}


def _newest_first(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    inside = folder / "checkpoints"
    outlines = []
    for path in sorted((inside if inside.is_dir() else folder).glob("*.ckpt")):
        try:
            outline = read_outline(path)
        except DamagedCheckpointError as error:
            _pass_over(error)
        else:
            entries = {key: outline.get(key, 0) for key in ("global_step", SCORES_KEY)}
            entries["left_out"] = left_out_of_val(outline)
            kinds = {"resumable": bool(outline.get("optimizer_states")), "has_callbacks": "callbacks" in outline}
            outlines.append((path, entries | kinds))
    # Of two at one step, the weights-only one lacks the callbacks' state.
    return sorted(outlines, key=lambda pair: (pair[1]["global_step"], pair[1]["has_callbacks"]), reverse=True)


def _first_intact(paths: list[Path], content: Content) -> Path | None:
    for place, path in enumerate(paths):
        is_shared_work = path.is_dir() and _is_one_of_several_ranks()
        if is_shared_work and _damage_mark(path, content) in _noted_damage():
            continue
        try:
            if is_shared_work:
                verify_lengths(path)
                _next_choices[path.resolve()] = paths[place + 1 :]
            else:
                verify(path, content)
        except DamagedCheckpointError as error:
            _pass_over(error)
            _note_damage(path, content)
        else:
            return path
    return None


def _is_one_of_several_ranks() -> bool:
    """A script chooses its checkpoint before the ranks have met, so the launcher's variables count too."""
    launched = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return max(rank_and_size()[1], *launched) > 1


def _noted_damage() -> list[str]:
    return json.loads(os.environ.get(_DAMAGED_VARIABLE, "[]"))


def _note_damage(path: Path, content: Content) -> None:
    if path.is_dir():
        os.environ[_DAMAGED_VARIABLE] = json.dumps(sorted({*_noted_damage(), _damage_mark(path, content)}))


def _damage_mark(folder: Path, content: Content) -> str:
    """A checkpoint that is later saved under the same name has another time."""
    return f"{content} {folder.stat().st_mtime_ns} {folder.resolve()}"


def _pass_over(error: DamagedCheckpointError) -> None:
    say(f"Warning: {error} It is passed over, and kept.")
