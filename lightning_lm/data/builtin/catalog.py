"""Data that every machine has, so that a first run needs no download."""

import re
from collections.abc import Callable
from typing import Any

from lightning_lm.data.builtin.docstrings import python_docstrings
from lightning_lm.data.builtin.facts import facts
from lightning_lm.data.builtin.shapes import shapes, unseen_shapes

_TABLE_BORDER = re.compile(r"\s*\+[-=]+\+")
_UNDERLINE = re.compile(r"\s*([-=*~^+\"#])\1{2,}\s*")


def python_docs() -> list[str]:
    """The distinct paragraphs of the language reference behind Python's `help()`, each on one line."""
    from pydoc_data.topics import topics

    paragraphs = (
        " ".join(word for line in block.splitlines() if not _UNDERLINE.fullmatch(line) for word in line.split())
        for name in sorted(topics)
        for block in re.split(r"\n\s*\n", topics[name])
        # Unwrapping a table would interleave its cells.
        if not _TABLE_BORDER.match(block)
    )
    # Topics overlap, and a repeated paragraph could be both trained on and held out.
    return list(dict.fromkeys(filter(None, paragraphs)))


def digits() -> list[dict[str, Any]]:
    """scikit-learn's copy of Alpaydin and Kaynak's handwritten digits: 8 × 8 pixels, white on black."""
    from sklearn.datasets import load_digits

    found, names = load_digits(), ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    images = (found.images * (255 / 16)).round().astype(int).tolist()
    return [{"image": image, "text": names[digit]} for image, digit in zip(images, found.target, strict=True)]


# The name after `builtin:`, and the function that gives its documents.
BUILTINS: dict[str, Callable[[], list[str]]] = {"python-docs": python_docs}
# The same for those that have rows with columns.
TABLES: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "python-docstrings": python_docstrings,
    "digits": digits,
    "facts": facts,
    "shapes": shapes,
    "shapes-unseen": unseen_shapes,
}
