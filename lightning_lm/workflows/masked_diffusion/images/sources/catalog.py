"""What a source of text and images holds. Images are known by a hash of their bytes, and are decoded only on demand."""

import hashlib
import os
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lightning_lm.data.cache import cached_folder, digest
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.formats.cells import unpacked_list
from lightning_lm.data.formats.lines import require_row_size
from lightning_lm.data.images import Size, height_and_width, read_image, upright
from lightning_lm.data.sources import Source
from lightning_lm.data.store import sequence_hash
from lightning_lm.errors import UserError, suggest
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns
from lightning_lm.workflows.masked_diffusion.images.sources.layouts import image_folder, image_names, image_rows
from lightning_lm.workflows.masked_diffusion.images.sources.row_texts import RowTexts, Sample

# JPEG leaves the channels of a grey picture a little apart.
_GREY_TOLERANCE = 8
_MOST_CROPPED = 0.2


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
    """What decoding a source's images shows. Each has an entry for each image's number."""

    pixel_hashes: np.ndarray
    has_colour: np.ndarray
    is_cropped: np.ndarray  # By more than a fifth.


class Catalog:
    def __init__(self, source: Source, columns: Columns) -> None:
        self.source, self.columns = source, columns
        self.samples: DiskList[Sample] = DiskList(restore=tuple)
        # Each time that an image is named: its file, or else row, and its number. Copies share a number.
        self.named: DiskList[tuple[str, int]] = DiskList(restore=tuple)
        self.skipped: Counter[str] = Counter()
        self.folders: dict[Path, Path] = {}  # Where the images of each table are.
        self._files: set[Path] = set()
        texts = RowTexts(columns, self.skipped)
        reads_texts = source.argument != "predict"
        numbers: dict[str, int] = {}
        seen: set[str] = set()
        asked = {*columns.questions, *columns.answers}
        strays = {"image": _StrayColumns([*columns.texts, *asked]), "caption": _StrayColumns(columns.images)}
        for place, row in self._rows(self.skipped):
            seen.update(row)
            images = []
            for name, content in self._images(place, row):
                images.append(numbers.setdefault(_hash(content), len(numbers)))
                self.named.extend([(name, images[-1])])
            samples = texts.samples(place, row, images) if reads_texts else [tuple(images)] * bool(images)
            self.samples.extend(samples)
            strays["image"].add(place, row, has_part=bool(images))
            strays["caption"].add(
                place, row, has_part=any(not isinstance(part, int) for one in samples for part in one)
            )
            self.skipped.update(["empty row"] * (not samples))
        self.hashes = list(numbers)
        self.fingerprint = digest(self.hashes, self.samples.content_hash())
        self.skipped += Counter({"image file that no row names": self._unnamed_images()})
        has_questions = seen & {*columns.questions} and seen & {*columns.answers}
        others = sorted(seen - {*columns.images, *columns.texts, *(asked if has_questions else ())})
        wants_captions = reads_texts and (columns.text or not has_questions)
        needed = [(columns.images, "image_column", columns.image)]
        for wanted, argument, given in needed + [(columns.texts, "column", columns.text)] * bool(wants_captions):
            if not seen & set(wanted) and (others or given or not reads_texts):
                raise UserError(
                    f"{source} has no column {' or '.join(map(repr, wanted))}.{suggest(wanted[0], others)} "
                    f"Set {argument} to one of {sorted(seen)}."
                )
        for part, wanted in [("image", columns.images)] + [("caption", columns.texts)] * reads_texts:
            strays[part].refuse_any(part, wanted)
        if not self.samples:
            raise UserError(f"{source} has no row with a text or an image. Fill it, or name another.")

    def pixels(self, size: Size, channels: int, wanted: Collection[int] | None = None) -> Iterator[np.ndarray]:
        """Yield the wanted images, or all, in the order of their numbers."""
        return (read_image(content, size, channels, label) for label, content in self._contents(wanted))

    def survey(self, size: Size) -> Survey:
        """Look at each image as a model of this size sees it, so that copies in other file formats are alike."""
        height, width = height_and_width(size)

        def build(folder: Path) -> None:
            found = np.zeros((len(self.hashes), 3), np.uint64)
            contents = tqdm(self._contents(), f"Reading {self.source}", len(found), leave=False, unit="image", delay=2)
            for number, (label, content) in enumerate(contents):
                picture = upright(content, label)
                image, widening = read_image(picture, size, 3, label), picture.width / picture.height * height / width
                found[number, 0] = sequence_hash(image.ravel())
                found[number, 1] = np.ptp(image, axis=2).max() > _GREY_TOLERANCE
                found[number, 2] = min(widening, 1 / widening) < 1 - _MOST_CROPPED
            np.save(folder / "survey.npy", found)

        key = [digest(self.hashes), height, width]
        found = np.load(cached_folder("image_surveys", key, build) / "survey.npy")
        return Survey(found[:, 0], found[:, 1] > 0, found[:, 2] > 0)

    def _contents(self, wanted: Collection[int] | None = None) -> Iterator[tuple[str, Any]]:
        waiting = iter(range(len(self.hashes)) if wanted is None else sorted(wanted))
        number = next(waiting, None)
        for place, row in self._rows(Counter()) if number is not None else ():
            for name, content in self._images(place, row):
                if number is not None and _hash(content) == self.hashes[number]:
                    yield place if name == place else f"{place}: {name}", content
                    number = next(waiting, None)
            if number is None:
                return
        if number is not None:
            raise UserError(f"{self.source} changed while it was being read. Run again.")

    def _rows(self, skipped: Counter[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return image_rows(self.source, self.columns, skipped)

    def _images(self, place: str, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        # A data set that holds its images may also say which files they once were.
        values = [row[name] for name in self.columns.images if row.get(name)]
        value = unpacked_list(min(values, key=lambda one: isinstance(one, str), default=[]))
        is_pixels = isinstance(value, list) and value and isinstance(value[0], list)
        for one in value if isinstance(value, list) and not is_pixels else [value]:
            label = one.get("name", place) if isinstance(one, dict) else place
            if isinstance(one, dict):
                one = one.get("path") if one.get("bytes") is None else one["bytes"]
            if isinstance(one, bytes | list):
                yield label, one
            elif not isinstance(one, str):
                raise UserError(f"{place} has {reprlib.repr(one)} as its image: expected a file's name.")
            elif name := one.strip():
                yield name, _image_bytes(self._file(place, name.replace("\\", "/")), f"{place}: the image {name!r}")

    def _file(self, place: str, name: str) -> Path:
        table = next((file.path for file in self.source.files if place.startswith(f"{file}, ")), None)
        if table is None or Path(name).is_absolute():
            return Path(name)
        if table not in self.folders:
            self.folders[table] = image_folder(table, name)
        self._files.add(self.folders[table] / name)
        return self.folders[table] / name

    def _unnamed_images(self) -> int:
        """Return how many image files a folder that was given as the source holds, besides those of its table."""
        if not os.path.isdir(self.source.spec):  # noqa: PTH112 - as in `_image_bytes`.
            return 0
        found = {folder / name for folder in self.folders.values() for name in image_names(folder)}
        return len(found - self._files)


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
