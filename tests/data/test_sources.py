import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_lm.data.builtin.catalog import python_docs
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name, encoding="utf-8")


def found(spec):
    return [file.path.as_posix() for file in resolve_source(spec, "train").files]


def fingerprint(spec):
    return resolve_source(spec, "train").fingerprint


def test_a_source_is_named_as_the_user_gave_it():
    create("x.txt")
    assert str(resolve_source(Path("x.txt"), "val")) == "val='x.txt'"


def test_a_folder_gives_all_its_data_in_order_whatever_the_files_are_called():
    create("d/train.txt", "d/test.txt", "d/sub/a.TXT", "d/.hidden.txt", "d/.git/HEAD")
    create("d/README.md", "d/LICENSE", "d/plot.png")
    assert found("d") == ["d/sub/a.TXT", "d/test.txt", "d/train.txt"]
    assert [path.name for path in resolve_source("d", "train").left_out] == ["LICENSE", "README.md", "plot.png"]
    assert found("d/README.md") == ["d/README.md"]


def test_globs_match_files_and_folders():
    create("d/b.txt", "d/a.txt", "d/a.csv", "d/part1/c.txt", "d/part2/d.txt")
    assert found("d/*.txt") == ["d/a.txt", "d/b.txt"]
    assert found("d/**/[cd].txt") == found("d/part*") == ["d/part1/c.txt", "d/part2/d.txt"]


def test_paths_with_spaces_accents_and_glob_characters_are_taken_literally():
    create("données [v2]/été [1].txt", "données v/été 1.txt")
    for spec in ["données [v2]/été [1].txt", "données [v2]", "données [v2]/*.txt"]:
        assert found(spec) == ["données [v2]/été [1].txt"]


def test_the_fingerprint_follows_content_and_format_but_not_names_or_times():
    for name in ["a.txt", "b.md", "c.csv"]:
        Path(name).write_text("same")
    before, times = fingerprint("a.txt"), Path("a.txt").stat()
    assert fingerprint("b.md") == before != fingerprint("c.csv")
    Path("a.txt").write_text("SAME")
    os.utime("a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint("a.txt") != before


@pytest.mark.parametrize(
    ("files", "spec", "message"),
    [
        (["d/corpus.txt"], "d/corpsu.txt", r"train='d/corpsu.txt': no such file.*mean 'd/corpus.txt'.*hf:NAME"),
        (["data/a.txt"], "dta/a.txt", "Did you mean 'data/a.txt'"),
        ([], "Salesforce/wikitext", "hf:NAME"),
        (["a.txt"], "*.csv", "no file matches"),
        (["d/README.md"], "d", "no data file"),
        (["a.xlsx"], "a.xlsx", r"unknown file type.*\.csv"),
        (["a.tar.gz"], "a.tar.gz", "unknown file type"),
        (["d/a.csv", "d/b.jsonl.gz"], "d", r"several formats.*'d/\*.jsonl.gz'"),
        (["d/a.txt", "d/a.txt.gz"], "d", "same data twice"),
        ([], "builtin:python_doc", "Did you mean 'builtin:python-docs'"),
        ([], "hf:", r"expected hf:NAME\[@REVISION\]\[:CONFIG\]"),
        ([], "hf:owner/corpus@:raw", r"expected hf:NAME\[@REVISION\]"),
        ([], "hf:@main", r"expected hf:NAME\[@REVISION\]"),
        (["copy/train.txt"], "hf:copy@v1", "copy is a local folder, which has no revisions"),
        ([], "", "expected a file"),
        ([], None, "expected a file"),
    ],
)
def test_mistakes_are_explained(files, spec, message):
    create(*files)
    with pytest.raises(UserError, match=message):
        resolve_source(spec, "train")


def test_a_broken_link_in_a_folder_is_not_passed_over():
    create("d/a.txt")
    Path("d/b.txt").symlink_to("gone.txt")
    with pytest.raises(UserError, match=r"b\.txt is a broken link"):
        resolve_source("d", "train")


def test_python_docs_are_distinct_unwrapped_paragraphs():
    paragraphs = python_docs()
    assert 250_000 < sum(map(len, paragraphs)) < 500_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert all(paragraph and paragraph == " ".join(paragraph.split()) for paragraph in paragraphs)
    assert "Boolean operations" in paragraphs
    assert not any(paragraph.startswith("+--") or "|===" in paragraph for paragraph in paragraphs)


def test_importing_the_reader_loads_no_heavy_library():
    heavy = {"datasets", "pyarrow", "torch", "lightning"}
    code = f"import sys, lightning_lm.data.reader; print(sys.modules.keys() & {heavy})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "set()"
