"""This workflow's sections: the bound, the loss by time, quality against speed, and one sample's unmasking."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_lm.report import (
    Condition,
    LoadedRun,
    Paragraph,
    Passage,
    Plot,
    Section,
    Span,
    Table,
    condition_curves,
    describe_result,
    group_conditions,
    line_plot,
)
from lightning_lm.report.findings import sentence
from lightning_lm.report.style import BLUE, add_legend, line_style
from lightning_lm.workflows.masked_diffusion.bound import TIME_BINS, time_bin_name

_SNAPSHOTS = 4


def bound_section(runs: Sequence[LoadedRun]) -> Section | None:
    split = next((s for s in ("val", "test") if any(f"{s}/nelbo" in run.final for run in runs)), None)
    if split is None:
        return None
    conditions, metric = group_conditions(runs), f"{split}/bits_per_token"
    finding = describe_result(conditions, metric, "the upper bound in bits per token")
    if len(runs) == 1:
        final = runs[0].final
        error = final.get(f"{split}/nelbo_standard_error")
        margin = "" if error is None else f" (standard error {error / math.log(2):.3f})"
        claim = f"the model needs at most {final[metric]:.3f} bits per token{margin} of "
        claim += f"{'validation' if split == 'val' else 'test'} text"
        claim += " whose lengths it is told" if final.get(f"{split}/lengths_given") else ""
        claim += ", so its perplexity is at most "
        finding = sentence(conditions[0], metric, f"{claim}{final[f'{split}/perplexity']:.4g}")
    blocks = [
        Paragraph(
            "A diffusion model's NELBO, bits per token and perplexity are upper bounds, estimated with fixed noise."
        ),
        line_plot(
            "bits_per_token", "The bound during training.", condition_curves(conditions, metric), "Bits per token"
        ),
        _loss_by_time(conditions, split),
    ]
    if any(f"{split}/image_loss" in run.final for run in runs):
        return Section("The bound", blocks)
    # A run that measures extraction is about that, and the section on extraction gives the finding.
    measures_extraction = any(name.endswith("/exact_match") for run in runs for name in run.final)
    return Section("The bound", blocks, None if measures_extraction else finding, results=[metric])


def _loss_by_time(conditions: Sequence[Condition], split: str) -> Plot:
    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), {}
        times = (np.arange(TIME_BINS) + 0.5) / TIME_BINS
        for index, condition in enumerate(conditions):
            estimates = [condition.estimate(time_bin_name(split, place)) for place in range(TIME_BINS)]
            losses = [estimate.mean if estimate else math.nan for estimate in estimates]
            if any(estimates):
                lines[condition.label] = axes.plot(times, losses, marker="o", **line_style(index))[0]
        axes.set(xlabel="Time (0 is clean text, 1 is all masks)", ylabel="Nats per masked token", xlim=(0, 1))
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        if len(conditions) > 1:
            add_legend(figure, list(lines.values()), list(lines))

    return Plot("loss_by_time", "Cross-entropy of the masked tokens at the last evaluation.", draw, (8.0, 2.8))


def trade_off_section(runs: Sequence[LoadedRun]) -> Section | None:
    tables = {run.name: rows for run in runs if (rows := run.folder.table("trade_off"))}
    if not tables:
        return None

    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), []
        for index, rows in enumerate(tables.values()):
            points = [(row["tokens_per_call"], row["loss"]) for row in rows]
            lines += axes.plot(*zip(*points, strict=True), marker="o", **line_style(index))
        axes.set(xlabel="Tokens for each network call", ylabel="Nats per held-out token")
        if len(tables) > 1:
            add_legend(figure, lines, list(tables))

    def cells(row: Mapping[str, Any]) -> list[str]:
        threshold = "One token a call" if row["threshold"] is None else f"{row['threshold']:g}"
        return [threshold, f"{row['tokens_per_call']:.2f}", f"{row['loss']:.3f}"]

    first = next(iter(tables.values()))
    caption = (
        f"The exact loss of {first[0]['tokens']:,.0f} held-out tokens, when each call reveals the surest position and "
        "every other whose likeliest token reaches a threshold. Lower is better."
    )
    table = Table(["Threshold", "Tokens for each call", "Loss"], list(map(cells, first))) if len(tables) == 1 else None
    return Section("Quality against speed", [Plot("trade_off", caption, draw, (8.0, 2.8)), table])


def unmasking_section(runs: Sequence[LoadedRun]) -> Section | None:
    tokens = runs[0].folder.table("unmasking") if len(runs) == 1 else []
    if not tokens:
        return None
    revealed = np.array([token["revealed_in_pass"] for token in tokens])
    passes = int(revealed.max())

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.bar(range(len(tokens)), passes + 1 - revealed, 1.0, bottom=revealed, color=BLUE)
        axes.set(xlabel="Position", ylabel="Network calls", xlim=(-0.5, len(tokens) - 0.5), ylim=(passes + 1, 0))

    def snapshot(after: int) -> Passage:
        spans = [Span(t["text"]) if t["revealed_in_pass"] <= after else Span("░", "muted") for t in tokens]
        return Passage(f"After call {after} of {passes}", {"Text": spans})

    moments = sorted({math.ceil(passes * part / _SNAPSHOTS) for part in range(1, _SNAPSHOTS + 1)})
    plot = Plot("unmasking", "A position is blue from the call that revealed it.", draw, (8.0, 2.6))
    return Section("One sample's unmasking", [plot, *map(snapshot, moments)])
