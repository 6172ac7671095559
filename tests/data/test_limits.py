"""Small archives of next to nothing are refused at a stated limit, and runs of blank lines cost next to nothing."""

import csv
import gzip
import io
import random
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_lm.data.formats import lines
from lightning_lm.data.formats.files import read_column
from lightning_lm.data.reader import read_documents, read_rows, read_texts
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.evaluation.mmlu.questions import read_questions

MIB = 2**20
READERS = {
    "documents": lambda source, unit: read_documents(source, documents=unit),
    "texts": lambda source, unit: list(read_texts(source, documents=unit)),
    "rows": lambda source, unit: list(read_rows(source, ["text"], Counter())),
}
OPENINGS = {
    "txt": b"a\n",
    "csv": b"id,text\n1,a\n",
    "tsv": b"id\ttext\n1\ta\n",
    "jsonl": b'{"text": "a"}\n',
    "json": b'[{"text": "a"},\n',
}


def archive(extension, opening, unit, mebibytes):
    """Gzip members may follow each other, so one that is compressed once stands for all."""
    file = Path(f"x.{extension}.gz")
    file.write_bytes(gzip.compress(opening) + gzip.compress(unit * (MIB // len(unit))) * mebibytes)
    return resolve_source(file, "train")


def test_ten_gibibytes_of_newlines_are_refused_within_seconds():
    source, start = archive("txt", b"a\n", b"\n", 10 * 1024), time.process_time()
    with pytest.raises(UserError, match="over the limit of 128 MiB"):
        list(read_texts(source))
    assert time.process_time() - start < 10


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("extension", "opening", "unit", "documents"),
    [
        *[(extension, opening, b"\n", "lines") for extension, opening in OPENINGS.items()],
        *[(extension, b"", b" \r\n", "lines") for extension in OPENINGS],
        *[("txt", b"a\n", unit, kind) for unit in (b"\n", b" ", b"a\n") for kind in ("paragraphs", "file")],
        ("txt", b"", b"a" + b"\n" * 5000, "lines"),
        *[("csv", b'text\n"', unit, "lines") for unit in (b"\n", b"a\n", b'""\n', b"a")],
        *[("csv", b"id,text\n1,a\n", unit, "lines") for unit in (b",\n", b",", b"1,\n")],
        ("csv", b"text\na\n", b'""\n', "lines"),
        ("jsonl", b"", b'{"text": null}\n', "lines"),
        ("jsonl", b"", b'{"text": "' + b"\\n" * 2000 + b'"}\n', "lines"),
        ("json", b"[", b'{"text": ""},', "lines"),
        ("json", b"[{", b"\n", "lines"),
        ("parquet", b"PAR1", b"\n", "lines"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_run_of_nothing_is_refused_at_a_limit(extension, opening, unit, documents, reader, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", MIB // 2)
    monkeypatch.setattr(lines, "MAX_EMPTY_ROWS", 1000)
    is_refused_anyway = reader == "rows" and extension == "txt"
    with pytest.raises(UserError, match="is plain text" if is_refused_anyway else "over the limit"):
        READERS[reader](archive(extension, opening, unit, 4), documents)


@pytest.mark.parametrize("extension", OPENINGS)
def test_sixteen_mebibytes_of_newlines_are_read_at_once_and_counted(extension):
    row = b'{"text": "b"}]' if extension == "json" else OPENINGS[extension].splitlines()[-1].replace(b"a", b"b")
    Path(f"x.{extension}").write_bytes(OPENINGS[extension] + b"\n" * (16 * MIB) + row)
    (file,), skipped, start = resolve_source(f"x.{extension}", "train").files, Counter(), time.process_time()
    cells = list(read_column(file, None, "lines", skipped))
    assert time.process_time() - start < 3
    assert [cell.value for cell in cells if cell.value] == ["a", "b"]
    assert skipped.total() + sum(cell.blank_lines for cell in cells) == (0 if extension == "json" else 16 * MIB)


@pytest.mark.parametrize(
    ("values", "message"),
    [([None] * 2000, "1,000 empty rows"), ([" " * 2**18] * 9, "MiB of them"), (["a" * 2 * MIB], "in its group")],
    ids=["nulls", "spaces", "one cell"],
)
def test_parquet_is_limited_inside_too(values, message, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", MIB // 2)
    monkeypatch.setattr(lines, "MAX_EMPTY_ROWS", 1000)
    pq.write_table(pa.table({"text": pa.array(values, pa.string())}), "x.parquet", compression="zstd")
    with pytest.raises(UserError, match=message):
        read_documents(resolve_source("x.parquet", "train"))


def test_empty_rows_between_documents_do_not_add_up(monkeypatch):
    monkeypatch.setattr(lines, "MAX_EMPTY_ROWS", 3)
    Path("x.csv").write_text("id,text\n" + "1,a\n,\n,\n2,\n3,\n" * 9)
    assert list(read_texts(resolve_source("x.csv", "train"))) == ["a", "", ""] * 9


@pytest.mark.parametrize("piece_bytes", [1, 5, 64])
def test_lines_and_cells_are_the_same_wherever_the_pieces_end(piece_bytes, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_BYTES", piece_bytes)
    rng = random.Random(piece_bytes)

    def jumble():
        return "".join(rng.choices(["a", "語", " ", '"', ",", "\n", "\n", "\r\n"], k=rng.randrange(30)))

    def cells(name, text, documents="lines"):
        Path(name).write_bytes(text.encode())
        return list(read_column(resolve_source(name, "train").files[0], "text", documents, Counter()))

    for _ in range(100):
        text = jumble()
        numbered = list(enumerate(text.splitlines(), start=1))
        found = cells("x.txt", text)
        assert [(cell.place, cell.value) for cell in found if cell.value] == [
            (f"x.txt, line {number}", line) for number, line in numbered if line.strip()
        ]
        assert sum(1 + cell.blank_lines for cell in found) == len(numbered)
        tidy = "\n".join(line if line.strip() else "" for _, line in numbered)
        paragraphs = [part.strip("\n") for part in tidy.split("\n\n") if part.strip()]
        assert [cell.value for cell in cells("x.txt", text, "paragraphs")] == paragraphs

        values, table = [jumble() for _ in range(3)], io.StringIO()
        csv.writer(table).writerows([("id", "text"), *enumerate(values)])
        assert [cell.value for cell in cells("x.csv", table.getvalue())] == [v.replace("\r", "") for v in values]


def test_an_empty_list_of_subjects_is_not_taken_for_all():
    with pytest.raises(UserError, match=r"subjects=\[\]"):
        read_questions("mmlu", "test", [])
