"""What a source of text and images holds. Images are known by a hash of their bytes, and are decoded only on demand."""

import hashlib
import os
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_lm.data.cache import cached_folder, digest
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.formats.cells import unpacked_list
from lightning_lm.data.formats.lines import require_row_size, require_text
from lightning_lm.data.images import read_image
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source, resolve_source
from lightning_lm.data.store import sequence_hash
from lightning_lm.errors import UserError, suggest

IMAGE_MARK = "<image>"
_IMAGE_COLUMNS = ("file_name", "file_names", "image", "images")
_TEXT_COLUMNS = ("text", "caption", "captions")
# pandas writes 3 as 3.0 in a column that has gaps.
_CLASS_NUMBER = re.compile(r"\s*(\d{1,9})(\.0+)?\s*")
# JPEG leaves the channels of a grey picture a little apart.
_GREY_TOLERANCE = 8

# In order: a text, or the number of an image. A pair is its image and then its caption.
Sample = tuple[str | int, ...]


def resolve_images(spec: str, argument: str) -> Source:
    """A folder stands for its metadata file."""
    if not spec or not (folder := Path(os.path.expanduser(spec))).is_dir():  # noqa: PTH111 - as in resolve_source.
        return resolve_source(spec, argument)
    files = sorted(folder.iterdir())
    described = [file for file in files if file.name.lower() in ("metadata.csv", "metadata.jsonl", "metadata.parquet")]
    if len(described) > 1:
        raise UserError(f"{spec} has both {described[0].name} and {described[1].name}. Name the one to read.")
    if not described and not any(file.suffix.lower() == ".parquet" for file in files):
        raise UserError(
            f"{argument}={spec!r} has no metadata.csv or metadata.jsonl: expected one with the columns file_name and "
            "text, beside the images. For a folder of splits, name each split's own folder."
        )
    return resolve_source(described[0] if described else spec, argument)


@dataclass(frozen=True)
class Columns:
    image: str | None
    text: str | None
    class_names: Sequence[str] | None

    @property
    def images(self) -> tuple[str, ...]:
        return (self.image.casefold(),) if self.image else _IMAGE_COLUMNS

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text.casefold(),) if self.text else _TEXT_COLUMNS


class _StrayColumns:
    """Finds a column that only the rows without an image, or without a caption, fill: it may hold what they lack."""

    def __init__(self, explained: Collection[str]) -> None:
        self._explained = set(explained)
        self._first_places: dict[str, str] = {}

    def add(self, place: str, row: Mapping[str, Any], has_part: bool) -> None:
        for name, value in row.items():
            if isinstance(value, str | bytes | list | dict) and value:
                if has_part:
                    self._explained.add(name)
                elif not isinstance(value, str) or value.strip():
                    self._first_places.setdefault(name, place)

    def refuse_any(self, part: str, wanted: Sequence[str]) -> None:
        for name, place in self._first_places.items():
            if name not in self._explained and name not in wanted:
                raise UserError(
                    f"{place} has no {part} under {' or '.join(map(repr, wanted))}, but has the column {name!r}, which "
                    f"no row with one fills. If that is its {part}, rename it. Otherwise remove it."
                )


class Survey(NamedTuple):
    """What decoding a source's images shows. Both have an entry for each image's number."""

    pixel_hashes: np.ndarray
    has_colour: np.ndarray


class Catalog:
    def __init__(self, source: Source, columns: Columns) -> None:
        self.source, self.columns = source, columns
        self.samples: DiskList[Sample] = DiskList(restore=tuple)
        # Each time that an image is named: its file, or else row, and its number. Copies share a number.
        self.named: DiskList[tuple[str, int]] = DiskList(restore=tuple)
        self.skipped: Counter[str] = Counter()
        reads_texts = source.argument != "predict"
        numbers: dict[str, int] = {}
        seen: set[str] = set()
        strays = {"image": _StrayColumns(columns.texts), "caption": _StrayColumns(columns.images)}
        for place, row in self._rows(self.skipped):
            seen.update(row)
            images = []
            for name, content in self._images(place, row):
                images.append(numbers.setdefault(_hash(content), len(numbers)))
                self.named.extend([(name, images[-1])])
            samples = self._samples(place, row, images) if reads_texts else [tuple(images)] * bool(images)
            self.samples.extend(samples)
            strays["image"].add(place, row, has_part=bool(images))
            strays["caption"].add(place, row, has_part=any(isinstance(part, str) for one in samples for part in one))
            self.skipped.update(["empty row"] * (not samples))
        self.hashes = list(numbers)
        self.fingerprint = digest(self.hashes, self.samples.content_hash())
        others = sorted(seen - {*columns.images, *columns.texts})
        needed = [(columns.images, "image_column", columns.image)]
        for wanted, argument, given in needed + [(columns.texts, "column", columns.text)] * reads_texts:
            if not seen & set(wanted) and (others or given or not reads_texts):
                raise UserError(
                    f"{source} has no column {' or '.join(map(repr, wanted))}.{suggest(wanted[0], others)} "
                    f"Set {argument} to one of {sorted(seen)}."
                )
        for part, wanted in [("image", columns.images)] + [("caption", columns.texts)] * reads_texts:
            strays[part].refuse_any(part, wanted)
        if not self.samples:
            raise UserError(f"{source} has no row with a text or an image. Fill it, or name another.")

    def pixels(self, size: int, channels: int, wanted: Collection[int] | None = None) -> Iterator[np.ndarray]:
        """The wanted images, or all, in the order of their numbers."""
        waiting = iter(range(len(self.hashes)) if wanted is None else sorted(wanted))
        number = next(waiting, None)
        for place, row in self._rows(Counter()) if number is not None else ():
            for name, content in self._images(place, row):
                if number is not None and _hash(content) == self.hashes[number]:
                    yield read_image(content, size, channels, place if name == place else f"{place}: {name}")
                    number = next(waiting, None)
            if number is None:
                return
        if number is not None:
            raise UserError(f"{self.source} changed while it was being read. Run again.")

    def survey(self, size: int) -> Survey:
        """Look at each image as a model of this size sees it, so that copies in other file formats are alike."""

        def build(folder: Path) -> None:
            found = np.zeros((len(self.hashes), 2), np.uint64)
            for number, image in enumerate(self.pixels(size, 3)):
                found[number, 0] = sequence_hash(image.ravel())
                found[number, 1] = np.ptp(image, axis=2).max() > _GREY_TOLERANCE
            np.save(folder / "survey.npy", found)

        found = np.load(cached_folder("image_surveys", [digest(self.hashes), size], build) / "survey.npy")
        return Survey(found[:, 0], found[:, 1] > 0)

    def _rows(self, skipped: Counter[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return read_rows(self.source, [*self.columns.images, *self.columns.texts], skipped)

    def _images(self, place: str, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        # A data set that holds its images may also say which files they once were.
        values = [row[name] for name in self.columns.images if row.get(name)]
        value = unpacked_list(min(values, key=lambda one: isinstance(one, str), default=[]))
        is_pixels = isinstance(value, list) and value and isinstance(value[0], list)
        for one in value if isinstance(value, list) and not is_pixels else [value]:
            one = (one.get("bytes") or one.get("path")) if isinstance(one, dict) else one
            if isinstance(one, bytes | list):
                yield place, one
            elif not isinstance(one, str):
                raise UserError(f"{place} has {reprlib.repr(one)} as its image: expected a file's name.")
            elif name := one.strip():
                folder = next((file.path.parent for file in self.source.files if place.startswith(f"{file}, ")), Path())
                file = folder / name.replace("\\", "/")
                yield name, _image_bytes(file, f"{place}: the image {name!r}")

    def _samples(self, place: str, row: Mapping[str, Any], images: list[int]) -> list[Sample]:
        cell: Any = next((row[name] for name in self.columns.texts if row.get(name) not in (None, "")), [])
        values = unpacked_list(cell)
        if not isinstance(values, list) or any(isinstance(one, dict) for one in values):  # A caption may be JSON.
            values = [cell]
        texts = [text for one in values if (text := self._text(place, one))]
        if len(images) < 2 and not (images and any(IMAGE_MARK in text for text in texts)):
            return [(*images, text) for text in texts] or ([tuple(images)] if images else [])
        if len(texts) > 1 or (texts and texts[0].count(IMAGE_MARK) not in (0, len(images))):
            raise UserError(f"{place} has {len(images)} images: expected one text, with an {IMAGE_MARK} for each.")
        pieces = texts[0].split(IMAGE_MARK) if texts else [""]
        pieces = [""] * (len(images) + 1 - len(pieces)) + pieces
        parts = [part for piece, image in zip(pieces, [*images, ""], strict=True) for part in (piece.strip(), image)]
        return [tuple(part for part in parts if part != "")]  # type: ignore[misc]

    def _text(self, place: str, value: Any) -> str:
        names = self.columns.class_names
        if names and (number := _CLASS_NUMBER.fullmatch(str(value))) and int(number[1]) < len(names):
            return names[int(number[1])]
        if names or not isinstance(value, str | None):
            expected = f"a class from 0 to {len(names) - 1}" if names else "text, or class_names for numbers"
            raise UserError(f"{place} has {reprlib.repr(value)} as its caption: expected {expected}.")
        require_text(value or "", place)
        return (value or "").strip()


def _image_bytes(file: Path, label: str) -> bytes:
    if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises for a name that is too long.
        others = os.listdir(file.parent) if os.path.isdir(file.parent) else []  # noqa: PTH112, PTH208
        raise UserError(f"{label} is missing or cannot be opened.{suggest(file.name, others)}")
    require_row_size(file.stat().st_size, label, "Shrink it.")
    try:
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{label} cannot be opened ({error.strerror}). Check its permissions.") from error


def _hash(content: Any) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:24]
