"""A page's plots as files beside it: SVG, a PDF at a paper's column width, and the numbers as CSV."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_lm.errors import UserError
from lightning_lm.files import write_text, written_aside
from lightning_lm.report.blocks import Plot
from lightning_lm.report.plot_data import COLUMNS, plot_rows
from lightning_lm.report.style import PDF_CREATOR, drawn, render_pdf, svg_of
from lightning_lm.report.table_files import csv_text, starts_with_columns
from lightning_lm.runs.ownership import is_plot_of, may_write, signed

_LONGEST_NAME = 80


@dataclass(frozen=True)
class SavedPlot:
    file: str  # From the page's folder.
    data_url: str


def save_plots(plots: Sequence[Plot], page: Path) -> dict[int, SavedPlot]:
    """Write the plots, and return them by their `id`. One whose name is taken by the user's file gets the next."""
    folder = page.with_name("plots" if page.name == "report.html" else f"{page.stem}_plots")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and the page's plots need a folder of that name. Move it away.")
    is_ours = {
        "svg": is_plot_of(page),
        "pdf": lambda file: f"/Creator ({PDF_CREATOR})".encode() in file.read_bytes(),
        "csv": lambda file: starts_with_columns(file, COLUMNS),
    }
    saved = {}
    taken: set[str] = set()
    for plot in plots:
        # A name can hold a user's group name, with slashes in it, or differ from another only in case.
        stem = name = re.sub(r"[^a-z0-9_-]+", "-", plot.name.lower())[:_LONGEST_NAME] or "plot"
        copies = 1
        while name in taken or not all(may_write(folder / f"{name}.{kind}", test) for kind, test in is_ours.items()):
            copies += 1
            name = f"{stem}-{copies}"
        taken.add(name)
        with drawn(plot) as figure:
            svg, rows = signed(svg_of(figure)), plot_rows(figure)
        write_text(folder / f"{name}.svg", svg)
        write_text(folder / f"{name}.csv", csv_text(rows))
        with written_aside(folder / f"{name}.pdf") as partial:
            partial.write_bytes(render_pdf(plot))
        # As an image, each SVG keeps its ids and styles to itself.
        data_url = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
        saved[id(plot)] = SavedPlot(f"{folder.name}/{name}.svg", data_url)
    return saved
