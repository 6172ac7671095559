"""Rows that cannot be learned whole are left out and counted by cause, and too many of them refuse their file."""

from collections import Counter
from dataclasses import dataclass, field, replace

from lightning_lm.errors import UserError

MOST_LEFT_OUT = 0.05
FIX_THE_ROWS = "Fix these rows, or remove them."


class UnfitRowError(UserError):
    """A row that would be learned in a damaged form. Rows are counted by `cause`, and `detail` is this row's own."""

    def __init__(self, cause: str, way_out: str = FIX_THE_ROWS, detail: str = "") -> None:
        self.cause, self.way_out = cause, way_out
        self.description = f"{cause} ({detail})" if detail else cause
        super().__init__(f"{self.description[0].upper()}{self.description[1:]}. {way_out}")


@dataclass
class _Cause:
    first_place: str
    description: str  # Of the first row.
    way_out: str
    rows: int = 0


@dataclass
class Tally:
    """What became of a source's rows. A place is a file's name, a comma, and the row's line or number."""

    rows: Counter[str] = field(default_factory=Counter)  # By file.
    remarks: Counter[str] = field(default_factory=Counter)  # What is only counted, as what those rows "do".
    unread_columns: set[str] = field(default_factory=set)
    _causes: dict[str, dict[str, _Cause]] = field(default_factory=dict)  # By file, then by cause.

    def count_row(self, place: str) -> None:
        self.rows[_file_of(place)] += 1

    def leave_out(self, place: str, error: UnfitRowError) -> None:
        causes = self._causes.setdefault(_file_of(place), {})
        causes.setdefault(error.cause, _Cause(place, error.description, error.way_out)).rows += 1

    def add(self, later: "Tally") -> None:
        """Count the rows of another tally, which follow these."""
        self.rows.update(later.rows)
        self.remarks.update(later.remarks)
        self.unread_columns |= later.unread_columns
        for file, causes in later._causes.items():
            known = self._causes.setdefault(file, {})
            for name, cause in causes.items():
                known.setdefault(name, replace(cause, rows=0)).rows += cause.rows

    def first_cause(self) -> str | None:
        return next((name for causes in self._causes.values() for name in causes), None)

    def require_few_left_out(self) -> None:
        for file, causes in self._causes.items():
            count, total = sum(cause.rows for cause in causes.values()), self.rows[file]
            if count <= MOST_LEFT_OUT * total:
                continue
            reasons = [
                f"{cause.first_place}: {cause.description}, in {cause.rows:,} of {total:,} rows. {cause.way_out}"
                for cause in sorted(causes.values(), key=lambda cause: -cause.rows)
            ]
            summary = (
                f"{count / total:.1%} of {file} cannot be used whole: at most {MOST_LEFT_OUT:.0%} may be left out."
            )
            raise UserError("\n".join([*reasons, summary]))

    def notes(self, source: object) -> list[str]:
        notes = [
            f"Left out {cause.rows:,} of {self.rows[file]:,} rows, the first at {cause.first_place}: "
            f"{cause.description}."
            for file, causes in self._causes.items()
            for cause in causes.values()
        ]
        total = self.rows.total()
        notes += [f"{count:,} of {total:,} rows of {source} {remark}." for remark, count in self.remarks.items()]
        if self.unread_columns:
            notes.append(f"These columns of {source} are not read: {', '.join(sorted(self.unread_columns))}.")
        return notes


def _file_of(place: str) -> str:
    return place.rpartition(", ")[0] or place
