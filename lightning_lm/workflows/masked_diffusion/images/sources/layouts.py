"""Which layout a source of images has, and its rows in the same form for all of them."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_lm.data.cache import digest
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import NOT_DATA, Source, file_format, resolve_source
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.sources import sidecars
from lightning_lm.workflows.masked_diffusion.images.sources.coco import coco_rows, is_coco
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.IGNORECASE)
_SHARD_RANGE = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")
_SPLIT = re.compile(r"(train|val|test)(ing|idation|id)?[-_]?\d*", re.IGNORECASE)


@dataclass(frozen=True)
class FolderSource(Source):
    """Images with their texts beside them. `names` are the files under `folder`."""

    folder: Path = Path()
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class TarSource(Source):
    shards: tuple[Path, ...] = ()


def resolve_images(spec: str, argument: str) -> Source:
    """Find what `spec` names. A folder stands for its metadata file, its tars, its images, or its only table."""
    if not spec or spec.startswith(("builtin:", "hf:")):
        return resolve_source(spec, argument)
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 - as in resolve_source.
    if path.is_dir():
        return _folder_source(path, spec, argument)
    if _TAR.search(spec):
        return TarSource(argument, spec, digest("tars", spec), shards=_shards(path, f"{argument}={spec!r}"))
    return _table_source(spec, argument)


def image_rows(source: Source, columns: Columns, skipped: Counter[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each row's place, and its values by names in lower case."""
    if isinstance(source, FolderSource):
        yield from sidecars.folder_rows(source.folder, source.names, columns, skipped)
    elif isinstance(source, TarSource):
        for shard in source.shards:
            yield from sidecars.tar_rows(shard, columns, skipped)
    elif not source.files:
        yield from read_rows(source, columns.all, skipped)
    for file in source.files:
        if is_coco(file):
            yield from coco_rows(file, columns)
        else:
            yield from read_rows(replace(source, files=(file,)), columns.all, skipped)


def image_folder(table: Path, name: str) -> Path:
    """Return the folder in which a table's image names start, judged by one of them.

    That is the table's own, one inside it, or for a table in `annotations/` one beside that. Of several that have the
    image, it is the one that the table is named after, as val2017 for captions_val2017.json.
    """
    own = table.parent
    if os.path.isfile(own / name):  # noqa: PTH113 - Path.is_file raises for a name that is too long.
        return own
    roots = [own, own.resolve().parent] if own.resolve().name.lower() == "annotations" else [own]
    inside = [folder for root in roots for folder in _folders_in(root)]
    candidates = [*roots[1:], *inside, *(deeper for folder in inside for deeper in _folders_in(folder))]
    found = [folder for folder in candidates if os.path.isfile(folder / name)]  # noqa: PTH113
    splits = {folder: _split_in(os.path.relpath(folder, own)) for folder in found}
    split = _split_in(table.stem)
    named = [folder for folder in found if folder.name.lower() in table.name.lower()]
    found = named or [folder for folder in found if split and splits[folder] == split] or found
    if len(found) > 1:
        raise UserError(
            f"{table} names the image {name!r}, which is in both {found[0]} and {found[1]}. Add its folder."
        )
    if found and split and splits[found[0]] not in (None, split):
        raise UserError(
            f"{table} names the image {name!r}, which is only in {found[0]}, the folder of another split. Add the "
            "image to the table's own split, or give each name with its folder."
        )
    return (found or [own])[0]


def image_names(folder: Path) -> list[str]:
    return list(filter(sidecars.is_image, _files_in(folder)))


def _files_in(folder: Path) -> list[str]:
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 - it follows links to folders.
    names = [Path(name).as_posix() for name in found if not (folder / name).is_dir()]
    return sorted((name for name in names if not sidecars.is_hidden(name)), key=sidecars.natural_order)


def _split_in(name: str) -> str | None:
    """Return the last split that a name mentions, as "val" for captions_val2017."""
    words = re.findall("[a-z]+", name.lower())
    return next((match[1] for word in reversed(words) if (match := _SPLIT.fullmatch(word))), None)


def _folders_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(glob.glob("*/", root_dir=folder))]  # noqa: PTH207 - it skips hidden ones.


def _table_source(spec: str | Path, argument: str) -> Source:
    """A `.txt` that names images is a table, as Flickr8k's captions.txt is."""
    source = resolve_source(spec, argument)
    return replace(source, files=tuple(replace(f, format="csv") if f.format == "txt" else f for f in source.files))


def _folder_source(folder: Path, spec: str, argument: str) -> Source:
    label, own = f"{argument}={spec!r}", sorted(folder.iterdir())
    described = [file for file in own if file.name.lower() in _METADATA]
    if len(described) > 1:
        raise UserError(f"{spec} has both {described[0].name} and {described[1].name}. Name the one to read.")
    if described:
        return replace(resolve_source(described[0], argument), spec=spec)

    names = _files_in(folder)
    shards = [name for name in names if _TAR.search(name)]
    images = [name for name in names if sidecars.is_image(name)]
    stems = {*images, *(name.rpartition(".")[0] for name in images)}
    tables = [name for name in names if file_format(Path(name)) and not NOT_DATA.fullmatch(Path(name).name)]
    tables = [name for name in tables if name.rpartition(".")[0] not in stems]
    beside = [name for name in names if name.rpartition(".")[0] in stems]
    has_sidecars = any(name.lower().endswith((*sidecars.CAPTION_SUFFIXES, ".json")) for name in beside)
    if has_sidecars and (rivals := [name for name in tables if "caption" in Path(name).stem.lower()]):
        raise UserError(
            f"{label} has both {rivals[0]} and files beside its images. Name that table, or move it out of the folder."
        )
    if shards and images:
        raise UserError(f"{label} has both {shards[0]} and {images[0]}. Name the tars with a glob, or move them away.")
    if shards:
        _require_one_split(shards, label)
        return TarSource(argument, spec, digest("tars", spec), shards=tuple(folder / name for name in shards))
    if not has_sidecars and any(file.suffix.lower() == ".parquet" for file in own):
        return resolve_source(spec, argument)
    if has_sidecars or (images and not tables):
        _require_one_split(images, label)
        return FolderSource(argument, spec, digest("folder", names), folder=folder, names=tuple(names))
    if len(tables) != 1:
        has = f"several files that may hold captions ({tables[0]}, {tables[1]})" if tables else "no images"
        raise UserError(
            f"{label} has {has}: expected images with a .txt of the same name beside each, tar files, or one table "
            "or COCO file. Name that file, and for a folder of splits each split's own. Captions in a folder of their "
            "own must move beside their images."
        )
    return replace(_table_source(folder / tables[0], argument), spec=spec)


def _require_one_split(names: list[str], label: str) -> None:
    splits = {match[1].lower(): match[0] for name in names if (match := _SPLIT.match(name)) and _is_apart(name, match)}
    if len(splits) > 1:
        raise UserError(
            f"{label} holds the splits {' and '.join(sorted(splits.values()))}, which would be mixed. Name each "
            "split's own folder or tars."
        )


def _is_apart(name: str, match: re.Match[str]) -> bool:
    """A folder or shard may be called after a split, but an image called test.png is in none."""
    return name[match.end() :].startswith("/") or (bool(_TAR.search(name)) and not name[match.end()].isalpha())


def _shards(path: Path, label: str) -> tuple[Path, ...]:
    """Return the files of a name, a glob, or a range as in shard-{000..009}.tar."""
    if path.is_file():
        return (path,)
    if match := _SHARD_RANGE.search(str(path)):
        numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
        names = (Path(str(path).replace(match[0], number, 1)) for number in numbers)
        shards = tuple(shard for name in names for shard in _shards(name, label))
    else:
        shards = tuple(map(Path, sorted(glob.glob(str(path), recursive=True), key=sidecars.natural_order)))  # noqa: PTH207
    if not shards:
        raise UserError(f"{label}: there is no file {path}. Check the name.")
    return shards
