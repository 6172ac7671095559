"""What the standard library and pyarrow write, the readers give back."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_lm.data.formats import json_rows
from lightning_lm.data.reader import read_texts
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from tests.properties.seeded import seeded

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
# Signs that some format gives a meaning, and characters that `str.splitlines` takes for the end of a line.
SIGNS = ",;|\t\"'\\[]{}: aZ0é😀\x0c\x85\u2028"
LINES = st.text(SIGNS, max_size=12)
TEXTS = st.text(SIGNS + "\n", max_size=12) | st.sampled_from(["NA", "None", "null", "007", "1e5"])
SAVING = st.tuples(st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n", "\r"]))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), min_size=1, max_size=4)


def saved(name, text, saving=("utf-8", "\n"), compression=""):
    encoding, line_end = saving
    Path(name + compression).write_bytes(COMPRESSORS[compression](text.replace("\n", line_end).encode(encoding)))
    return resolve_source(name + compression, "train")


def with_blanks_emptied(texts):
    return [text if text.strip() else "" for text in texts]


def objects(text, piece_length, saving=("utf-8", "\n")):
    with patch.object(json_rows, "_PIECE_LENGTH", piece_length):
        return [row for _, row in json_rows.json_objects(saved("x.json", text, saving).files[0], Counter())]


@seeded(60)
@given(OBJECTS, st.sampled_from([None, 0, "\t"]), st.booleans(), st.integers(1, 40), SAVING)
@example([{"a": [float("nan"), float("-inf"), 2**70, -0.0, "\ud83d\u0041"]}], None, True, 3, ("utf-8", "\n"))
def test_an_array_gives_back_its_objects(rows, indent, ascii_only, piece_length, saving):
    text = json.dumps(rows, indent=indent, ensure_ascii=ascii_only)
    assert repr(objects(text, piece_length, saving)) == repr(rows)  # As text, NaN equals itself and 1.0 is not 1.


@seeded(60)
@given(OBJECTS, st.integers(0, 10_000), st.sampled_from(["", *',]}{"\\x']), st.integers(1, 40))
def test_a_damaged_array_is_refused_at_the_line_that_the_json_module_names(rows, place, sign, piece_length):
    text = json.dumps(rows, indent=1)
    place = 1 + place % (len(text) - 1)
    text = text[:place] + sign + text[place + 1 :]
    try:
        expected = json.loads(text)
    except json.JSONDecodeError as error:
        with pytest.raises(UserError, match=f"line {error.lineno} is not valid JSON|expected an object"):
            objects(text, piece_length)
    else:
        assert repr(objects(text, piece_length)) == repr(expected)


@seeded(40)
@given(st.lists(LINES, max_size=6), SAVING, st.sampled_from(list(COMPRESSORS)))
def test_a_text_file_gives_back_its_lines(lines, saving, compression):
    lines = [*lines, "the end"]
    assert list(read_texts(saved("x.txt", "\n".join(lines), saving, compression))) == with_blanks_emptied(lines)


@seeded(40)
@given(st.lists(TEXTS, min_size=1, max_size=6), st.booleans(), SAVING)
def test_json_lines_and_parquet_give_back_their_column(texts, ascii_only, saving):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    lines = "".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in rows)
    assert list(read_texts(saved("x.jsonl", lines, saving))) == with_blanks_emptied(texts)
    pq.write_table(pa.Table.from_pylist(rows), "x.parquet", row_group_size=2)
    assert list(read_texts(resolve_source("x.parquet", "train"))) == with_blanks_emptied(texts)


@seeded(80)
@given(st.lists(TEXTS, min_size=1, max_size=6), st.sampled_from(",;|\t"), st.booleans(), st.booleans(), SAVING)
def test_a_table_gives_back_its_column(texts, delimiter, quotes_all, has_title, saving):
    table = io.StringIO()
    quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    writer = csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    if has_title:
        writer.writerow(["My export"])
    writer.writerows([("id", "text"), *enumerate(texts)])
    try:
        found = list(read_texts(saved("x.csv", table.getvalue(), saving)))
    except UserError as error:
        # Under tabs, a cell whose lines look like rows is refused: it could as well be two stray quotes.
        assert delimiter == "\t" and "swallows the next rows" in str(error)
        assert any("\n" in text and "\t" in text for text in texts)
    else:
        assert found == with_blanks_emptied(texts)
