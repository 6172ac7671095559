"""`lightning-lm generate` for a model of text and images."""

import argparse
import sys
from typing import Any

from lightning_lm.errors import UserError, require_at_least
from lightning_lm.files import folder_written_aside
from lightning_lm.runs.folder import write_json_lines


def generate_images(module: Any, options: argparse.Namespace, settings: dict[str, Any]) -> None:
    """`settings` has the sampling options and sampler settings that were given."""
    require_at_least(1, count=options.count)
    if options.length is not None or options.stride is not None:
        raise UserError(
            "--length and --stride are for a model of text. This one's captions and images have fixed sizes."
        )
    if options.image and not options.mask:
        if options.prompt or options.output:
            raise UserError(
                "--image alone prints a caption. To draw into it, give --mask too; or leave --prompt and --output out."
            )
        print(*module.caption([options.image] * options.count, seed=options.seed, **settings), sep="\n")
        return
    if options.output is None:
        raise UserError("This model draws pictures. Name a new folder for them, as in: --output pictures")
    if unfamiliar := module.unfamiliar(options.prompt):
        print(
            f"Warning: the model has seen little or nothing of {', '.join(map(repr, unfamiliar))} in captions. "
            "Use the words and the letter case that it was trained on.",
            file=sys.stderr,
        )
    if options.image:
        pictures = module.inpaint(
            options.image, options.mask, options.prompt, options.count, seed=options.seed, **settings
        )
    else:
        pictures = module.draw(options.prompt, options.count, seed=options.seed, **settings)
    rows = [{"file_name": f"{index:05d}.png", "text": picture.caption} for index, picture in enumerate(pictures)]
    with folder_written_aside(options.output) as folder:
        for row, picture in zip(rows, pictures, strict=True):
            picture.image.save(folder / row["file_name"])
        write_json_lines(folder / "metadata.jsonl", rows)
    print(*(f"{options.output / row['file_name']}  {row['text']}" for row in rows), sep="\n")
