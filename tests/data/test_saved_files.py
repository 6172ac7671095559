"""Every reader of users' files, on those files as people save them."""

import csv
import io
import json
import tracemalloc
from collections import Counter
from dataclasses import astuple
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_lm.data.conversations.layouts import read_conversations
from lightning_lm.data.formats import json_rows, lines
from lightning_lm.data.pairs import PairReader
from lightning_lm.data.reader import read_documents, read_texts
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.evaluation.mmlu.questions import read_questions
from lightning_lm.workflows.distance_head.original_shards import _read_prompts
from lightning_lm.workflows.editing.records import read_records
from lightning_lm.workflows.masked_diffusion.images.sources.catalog import Catalog
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns
from lightning_lm.workflows.masked_diffusion.images.sources.layouts import resolve_images

TEXTS = ["NA", "None", "007", "[1]", 'Café, "thé"; ok']
TABLES = ("csv", "tsv")
FORMATS = (*TABLES, "jsonl", "json", "parquet")


def source(file):
    return resolve_source(file, "train")


def documents(file):
    return read_documents(source(file)).dataset[:]["text"]


def texts(file):
    return list(filter(None, read_texts(source(file))))


def pairs(file):
    return list(PairReader._pairs(Pairs, source(file), Counter()))


class Pairs:
    prompt_column, column = "prompt", "completion"


def chats(file):
    return [one.messages for one in read_conversations(source(file), Counter())]


def edits(file):
    return [astuple(record)[1:-1] for record in read_records(source(file), Counter())]


def captions(file, class_names=None):
    (file.parent / "é 1.png").write_bytes(b"an image")
    return list(Catalog(resolve_images(str(file), "train"), Columns(None, None, class_names)).samples)


def questions(file):
    return [astuple(one)[2:] for one in read_questions(file.parents[1], "test")["law"]]


def said(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": text}]


def edit(text):
    return text, text, text, "", (text, "R"), ((text, text),)


# Each layout's reader, its row for a text, and what the reader should make of that row.
LAYOUTS = {
    "documents": (documents, lambda t: {"id": 1, "text": t}, str),
    "score": (texts, lambda t: {"id": 1, "text": t}, str),
    "pairs": (pairs, lambda t: {"prompt": t, "completion": t}, lambda t: (t, t)),
    "messages": (chats, lambda t: {"id": 1, "messages": said(t)}, said),
    "sharegpt": (
        chats,
        lambda t: {"id": 1, "conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": t}]},
        said,
    ),
    "alpaca": (chats, lambda t: {"instruction": t, "output": t, "history": [[t, t]]}, lambda t: said(t) * 2),
    "prompt and completion": (chats, lambda t: {"prompt": t, "completion": t}, said),
    "prompt and completion as turns": (chats, lambda t: {"prompt": said(t)[:1], "completion": said(t)[1:]}, said),
    "flat counterfact": (
        edits,
        lambda t: (
            dict.fromkeys(["prompt", "target_new", "ground_truth", "locality_prompt", "locality_ground_truth"], t)
            | {"rephrase_prompt": [t, "R"]}
        ),
        edit,
    ),
    "original counterfact": (
        edits,
        lambda t: {
            "requested_rewrite": {"prompt": t, "target_new": {"str": t}, "target_true": {"str": t}},
            "paraphrase_prompts": [t, "R"],
            "neighborhood_prompts": [t],
        },
        edit,
    ),
    "mend": (edits, lambda t: {"src": t, "alt": t, "answers": [t], "rephrase": [t, "R"], "loc": t, "loc_ans": t}, edit),
    "kilt": (
        edits,
        lambda t: {"input": t, "alternatives": [t], "output": [{"answer": t}], "filtered_rephrases": ["R"]},
        lambda t: (t, t, t, "", ("R",), ()),
    ),
    "images": (captions, lambda t: {"file_name": "é 1.png", "text": t}, lambda t: (0, t)),
    "classes": (
        lambda file: captions(file, TEXTS),
        lambda t: {"file_name": "é 1.png", "text": float(TEXTS.index(t))},
        lambda t: (0, t),
    ),
    "mmlu": (
        questions,
        lambda t: {"question": t, "a": "x", "b": t, "c": "y", "d": "z", "answer": "B"},
        lambda t: (t, ("x", t, "y", "z"), 1),
    ),
    "shard prompts": (lambda file: list(_read_prompts(file).values()), lambda t: {"text": t}, str),
}
OWN_FORMATS = {"mmlu": ["csv"], "shard prompts": ["json"], "documents": [*FORMATS, "txt"], "score": [*FORMATS, "txt"]}
CASES = [(layout, extension) for layout in LAYOUTS for extension in OWN_FORMATS.get(layout, FORMATS)]
FORMS = ["BOM", "CRLF", "blank lines", "upper-case header", "semicolons", "title", "pandas", "path"]


def save(layout, extension, values, *forms):
    rows = [LAYOUTS[layout][1](value) for value in values]
    name = f"test/law_test.{extension}"
    file = Path("mes données", name.upper()) if "path" in forms else Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    if "upper-case header" in forms:
        rows = [{key.upper(): value for key, value in row.items()} for row in rows]
    if extension == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
        return file
    if extension in TABLES:
        delimiter = ";" if "semicolons" in forms else "\t" if extension == "tsv" else ","
        spell = repr if "pandas" in forms else json.dumps
        table = [[cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows]
        has_header = layout != "mmlu" or "upper-case header" in forms
        table = [["My export"]] * ("title" in forms) + [list(rows[0])] * has_header + table
        csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(table)
        text = buffer.getvalue()
    elif extension == "json":
        text = json.dumps(dict(enumerate(values)) if layout == "shard prompts" else rows, indent=1, ensure_ascii=False)
    else:
        text = "\n".join(values if extension == "txt" else (json.dumps(row, ensure_ascii=False) for row in rows))
    text = f"\n{text}\n".replace("\n", "\n\n") if "blank lines" in forms else text
    file.write_text(text, "utf-8-sig" if "BOM" in forms else "utf-8", newline="\r\n" if "CRLF" in forms else "\n")
    return file


def written(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


@pytest.mark.parametrize(("layout", "extension"), CASES)
def test_every_saved_form_gives_the_clean_result(layout, extension):
    read, _, expected = LAYOUTS[layout]
    for forms in [[], *([form] for form in FORMS), FORMS]:
        assert read(save(layout, extension, TEXTS, *forms)) == [expected(text) for text in TEXTS], forms


@pytest.mark.parametrize(("layout", "extension"), [case for case in CASES if case[0] != "classes"])
def test_a_row_is_limited_in_bytes(layout, extension, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 2000)
    read = LAYOUTS[layout][0]
    assert len(read(save(layout, extension, ["a" * 100] * 30))) == 30
    with pytest.raises(UserError, match=r"law_test\.\w+, (line|item|row|document) .* over the limit"):
        read(save(layout, extension, ["a", "語" * 700]))


@pytest.mark.parametrize("extension", FORMATS)
def test_the_limit_is_for_all_the_cells_and_lines_of_a_row(extension, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 2000)
    with pytest.raises(UserError, match="over the limit"):
        pairs(save("pairs", extension, ["a", "a line\n" * 200]))


def test_an_image_file_is_limited_too(monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 2000)
    written("big.png", "a" * 2001)
    with pytest.raises(UserError, match=r"line 2: the image 'big.png' is over the limit"):
        captions(written("x.csv", "file_name,text\nbig.png,a"))


@pytest.mark.parametrize(
    ("read", "name", "content", "expected"),
    [
        (texts, "x.csv", "id;text\n1;a\n2;plain, text\n", ["a", "plain, text"]),
        (texts, "x.csv", "Title\nid;text\n1;plain, text\n", ["plain, text"]),
        (questions, "test/law_test.csv", 'q, a, b, c, d, A\nq, "a, a", b, c, d, B', [("a", 0), ("a, a", 1)]),
        (questions, "test/law_test.csv", "q, a,b,c,d,A", [(" a", 0)]),
        (questions, "test/law_test.csv", "q;1,0;1,1;1,2;1,3,4,5;A", [("1,0", 0)]),
        (edits, "x.csv", "Prompt,Target new,Ground-truth\np,\"['t']\",g", [("p", "['t']", "g", "", (), ())]),
        (edits, "x.csv", "prompt,target_new,rephrase\np,{'str': 't'},['a' 'b']", [("p", "t", "", "", ("a", "b"), ())]),
        (
            edits,
            "x.jsonl",
            '{"src": "p", "alt": "t", "loc": ["a", "b"], "loc_ans": [null, "B"]}',
            [("p", "t", "", "", (), (("a", ""), ("b", "B")))],
        ),
        (chats, "x.csv", "prompt,completion\n['a'],['a']", [said("['a']")]),
        (captions, "x.csv", "file_name,text\né 1.png,[{'box': 1}]", [(0, "[{'box': 1}]")]),
    ],
)
def test_look_alikes_are_not_misread(read, name, content, expected):
    found = read(written(name, content))
    assert ([(choices[0], answer) for _, choices, answer in found] if read is questions else found) == expected


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (captions, "x.csv", "Captions\nfile_name;text\né 1.png;a", "header could be line 1.*or line 2"),
        (texts, "x.csv", "id,text\n1,a\n\ufeffID,Text\n2,b", "line 3 repeats the header"),
        (pairs, "x.csv", ",prompt,Prompt,completion\n0,a,b,c", "two columns of one name"),
        (pairs, "x.jsonl", '{"prompt": "\\ud83d", "completion": "a"}', "line 1.*surrogate"),
        (captions, "x.jsonl", '{"text": ["\\ud83d"], "file_name": "é 1.png"}', "line 1.*surrogate"),
        (chats, "x.csv", "prompt,completion\n", "is empty"),
        (chats, "x.jsonl", '{"messages": [{"role": "assistant", "weight": "2"}]}', "line 1: the weight is neither"),
        (edits, "x.csv", "input,alternatives,output\np,t,[{'answer': 'a'} {'answer': 'b'}]", "line 2.*not valid JSON"),
        (_read_prompts, "x.json", '[{"id": "1", "text": "a"}]', "expected a JSON object"),
        pytest.param(texts, "x.jsonl", "[" * 100_000, "line 1 is not valid JSON", id="deep"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        read(written(name, content))


@pytest.mark.parametrize("piece_length", [1, 7, 2**16])
def test_an_array_is_parsed_as_by_the_json_module_wherever_its_pieces_end(piece_length, monkeypatch):
    monkeypatch.setattr(json_rows, "_PIECE_LENGTH", piece_length)
    rows = [{"a": "x" * n + '😀"],\n', "b": [-1.5e-7, float("-inf"), None, {"c": False}]} for n in range(40)]

    def read(text):
        return [row for _, row in json_rows.json_objects(source(written("x.json", text)).files[0], Counter())]

    text = json.dumps(rows, indent=1)
    assert read(text) == read(json.dumps(rows)) == rows
    for broken in [text[:-1], text[:-50], text + "[]", text[:-1] + ",]", text.replace("},\n {", "}\n {")]:
        with pytest.raises(json.JSONDecodeError) as reference:
            json.loads(broken)
        with pytest.raises(UserError, match=f"line {reference.value.lineno} is not valid JSON"):
            read(broken)


@pytest.mark.parametrize("rows", ['text\na\n""\n\nb\n', "id,text\n1,a\n2,\n\n3,b\n"])
def test_an_empty_text_keeps_its_place_and_a_blank_line_has_none(rows):
    assert list(read_texts(source(written("x.csv", rows)))) == ["a", "", "b"]


def test_an_array_is_streamed():
    file = written("x.json", json.dumps([{"text": "a" * 5000}] * 1000))
    rows = read_texts(source(file))
    tracemalloc.start()
    try:
        assert sum(map(len, rows)) == 5_000_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
