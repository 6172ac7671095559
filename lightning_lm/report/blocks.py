"""What a page is made of. Every string here is plain text: the page escapes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib.figure import Figure

from lightning_lm.report.runs import LoadedRun


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of plain text."""

    text: str


@dataclass(frozen=True)
class Plot:
    """A plot, whose `draw` fills an empty figure of `size` inches. It is also saved as SVG, PDF and CSV."""

    name: str
    caption: str
    draw: Callable[[Figure], None]
    size: tuple[float, float] = (8.0, 3.4)


@dataclass(frozen=True)
class Table:
    """A table, whose first `text_columns` columns are set as text, and the others as numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    text_columns: int = 1


@dataclass(frozen=True)
class Span:
    """A stretch of text. Whitespace is made visible in `expected` and `wrong` ones, which may hold nothing else."""

    text: str
    mark: Literal["plain", "muted", "matched", "expected", "wrong", "leaked", "apart"] = "plain"
    heat: float | None = None  # From 0 to 1: how strongly it is coloured.


@dataclass(frozen=True)
class Passage:
    """Texts side by side, each under its name."""

    heading: str
    columns: Mapping[str, Sequence[Span]]


@dataclass(frozen=True)
class Gallery:
    """Each picture is a PNG file in base 64, with the text under it."""

    pictures: Sequence[tuple[str, str]]
    caption: str


Block = Paragraph | Plot | Table | Passage | Gallery


@dataclass(frozen=True)
class Section:
    """A part of a page. The first section that has a `finding`, which is one sentence, gives the page its own.

    `results` names the section's main metrics, which a table of runs shows and a sweep plots against its settings.
    """

    title: str
    blocks: Sequence[Block | None] = ()  # None, which plot helpers return for want of data, is skipped.
    finding: str | None = None
    collapsed: bool = False
    results: Sequence[str] = ()


SectionBuilder = Callable[[Sequence[LoadedRun]], Section | None]
