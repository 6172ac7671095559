"""Tells which entries of a folder are checkpoints: their kind, their step, and whether they were written to the end.

Nothing here follows a link, changes a file, or unpickles more than tensors and plain values.
"""

import hashlib
import json
import re
import stat
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

import torch

from lightning_lm.errors import UserError
from lightning_lm.files import PARTIAL_SUFFIX, finished_name
from lightning_lm.models.foreign_pickles import load_tensors_only
from lightning_lm.runs.checkpoints.archives import DamagedCheckpointError
from lightning_lm.runs.checkpoints.choice import SCORES_KEY, Mode, left_out_of_val
from lightning_lm.runs.checkpoints.files import read_outline, verify
from lightning_lm.runs.checkpoints.origin import STAMP_KEY, Origin, Stamp, is_numbered, is_savers_name
from lightning_lm.runs.checkpoints.record import OPTIMIZER_KEYS
from lightning_lm.runs.checkpoints.sharded import INDEX_FILE, has_nan, is_own_entry, open_folder

# A folder gets this name before it is deleted, so that no program takes what a kill leaves of it for a checkpoint.
DELETING_PREFIX = ".lightning-lm-deleting-"

Kind = Literal["file", "sharded", "distributed", "hugging_face", "accelerate", "leftover", "unknown"]

_NUMBERED = re.compile(r"(checkpoint[-_]|step_)([0-9]+)")
_RANDOM_STATES = re.compile(r"random_states_[0-9]+\.pkl")
_TRAINING_STATE = re.compile(
    r"(pytorch_|adapter_)?model.*\.(safetensors|bin)|(optimizer|scheduler).*\.(pt|bin)|rng_state.*\.pth"
    r"|training_args\.bin|trainer_state\.json"
)
_TRACKED_PATHS = ("best_model_path", "last_model_path")  # In the state of Lightning's ModelCheckpoint.
_ZIP_MAGIC = b"PK\x03\x04"
_PRUNER_SETTINGS = "trainer.callbacks.CheckpointPruner."
KEEPING_RULES = ("keep_best", "monitor", "mode", "keep_every_n_steps", "milestones")


class Footprint(NamedTuple):
    """Of a file, or of a folder and all that is in it. It differs once the checkpoint has been rewritten."""

    size: int
    changed: float


@dataclass(frozen=True)
class StoredCheckpoint:
    path: Path
    kind: Kind  # "unknown" has a checkpoint's name and no more.
    footprint: Footprint
    step: int = 0
    complete: bool = False  # Written to the end. Whether its bytes are still right is for `is_intact` to say.
    in_doubt: bool = False  # Not known to be complete, nor to be incomplete.
    plain: bool = False  # A file or sharded folder of tensors and plain values, which `best_checkpoint` can name.
    resumable: bool = False  # A Lightning checkpoint with more than weights.
    left_out: int = 0  # Of the validation rows. Scores compare only where this is the same.
    scores: Mapping[tuple[str, Mode], float] = field(default_factory=dict, compare=False)
    # The names of the checkpoints that its saver was tracking, each with the key that it was tracked under.
    tracked: Mapping[str, str] = field(default_factory=dict, compare=False)
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def series(self) -> str:
        """Steps compare only within a series: Accelerate's `checkpoint_3` is a third save, not a third step."""
        numbered = _NUMBERED.fullmatch(self.path.name)
        return f"{self.kind} {numbered[1]}" if numbered else "lightning"


class Inventory:
    """Lists the checkpoints of a folder, and remembers what it read of each for as long as that stays unchanged."""

    def __init__(self) -> None:
        self._lightning: dict[tuple[Path, Footprint], StoredCheckpoint] = {}
        self._intact: dict[tuple[Path, Footprint], bool] = {}

    def of(self, folder: Path) -> list[StoredCheckpoint]:
        found = []
        for path in sorted(folder.iterdir()):
            # What cannot be read, or goes while it is looked at, is not listed and so never deleted.
            with suppress(OSError):
                if checkpoint := self._recognise(path):
                    found.append(checkpoint)
        return _judged_by_siblings(found)

    def at(self, path: Path) -> StoredCheckpoint | None:
        """Return the Lightning checkpoint at this path, if it is one."""
        return self._recognise(path)

    def is_intact(self, checkpoint: StoredCheckpoint, verify_sharded: Callable[[Path], None] = verify) -> bool:
        """Return whether the files match their checksums, or their stated length where a format has no checksum.

        One with NaN is not intact, since a diverged run's checkpoints must not displace its good ones.
        """
        key = (checkpoint.path, checkpoint.footprint)
        if key not in self._intact:
            try:
                _check(checkpoint, verify_sharded)
                self._intact[key] = True
            except (DamagedCheckpointError, OSError, ValueError, KeyError):
                self._intact[key] = False
        return self._intact[key]

    def _recognise(self, path: Path) -> StoredCheckpoint | None:
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            return None
        if path.name.startswith(DELETING_PREFIX):
            return StoredCheckpoint(path, "leftover", footprint(path))
        if path.suffix == PARTIAL_SUFFIX and finished_name(path.name).endswith(".ckpt"):
            ours = path.is_file() or all(map(is_own_entry, path.iterdir()))
            return StoredCheckpoint(path, "leftover" if ours else "unknown", footprint(path))
        if path.suffix == ".ckpt":
            key = (path, footprint(path))
            if key not in self._lightning:
                read = _lightning_folder if path.is_dir() else _lightning_file
                self._lightning[key] = read(StoredCheckpoint(path, "unknown", key[1]))
            return self._lightning[key]
        if path.is_dir() and (numbered := _NUMBERED.fullmatch(path.name)):
            return _numbered_folder(StoredCheckpoint(path, "unknown", footprint(path), int(numbered[2])))
        return None


def footprint(path: Path) -> Footprint:
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return Footprint(status.st_size, status.st_mtime)
    parts = [Footprint(0, status.st_mtime), *map(footprint, path.iterdir())]
    return Footprint(sum(part.size for part in parts), max(part.changed for part in parts))


def load_plain(file: Path) -> Any:
    """Return what `torch.save` wrote, with the tensors left on disk."""
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def _lightning_file(found: StoredCheckpoint) -> StoredCheckpoint:
    content, plain = _content(found.path)
    if "state_dict" in content:
        return _described(replace(found, kind="file", plain=plain), content)
    with found.path.open("rb") as stream:
        head = stream.read(512)
    cut_short = head.startswith(_ZIP_MAGIC) and b"/data.pkl" in head and not zipfile.is_zipfile(found.path)
    return replace(found, kind="file") if cut_short else found


def _lightning_folder(found: StoredCheckpoint) -> StoredCheckpoint:
    folder = found.path
    if any(folder.glob("*.distcp")):
        found = replace(found, kind="distributed")
        written = (folder / ".metadata").exists() and zipfile.is_zipfile(folder / "meta.pt")
        return _described(found, _content(folder / "meta.pt")[0]) if written else found
    if not zipfile.is_zipfile(folder / INDEX_FILE):
        has_shards = any(is_own_entry(entry) for entry in folder.iterdir() if entry.name != INDEX_FILE)
        return replace(found, kind="sharded") if has_shards else found
    index, plain = _content(folder / INDEX_FILE)
    try:
        sharded = open_folder(folder, index)
    except UserError:  # It is someone else's index, or of a later version.
        return found
    found = replace(found, kind="sharded", plain=plain)
    try:
        sharded.require_complete()
    except DamagedCheckpointError:
        return found
    return _described(found, index["checkpoint"])


def _described(found: StoredCheckpoint, content: dict[str, Any]) -> StoredCheckpoint:
    if not isinstance(content.get("global_step"), int):
        return replace(found, kind="unknown")
    scores = {(name, score["mode"]): score["value"] for name, score in content.get(SCORES_KEY, {}).items()}
    callbacks = content.get("callbacks")
    states = callbacks.values() if isinstance(callbacks, dict) else ()
    tracked = {name: key for state in states for key in _TRACKED_PATHS if (name := _name_under(key, state))}
    resumable = any(key in content for key in OPTIMIZER_KEYS)
    found = replace(
        found,
        step=content["global_step"],
        complete=True,
        resumable=resumable,
        scores=scores,
        tracked=tracked,
        left_out=left_out_of_val(content),
    )
    try:
        return replace(found, origin=_lightning_origin(found, content))
    except (ValueError, TypeError, KeyError):  # Its stamp is damaged, or of a later version.
        return replace(found, kind="unknown", complete=False)


def _lightning_origin(found: StoredCheckpoint, content: dict[str, Any]) -> Origin:
    name, written = found.path.name, found.path.stat().st_mtime_ns
    if STAMP_KEY in content:
        stamp = Stamp.from_text(content[STAMP_KEY])
        return Origin(
            stamp.run,
            by_hand=stamp.saved_as != name,
            written=written,
            keeps=stamp.keeps,
            measured=dict(stamp.measured),
            inherited=stamp.inherited,
            stamped=True,
        )
    states = _mapping(content, "callbacks")
    recorder, pruner = _mapping(states, "RunRecorder"), _mapping(states, "CheckpointPruner")
    named_by_saver = is_savers_name(name, found.step, found.tracked)
    # With no trace of its saver, as in a weights-only file, only a name with a number can be one of a series.
    may_be_of_series = is_numbered(name) and not found.tracked and not recorder
    shapes = {key: getattr(value, "shape", None) for key, value in _mapping(content, "state_dict").items()}
    traits = (shapes, content.get("hyper_parameters"), content.get("datamodule_hyper_parameters"))
    savers = sorted(key for key in states if str(key).startswith("ModelCheckpoint"))
    return Origin(
        recorder.get("id"),
        by_hand=not (named_by_saver or may_be_of_series),
        traits=hashlib.sha256(repr((traits, savers)).encode()).hexdigest(),
        written=written,
        keeps=_unstamped_rules(_mapping(recorder, "settings"), pruner),
        measured=_mapping(pruner, "measured"),
    )


def _unstamped_rules(settings: dict[str, Any], pruner: dict[str, Any]) -> dict[str, Any]:
    """Return what a pruner of release 0.1.0 was keeping, as far as a checkpoint tells."""
    if f"{_PRUNER_SETTINGS}milestones" in settings:
        return {rule: settings[_PRUNER_SETTINGS + rule] for rule in KEEPING_RULES}
    if pruner.get("monitor"):  # A script's checkpoint does not say how many of the best were wanted.
        return {"monitor": pruner["monitor"], "keep_best": len(pruner["measured"]) + 1}
    return {}


def _mapping(content: dict[str, Any], key: str) -> dict[Any, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}


def _name_under(key: str, state: Any) -> str:
    """Only the last part of a stored path still holds once a run has been moved. Either kind of slash divides it."""
    path = state.get(key) if isinstance(state, dict) else None
    return PureWindowsPath(path).name if isinstance(path, str) else ""


def _content(file: Path) -> tuple[dict[str, Any], bool]:
    """Return the dictionary in a file (empty if it has none), and whether no object in it had to be skipped."""
    with suppress(Exception):  # torch raises errors of many types on a file that it did not write.
        content = load_plain(file)
        return (content if isinstance(content, dict) else {}), True
    with suppress(Exception):
        return load_tensors_only(file), False
    return {}, False


def _numbered_folder(found: StoredCheckpoint) -> StoredCheckpoint:
    hugging_face_name = found.path.name.startswith("checkpoint-")
    state_file = found.path / "trainer_state.json"
    if hugging_face_name and state_file.is_file():
        try:
            state = json.loads(state_file.read_bytes())
        except ValueError:
            return replace(found, kind="hugging_face")
        best = _name_under("best_model_checkpoint", state)
        tracked = {best: "best_model_checkpoint"} if best else {}
        return replace(
            found, kind="hugging_face", complete=True, tracked=tracked, origin=_hugging_face_origin(found, state)
        )
    if _count(_RANDOM_STATES, found.path):
        written = min(part.stat().st_mtime_ns for part in found.path.glob("random_states_*.pkl"))
        return replace(found, kind="accelerate", origin=Origin(written=written))
    return replace(found, kind="hugging_face") if hugging_face_name and _count(_TRAINING_STATE, found.path) else found


def _hugging_face_origin(found: StoredCheckpoint, state: Any) -> Origin:
    state = state if isinstance(state, dict) else {}
    config = found.path / "config.json"
    return Origin(
        by_hand=state.get("global_step", found.step) != found.step,
        traits=hashlib.sha256(config.read_bytes()).hexdigest() if config.is_file() else "",
        history=tuple(map(json.dumps, state.get("log_history") or ())),
        written=(found.path / "trainer_state.json").stat().st_mtime_ns,
    )


def _judged_by_siblings(found: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Accelerate marks no checkpoint as finished. Each rank writes its random state last, so those are counted.

    One with fewer than the one before it was interrupted, or its run went on with fewer ranks. It counts as complete
    once a later one has as few, and is in doubt until then.
    """
    accelerates = [each for each in found if each.kind == "accelerate"]
    ranks = {each: _count(_RANDOM_STATES, each.path) for each in accelerates}

    def judged(checkpoint: StoredCheckpoint) -> StoredCheckpoint:
        as_accelerate = replace(checkpoint, kind="accelerate")
        siblings = [each for each in accelerates if each.series == as_accelerate.series]
        if checkpoint.complete or not siblings:
            return checkpoint
        if checkpoint not in ranks:
            return as_accelerate if _count(_TRAINING_STATE, checkpoint.path) else checkpoint
        before = max((each for each in siblings if each.step < checkpoint.step), key=attrgetter("step"), default=None)
        repeated = any(each.step > checkpoint.step and ranks[each] == ranks[checkpoint] for each in siblings)
        complete = before is None or ranks[checkpoint] >= ranks[before] or repeated
        return replace(checkpoint, complete=complete, in_doubt=not complete)

    return [judged(checkpoint) for checkpoint in found]


def _count(pattern: re.Pattern[str], folder: Path) -> int:
    return sum(bool(pattern.fullmatch(part.name)) for part in folder.glob("*"))


def _check(checkpoint: StoredCheckpoint, verify_sharded: Callable[[Path], None]) -> None:
    path = checkpoint.path
    if checkpoint.kind == "file":
        verify(path)
        if checkpoint.plain and any(map(has_nan, read_outline(path)["state_dict"].values())):
            raise DamagedCheckpointError(f"{path} holds NaN.")
    elif checkpoint.kind == "sharded":
        _check_sharded(checkpoint, verify_sharded)
    else:
        _check_foreign_folder(checkpoint)


def _check_sharded(checkpoint: StoredCheckpoint, verify_sharded: Callable[[Path], None]) -> None:
    index, _ = _content(checkpoint.path / INDEX_FILE)
    folder = open_folder(checkpoint.path, index)
    if checkpoint.plain:
        verify_sharded(checkpoint.path)
    else:  # `verify` opens no index that holds other objects.
        verify(checkpoint.path / INDEX_FILE)
        for check in folder.checks(index["checkpoint"]):
            check.run()
    if folder.holds_nan():
        raise DamagedCheckpointError(f"{checkpoint.path} holds NaN.")


def _check_foreign_folder(checkpoint: StoredCheckpoint) -> None:
    for file in checkpoint.path.iterdir():
        if file.is_symlink() or not file.is_file():
            continue
        with file.open("rb") as stream:
            head = stream.read(9)
            if file.suffix in (".pt", ".pth", ".bin") and head.startswith(_ZIP_MAGIC):
                verify(file)
            elif file.suffix == ".safetensors" and head[8:] == b"{":
                size, header_size = file.stat().st_size, int.from_bytes(head[:8], "little")
                header = json.loads(b"{" + stream.read(min(header_size - 1, size)))
                ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
                if size < 8 + header_size + max(ends, default=0):
                    raise DamagedCheckpointError(f"{file} is cut short.")
