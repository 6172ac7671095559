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
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.findings import sentence
from lightning_lm.report.style import add_legend, line_style, marker_style
from lightning_lm.report.wording import ABSENT, fine_percent, number, percent, visible_whitespace
from lightning_lm.workflows.editing.evaluation import CONTESTS
from lightning_lm.workflows.editing.mass.report import edits_section, tracing_section

_METHODS = {"": "editor", "_finetune": "fine-tuning", "_finetune_kl": "fine-tuning with KL", "_no_edit": "no edit"}
_SUCCESSES = {"edit_success": "Success on the prompt", "rephrase_success": "On rephrasings"}
_TITLES = {
    **_SUCCESSES,
    **{name: name.capitalize() for name in CONTESTS},
    "locality": "Locality",
    "unrelated_unchanged": "Unrelated unchanged",
    "locality_kl": "Locality KL",
    "unrelated_kl": "Unrelated KL",
    "drawdown": "Drawdown (nats)",
}
# Each share of prompts that an edit must leave alone, with what those prompts are called, and their KL divergence.
_KEPT_PROMPTS = {"locality": "locality prompts", "unrelated_unchanged": "unrelated prompts"}
_KEPT_KL = {"locality": "locality_kl", "unrelated_unchanged": "unrelated_kl"}
# The count of the edits that a share is over, where not every edit has such prompts.
_EDITS_WITH = {"rephrase_success": "rephrase_edits", "locality": "locality_edits"}
_EDITS_WITH |= {name: f"{name}_edits" for name in CONTESTS}
_EXAMPLES = 6


def example_row(result: Mapping[str, Any], decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """Return an edit's row of the run's table. `said` is each prompt's likeliest first token, before and after."""
    record, before, after = result["record"], result["no_edit"], result["editor"]
    prompts = {"edit": record.prompt, "rephrasings": "".join(record.rephrasings[:1])}
    prompts["neighbours"] = record.neighbours[0][0] if record.neighbours else ""
    row = {"prompt": record.prompt, "target": record.target}
    row |= {name: after[name] for name in (*_SUCCESSES, *_KEPT_PROMPTS)}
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
        finding = sentence(conditions[0], f"{split}/edit_success", _claim(conditions[0], split))
        names = [*_SUCCESSES, _kept_share(conditions, "val")]
        curves = [Curve.of(conditions[0], f"val/{name}", _TITLES[name].lower()) for name in names]
        progress = line_plot("editing", "The editor during training.", curves, "Share of validation edits", shares=True)
    tables = [table(conditions, one) for one in splits for table in (_contest_table, _table)]
    results = [f"{split}/{name}" for name in (*_SUCCESSES, _kept_share(conditions, split))]
    return Section(
        "Against the baselines", [_trade_off(conditions, split), *tables, progress], finding, results=results
    )


def many_edits_section(runs: Sequence[LoadedRun]) -> Section | None:
    final = runs[0].final if len(runs) == 1 else {}
    found = [match for name in final if (match := re.fullmatch(r"(test|val)_at_once_(\d+)/edits", name))]
    if not found:
        return None
    split = min(match[1] for match in found)
    sizes = [1, *sorted(int(match[2]) for match in found if match[1] == split)]

    kept = _kept_share(group_conditions(runs), split)

    def draw(figure: Figure) -> None:
        panels, lines = figure.subplots(2, 2, sharex=True, sharey=True), []
        for row, metric in zip(panels, ("edit_success", kept), strict=True):
            for axes, manner in zip(row, ("at_once", "in_sequence"), strict=True):
                groups = [split, *(f"{split}_{manner}_{size}" for size in sizes[1:])]
                values = [[final.get(f"{group}/{metric}{suffix}", math.nan) for group in groups] for suffix in _METHODS]
                lines = [axes.plot(sizes, own, marker="o", **line_style(at))[0] for at, own in enumerate(values)]
                axes.set(xscale="log", ylim=(-0.04, 1.04))
                axes.set_xticks(sizes, map(str, sizes))
                axes.set_xticks([], minor=True)
            row[0].set_ylabel(_TITLES[metric])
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


SECTIONS = (edits_section, tracing_section, editing_section, many_edits_section, examples_section)


def _kept_share(conditions: Sequence[Condition], split: str) -> str:
    """Return the metric for what an edit left alone: `locality`, unless some run's data has no locality prompts."""
    measured = [run for one in conditions for run in one.runs if f"{split}/edit_success" in run.final]
    return "locality" if all(f"{split}/locality" in run.final for run in measured) else "unrelated_unchanged"


def _trials(condition: Condition, split: str, name: str) -> str:
    """Return the metric that counts the edits behind a share."""
    own = f"{split}/{_EDITS_WITH.get(name, 'edits')}"
    return own if condition.values(own) else f"{split}/edits"


def _share(condition: Condition, split: str, name: str, suffix: str = "") -> Estimate | None:
    return condition.estimate(f"{split}/{name}{suffix}", _trials(condition, split, name))


def _claim(condition: Condition, split: str) -> str:
    run, kept = condition.runs[0], _kept_share([condition], split)

    def shares(suffix: str) -> list[Estimate]:
        return [share for name in (*_SUCCESSES, kept) if (share := _share(condition, split, name, suffix))]

    ours, seen = shares(""), split == "val" and run.settings.get("data.overfit_rows")
    edits = f"{run.final[f'{split}/edits']:,.0f} {'training' if seen else 'unseen'} edits"
    claim = f"the editor makes {percent(ours[0].mean)} of {edits} hold (95% interval {ours[0].ends(percent)})"
    claim += f", and {percent(ours[1].mean)} of their rephrasings," if len(ours) > 2 else ""
    claim += f" and leaves {percent(ours[-1].mean)} of the {_KEPT_PROMPTS[kept]} unchanged"
    theirs = ", ".join(percent(share.mean) for share in shares("_finetune"))
    return f"{claim}; for fine-tuning, these shares are {theirs}"


def _rows(conditions: Sequence[Condition]) -> list[tuple[str, Condition, str]]:
    """Return each method's label, condition and suffix."""
    named = len(conditions) > 1
    return [
        (f"{one.label}: {name}" if named else name, one, suffix)
        for one in conditions
        for suffix, name in _METHODS.items()
    ]


def _contest_table(conditions: Sequence[Condition], split: str) -> Table | None:
    rows = [
        [label, *(one.text(f"{split}/{name}{suffix}", fine_percent, _trials(one, split, name)) for name in CONTESTS)]
        for label, one, suffix in _rows(conditions)
    ]
    rows = [row for row in rows if set(row[1:]) != {ABSENT}]
    caption = f"{split}: CounterFact's scores, which compare the probabilities of the new and the true answer."
    return Table(["Method", *(_TITLES[name] for name in CONTESTS)], rows, caption) if rows else None


def _table(conditions: Sequence[Condition], split: str) -> Table:
    kept = _kept_share(conditions, split)
    shares, losses = (*_SUCCESSES, kept), (_KEPT_KL[kept], "drawdown")
    rows = [
        [
            label,
            *(one.text(f"{split}/{name}{suffix}", fine_percent, _trials(one, split, name)) for name in shares),
            *(one.text(f"{split}/{name}{suffix}", number) for name in losses),
        ]
        for label, one, suffix in _rows(conditions)
    ]
    edits = min(value for one in conditions for value in one.values(f"{split}/edits"))
    caption = f"{split}: {edits:,.0f} edits. A share's 95% interval is binomial over edits, or over seeds that differ."
    header = ["Method", *(_TITLES[name] for name in (*shares, *losses))]
    return Table(header, [row for row in rows if row[1] != ABSENT], caption)


def _trade_off(conditions: Sequence[Condition], split: str) -> Plot:
    metrics = [name for name in _SUCCESSES if any(one.values(f"{split}/{name}") for one in conditions)]
    kept = _kept_share(conditions, split)
    x_label = f"{_KEPT_PROMPTS[kept].capitalize()} unchanged"

    def draw(figure: Figure) -> None:
        handles = {}
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            for index, (label, one, suffix) in enumerate(_rows(conditions)):
                x, y = (_share(one, split, name, suffix) for name in (kept, metric))
                if x and y:
                    style = {"linestyle": "none", "markersize": 8, "elinewidth": 1, **marker_style(index)}
                    handles[label] = axes.errorbar(x.mean, y.mean, y.error_bar, x.error_bar, **style)[0]
            axes.set(xlabel=x_label, ylabel=_TITLES[metric], xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(PercentFormatter(1))
        add_legend(figure, list(handles.values()), list(handles))

    caption = f"Success against {x_label.lower()}, with 95% intervals. The top right is best."
    return Plot("success_and_locality", caption, draw, (8.0, 3.0))
