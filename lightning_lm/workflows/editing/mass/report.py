"""The scores of `edit` in the terminal and on the page: one run's before and after, or several methods' together."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from lightning_lm.report import LoadedRun, Paragraph, Plot, Section, Table
from lightning_lm.report.style import GREY, add_legend, line_style, marker_style
from lightning_lm.report.wording import ABSENT, counted, fine_percent

Row = Mapping[str, Any]

_TITLES = {
    "efficacy": "Efficacy",
    "paraphrase": "Paraphrase",
    "neighbourhood": "Neighbourhood",
    "score": "Overall score",
    "generation_success": "Free generation",
    "text_loss": "Loss on ordinary text",
}
_CURVES = ("efficacy", "paraphrase", "neighbourhood", "edit_success", "text_loss")
_CURVE_TITLES = {**_TITLES, "edit_success": "Target is the likeliest"}
_MOST_FAILURES = 20


def score_table(rows: Sequence[Row], metrics: Mapping[str, float], corpus: str) -> Table:
    """Return the rows of `tables/scores.jsonl` for reading."""
    cells = [
        [
            f"{row['task']}/{row['metric']}",
            f"{row['questions']:,}",
            _text(row["metric"], row["before"]),
            _text(row["metric"], row["value"], *([] if row["metric"] == "text_loss" else [row["low"], row["high"]])),
            _change(row),
        ]
        for row in rows
    ]
    if "edit/score" in metrics:
        overall = [_text("score", metrics[f"edit/score{suffix}"]) for suffix in ("_before", "")]
        cells.insert(3, ["edit/score", ABSENT, *overall, ABSENT])
    caption = (
        f"The loss is on {corpus}, in nats for each token. In brackets are 95% intervals over the edits that have the "
        "score, or over passages. A share's change is in points."
    )
    return Table(["Score", "Count", "Before", "After", "Change"], cells, caption)


def edits_section(runs: Sequence[LoadedRun]) -> Section | None:
    runs = [run for run in runs if run.stage == "edit"]
    if not runs:
        return None
    if len(runs) > 1:
        name = "score" if all("edit/score" in run.final for run in runs) else "generation_success"
        values = ", ".join(f"{_text(name, run.final[f'edit/{name}'])} for {run.name}" for run in runs)
        finding = f"After the edits, edit/{name} is {values}."
        return Section("Edits", [_comparison(runs), _curves(runs)], finding)
    [run] = runs
    blocks = [
        score_table(run.folder.table("scores"), run.final, run.settings["corpus"]),
        _curves(runs),
        *_failures(run),
    ]
    return Section("Edits", blocks, f"With {run.settings['method']}, {_claim(run)}")


def tracing_section(runs: Sequence[LoadedRun]) -> Section | None:
    rows = runs[0].folder.table("causal_trace") if len(runs) == 1 else []
    if not rows:
        return None
    effects = np.array([row["effects"] for row in rows])

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        layers, places = np.arange(effects.shape[1]), np.arange(len(rows))
        mesh = axes.pcolormesh(layers, places, effects, cmap="Greens", vmin=0, vmax=max(effects.max(), 1e-9))
        axes.set_yticks(places, [row["token"] for row in rows])
        axes.invert_yaxis()
        axes.set_xlabel("Layer whose MLP output is restored")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        figure.colorbar(mesh, label="Probability regained")

    caption = (
        f"The probability that the true answer regains when its subject is hidden by noise, and MLP outputs at one "
        f"token are restored. It is the mean over {counted(rows[0]['facts'], 'fact')} that the model knows. The edits "
        f"went into {', '.join(runs[0].record['edited_layers'])}."
    )
    return Section("Causal tracing", [Plot("causal_trace", caption, draw, (8.0, 2.4))])


def _text(metric: str, value: float | None, low: float | None = None, high: float | None = None) -> str:
    if value is None or not math.isfinite(value):
        return "not finite" if metric == "text_loss" else ABSENT
    text = f"{value:.3f}" if metric == "text_loss" else fine_percent(value)
    return text if low is None else f"{text} ({_text(metric, low)} to {_text(metric, high)})"


def _change(row: Row) -> str:
    def signed(value: float) -> str:
        return f"{value:+.3f}" if row["metric"] == "text_loss" else f"{100 * value:+.1f}"

    if row["change"] is None or not math.isfinite(row["change"]):
        return ABSENT
    ends = "" if row["change_low"] is None else f" ({signed(row['change_low'])} to {signed(row['change_high'])})"
    return signed(row["change"]) + ends


def _claim(run: LoadedRun) -> str:
    def moved(name: str) -> str:
        before, after = (_text(name, run.final.get(f"edit/{name}{suffix}")) for suffix in ("_before", ""))
        return f"{_TITLES[name].lower()} from {before} to {after}"

    moves = [moved(name) for name in _TITLES if name != "score" and f"edit/{name}_before" in run.final]
    return f"{counted(run.final['edit/edits'], 'edit')} moved {', '.join(moves[:-1])}, and {moves[-1]}."


def _comparison(runs: Sequence[LoadedRun]) -> Table:
    def cell(run: LoadedRun, name: str) -> str:
        before, after = (run.final.get(f"edit/{name}{suffix}") for suffix in ("_before", ""))
        return ABSENT if before is None else f"{_text(name, before)} → {_text(name, after)}"

    rows = [
        [run.name, run.settings["method"], f"{run.final['edit/edits']:,.0f}", *(cell(run, name) for name in _TITLES)]
        for run in runs
    ]
    caption = "Each score before and after the edits. Runs are comparable only on the same model, edits and corpus."
    return Table(["Run", "Method", "Edits", *_TITLES.values()], rows, caption, text_columns=2)


def _series(runs: Sequence[LoadedRun]) -> dict[str, Sequence[Row]]:
    """Return each line's points. Runs that differ only in their edits are one line, unless two points would meet."""
    alike = defaultdict(list)
    for run in runs:
        alike[repr({name: value for name, value in run.settings.items() if name != "edits"})].append(run)
    methods = [own[0].settings["method"] for own in alike.values()]
    series: dict[str, Sequence[Row]] = {}
    for method, own in zip(methods, alike.values(), strict=True):
        points = sorted((row for run in own for row in run.folder.table("curve")), key=lambda row: row["edits"])
        if len({row["edits"] for row in points}) < len(points):
            series |= {run.name: run.folder.table("curve") for run in own}
        else:
            series[method if methods.count(method) == 1 else own[0].name] = points
    return series


def _curves(runs: Sequence[LoadedRun]) -> Plot | None:
    series = _series(runs)
    points = [row for own in series.values() for row in own]
    if len(points) < 2:
        return None
    names = [name for name in _CURVES if any(name in row for row in points)]
    largest = max(runs, key=lambda run: run.final["edit/edits"])
    has_one_start = np.ptp([run.final["edit/text_loss_before"] for run in runs]) < 1e-4  # One model and one text.
    counts = [row["edits"] for row in points]

    def draw(figure: Figure) -> None:
        handles = {}
        for at, name in enumerate(names):
            axes = figure.add_subplot(math.ceil(len(names) / 3), 3, at + 1)
            for index, (label, own) in enumerate(series.items()):
                values = [math.nan if row.get(name) is None else row[name] for row in own]
                style = {"markersize": 4, "fillstyle": "none", **line_style(index), **marker_style(index)}
                [handles[label]] = axes.plot([row["edits"] for row in own], values, **style)
            if has_one_start and (before := largest.final.get(f"edit/{name}_before")) is not None:
                handles["before the edits"] = axes.axhline(before, color=GREY, linestyle=":")
            axes.set(title=_CURVE_TITLES[name], xlabel="Edits in the model")
            if max(counts) > 20 * min(counts):
                axes.set_xscale("log")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
            if name != "text_loss":
                axes.set_ylim(-0.04, 1.04)
                axes.yaxis.set_major_formatter(PercentFormatter(1))
        add_legend(figure, list(handles.values()), list(handles))

    caption = "Scores of the edits that each run has made so far: before its last batch, of a sample of up to 100."
    return Plot("edit_curve", caption, draw, (8.0, 0.3 + 2.2 * math.ceil(len(names) / 3)))


def _failures(run: LoadedRun) -> list[Paragraph | Table]:
    if not (failed := run.folder.table("failed")):
        return []
    rows = [[row["prompt"], row["target"], row["continuation"]] for row in failed[:_MOST_FAILURES]]
    return [
        Paragraph(f"{counted(len(failed), 'edit')} did not take: greedy decoding does not give the target."),
        Table(["Prompt", "Target", "The model writes"], rows, "All are in tables/failed.jsonl.", text_columns=3),
    ]
