"""This workflow's part of the report: what tuning gained, and what each run's gain cost."""

from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from lightning_lm.report import Condition, LoadedRun, Paragraph, Plot, Section, Table, describe_result, group_conditions
from lightning_lm.report.blocks import Block
from lightning_lm.report.conditions import data_differs
from lightning_lm.report.findings import sentence
from lightning_lm.report.plots import use_log_counts
from lightning_lm.report.style import GREY, add_legend, marker_style
from lightning_lm.report.wording import ABSENT, fine_percent, number, printable
from lightning_lm.workflows.instruction_tuning.judging import ANSWERS_TABLE

_COSTS: dict[str, Callable[[LoadedRun], float | None]] = {
    "Trained parameters": lambda run: (run.record.get("parameters") or {}).get("trainable"),
    "Seconds of fit": lambda run: run.final.get("perf/fit_seconds"),
    "Peak memory (GB)": lambda run: run.final.get("perf/peak_memory_gb"),
}
_SCORES = {
    "exact_match": "Exact match",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "calls_match": "Right calls",
    "stopped": "Stopped",
}
_COUNTS = {"questions": "Texts", "call_questions": "Calls", "unjudged": "Not judged"}
_MOST_ANSWERS, _LONGEST_TEXT = 10, 160


def tuning_section(runs: Sequence[LoadedRun]) -> Section | None:
    runs = [run for run in runs if "model.method" in run.settings]
    split = next((split for split in ("val", "test") if any(f"{split}/loss" in run.final for run in runs)), None)
    if split is None:
        return None
    conditions, metric = group_conditions(runs), f"{split}/loss"
    finding = describe_result(conditions, metric, "the loss per assistant token")
    if len(runs) == 1 and (before := runs[0].final.get(f"{metric}_before")):
        after, sizes = runs[0].final[metric], runs[0].record["parameters"]
        change = f"has {'fallen' if after < before else 'risen'} from {before:.3f} to {after:.3f}"
        if f"{before:.3f}" == f"{after:.3f}":
            change = f"has stayed at {after:.3f}"
        claim = f"the loss per held-out assistant token {change}, "
        claim += f"with {sizes['trainable']:,} parameters trained by {runs[0].settings['model.method']}"
        finding = sentence(conditions[0], metric, claim)
    blocks: list[Block | None] = [_table(conditions, metric)]
    if len(conditions) > 1:
        blocks += [_against_costs(conditions, metric, "Loss per assistant token")]
        blocks += [_against_costs(conditions, "mmlu/accuracy", "MMLU accuracy", "mmlu/questions")]
        if data_differs(runs):
            blocks.append(Paragraph("These runs differ in their data or tokenizer, so their losses may not compare."))
    return Section("Tuning", blocks, finding)


def answers_section(runs: Sequence[LoadedRun]) -> Section | None:
    runs = [run for run in runs if "model.method" in run.settings and "test/questions" in run.final]
    if not runs:
        return None
    counts, scores = (
        [name for name in own if any(f"test/{name}" in run.final for run in runs)] for own in (_COUNTS, _SCORES)
    )
    rows = [
        [run.name]
        + [f"{run.final.get(f'test/{name}', 0):,.0f}" for name in counts]
        + [_with_interval(run, f"test/{name}") for name in scores]
        for run in runs
    ]
    header = ["Run", *(_COUNTS[name] for name in counts), *(_SCORES[name] for name in scores)]
    caption = "Greedy answers to the test conversations. In brackets are 95% intervals over conversations."
    return Section("Test answers", [Table(header, rows, caption), _first_answers(runs[0]) if len(runs) == 1 else None])


SECTIONS = (tuning_section, answers_section)


def _with_interval(run: LoadedRun, metric: str) -> str:
    if metric not in run.final:
        return ABSENT
    low, high = run.final.get(f"{metric}_low"), run.final.get(f"{metric}_high")
    interval = "" if low is None or high is None else f" ({fine_percent(low)} to {fine_percent(high)})"
    return fine_percent(run.final[metric]) + interval


def _first_answers(run: LoadedRun) -> Table | None:
    def short(text: object) -> str:
        whole = str(text)
        return printable(whole[:_LONGEST_TEXT]) + "…" * (len(whole) > _LONGEST_TEXT)

    answered = [row for row in run.folder.table(ANSWERS_TABLE) if "answer" in row][:_MOST_ANSWERS]
    rows = [
        [short(row["prompt"]), short(row["answer"]), short(row.get("reference", row.get("reference_calls")))]
        for row in answered
    ]
    caption = f"The first answers. All are in tables/{ANSWERS_TABLE}.jsonl."
    return Table(["Prompt", "Answer", "Reference"], rows, caption, text_columns=3) if rows else None


def _cost(condition: Condition, name: str) -> float | None:
    values = [value for run in condition.runs if not run.only_measures and (value := _COSTS[name](run))]
    return sum(values) / len(values) if values else None


def _table(conditions: Sequence[Condition], metric: str) -> Table:
    rows = [
        [one.label, one.text(f"{metric}_before"), one.text(metric)]
        + [ABSENT if (cost := _cost(one, name)) is None else number(cost) for name in _COSTS]
        for one in conditions
    ]
    caption = (
        "Memory is torch's peak on a GPU, and the process's on a CPU. A resumed run counts its last stretch alone."
    )
    return Table(["Condition", "Loss before", "Loss after", *_COSTS], rows, caption)


def _against_costs(conditions: Sequence[Condition], metric: str, label: str, trials: str | None = None) -> Plot | None:
    """Without the interval over `trials`, the axis would blow a few questions' difference up to the plot's height."""
    measured = [(one, estimate) for one in conditions if (estimate := one.estimate(metric, trials))]
    trained = [pair for pair in measured if _cost(pair[0], "Trained parameters")]

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(_COSTS), sharey=True)
        handles = {}
        for axes, name in zip(panels, _COSTS, strict=True):
            for index, (one, estimate) in enumerate(measured):
                if cost := _cost(one, name):
                    style = {"linestyle": "none", "capsize": 3, **marker_style(index)}
                    handles[one.label] = axes.errorbar(cost, estimate.mean, estimate.error_bar, **style)[0]
                elif one.runs[0].only_measures:
                    handles[one.label] = axes.axhline(estimate.mean, color=GREY, linestyle="--")
            axes.set_xlabel(name)
        panels[0].set_ylabel(label)
        use_log_counts(panels[0], decades=1.5)
        panels[0].set_xlim(panels[0].dataLim.x0 / 2.5, panels[0].dataLim.x1 * 2.5)  # Wide enough for two ticks.
        for axes in panels[1:]:
            axes.set_xlim(0, 1.1 * max(axes.get_xlim()))
        add_legend(figure, list(handles.values()), list(handles))

    caption = f"{label}, against what it cost."
    if any(estimate.interval for _, estimate in measured):
        caption += " Bars are 95% intervals: over seeds, or for a single run over questions."
    return Plot(f"{metric}_by_cost", caption, draw, (8.0, 2.8)) if trained else None
