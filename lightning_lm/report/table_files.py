"""The results of some conditions as CSV, Markdown or a booktabs table of LaTeX. The user's texts stay text in each."""

import csv
import hashlib
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_lm.files import write_text
from lightning_lm.report.conditions import Condition
from lightning_lm.report.wording import ABSENT, Format, number, printable
from lightning_lm.runs.ownership import require_own_output

TABLE_SUFFIXES = (".csv", ".md", ".tex")

_CSV_START = ["condition", "runs", "n", "finished"]
_COMMENTS = {".md": "\n<!-- {} -->\n", ".tex": "% {}\n"}
_SIGNATURE = "Written by lightning_lm, which replaces it only while it is unchanged: "
_NOTE = "n is the number of seeds. Beside a mean stands its 95% interval: ± half its width, or its two ends."
_NOTE += " Seeds that agree exactly have none."
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After a row's end they would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "-": "{-}",  # Two would make a dash.
    "±": r"$\pm$",
    "–": "--",
    "…": r"\dots{}",
}
# The letters of Latin-1 that LaTeX's default font encoding has.
_LATIN_LETTER = re.compile("[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def write_table_file(output: Path, conditions: Sequence[Condition], metrics: Sequence[str]) -> None:
    """Write a row for each condition, in the format that the file's name ends in."""
    suffix = output.suffix.lower()
    if suffix == ".csv":
        require_own_output(output, lambda file: starts_with_columns(file, _CSV_START), "a table")
        write_text(output, csv_text(_csv_rows(conditions, metrics)))
        return
    require_own_output(output, lambda file: _is_signed(file, suffix), "a table")
    labels = _label_columns(conditions)
    forms = [_column_format(conditions, metric) for metric in metrics]
    header = [*labels, "n", *metrics]
    rows = [
        [*(cells[index] for cells in labels.values()), str(len(one.runs)), *map(one.text, metrics, forms)]
        for index, one in enumerate(conditions)
    ]
    text = (_markdown if suffix == ".md" else _latex)(header, rows, len(labels))
    write_text(output, _signed(text, suffix))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Return CSV in which no text is a formula to a spreadsheet. Numbers have all their digits."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def starts_with_columns(file: Path, columns: Sequence[str]) -> bool:
    with file.open("rb") as stream:
        return stream.readline(2**20).rstrip().split(b",")[: len(columns)] == [name.encode() for name in columns]


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", value)
    is_formula = not is_number and value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + printable(value)


def _setting_names(conditions: Sequence[Condition]) -> list[str]:
    return list(dict.fromkeys(name for one in conditions for name in one.distinguishing))


def _csv_rows(conditions: Sequence[Condition], metrics: Sequence[str]) -> list[list[Any]]:
    settings = _setting_names(conditions)
    # Not `_low` and `_high`, which some metrics have of their own, for the interval within one run.
    numbers = [f"{metric}{end}" for metric in metrics for end in ("", " (95% low)", " (95% high)")]
    rows: list[list[Any]] = [[*_CSV_START, *settings, *numbers]]
    for one in conditions:
        row: list[Any] = [one.label, " ".join(run.name for run in one.runs), len(one.runs), one.runs[0].finished]
        row += [one.distinguishing.get(name) for name in settings]
        for estimate in map(one.estimate, metrics):
            row += [estimate.mean, *(estimate.interval or (None, None))] if estimate else [None] * 3
        rows.append([None if isinstance(cell, float) and math.isnan(cell) else cell for cell in row])
    return rows


def _label_columns(conditions: Sequence[Condition]) -> dict[str, list[str]]:
    """Return a column for each setting that differs, or one of labels where the settings do not say enough."""
    columns = {
        name: [one.distinguishing.get(name, ABSENT) for one in conditions] for name in _setting_names(conditions)
    }
    tells_apart = len(set(zip(*columns.values(), strict=True))) == len(conditions)
    if tells_apart and len(columns) <= 4 and all(one.runs[0].finished for one in conditions):
        return columns
    return {"condition": [one.label for one in conditions]}


def _column_format(conditions: Sequence[Condition], metric: str) -> Format:
    """Return a format with as many decimals as two digits of the column's narrowest margin take."""
    intervals = [estimate.interval for one in conditions if (estimate := one.estimate(metric)) and estimate.interval]
    margins = [(high - low) / 2 for low, high in intervals if high > low]
    if not margins or min(margins) < 1e-5:
        return number
    return f"{{:,.{max(0, 1 - math.floor(math.log10(min(margins))))}f}}".format


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    def line(cells: Iterable[str]) -> str:
        # An underscore within a word means nothing to Markdown.
        escaped = (re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|" + "---|" * text_columns + "---:|" * (len(header) - text_columns) + "\n"
    return line(header) + rule + "".join(map(line, rows)) + f"\n{_NOTE}\n"


def _latex(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    def line(cells: Sequence[str], texts: int) -> str:
        written = [_latex_text(cell) for cell in cells]
        written[texts:] = [re.sub(r"(?<!e)\{-\}", "$-$", cell) for cell in written[texts:]]
        return " & ".join(written) + r" \\"

    lines = [
        f"% It needs \\usepackage{{booktabs}}. {_NOTE.replace('±', '+/-')}",
        f"\\begin{{tabular}}{{{'l' * text_columns}{'r' * (len(header) - text_columns)}}}",
        r"\toprule",
        line(header, len(header)),
        r"\midrule",
        *(line(row, text_columns) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    """Return the text for pdflatex. A character that it cannot set is given by its code point."""

    def written(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        return character if character.isascii() or _LATIN_LETTER.match(character) else f"(U+{ord(character):04X})"

    return "".join(map(written, _one_line(text)))


def _signed(text: str, suffix: str) -> str:
    return text + _COMMENTS[suffix].format(_SIGNATURE + hashlib.sha256(text.encode()).hexdigest()[:16])


def _is_signed(file: Path, suffix: str) -> bool:
    content = file.read_bytes().decode(errors="replace")
    return content == _signed(content[: -len(_signed("", suffix))], suffix)
