"""Images with a text file of the same name beside each, in a folder or in WebDataset's tar files.

`datasets` reads such tars too, but it takes the kinds of file from the first samples, and needs a sample's files to be
adjacent. A shard with both PNG and JPEG, or one that `tar` made of a folder, is read here as it is meant.
"""

import json
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from lightning_lm.data.formats.lines import require_row_size
from lightning_lm.data.sources import NOT_DATA
from lightning_lm.errors import UserError, suggest
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns

CAPTION_SUFFIXES = (".txt", ".caption")

Rows = Iterator[tuple[str, dict[str, Any]]]


@cache
def _image_suffixes() -> frozenset[str]:
    """Return what Pillow opens, and the kinds of photo that need a plug-in, so that one of those is named."""
    known = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return frozenset(known - {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps"} | {".heic", ".heif", ".avif", ".jxl"})


def is_image(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _image_suffixes()


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in PurePosixPath(name).parts)


def natural_order(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts 2.png before 10.png."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)]


def folder_rows(folder: Path, names: Iterable[str], columns: Columns, skipped: Counter[str]) -> Rows:
    """Yield a row for each image among the folder's files."""

    def read(name: str) -> bytes:
        try:
            require_row_size((folder / name).stat().st_size, str(folder / name), "Shrink it.")
            return (folder / name).read_bytes()
        except OSError as error:
            raise UserError(f"{folder / name} cannot be opened ({error.strerror}). Check its permissions.") from error

    for image, beside in _paired(list(names), str(folder), columns, skipped).items():
        texts = _texts({name: read(name) for name in beside}, str(folder), columns)
        yield str(folder), {**texts, columns.images[0]: {"bytes": read(image), "name": image}}


def tar_rows(file: Path, columns: Columns, skipped: Counter[str]) -> Rows:
    """Yield a row for each image of a shard. Nothing is unpacked, and a compressed shard is only read forwards."""
    try:
        with tarfile.open(file) as archive:
            members = _members(archive, file)

            def read(name: str) -> bytes:
                require_row_size(members[name].size, f"{file}: {name}", "Shrink it.")
                return archive.extractfile(members[name]).read()  # type: ignore[union-attr]

            pairs = _paired(list(members), str(file), columns, skipped)
            wanted = {name for beside in pairs.values() for name in beside}
            contents = {name: read(name) for name in members if name in wanted}
            for image, beside in pairs.items():
                texts = _texts({name: contents[name] for name in beside}, str(file), columns)
                yield str(file), {**texts, columns.images[0]: {"bytes": read(image), "name": image}}
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"{file} cannot be read as a tar file ({str(error).splitlines()[0]}). Fetch it again."
        ) from error


def _members(archive: tarfile.TarFile, file: Path) -> dict[str, tarfile.TarInfo]:
    members: dict[str, tarfile.TarInfo] = {}
    for member in archive:
        name = PurePosixPath(member.name).as_posix()
        if member.isdir() or is_hidden(name):
            continue
        if not (member.isfile() or member.islnk()):
            raise UserError(f"{file}: {name} is a link or a device. Make the tar of real files, as `tar -h` does.")
        if members.setdefault(name, member) is not member:
            raise UserError(f"{file} has {name} twice. Give each sample a name of its own.")
    # tarfile takes a file that stops between two members for a whole one.
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short or damaged")
    return members


def _paired(names: list[str], origin: str, columns: Columns, skipped: Counter[str]) -> dict[str, list[str]]:
    """Return each image with the files beside it. Both cat.txt and cat.png.txt belong to cat.png."""
    pairs: dict[str, list[str]] = {name: [] for name in names if is_image(name)}
    owners = defaultdict(list)
    for image in pairs:
        owners[image].append(image)
        owners[image.rpartition(".")[0]].append(image)
    suffixes = {*CAPTION_SUFFIXES, ".json", *(f".{name}" for name in columns.all)}
    for name in (name for name in names if name not in pairs):
        path = PurePosixPath(name)
        stem, suffix = name.removesuffix(path.suffix), path.suffix.lower()
        if suffix in suffixes and stem in owners:
            for image in owners[stem]:
                pairs[image].append(name)
        elif suffix in CAPTION_SUFFIXES and not NOT_DATA.fullmatch(path.name):
            raise UserError(
                f"{origin}: {name} is a caption with no image of its name.{suggest(name, pairs)} Add the image, or "
                "remove the caption. A caption lies in its image's folder, and texts that stand alone go in a table."
            )
        else:
            skipped[f"{suffix or 'other'} file that is neither an image nor a caption"] += 1
    return pairs


def _texts(contents: Mapping[str, bytes], origin: str, columns: Columns) -> dict[str, Any]:
    """Return the cells that one image's files hold. A caption's own file comes before a key of its JSON."""
    of_json: dict[str, Any] = {}
    of_files: dict[str, str] = {}
    for name, content in contents.items():
        suffix = PurePosixPath(name).suffix.lower()
        try:
            text = content.decode("utf-8-sig").replace("\r\n", "\n")
            record = json.loads(text) if suffix == ".json" else None
        except (ValueError, RecursionError) as error:
            expected = "JSON in UTF-8" if suffix == ".json" else "UTF-8 text"
            raise UserError(f"{origin}: {name} is not {expected} ({error}). Save it as that.") from error
        column = "text" if suffix in CAPTION_SUFFIXES and suffix[1:] != columns.texts[0] else suffix[1:]
        if isinstance(record, dict):
            cells = {key.strip().casefold(): value for key, value in record.items()}
            of_json = {key: value for key, value in cells.items() if key not in columns.images}
        elif column in of_files:
            raise UserError(f"{origin}: {name} is the second caption file of one image. Remove one.")
        else:
            of_files[column] = text
    if of_files.keys() & set(columns.texts):
        of_json = {key: value for key, value in of_json.items() if key not in columns.texts}
    return of_json | of_files
