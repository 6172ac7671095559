import base64
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from lightning_lm.errors import UserError
from lightning_lm.report import Paragraph, Passage, Section, Span, Table, write_report
from lightning_lm.runs.folder import RunFolder

CURVE = {10: 0.0, 20: 1.0}


def texts_in(svg_file):
    return [element.text for element in ElementTree.parse(svg_file).iterfind(".//{*}text")]


def test_page_needs_no_other_file(make_run, page_of):
    page = page_of(make_run(metrics={"trained/exact_match": CURVE}))
    assert not {"script", "link", "iframe"} & {element.tag for element in page.elements}
    assert not any(text in page.html for text in ("http://", "https://", "url(", "@import"))
    assert all(one.attributes["href"].startswith("#") for one in page.elements if "href" in one.attributes)
    (source,) = [one.attributes["src"] for one in page.elements if "src" in one.attributes]
    assert base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) == page.plots["exact_match"].read_bytes()


def test_users_text_stays_text(make_run, page_of):
    markup = '"><script>alert(1)</script>{{ 1 + 1 }}&amp;'
    groups = [r"_$\frac{$", "日本語", markup]
    metrics = {f"{group}/exact_match": CURVE for group in groups}
    ledger = [{"step": step, "id": "a", "groups": groups[:1], "exact_match": 1} for step in CURVE]
    page = page_of(make_run("<i>run", metrics, model={"note": markup, "bell": "\a"}, tables={"ledger": ledger}))
    assert not {"script", "i"} & {element.tag for element in page.elements}
    assert page.texts("title") == ["<i>run"]
    assert ["model.note", markup] in page.rows
    assert ["model.bell", r"\x07"] in page.rows
    assert set(groups) <= set(texts_in(page.plots["exact_match"]))
    assert f"{groups[0]} (1 sequence)" in texts_in(page.plots["sequence_map"])


def test_group_names_make_distinct_files_in_the_plots_folder(make_run, page_of):
    metrics = {"../a/exact_match": CURVE, "../A/exact_match": CURVE}
    page = page_of(make_run("a", metrics, seed=1), make_run("b", metrics, model={"width": 8}))
    assert set(page.plots) == {"exact_match_-a", "exact_match_-a-2", "-_a_exact_match_by_width"}


def test_credentials_in_the_settings_stay_off_the_page(make_run, page_of):
    assert ["model.token", "(hidden)"] in page_of(make_run(model={"token": "not-a-real-one"})).rows


def test_page_is_the_same_whatever_the_matplotlib_settings_and_leaves_them_alone(make_run):
    run = make_run(metrics={"val/loss": CURVE})
    first = write_report([run]).path.read_bytes()
    with matplotlib.rc_context({"axes.facecolor": "black", "text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        assert write_report([run]).path.read_bytes() == first
        assert dict(matplotlib.rcParams.copy()) == before


def test_writing_a_page_imports_neither_torch_nor_pyplot(make_run):
    script = (
        "import sys, pathlib; from lightning_lm.report import write_report;"
        "from lightning_lm.runs.folder import RunFolder;"
        "write_report([RunFolder(pathlib.Path(sys.argv[1]))]);"
        "print(sorted({'torch', 'lightning', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, make_run(metrics={"val/loss": CURVE}).path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_workflow_adds_its_section_and_finding(make_run, page_of):
    def edits(runs):
        blocks = [Paragraph("a < b"), None, Table(["Edit"], [["one"]]), Passage("Edit", {"After": [Span("Rome")]})]
        return Section("Edits", blocks, f"{runs[0].final['edit/success']:.0%} of edits hold.")

    page = page_of(make_run(metrics={"edit/success": 0.5, "val/loss": 2.0}), sections=[lambda runs: None, edits])
    assert page.finding == "50% of edits hold."
    assert page.texts("h2")[:2] == ["Edits", "Loss"]
    assert page.texts(".finding") == ["After 100 steps the validation loss is 2."]
    assert "a < b" in page.texts("p")
    assert page.rows[:2] == [["Edit"], ["one"]]
    assert page.texts(".text") == ["Rome"]


def test_folder_with_only_metrics_is_enough(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,train/loss\n5,2.0\n")
    finding = write_report([RunFolder(tmp_path)]).finding
    assert finding == "After 5 steps of an unfinished run the training loss is 2."


def test_mistakes_are_named(make_run, tmp_path):
    with pytest.raises(UserError, match="at least one run"):
        write_report([])
    with pytest.raises(UserError, match="missing holds no run"):
        write_report([RunFolder(tmp_path / "missing")])
    with pytest.raises(UserError, match="2 runs needs a file of its own"):
        write_report([make_run("a"), make_run("b")])
    with pytest.raises(UserError, match="is a folder"):
        write_report([make_run("a")], tmp_path)
