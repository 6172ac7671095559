"""The sections on what the model recites, and on whether its training set can be told from held-out text."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_lm.report.blocks import Paragraph, Passage, Plot, Section, Span
from lightning_lm.report.conditions import Condition, group_conditions, metric_names
from lightning_lm.report.findings import compare_conditions, sentence
from lightning_lm.report.groups import groups_with, in_display_order, is_held_out
from lightning_lm.report.plots import Curve, condition_curves, line_plot
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.sequence_map import sequence_map
from lightning_lm.report.tables import Column, group_table
from lightning_lm.report.wording import count, counted, fine_percent, number, percent, value_range

_RECITATION_COLUMNS = (
    Column("sequences", "Sequences", count),
    Column("continuation_tokens", "Continuation (tokens)", count),
    Column("exact_match", "Exact match", fine_percent),
    Column("matched_prefix", "Matched prefix (tokens)", number),
    Column("teacher_forced_accuracy", "Teacher-forced accuracy", fine_percent),
    Column("generated_accuracy", "Generated accuracy", fine_percent),
    Column("bleu_cumulative_4", "Cumulative BLEU-4", number),
    Column("loss", "Loss", number),
)
_LEARNING_COLUMNS = (
    Column("memorized_step", "First step above 90%", count),
    Column("max_exact_match", "Highest exact match", fine_percent),
    Column("max_exact_match_step", "At step", count),
    Column("forgotten_share", "Forgotten at least once", fine_percent),
    Column("forgetting_events", "Forgetting events", count),
)
_MEMBERSHIP_COLUMNS = (
    Column("auroc_loss", "Loss", number),
    Column("auroc_zlib_ratio", "zlib ratio", number),
    Column("auroc_min_k", "Min-K%", number),
    Column("auroc_min_k_plus_plus", "Min-K%++", number),
)


def recitation_section(runs: Sequence[LoadedRun]) -> Section | None:
    groups = groups_with("exact_match", metric_names(runs))
    if not groups:
        return None
    conditions = group_conditions(runs)
    trained = [group for group in groups if not is_held_out(group)]
    learners = [condition for condition in conditions if not condition.runs[0].only_measures]
    blocks = [
        *_exact_match_plots(conditions, groups),
        group_table(conditions, groups, _RECITATION_COLUMNS, "Means over each group's sequences, when last probed."),
        sequence_map(runs[0].folder.table("ledger")) if len(runs) == 1 and learners else None,
        group_table(learners, trained, _LEARNING_COLUMNS, "Learning and forgetting, over all evaluations."),
    ]
    finding = _finding(conditions[0], groups[0]) if len(conditions) == 1 else _comparison(conditions, groups[0])
    return Section("Recitation", blocks, finding)


def examples_section(runs: Sequence[LoadedRun]) -> Section | None:
    rows = runs[0].folder.table("recitations") if len(runs) == 1 else []
    if not rows:
        return None
    groups = in_display_order(row["group"] for row in rows)
    passages = [_passage(row) for group in groups for row in rows if row["group"] == group]
    when = "" if runs[0].only_measures else f" at step {value_range(row['step'] for row in rows)}"
    introduction = Paragraph(
        f"{counted(len(rows), 'example')}{when}. The prompt is grey and what the model got right is blue. "
        "The first wrong token is boxed: in it, ␣ is a space, ↵ a new line and ⇥ a tab."
    )
    return Section("Recited text beside its source", [introduction, *passages])


def membership_section(runs: Sequence[LoadedRun]) -> Section | None:
    metrics = metric_names(runs)
    groups = in_display_order(group for column in _MEMBERSHIP_COLUMNS for group in groups_with(column.key, metrics))
    caption = "AUROC of each score in telling the group from held-out sequences: 0.5 is chance, and 1 is perfect."
    table = group_table(group_conditions(runs), groups, _MEMBERSHIP_COLUMNS, caption)
    return Section("Membership inference", [table]) if table else None


def _exact_match_plots(conditions: Sequence[Condition], groups: Sequence[str]) -> list[Plot | None]:
    if len(conditions) == 1:
        curves = [Curve.of(conditions[0], f"{group}/exact_match", group, is_held_out(group)) for group in groups]
        caption = "The share of each group's sequences that the model continues without a wrong token."
        return [line_plot("exact_match", caption, curves, "Exact match", shares=True)]
    return [
        line_plot(
            f"exact_match_{group}",
            f"Exact match of the group {group}.",
            condition_curves(conditions, f"{group}/exact_match"),
            f"Exact match: {group}",
            shares=True,
        )
        for group in groups
    ]


def _finding(condition: Condition, group: str) -> str | None:
    if condition.estimate(f"{group}/exact_match") is None:
        return None
    only_measures = condition.runs[0].only_measures
    if group == "trained":
        sequences = "sequences of the given text" if only_measures else "trained sequences"
    else:
        sequences = f"sequences in the group {group}"
    details = _sample_of(condition, group), _continuation([condition], group)
    claim = f"the model recites {_recited(condition, group, f'{sequences} exactly', *details)}"
    if group != "held_out" and condition.estimate("held_out/exact_match"):
        claim += f" and {_recited(condition, 'held_out', 'held-out ones')}"
    if not only_measures:
        claim += _when_memorized(condition, group)
    return sentence(condition, f"{group}/exact_match", claim)


def _recited(condition: Condition, group: str, what: str, *details: str) -> str:
    """The share that is recited. Where seeds give it no interval, the one over its sequences leads the details."""
    metric = f"{group}/exact_match"
    estimate = condition.estimate(metric, trials=f"{group}/sequences")
    assert estimate is not None
    share = estimate.text(percent)
    if estimate.interval and len(set(condition.values(metric))) == 1:
        share, details = percent(estimate.mean), (f"95% interval {estimate.ends(percent)}", *details)
    brackets = f" ({'; '.join(filter(None, details))})" if any(details) else ""
    return f"{share} of {_how_many(condition, group)}{what}{brackets}"


def _sample_of(condition: Condition, group: str) -> str:
    """Only an audit of release 0.1.0, which probed a sample of a text's blocks, has `source_sequences`."""
    probed, available = (condition.values(f"{group}/{name}") for name in ("sequences", "source_sequences"))
    return f"a sample of its {value_range(available)}" if probed and available and min(probed) < max(available) else ""


def _continuation(conditions: Sequence[Condition], group: str) -> str:
    """Ten tokens are much easier to recite than seventy."""
    lengths = [length for condition in conditions for length in condition.values(f"{group}/continuation_tokens")]
    return f"mean continuation: {value_range(lengths)} token{'' if set(lengths) == {1} else 's'}" if lengths else ""


def _how_many(condition: Condition, group: str) -> str:
    counts = condition.values(f"{group}/sequences")
    return f"{value_range(counts)} " if counts else ""


def _when_memorized(condition: Condition, group: str) -> str:
    metric = f"{group}/memorized_step"
    if step := condition.estimate(metric):
        return f"; it first passed 90% at step {step.text(count)}"
    if steps := condition.values(metric):
        return f"; it passed 90% in {len(steps)} of {len(condition.runs)} runs"
    return ""


def _comparison(conditions: Sequence[Condition], group: str) -> str | None:
    noun = "exact match on trained sequences" if group == "trained" else f"exact match in the group {group}"
    if group == "trained" and any(condition.runs[0].only_measures for condition in conditions):
        noun = "exact match on the probed text"
    claim = compare_conditions(conditions, f"{group}/exact_match", noun, percent)
    if claim is None:
        return None
    if continuation := _continuation(conditions, group):
        claim += f" ({continuation})"
    # Where all of them memorize, what sets them apart is when.
    metric = f"{group}/memorized_step"
    if all(condition.estimate(metric) for condition in conditions):
        timing = compare_conditions(conditions, metric, "the first step above 90%", count) or ""
        claim += f"; {timing[:1].lower()}{timing[1:]}"
    return f"{claim}."


def _passage(row: Mapping[str, Any]) -> Passage:
    shared = [Span(row["prompt"], "muted"), Span(row["matched"], "matched")]
    name = f"{row['group']} · sequence {row['id']}"
    if row["exact_match"]:
        heading = f"{name} · all {counted(row['length'], 'token')} recited"
        return Passage(heading, {"Source and model": shared})
    return Passage(
        f"{name} · first wrong at token {row['matched_prefix'] + 1} of {row['length']}",
        {
            "Source": [*shared, Span(row["source_token"], "expected"), Span(row["source_rest"])],
            "Model": [*shared, Span(row["generated_token"], "wrong"), Span(row["generated_rest"])],
        },
    )
