"""What `train`, `val` and `test` name: files, a built-in text or a Hugging Face data set."""

import difflib
import glob
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_lm.data.builtin.catalog import BUILTINS, TABLES
from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError, suggest
from lightning_lm.hub import latest_commit, pinned_commit

if TYPE_CHECKING:
    from datasets import DatasetBuilder

FORMATS = {
    **dict.fromkeys(["", ".txt", ".text", ".md", ".raw", ".tokens"], "txt"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
MOST_BYTES_HASHED_WHOLE = 256 * 2**20  # Of a source that streams.
_SAMPLE_BYTES = 2**14

_KNOWN_TYPES = f"{', '.join(filter(None, FORMATS))}, plain or compressed as {', '.join(COMPRESSIONS)}"
_HUB_FORM = "hf:NAME[@REVISION][:CONFIG][:SPLIT]"
_DEFAULT_SPLITS = {"val": "validation", "test": "test"}
# Files that lie beside data and describe it.
NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog|_success)(\.(txt|md))?", re.IGNORECASE)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    format: str
    compression: str
    content_hash: str

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class HubSplit:
    """One split of a Hugging Face data set. `revision` is its commit, or None for a copy in a local folder."""

    name: str
    config: str
    split: str
    revision: str | None
    declared_columns: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """Data that was found to exist. One of `files`, `builtin` and `hub` is set."""

    argument: str
    spec: str
    fingerprint: str
    files: tuple[SourceFile, ...] = ()
    left_out: tuple[Path, ...] = ()
    builtin: str | None = None
    hub: HubSplit | None = None

    def __str__(self) -> str:
        return f"{self.argument}={self.spec!r}"


def resolve_source(spec: str | os.PathLike[str], argument: str, sampled: bool = False) -> Source:
    """Find and fingerprint the data that `spec` names. `argument` is the option it was given as, such as "train".

    With `sampled`, files that are too large to read in advance are known by their sizes and some of their bytes.
    """
    if not isinstance(spec, str | os.PathLike) or not os.fspath(spec).strip():
        raise UserError(f"{argument}={spec!r}: expected a file, a folder, a glob, builtin:NAME or {_HUB_FORM}.")
    spec = os.fspath(spec)
    if spec.startswith("builtin:"):
        return _builtin_source(spec, argument)
    if spec.startswith("hf:"):
        return _hub_source(spec, argument, sampled)
    return _file_source(spec, argument, sampled)


def hash_file(path: Path) -> str:
    """The SHA-256 of a file's bytes, read a piece at a time."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(path, error) from error


def _hashes(files: list[Path], sampled: bool) -> list[str]:
    is_large = sampled and sum(file.stat().st_size for file in files) > MOST_BYTES_HASHED_WHOLE
    return [_hash_sample(file) if is_large else hash_file(file) for file in files]


def _hash_sample(path: Path) -> str:
    """Return a hash of a file's size, and of its start, middle and end. Its time would not survive a copy."""
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    try:
        with path.open("rb") as stream:
            for offset in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
                stream.seek(offset)
                hashed.update(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise _unreadable(path, error) from error
    return hashed.hexdigest()


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"{path} cannot be read ({error.strerror}). Check its permissions, or its target.")


def _builtin_source(spec: str, argument: str) -> Source:
    name = spec.removeprefix("builtin:")
    makers: dict[str, Callable[[], object]] = {**BUILTINS, **TABLES}
    if name not in makers:
        raise UserError(
            f"{argument}={spec!r}: no such built-in; expected one of {', '.join(makers)}."
            + suggest(spec, (f"builtin:{known}" for known in makers))
        )
    return Source(argument, spec, digest("builtin", makers[name]()), builtin=name)


def _hub_source(spec: str, argument: str, sampled: bool) -> Source:
    label = f"{argument}={spec!r}"
    # A slice such as train[:1%] has a colon of its own.
    repository, config, split = [*spec.removeprefix("hf:").split(":", 2), "", ""][:3]
    split = split or _DEFAULT_SPLITS.get(argument.partition("_")[0], "train")  # A domain is test_<name>.
    name, revision = _name_and_revision(repository, label)
    is_local = Path(name).is_dir()
    builder = open_data_set(name, config, None, label) if is_local else _open_pinned(name, revision, config, label)
    commit = None if is_local else builder.hash

    splits = [str(known) for known in builder.config.data_files or builder.info.splits or ()]
    for part in re.sub(r"\[.*?\]", "", split).split("+"):
        if part not in splits:
            raise UserError(
                f"{label}: no split {part!r}; the splits are {', '.join(splits)}.{suggest(part, splits)} "
                f"Name one as hf:{repository}:{config}:SPLIT."
            )

    hub = HubSplit(name, builder.config.name, split, commit, tuple(builder.info.features or ()))
    if is_local:
        data_files = builder.config.data_files
        content: object = {str(key): _hashes(list(map(Path, data_files[key])), sampled) for key in data_files}
    else:
        content = (name, commit)
    return Source(argument, spec, digest("hub", content, hub.config, split), hub=hub)


def _name_and_revision(repository: str, label: str) -> tuple[str, str | None]:
    if repository and Path(repository).is_dir():  # A folder's name may have an @.
        return repository, None
    name, at, revision = repository.partition("@")
    if not name or name.startswith("//") or (at and not revision):
        raise UserError(f"{label}: expected {_HUB_FORM}, such as hf:Salesforce/wikitext:wikitext-103-raw-v1:train.")
    if at and Path(name).is_dir():
        raise UserError(f"{label}: {name} is a local folder, which has no revisions. Leave out @{revision}.")
    return name, revision or None


def _open_pinned(name: str, revision: str | None, config: str, label: str) -> "DatasetBuilder":
    opened: dict[str | None, DatasetBuilder] = {}

    def find() -> str | None:
        if revision is not None:
            return latest_commit(name, revision, "dataset")
        latest = open_data_set(name, config, None, label)  # Without a connection, the latest that was downloaded.
        opened[latest.hash] = latest
        return latest.hash

    commit = pinned_commit(name, revision, "dataset", find)
    return opened.get(commit) or open_data_set(name, config, commit, label)


def open_data_set(name: str, config: str, commit: str | None, label: str) -> "DatasetBuilder":
    """Return the builder of a hub data set at this very commit. With none, it is of the latest, or of a folder."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config or None, revision=commit)
    except Exception as error:  # The hub's client, its HTTP library and datasets share no narrower base class.
        raise UserError(
            f"{label}: the data set cannot be opened ({error}). Check the name, your connection and, for a gated data "
            f"set, your login. The form is {_HUB_FORM}, or hf:NAME::SPLIT for the default configuration."
        ) from error
    # If the hub does not answer, datasets takes its latest download, whichever revision was asked for.
    if commit is not None and builder.hash != commit:
        raise UserError(
            f"{label}: the hub does not give revision {commit}, and the latest download is of {builder.hash}. "
            "Check your connection and your access to the data set, and unset HF_HUB_OFFLINE."
        )
    return builder


def _file_source(spec: str, argument: str, sampled: bool) -> Source:
    label = f"{argument}={spec!r}"
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 - Path.expanduser raises for a name such as "~draft.txt".
    if path.is_file():
        if file_format(path) is None:
            raise UserError(f"{label}: unknown file type; expected {_KNOWN_TYPES}. Rename, unpack or convert it.")
        found = chosen = [path]
    else:
        found = _find_files(path, label)
        chosen = [file for file in found if file_format(file) and not NOT_DATA.fullmatch(file.name)]
        if not chosen:
            raise UserError(f"{label}: no data file among its {len(found)} files; expected {_KNOWN_TYPES}.")
        _require_one_format(chosen, label)
        _require_no_twins(chosen, label)
    hashed = zip(chosen, _hashes(chosen, sampled), strict=True)
    files = tuple(SourceFile(file, str(file_format(file)), _compression(file), content) for file, content in hashed)
    fingerprint = digest("files", [(file.format, file.compression, file.content_hash) for file in files])
    return Source(argument, spec, fingerprint, files=files, left_out=tuple(sorted(set(found) - set(chosen))))


def _find_files(path: Path, label: str) -> list[Path]:
    """The files, hidden ones apart, under a folder or matching a glob, in an order that is the same everywhere."""
    # The part that exists is taken literally, so that a folder may be called "data [v2]".
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    if root == path:
        return _sorted_files(_glob(root, "**"), label)
    matches = _glob(root, str(path.relative_to(root)))
    if not matches:
        raise UserError(f"{label}: {_describe_missing(path, root)}")
    return _sorted_files(matches + [inner for match in matches for inner in _glob(match, "**")], label)


def _glob(root: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this skips hidden files and follows links to folders.
    return [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207


def _sorted_files(paths: list[Path], label: str) -> list[Path]:
    files = sorted({path for path in paths if not path.is_dir()}, key=lambda path: path.parts)
    for file in files:
        if not file.is_file():
            raise UserError(f"{label}: {file} is a broken link, a pipe or a device; expected a regular file.")
    return files


def _describe_missing(path: Path, root: Path) -> str:
    missing, *below = path.relative_to(root).parts
    names = {entry.name.lower(): entry.name for entry in _glob(root, "*")}
    nearest = difflib.get_close_matches(missing.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {str(root.joinpath(names[nearest[0]], *below))!r}?" if nearest else ""
    problem = "no file matches this glob" if re.search(r"[*?]", str(path)) else "no such file or folder"
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    return f"{problem}{where}.{hint} A Hugging Face data set is written {_HUB_FORM}."


def _compression(path: Path) -> str:
    return path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else ""


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if _compression(path) else path


def file_format(path: Path) -> str | None:
    return FORMATS.get(_unpacked(path).suffix.lower())


def _require_one_format(files: list[Path], label: str) -> None:
    """A second format is more often metadata, or the same data converted, than more data."""
    for file in files:
        if file_format(file) != file_format(files[0]):
            example = file.parent / f"*{file.name.removeprefix(_unpacked(file).stem)}"
            raise UserError(
                f"{label}: files of several formats ({files[0]}, {file}); expected one. "
                f"Choose them with a glob, such as {str(example)!r}."
            )


def _require_no_twins(files: list[Path], label: str) -> None:
    """An archive beside its unpacked copy, or a link beside its target, would put every document in twice."""
    seen: dict[Path, Path] = {}
    for file in files:
        twin = seen.setdefault(_unpacked(file.resolve()), file)
        if twin != file:
            raise UserError(f"{label}: {twin} and {file} are the same data twice. Remove one, or choose with a glob.")
