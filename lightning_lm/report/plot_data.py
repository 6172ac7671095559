"""The numbers that a figure shows, read back from it, so that every plot has them, a user's too."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection, PathCollection, PolyCollection, QuadMesh
from matplotlib.colors import to_hex
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

COLUMNS = ("panel", "series", "kind", "x", "y", "low", "high", "value")

Row = dict[str, Any]


def plot_rows(figure: Figure) -> list[list[Any]]:
    """Return the header, and a row for each point, interval, bar and cell."""
    named = {}  # The legend's labels by colour, which is what a band or another panel's line shares with its entry.
    for legend in figure.legends:
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True):
            named[_look(handle)] = " ".join(text.get_text().split())
    rows = [list(COLUMNS)]
    for axes in (axes for axes in figure.axes if axes.get_label() != "<colorbar>"):
        panel = axes.get_title("left") or axes.get_title() or f"{axes.get_ylabel()} against {axes.get_xlabel()}"
        x_names, y_names = _tick_names(axes.xaxis), _tick_names(axes.yaxis)
        for artist, row in _marks(axes):
            row |= {"panel": panel, "series": _series(artist, named)}
            row["x"], row["y"] = x_names.get(row.get("x"), row.get("x")), y_names.get(row.get("y"), row.get("y"))
            rows.append([_plain(row.get(name)) for name in COLUMNS])
    return rows


def _marks(axes: Axes) -> Iterator[tuple[Any, Row]]:
    bars: list[Any] = [own for own in axes.containers if isinstance(own, ErrorbarContainer)]
    caps = {cap for own in bars for cap in own.lines[1]}
    line_of = {interval: own.lines[0] for own in bars for interval in own.lines[2]}
    for line in (line for line in axes.lines if line not in caps):
        points = np.asarray(line.get_xydata())
        if line.get_transform() == axes.transData:
            yield from ((line, {"kind": "point", "x": x, "y": y}) for x, y in points)
        elif line.get_transform() == axes.get_yaxis_transform("grid"):
            yield line, {"kind": "level", "y": points[0, 1]}
        elif line.get_transform() == axes.get_xaxis_transform("grid"):
            yield line, {"kind": "level", "x": points[0, 0]}
    for collection in axes.collections:
        yield from ((line_of.get(collection) or collection, row) for row in _collection_rows(collection))
    for container in (own for own in axes.containers if isinstance(own, BarContainer)):
        for bar in container:
            (left, bottom), (right, top) = bar.get_bbox().get_points()
            if container.orientation == "horizontal":
                yield bar, {"kind": "bar", "y": (bottom + top) / 2, "low": left, "high": right}
            else:
                yield bar, {"kind": "bar", "x": (left + right) / 2, "low": bottom, "high": top}
    for image in axes.images:
        yield from ((image, row) for row in _cells(image.get_array()))


def _collection_rows(collection: Any) -> Iterator[Row]:
    if isinstance(collection, QuadMesh):
        yield from _cells(collection.get_array())
    elif isinstance(collection, PathCollection):
        yield from ({"kind": "point", "x": x, "y": y} for x, y in np.asarray(collection.get_offsets()))
    elif isinstance(collection, LineCollection):
        for (x, y), (other_x, other_y) in (ends for ends in collection.get_segments() if len(ends) == 2):
            if x == other_x:
                yield {"kind": "interval", "x": x, "low": y, "high": other_y}
            else:
                yield {"kind": "interval", "y": y, "low": x, "high": other_x}
    elif isinstance(collection, PolyCollection):
        heights: dict[float, list[float]] = {}
        for x, y in (vertex for path in collection.get_paths() for vertex in np.asarray(path.vertices)):
            heights.setdefault(x, []).append(y)
        yield from ({"kind": "interval", "x": x, "low": min(own), "high": max(own)} for x, own in heights.items())


def _cells(values: Any) -> Iterator[Row]:
    filled: np.ndarray = np.ma.filled(np.ma.asarray(values, float), np.nan)
    for place in np.ndindex(filled.shape):
        yield {"kind": "cell", "x": place[1], "y": place[0], "value": filled[place]}


def _look(artist: Any) -> tuple[str, str | None]:
    """Return an artist's colour, and for a line its dashes and marker."""
    if hasattr(artist, "get_marker"):
        return to_hex(artist.get_color()), f"{artist.get_linestyle()} {artist.get_marker()}"
    colours: Any = np.reshape(artist.get_facecolor(), (-1, 4)) if hasattr(artist, "get_facecolor") else ()
    if isinstance(artist, LineCollection):
        colours = artist.get_colors()
    return (to_hex(colours[0]) if len(colours) else ""), None


def _series(artist: Any, named: dict[tuple[str, str | None], str]) -> str:
    look = _look(artist)
    of_colour = [label for (colour, _), label in named.items() if colour == look[0]]
    own = "" if artist.get_label().startswith("_") else artist.get_label()
    return own or named.get(look) or (of_colour[0] if len(of_colour) == 1 else "")


def _tick_names(axis: Axis) -> dict[Any, str]:
    """Return the names of an axis whose places stand for categories."""
    places = list(axis.get_majorticklocs())
    is_named = axis.units is not None or isinstance(axis.get_major_locator(), FixedLocator)
    if not is_named or places != list(range(len(places))):
        return {}
    return dict(zip(places, axis.get_major_formatter().format_ticks(places), strict=True))


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and np.isnan(value) else value
