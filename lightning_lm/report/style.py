"""How plots look, and how they become SVG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FixedLocator, MaxNLocator

from lightning_lm.report.blocks import Plot
from lightning_lm.report.wording import printable

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
INK, GREY, PALE = "#1f2328", "#767d86", "#e6e8eb"
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_DASHES = ("-", "-.", ":")
_MARKERS = "osD^vP"

PDF_CREATOR = "lightning_lm"
_COLUMN_INCHES = 3.25  # ICML's, and within 7% of ACL's and CVPR's.
_PANEL_INCHES = 1.75  # The height of each panel in a column.

_POINTS_A_CHARACTER = 0.64  # Of the font's size.
_LEGEND_HANDLE_CHARACTERS = 9
_LEGEND_LINE_HEIGHT = 1.68  # Of the font's size.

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
_PAPER_STYLE: dict[str, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Conferences refuse Type 3 fonts.
}


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def marker_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Put a legend under the axes, and make the figure taller by as much."""
    points = matplotlib.rcParams["font.size"]
    room = round(72 * figure.get_figwidth() / (_POINTS_A_CHARACTER * points))
    wrapped = [textwrap.fill(printable(label), room - _LEGEND_HANDLE_CHARACTERS) for label in labels]
    columns = min(len(labels), max(1, room // (max(map(len, wrapped)) + _LEGEND_HANDLE_CHARACTERS)))
    lines = -(-sum(label.count("\n") + 1 for label in wrapped) // columns)
    figure.set_figheight(figure.get_figheight() + lines * _LEGEND_LINE_HEIGHT * points / 72)
    # Labels are set afterwards, because matplotlib may leave out one that begins with an underscore.
    legend = figure.legend(handles, ["label"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), wrapped, strict=True):
        text.set_text(label)


@contextmanager
def drawn(plot: Plot, size: tuple[float, float] | None = None, style: dict[str, Any] | None = None) -> Iterator[Figure]:
    """Yield the plot's figure, which is the same whatever the caller's matplotlib settings are."""
    with matplotlib.style.context(["default", _STYLE, style or {}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(figsize=size or plot.size, layout="constrained")
        plot.draw(figure)
        yield figure


def svg_of(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return printable(svg.getvalue())


def render_svg(plot: Plot) -> str:
    with drawn(plot) as figure:
        return svg_of(figure)


def render_pdf(plot: Plot) -> bytes:
    """Return the plot at the width of a paper's column, with its panels one above another."""
    pdf = io.BytesIO()
    with drawn(plot, (_COLUMN_INCHES, _PANEL_INCHES + 0.35), _PAPER_STYLE) as figure:
        places = {axes.get_subplotspec() for axes in figure.axes}
        has_colour_bar = any(axes.get_label() == "<colorbar>" for axes in figure.axes)
        if len(places - {None}) == len(figure.axes) > 1 and not has_colour_bar:  # Twin axes share a place.
            _stack_panels(figure)
        for axes in figure.axes:
            _fit_texts(axes)
        figure.savefig(pdf, format="pdf", metadata={"Creator": PDF_CREATOR, "CreationDate": None})
    return pdf.getvalue()


def _stack_panels(figure: Figure) -> None:
    """Put the panels in one column, each with the axis labels that it shared with its row and its column."""
    places: list[Any] = [axes.get_subplotspec() for axes in figure.axes]
    x_labels = {
        place.colspan: axes.get_xlabel() for axes, place in zip(figure.axes, places, strict=True) if axes.get_xlabel()
    }
    y_labels = {
        place.rowspan: axes.get_ylabel() for axes, place in zip(figure.axes, places, strict=True) if axes.get_ylabel()
    }
    column = figure.add_gridspec(len(places), 1)
    for index, (axes, place) in enumerate(zip(figure.axes, places, strict=True)):
        axes.set_subplotspec(column[index])
        axes.tick_params(labelbottom=True, labelleft=True)
        axes.set_xlabel(axes.get_xlabel() or x_labels.get(place.colspan, ""))
        axes.set_ylabel(axes.get_ylabel() or y_labels.get(place.rowspan, ""))
    figure.set_figheight(figure.get_figheight() + (len(places) - 1) * _PANEL_INCHES)


def _fit_texts(axes: Axes) -> None:
    """Wrap the labels of a narrow panel, and thin or turn its ticks."""
    axes.set_title(textwrap.fill(axes.get_title("left"), 48))
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), 48))
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 30))
    if isinstance(axes.xaxis.get_major_locator(), MaxNLocator):
        axes.locator_params("x", nbins=5)
    elif isinstance(axes.xaxis.get_major_locator(), FixedLocator):
        labels = axes.get_xticklabels()
        if len(labels) * max((len(label.get_text()) + 1 for label in labels), default=0) > 48:
            axes.tick_params("x", labelrotation=90)
