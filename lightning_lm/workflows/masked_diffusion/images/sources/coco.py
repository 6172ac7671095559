"""COCO's caption JSON: one object, whose `annotations` give captions to its `images` by id."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_lm.data.formats.lines import read_pieces
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns


def is_coco(file: SourceFile) -> bool:
    """Tell one object with annotations from JSON Lines and from an array, by the first line."""
    if file.format != "json":
        return False
    line = ""
    for _, piece in read_pieces(file):
        line = (line + piece).lstrip()
        if ("\n" in piece and "\n" in line) or line[:1] not in ("{", ""):
            break
    line = line.partition("\n")[0]
    with suppress(ValueError, RecursionError):
        first = json.loads(line)
        return isinstance(first, dict) and {"images", "annotations"} <= {key.casefold() for key in first}
    return line.startswith("{")  # The object goes on over several lines.


def coco_rows(file: SourceFile, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a row for each image, with all its captions, and one for each annotation that asks a question."""
    images, annotations = _lists(file, columns)
    name_key = columns.image.casefold() if columns.image else "file_name"
    captions: dict[str, list[Any]] = {}
    for number, image in enumerate(images, start=1):
        _require_keys(image, ("id", name_key), f"{file}, image {number}")
        if str(image["id"]) in captions:
            raise UserError(f"{file}, image {number} has the id {image['id']!r} of an earlier one. Give it its own.")
        captions[str(image["id"])] = []
    questions = []
    for number, annotation in enumerate(annotations, start=1):
        place = f"{file}, annotation {number}"
        key = next((name for name in columns.texts if name in annotation), columns.text or "caption")
        asked = {name: annotation[name] for name in (*columns.questions, *columns.answers) if name in annotation}
        _require_keys(annotation, ("image_id",) if asked else ("image_id", key), place)
        if str(annotation["image_id"]) not in captions:
            raise UserError(
                f"{place} is for image_id {annotation['image_id']!r}, which is absent from the file's images. Add that "
                "image, or remove the annotation."
            )
        if key in annotation:
            captions[str(annotation["image_id"])].append(annotation[key])
        if asked:
            questions.append((place, str(annotation["image_id"]), asked))
    names = {str(image["id"]): image[name_key] for image in images}
    asked_about = {image for _, image, _ in questions}
    for number, (image_id, own) in enumerate(captions.items(), start=1):
        if own or image_id not in asked_about:
            yield f"{file}, image {number}", {columns.images[0]: names[image_id], columns.texts[0]: own}
    for place, image_id, asked in questions:
        yield place, {columns.images[0]: names[image_id], **asked}


def _lists(file: SourceFile, columns: Columns) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    needed = {"images", "annotations", "id", "image_id", *columns.all}

    def trimmed(record: dict[str, Any]) -> dict[str, Any]:
        return {key.casefold(): value for key, value in record.items() if key.casefold() in needed}

    try:
        whole = json.loads("".join(piece for _, piece in read_pieces(file)), object_hook=trimmed)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Fix it there.") from error
    for key in ("images", "annotations"):
        if not isinstance(whole.get(key), list) or not all(isinstance(one, dict) for one in whole[key]):
            raise UserError(
                f"{file} has no list of objects under {key!r}: expected COCO's caption file, one object a line, or an "
                "array of objects. Captions that are nested in the images, as in Karpathy's splits, are not read."
            )
    return whole["images"], whole["annotations"]


def _require_keys(record: dict[str, Any], keys: tuple[str, ...], place: str) -> None:
    for key in keys:
        if record.get(key) is None:
            raise UserError(f"{place} has no {key!r}. Add it. Of COCO's own files, name one that is called captions_*.")
