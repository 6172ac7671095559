import bz2
import gzip
import io
import json
import lzma
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_lm.data import reader
from lightning_lm.data.builtin.catalog import python_docs
from lightning_lm.data.formats import lines
from lightning_lm.data.reader import read_documents
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError


def parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


TEXTS = ["NA", "007", "None", 'Café, "thé"; ok']
CLEAN = {
    "txt": 'NA\n007\nNone\nCafé, "thé"; ok\n',
    "csv": 'id,text\n1,NA\n2,007\n3,None\n4,"Café, ""thé""; ok"\n',
    "tsv": 'id\ttext\n1\tNA\n2\t007\n3\tNone\n4\tCafé, "thé"; ok\n',
    "jsonl": "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS),
    "json": json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=2),
}
CLEAN_BYTES = {**{name: text.encode() for name, text in CLEAN.items()}, "parquet": parquet(id=range(4), text=TEXTS)}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": lambda text: text.rstrip("\n"),
    "header in another case, with spaces": lambda text: text.replace("text", " Text "),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(spec, argument="train", **options):
    return read_documents(resolve_source(spec, argument), **options)


def values(spec, **options):
    (column,) = read(spec, **options).dataset.to_dict().values()
    return column


@pytest.mark.parametrize("extension", CLEAN_BYTES)
def test_every_format_gives_one_column_on_disk_and_prints_nothing(extension, capfd):
    result = read(write(f"x.{extension}", CLEAN_BYTES[extension]))
    assert result.dataset.to_dict() == {"text": TEXTS}
    assert (result.tokenized, result.notes) == (False, [])
    assert result.dataset.cache_files
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("extension", CLEAN_BYTES)
def test_archives_are_read_whole_or_refused(extension, compression):
    name, archive = f"x.{extension}.{compression}".upper(), COMPRESSORS[compression](CLEAN_BYTES[extension])
    assert values(write(name, archive)) == TEXTS
    for damaged in [archive[:-10], CLEAN_BYTES[extension]]:
        with pytest.raises(UserError, match=f"{name} is damaged"):
            read(write(name, damaged))


@pytest.mark.parametrize("change", SAVED_AS)
@pytest.mark.parametrize("extension", CLEAN)
def test_files_as_people_save_them_give_the_clean_result(extension, change):
    assert values(write(f"x.{extension}", SAVED_AS[change](CLEAN[extension]))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("x.txt", " a  b \n\tc\u2028d\n", [" a  b ", "\tc\u2028d"]),
        ("x.csv", "id;text\n1;a, b, c\n", ["a, b, c"]),
        ("x.csv", "id\ttext\n1\ta, b\n", ["a, b"]),
        ("x.csv", "sep=;\nid;text\n1;a\n", ["a"]),
        ("x.csv", 'id, text\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("x.csv", "id,text\n1, a \n", [" a "]),
        ("x.csv", ",text,\n0,a,\n", ["a"]),
        ("x.csv", "sentence\na\nb\n", ["a", "b"]),
        ("x.csv", 'id,text\r\n1,"a\r\n\r\nb"\r\n', ["a\n\nb"]),
        ("x.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
        ("x.tsv", 'id\ttext\tscore\n1\t"a\nb"\t2\n', ["a\nb"]),
        ("x.json", '{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ("x.jsonl", '{"text": "a", "meta": 1}\n{"meta": [{}], "text": "b"}\n{"TEXT": "c"}', ["a", "b", "c"]),
        ("x.jsonl", '{"input_ids": [1], "text": "a"}', ["a"]),
        ("x.jsonl", '{"body": "a"}', ["a"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_less_usual_layouts(name, content, expected):
    assert values(write(name, content)) == expected


def test_a_named_column_wins():
    assert values(write("x.csv", "text,Full Body\na,b\n"), column="full body") == ["b"]
    assert values(write("x.csv", "fruit\napple\npear\n"), column="fruit") == ["apple", "pear"]


def test_text_files_split_into_lines_paragraphs_or_not_at_all():
    write("x.md", "\r\n a\r\nb \r\n \r\n\r\nc\r\n")
    assert values("x.md") == [" a", "b ", "c"]
    assert values("x.md", documents="paragraphs") == [" a\nb ", "c"]
    assert values("x.md", documents="file") == ["\n a\nb \n \n\nc\n"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.jsonl", '{"id": 1, "input_ids": [0, 5]}\n{"id": 2, "input_ids": []}\n{"id": 3, "input_ids": [70000]}'),
        ("x.csv", 'id,input_ids\n1,"[0, 5]"\n2,[]\n3,[70000]\n'),
        ("x.parquet", parquet(tokens=[[0, 5], None, [70000]])),
    ],
    ids=["jsonl", "csv", "parquet"],
)
def test_tokenized_data(name, content):
    result = read(write(name, content))
    assert result.tokenized
    assert result.dataset.to_dict() == {"input_ids": [[0, 5], [70000]]}
    assert result.notes == [f"Skipped 1 empty row of train='{name}'."]


def test_whatever_is_dropped_is_counted():
    assert read(write("x.txt", "a\n\n \nb\n")).notes == ["Skipped 2 empty rows of train='x.txt'."]
    write("x.jsonl", '{"text": null}\n\n{"text": " "}\n{"text": "a"}\n')
    assert read("x.jsonl").notes == ["Skipped 3 empty rows of train='x.jsonl'."]
    write("d/x.csv", "My export,\n,\nid,text\n1,a\n2,\n")
    write("d/README.md", "About")
    assert values("d") == ["a"]
    assert read("d").notes == [
        "Skipped 2 empty rows of train='d'.",
        "Skipped 1 title row of train='d'.",
        "Left out 1 file of train='d' as not data (README.md).",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *[(f"x.{extension}", "", "is empty") for extension in CLEAN],
        ("x.txt", "\n \n", "only empty rows"),
        ("x.csv", "id,text\n", "is empty"),
        ("x.json", "[]", "is empty"),
        ("x.txt", b"a\n" * 9000 + b"caf\xe9\n", "line 9001 is not UTF-8.*0xe9.*Save it as UTF-8"),
        ("x.csv", "text\na\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("x.txt", "a\nb\n".encode("utf-16-le"), "UTF-16"),
        ("x.csv", "Title\nid;body\n1;a\n2;b\n", "line 2.*no column 'text'.*columns are 'id', 'body'"),
        ("x.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("x.csv", "id,text\n1,a\n2,b,c\n", r"line 3 has the cells \['2', 'b', 'c'\]; expected 2"),
        ("x.csv", "id,text\n1,a\n2\n", "line 3 has the cells"),
        ("x.csv", "id,text,\n1,a,b\n", "line 2 has the cells"),
        ("x.csv", 'id,text\n1,"a\n2,b\n', "line 2 has a stray or unclosed quote"),
        ("x.csv", 'id,text\n1,"a\n2,b\n3,"c"\n', "line 2 has a stray or unclosed quote"),
        ("x.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "line 2 opens a quote that swallows"),
        ("x.csv", "id,text\n1,a\nid,text\n2,b\n", "line 3 repeats the header"),
        ("x.csv", "Title\ntext\na\n", "header could be line 1.*or line 2"),
        ("x.csv", "kind,body\ntext,a\nimage,b\n", "header could be line 1.*or line 2"),
        ("x.csv", "apple\npear\nplum\n", "could be a header.*set column to 'apple'.*start the file with the header"),
        ("x.csv", "A first document.\nA second.\n", "could be a header, a title or a document"),
        ("x.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        ("x.json", '[\n{"text": "a"},\n]', "line [23] is not valid JSON"),
        ("x.json", '["a"]', "item 1 is 'a'; expected an object"),
        ("x.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2 has no column 'text'.*'body'"),
        ("x.jsonl", '{"id": "1"}\n{"id": "2", "text": "b"}', "line 1 has text in column 'id', but.*line 2"),
        ("x.jsonl", '{"text": "a"}\n{"text": 0}', "line 2 has 0 in column 'text'; expected text"),
        ("x.jsonl", '{"text": [1]}', r"\[1\] in column 'text'"),
        ("x.jsonl", '{"text": "a\\ud83d"}', "line 1.*surrogate"),
        ("x.jsonl", '{"body": "a"}\n{"body": [1]}', "line 1 has text.*line 2 has token ids"),
        *[
            ("x.jsonl", f'{{"input_ids": {ids}}}', "line 1.*expected a list of token ids")
            for ids in ["[-100]", "[1.5]", "[true]", "[[1]]", "[2147483648]", '"1 2"']
        ],
        ("x.parquet", parquet(text=[1.5]), "row 1 has 1.5"),
        ("x.parquet", parquet(a=["x"], b=["y"]), "columns are 'a', 'b'"),
        ("x.parquet", CLEAN_BYTES["parquet"][:-20], "is damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_are_refused_with_the_place_and_cause(name, content, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        read(write(name, content))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.csv", {"column": "txet"}, "no column 'txet'.*Did you mean 'text'"),
        ("x.txt", {"column": "body"}, "plain text, which has no column 'body'"),
        ("x.txt", {"documents": "line"}, "documents='line'.*'lines'"),
        ("x.txt", {"num_workers": 0}, "num_workers=0"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        read(write(name, "text\na\n"), **options)


def test_the_size_of_a_row_is_limited(monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 100)
    assert values(write("x.txt", "a" * 100 + "\nb")) == ["a" * 100, "b"]
    for content, unit in [("a" * 101, "lines"), ("é" * 51, "lines"), ("a\n" * 60, "paragraphs"), ("a\n" * 60, "file")]:
        with pytest.raises(UserError, match="over the limit"):
            read(write("x.txt", content), documents=unit)


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_LENGTH", 2**16)
    read(write("warm-up.txt", "a"))
    source = resolve_source(write("x.jsonl", (json.dumps({"text": "a" * 5000}) + "\n") * 2000), "train")
    tracemalloc.start()
    try:
        result = read_documents(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.dataset) == 2000
    assert peak < Path("x.jsonl").stat().st_size / 5


def test_the_cache_is_shared_by_equal_content_and_is_never_stale():
    first = read(write("a.txt", "one\n\n"))
    copy = read(write("b.txt", "one\n\n"), "val")
    assert copy.dataset.cache_files == first.dataset.cache_files
    assert copy.notes == ["Skipped 1 empty row of val='b.txt'."]
    times = Path("a.txt").stat()
    write("a.txt", "two\n\n")
    os.utime("a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert values("a.txt") == ["two"]


def test_a_file_that_changes_before_it_is_read_does_not_poison_the_cache():
    source = resolve_source(write("x.txt", "old"), "train")
    write("x.txt", "new")
    with pytest.raises(UserError, match="changed while"):
        read_documents(source)
    assert values(write("x.txt", "old")) == ["old"]


def test_several_processes_give_the_same_result(monkeypatch):
    for index in range(11):
        write(f"d/{index:02d}.txt", f"{index}a\n\n{index}b\n")
    together = read("d", num_workers=2)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", "another cache")
    alone = read("d")
    assert len(together.dataset.cache_files) > 1
    assert together.dataset[:] == alone.dataset[:] == {"text": [f"{i}{part}" for i in range(11) for part in "ab"]}
    assert together.notes == alone.notes == ["Skipped 11 empty rows of train='d'."]


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{", r"b\.jsonl, line 1 is not valid JSON"),
        ('{"id": "b"}', "column 'text', but.*column 'id'"),
        ("", "is empty"),
    ],
)
def test_one_bad_file_among_several_is_named(num_workers, second, message):
    write("d/a.jsonl", '{"text": "a"}')
    write("d/b.jsonl", second)
    with pytest.raises(UserError, match=message):
        read("d", num_workers=num_workers)


def test_the_builtin_text_is_read_by_paragraph_whatever_documents_says():
    assert values("builtin:python-docs") == values("builtin:python-docs", documents="file") == python_docs()


def test_a_hugging_face_repository_in_a_folder():
    write("repo/train.parquet", parquet(id=[1, 2, 3], text=["a", "", "b"]))
    write("repo/validation.parquet", parquet(id=[4], text=["c"]))
    assert values("hf:repo") == ["a", "b"]
    assert values("hf:repo:default:train[:1]") == ["a"]
    assert values("hf:repo", argument="val") == values("hf:repo::validation") == ["c"]
    write("repo/validation.parquet", parquet(id=[4], text=["d"]))
    assert values("hf:repo::validation") == ["d"]
    for argument in ("test", "test_code"):
        with pytest.raises(UserError, match="no split 'test'; the splits are train, validation"):
            read("hf:repo", argument)
    with pytest.raises(UserError, match=r"cannot be opened.*hf:NAME::SPLIT"):
        read("hf:repo:train")


def test_a_hub_data_set_is_read_at_the_revision_that_was_fingerprinted(monkeypatch):
    builder = SimpleNamespace(
        hash="first",
        config=SimpleNamespace(name="raw", data_files={"train": []}),
        info=SimpleNamespace(features={"text": None}),
    )
    downloads = []

    def load_dataset(name, config, split, revision):
        downloads.append((name, config, split, revision))
        return datasets.Dataset.from_dict({"text": [revision]})

    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, config, revision: builder)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = resolve_source("hf:owner/corpus:raw", "train")
    builder.hash = "second"
    assert read_documents(source).dataset[:] == {"text": ["first"]}
    assert values("hf:owner/corpus:raw") == values("hf:owner/corpus:raw:train") == ["second"]
    with pytest.raises(UserError, match="no column 'body'"):
        read("hf:owner/corpus:raw", column="body")
    assert downloads == [("owner/corpus", "raw", "train", revision) for revision in ["first", "second"]]
