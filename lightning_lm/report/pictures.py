"""The section on what a model of text and images drew and captioned."""

from collections.abc import Sequence

from lightning_lm.report.blocks import Gallery, Section, Table
from lightning_lm.report.conditions import group_conditions
from lightning_lm.report.plots import condition_curves, line_plot
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.tables import Column, group_table
from lightning_lm.report.wording import fine_percent

_MOST_PICTURES = 30
_COLUMNS = (
    Column("count", "Held-out images"),
    Column("caption_exact_match", "Captions exactly right", fine_percent),
    Column("cider", "CIDEr-D"),
    Column("distinct_images", "Drawings that differ", fine_percent),
    Column("clip_score", "CLIP score: drawings"),
    Column("caption_clip_score", "CLIP score: captions"),
    Column("clip_score_real", "CLIP score: real pairs"),
)


def gallery(runs: Sequence[LoadedRun], name: str, caption: str) -> Gallery | None:
    """Return the gallery of one run's pictures of this name."""
    rows = runs[0].folder.table(name)[:_MOST_PICTURES] if len(runs) == 1 else []
    return Gallery([(row["png"], row["text"]) for row in rows], caption) if rows else None


def pictures_section(runs: Sequence[LoadedRun]) -> Section | None:
    conditions = group_conditions(runs)
    caption = "CIDEr-D is at most 10, and at most 2.5 for captions of one word. Compare it only on the same images."
    table = group_table(conditions, ["samples"], _COLUMNS, caption)
    if table is None or not any("samples/cider" in run.final for run in runs):
        return None
    blocks = [
        gallery(runs, "drawn", "Drawn for the captions of held-out images."),
        gallery(runs, "captioned", "Held-out images, with the model's captions."),
        Table(table.header[1:], [row[1:] for row in table.rows], caption, table.text_columns - 1),
        line_plot("cider", "CIDEr-D during training.", condition_curves(conditions, "samples/cider"), "CIDEr-D"),
    ]
    return Section("Drawings and captions", blocks)
