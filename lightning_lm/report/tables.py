"""Tables of final numbers."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_lm.report.blocks import Table
from lightning_lm.report.conditions import Condition
from lightning_lm.report.wording import Format, number


class Column(NamedTuple):
    key: str
    heading: str
    form: Format = number


def group_table(
    conditions: Sequence[Condition], groups: Sequence[str], columns: Sequence[Column], caption: str
) -> Table | None:
    """`<group>/<key>` for each group and condition, without the rows and columns that would be empty."""
    cases = [
        (group, condition)
        for group in groups
        for condition in conditions
        if any(condition.values(f"{group}/{column.key}") for column in columns)
    ]
    if not cases:
        return None
    columns = [column for column in columns if any(one.values(f"{group}/{column.key}") for group, one in cases)]
    names = ["Group", "Condition"] if len(conditions) > 1 else ["Group"]
    rows = [
        [group, condition.label][: len(names)] + [condition.text(f"{group}/{key}", form) for key, _, form in columns]
        for group, condition in cases
    ]
    return Table([*names, *(column.heading for column in columns)], rows, caption, text_columns=len(names))
