"""This workflow's part of the report: success against locality for each method, many edits, and examples."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_lm.report import (
    Condition,
    Curve,
    LoadedRun,
    Plot,
    Section,
    Table,
    describe_result,
    group_conditions,
    line_plot,
)
from lightning_lm.report.findings import sentence
from lightning_lm.report.style import add_legend, line_style, marker_style
from lightning_lm.report.wording import ABSENT, fine_percent, number, percent, visible_whitespace

_METHODS = {"": "editor", "_finetune": "fine-tuning", "_finetune_kl": "fine-tuning with KL", "_no_edit": "no edit"}
_SHARES = {"edit_success": "Success on the prompt", "rephrase_success": "On rephrasings", "locality": "Locality"}
_LOSSES = {"locality_kl": "Locality KL", "drawdown": "Drawdown (nats)"}
_EXAMPLES = 6


def example_row(result: Mapping[str, Any], decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """An edit's row of the run's table. `said` is the likeliest first token of each prompt, before and after."""
    record, before, after = result["record"], result["no_edit"], result["editor"]
    prompts = {"edit": record.prompt, "rephrasings": "".join(record.rephrasings[:1])}
    prompts["neighbours"] = record.neighbours[0][0] if record.neighbours else ""
    row = {"prompt": record.prompt, "target": record.target, **{name: after[name] for name in _SHARES}}
    said = [
        [name, prompts[name], decode([before["top"][name]]), decode([token])] for name, token in after["top"].items()
    ]
    return {
        **row,
        "probability_before": round(before["target_probability"], 6),
        "probability": round(after["target_probability"], 6),
        "said": said,
    }


def editing_section(runs: Sequence[LoadedRun]) -> Section | None:
    splits = [split for split in ("test", "val") if any(f"{split}/edit_success" in run.final for run in runs)]
    if not splits:
        return None
    conditions, split = group_conditions(runs), splits[0]
    finding = describe_result(conditions, f"{split}/edit_success", "the editor's success", fine_percent)
    progress = None
    if len(runs) == 1:
        finding = sentence(conditions[0], f"{split}/edit_success", _claim(runs[0], split))
        curves = [Curve.of(conditions[0], f"val/{name}", title.lower()) for name, title in _SHARES.items()]
        progress = line_plot("editing", "The editor during training.", curves, "Share of validation edits", shares=True)
    tables = [_table(conditions, one) for one in splits]
    return Section("Against the baselines", [_trade_off(conditions, split), *tables, progress], finding)


def many_edits_section(runs: Sequence[LoadedRun]) -> Section | None:
    final = runs[0].final if len(runs) == 1 else {}
    found = [match for name in final if (match := re.fullmatch(r"(test|val)_at_once_(\d+)/edits", name))]
    if not found:
        return None
    split = min(match[1] for match in found)
    sizes = [1, *sorted(int(match[2]) for match in found if match[1] == split)]

    def draw(figure: Figure) -> None:
        panels, lines = figure.subplots(2, 2, sharex=True, sharey=True), []
        for row, metric in zip(panels, ("edit_success", "locality"), strict=True):
            for axes, manner in zip(row, ("at_once", "in_sequence"), strict=True):
                groups = [split, *(f"{split}_{manner}_{size}" for size in sizes[1:])]
                values = [[final.get(f"{group}/{metric}{suffix}", math.nan) for group in groups] for suffix in _METHODS]
                lines = [axes.plot(sizes, own, marker="o", **line_style(at))[0] for at, own in enumerate(values)]
                axes.set(xscale="log", ylim=(-0.04, 1.04))
                axes.set_xticks(sizes, map(str, sizes))
                axes.set_xticks([], minor=True)
            row[0].set_ylabel(_SHARES[metric])
            row[0].yaxis.set_major_formatter(PercentFormatter(1))
        for axes, label in zip(panels[1], ("Edits, at once", "Edits, one after another"), strict=True):
            axes.set_xlabel(label)
        add_legend(figure, lines, list(_METHODS.values()))

    edits = final[f"{split}_at_once_{sizes[-1]}/edits"]
    caption = (
        f"Every edit of a group is scored once the whole group is made. Groups are taken from {edits:,.0f} edits, "
        f"and single edits are all {final[f'{split}/edits']:,.0f}."
    )
    return Section("Many edits", [Plot("many_edits", caption, draw, (8.0, 4.2))])


def examples_section(runs: Sequence[LoadedRun]) -> Section | None:
    rows = (runs[0].folder.table("test_edits") or runs[0].folder.table("val_edits")) if len(runs) == 1 else []
    kinds = {"rephrasings": "  rephrased", "neighbours": "  must not change"}
    cells = [
        [
            kinds.get(kind, f"Edit to {row['target']}"),
            prompt,
            *(visible_whitespace(token.strip(" ") or token) for token in said),
        ]
        for row in rows[:_EXAMPLES]
        for kind, prompt, *said in row["said"]
    ]
    caption = "The first edits of a seeded sample, with the likeliest next token of each prompt."
    return Section("Examples", [Table(["", "Prompt", "Before", "After"], cells, caption, 4)]) if cells else None


SECTIONS = (editing_section, many_edits_section, examples_section)


def _claim(run: LoadedRun, split: str) -> str:
    def shares(suffix: str) -> list[str]:
        return [percent(run.final[key]) for name in _SHARES if (key := f"{split}/{name}{suffix}") in run.final]

    ours, seen = shares(""), split == "val" and run.settings.get("data.overfit_rows")
    edits = f"{run.final[f'{split}/edits']:,.0f} {'training' if seen else 'unseen'} edits"
    claim = f"the editor makes {ours[0]} of {edits} hold"
    claim += f", and {ours[1]} of their rephrasings," if len(ours) > 2 else ""
    claim += f" and leaves {ours[-1]} of the locality prompts unchanged"
    return f"{claim}; for fine-tuning, these shares are {', '.join(shares('_finetune'))}"


def _rows(conditions: Sequence[Condition]) -> list[tuple[str, Condition, str]]:
    """Each method's label, condition and suffix."""
    named = len(conditions) > 1
    return [
        (f"{one.label}: {name}" if named else name, one, suffix)
        for one in conditions
        for suffix, name in _METHODS.items()
    ]


def _table(conditions: Sequence[Condition], split: str) -> Table:
    rows = [
        [
            label,
            *(
                one.text(f"{split}/{name}{suffix}", fine_percent if name in _SHARES else number)
                for name in _SHARES | _LOSSES
            ),
        ]
        for label, one, suffix in _rows(conditions)
    ]
    edits = min(value for one in conditions for value in one.values(f"{split}/edits"))
    caption = f"{split}: {edits:,.0f} edits, so a share's 95% interval is within ± {98 / edits**0.5:.1f} points."
    return Table(["Method", *_SHARES.values(), *_LOSSES.values()], [row for row in rows if row[1] != ABSENT], caption)


def _trade_off(conditions: Sequence[Condition], split: str) -> Plot:
    metrics = [
        name
        for name in ("edit_success", "rephrase_success")
        if any(one.values(f"{split}/{name}") for one in conditions)
    ]

    def draw(figure: Figure) -> None:
        handles = {}
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            for index, (label, one, suffix) in enumerate(_rows(conditions)):
                x, y = (one.estimate(f"{split}/{name}{suffix}") for name in ("locality", metric))
                if x and y:
                    style = {"linestyle": "none", "markersize": 8, **marker_style(index)}
                    handles[label] = axes.errorbar(x.mean, y.mean, y.margin, x.margin, **style)[0]
            axes.set(
                xlabel="Locality prompts unchanged", ylabel=_SHARES[metric], xlim=(-0.04, 1.04), ylim=(-0.04, 1.04)
            )
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(PercentFormatter(1))
        add_legend(figure, list(handles.values()), list(handles))

    return Plot("success_and_locality", "Success against locality. The top right is best.", draw, (8.0, 3.0))
