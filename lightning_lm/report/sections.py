"""The short built-in sections: canaries, capacity, loss, and the appendices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_lm.report.blocks import Block, Paragraph, Plot, Section, Table
from lightning_lm.report.conditions import Condition, data_differs, group_conditions, metric_names, setting_text
from lightning_lm.report.findings import describe_result
from lightning_lm.report.groups import groups_with, is_held_out
from lightning_lm.report.plots import Curve, condition_curves, line_plot
from lightning_lm.report.runs import LoadedRun, flatten
from lightning_lm.report.tables import Column, group_table
from lightning_lm.report.wording import ABSENT, number

_LOSSES = {"val/loss": "the validation loss", "test/loss": "the test loss", "train/loss": "the training loss"}
_CAPACITY_COLUMNS = (
    Column("bits_per_parameter", "Bits per parameter"),
    Column("memorized_bits", "Memorized bits"),
    Column("data_bits", "Bits in the data"),
)


def canary_section(runs: Sequence[LoadedRun]) -> Section | None:
    groups = groups_with("exposure", metric_names(runs))
    if not groups:
        return None
    conditions = group_conditions(runs)
    plots: list[Plot | None] = []
    if len(conditions) == 1:
        curves = [Curve.of(conditions[0], f"{group}/exposure", group, is_held_out(group)) for group in groups]
        plots.append(line_plot("exposure", "Exposure of each group of canaries.", curves, "Exposure (bits)"))
    else:
        for group in groups:
            curves = condition_curves(conditions, f"{group}/exposure")
            plots.append(line_plot(f"exposure_{group}", f"Exposure of {group}.", curves, "Exposure (bits)"))
    caption = (
        "Exposure is log₂(candidates) − log₂(rank of the secret among them). "
        "A secret that the model never saw has about 1.4 bits on average."
    )
    table = group_table(conditions, groups, [Column("exposure", "Exposure (bits)")], caption)
    most_repeated = ([group for group in groups if not is_held_out(group)] or groups)[-1]
    finding = describe_result(conditions, f"{most_repeated}/exposure", f"the exposure in bits of {most_repeated}")
    return Section("Canaries", [*plots, table], finding)


def capacity_section(runs: Sequence[LoadedRun]) -> Section | None:
    conditions = group_conditions(runs)
    caption = "Memorized bits are the entropy of the random data less its code length under the model."
    table = group_table(conditions, ["capacity"], _CAPACITY_COLUMNS, caption)
    if table is None:
        return None
    table = Table(table.header[1:], [row[1:] for row in table.rows], caption, table.text_columns - 1)
    metric = "capacity/bits_per_parameter"
    curves = condition_curves(conditions, metric)
    plot = line_plot("capacity", "Memorized bits for each parameter.", curves, "Bits per parameter")
    noun = "the number of bits memorized per parameter"
    return Section("Capacity", [plot, table], describe_result(conditions, metric, noun))


def loss_section(runs: Sequence[LoadedRun]) -> Section | None:
    present = [metric for metric in _LOSSES if any(metric in run.final for run in runs)]
    if not present:
        return None
    conditions = group_conditions(runs)
    blocks: list[Block | None] = [*_loss_plots(conditions)]
    if len(conditions) > 1 and data_differs(runs):
        blocks.append(
            Paragraph(
                "These runs have different data fingerprints. Losses are comparable only on the same text with the "
                "same tokenizer."
            )
        )
    return Section("Loss", blocks, describe_result(conditions, present[0], _LOSSES[present[0]]))


def numbers_section(runs: Sequence[LoadedRun]) -> Section | None:
    conditions = group_conditions(runs)
    rows = [[metric, *(condition.text(metric, number) for condition in conditions)] for metric in metric_names(runs)]
    labels = [condition.label for condition in conditions] if len(conditions) > 1 else ["Last value"]
    return Section("All final numbers", [Table(["Metric", *labels], rows)], collapsed=True) if rows else None


def settings_section(runs: Sequence[LoadedRun]) -> Section | None:
    blocks = [
        *_key_tables("Setting", {run.name: run.settings for run in runs}),
        *_key_tables("Environment", {run.name: dict(flatten(run.record)) for run in runs}),
    ]
    return Section("Settings and environment", blocks, collapsed=True) if blocks else None


def _loss_plots(conditions: Sequence[Condition]) -> Iterator[Plot | None]:
    splits = {"train/loss": "training", "val/loss": "validation"}
    if len(conditions) == 1:
        curves = [Curve.of(conditions[0], metric, split) for metric, split in splits.items()]
        yield line_plot("loss", "Loss during training.", curves, "Loss", log_y=True)
        return
    for metric, split in splits.items():
        label = f"{split.capitalize()} loss"
        yield line_plot(f"{split}_loss", f"{label}.", condition_curves(conditions, metric), label, log_y=True)


def _key_tables(title: str, by_run: Mapping[str, Mapping[str, Any]]) -> Iterator[Table]:
    """Yield what differs, with a column for each run, and then what all the runs share."""
    keys = dict.fromkeys(key for entries in by_run.values() for key in entries)
    texts = {key: [setting_text(own[key]) if key in own else ABSENT for own in by_run.values()] for key in keys}
    if differing := [[key, *values] for key, values in texts.items() if len(set(values)) > 1]:
        yield Table([title, *by_run], differing, text_columns=1 + len(by_run))
    if shared := [[key, values[0]] for key, values in texts.items() if len(set(values)) == 1]:
        yield Table([title, "Value" if len(by_run) == 1 else "In every run"], shared, text_columns=2)
