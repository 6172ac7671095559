"""How plots look, and how they become SVG."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from lightning_lm.report.blocks import Plot
from lightning_lm.report.wording import printable

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
INK, GREY, PALE = "#1f2328", "#767d86", "#e6e8eb"
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_DASHES = ("-", "-.", ":")
_MARKERS = "osD^vP"

_LEGEND_CHARACTERS = 100  # on a line that is as wide as a plot
_LEGEND_HANDLE_CHARACTERS = 9
_LEGEND_LINE_INCHES = 0.21

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A user's "$" is a dollar sign.
    "svg.fonttype": "none",  # Text stays editable, and scripts that matplotlib's font lacks still show.
    "svg.hashsalt": "lightning_lm",  # Ids are random otherwise.
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.color": INK,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "grid.color": PALE,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.7,
    "legend.frameon": False,
}


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def marker_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Put a legend under the axes, and make the figure taller by as much."""
    wrapped = [textwrap.fill(printable(label), _LEGEND_CHARACTERS - _LEGEND_HANDLE_CHARACTERS) for label in labels]
    columns = min(len(labels), max(1, _LEGEND_CHARACTERS // (max(map(len, wrapped)) + _LEGEND_HANDLE_CHARACTERS)))
    lines = -(-sum(label.count("\n") + 1 for label in wrapped) // columns)
    figure.set_figheight(figure.get_figheight() + lines * _LEGEND_LINE_INCHES)
    # Labels are set afterwards, because matplotlib may leave out one that begins with an underscore.
    legend = figure.legend(handles, ["label"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), wrapped, strict=True):
        text.set_text(label)


def render_svg(plot: Plot) -> str:
    """The same bytes whatever the caller's matplotlib settings are. Those are left as they were."""
    svg = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(figsize=plot.size, layout="constrained")
        plot.draw(figure)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return printable(svg.getvalue())
