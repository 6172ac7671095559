"""`lightning-lm generate` for a model of text and images: the options become one prompt for its `fill`."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from PIL.Image import Image

import lightning_lm
from lightning_lm.data.images import IMAGE_MARK, upright
from lightning_lm.errors import UserError
from lightning_lm.files import folder_written_aside
from lightning_lm.runs.folder import write_json_lines

_TEXT_MARK = "<text>"
_MARKS = re.compile(f"({IMAGE_MARK}|{_TEXT_MARK})")


def generate_images(module: Any, options: argparse.Namespace, settings: dict[str, Any]) -> None:
    """`settings` has the sampling options and sampler settings that were given."""
    if options.length is not None or options.stride is not None:
        raise UserError(
            "--length and --stride are for a model of text. This one's captions and images have fixed sizes."
        )
    prompt = _prompt(options.prompt, options.image or [], options.mask)
    draws = any(isinstance(part, lightning_lm.ImageGap) for part in prompt)
    if draws and options.output is None:
        raise UserError("This model draws pictures. Name a new folder for them, as in: --output pictures")
    if options.output and not draws:
        raise UserError("This prompt draws nothing, and its text is printed. Leave --output out, or give a --mask.")
    # A question is never masked, so the model does not write its words either.
    if draws and len(prompt) == 2 and (unfamiliar := module.unfamiliar(_MARKS.sub("", options.prompt))):
        print(
            f"Warning: the model has seen little or nothing of {', '.join(map(repr, unfamiliar))} in captions. "
            "Use the words and the letter case that it was trained on.",
            file=sys.stderr,
        )
    samples = module.fill(prompt, options.count, seed=options.seed, **settings)
    if draws:
        return _write(samples, options.output)
    for sample in samples:
        print(*(new for asked, new in zip(prompt, sample, strict=True) if isinstance(new, str) and new != asked))
    return None


def _prompt(text: str, images: list[Path], mask: Path | None) -> list[Any]:
    """The images take the marks in order, and any further mark is a gap. With no mark, they come before the text."""
    text_gap, image_gap = lightning_lm.TextGap, lightning_lm.ImageGap
    if mask and len(images) > 1:
        raise UserError(f"--mask repaints one image, and there are {len(images)}. Give one --image.")
    given = [image_gap(images[0], mask)] if mask else list(images)
    if not _MARKS.search(text):
        # Whole images ask for the text to go on. A text that has masks, or that describes a drawing, is whole.
        goes_on = not text.strip() or (images and not mask and "[MASK]" not in text)
        text += _TEXT_MARK if goes_on else ""
        text = IMAGE_MARK * (not images) + text
    if IMAGE_MARK not in text:
        text = IMAGE_MARK * len(images) + text
    if text.count(IMAGE_MARK) < len(images):
        raise UserError(f"There are {len(images)} images for {text.count(IMAGE_MARK)} {IMAGE_MARK} in the prompt.")
    parts: list[Any] = []
    for piece in filter(str.strip, _MARKS.split(text)):
        if piece == IMAGE_MARK:
            parts.append(given.pop(0) if given else image_gap())
        else:
            parts.append(text_gap() if piece == _TEXT_MARK else piece.strip())
    return parts


def _write(samples: list[list[Any]], output: Path) -> None:
    """Write a folder that is itself a source of training data."""
    rows: list[dict[str, Any]] = []
    with folder_written_aside(output) as folder:
        for index, sample in enumerate(samples):
            images = [part for part in sample if not isinstance(part, str)]
            names = [f"{index:05d}-{number}.png" for number in range(len(images))]
            if len(images) == 1 and sum(isinstance(part, str) for part in sample) < 2:
                names = [f"{index:05d}.png"]
                rows.append({"file_name": names[0], "text": "".join(one for one in sample if isinstance(one, str))})
            else:
                text = " ".join(part if isinstance(part, str) else IMAGE_MARK for part in sample)
                rows.append({"file_names": names, "text": text})
            for name, image in zip(names, images, strict=True):
                (image if isinstance(image, Image) else upright(image, str(image)).convert("RGBA")).save(folder / name)
        write_json_lines(folder / "metadata.jsonl", rows)
    for row in rows:
        print(*(output / name for name in row.get("file_names") or [row["file_name"]]), f" {row['text']}")
