"""The section on unprompted samples: their scores beside real text's, the sampler's settings, and the texts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_lm.report.blocks import Block, Paragraph, Passage, Plot, Section, Span, Table
from lightning_lm.report.conditions import Condition, group_conditions, setting_text
from lightning_lm.report.plots import Curve, condition_curves, line_plot
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.tables import Column
from lightning_lm.report.wording import ABSENT, counted, number, percent

_SHOWN_SAMPLES = 8
_SETTING = "settings/"
_PLOTTED = (Column("generative_perplexity", "Generative perplexity"), Column("entropy", "Entropy (nats)"))
_COLUMNS = (
    *_PLOTTED,
    Column("mauve", "MAUVE"),
    Column("length", "Mean tokens"),
    Column("empty", "Empty", percent),
    Column("count", "Texts"),
)


def samples_section(runs: Sequence[LoadedRun]) -> Section | None:
    if not any("samples/entropy" in run.final for run in runs):
        return None
    conditions = group_conditions(runs)
    tables = {run.name: rows for run in runs if (rows := run.folder.table("samples"))}
    blocks: list[Block | None] = [_scores(conditions), *_plots(conditions), _settings(tables)]
    if len(runs) == 1 and tables:
        blocks += _texts(tables[runs[0].name], runs[0].only_measures)
    return Section("Samples", blocks)


def _scores(conditions: Sequence[Condition]) -> Table:
    columns = [column for column in _COLUMNS if any(one.values(f"samples/{column.key}") for one in conditions)]
    names = ["Text", "Condition"] if len(conditions) > 1 else ["Text"]
    rows = [
        [source, condition.label][: len(names)]
        + [condition.text(f"samples/{key}{suffix}", form) for key, _, form in columns]
        for condition in conditions
        if condition.values("samples/entropy")
        for source, suffix in (("Samples", ""), ("Real text", "_real"))
    ]
    caption = (
        "Each text counts up to its first end token. Good samples score near real text, and not below it: repetition "
        "lowers both a judge's perplexity and the entropy. Entropy grows with length. Compare scores only at the same "
        "judge, length and number of texts."
    )
    return Table([*names, *(column.heading for column in columns)], rows, caption, text_columns=len(names))


def _plots(conditions: Sequence[Condition]) -> Iterator[Plot | None]:
    for key, heading, _ in _PLOTTED:
        if len(conditions) == 1:
            real = Curve.of(conditions[0], f"samples/{key}_real", "real text", baseline=True)
            curves = [Curve.of(conditions[0], f"samples/{key}", "samples"), real]
        else:
            curves = condition_curves(conditions, f"samples/{key}")
        yield line_plot(f"samples_{key}", f"{heading} during training.", curves, heading, log_y=key != "entropy")


def _settings(tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table | None:
    firsts = [rows[0] for rows in tables.values()]
    rows = [
        [key.removeprefix(_SETTING), *(setting_text(first.get(key, ABSENT)) for first in firsts)]
        for key in dict.fromkeys(key for first in firsts for key in first if key.startswith(_SETTING))
    ]
    return Table(["Sampling and scoring", *tables], rows, text_columns=1 + len(tables)) if rows else None


def _texts(rows: Sequence[Mapping[str, Any]], only_measures: bool) -> Iterator[Block]:
    shown = rows[:_SHOWN_SAMPLES]
    when = "" if only_measures else f" at step {rows[0]['step']:,}"
    yield Paragraph(
        f"The first {len(shown)} of {counted(len(rows), 'sample')}{when}, as drawn. All are in tables/samples.jsonl."
    )
    for place, row in enumerate(shown, start=1):
        scores = [counted(row["tokens"], "token"), f"entropy {number(row['entropy'])}"]
        if row.get("generative_perplexity") is not None:
            scores.append(f"generative perplexity {number(row['generative_perplexity'])}")
        text = Span(row["text"]) if row["text"] else Span("(empty)", "muted")
        yield Passage(f"Sample {place}", {", ".join(scores): [text]})
