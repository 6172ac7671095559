"""Results to take away: the DataFrame, the tables, and each plot's PDF and data."""

import csv
import html
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import lightning_lm
from lightning_lm import UserError
from lightning_lm.api.results import report
from lightning_lm.report import Plot, Section, write_report
from tests.running import command, refusal

LOSSES = {32: [3.0, 3.1, 3.5], 64: [2.0, 2.2, 2.4]}
MARGIN = 4.302653 * 0.2 / 3**0.5  # Student's t for two degrees of freedom, and the deviation of the second three.
HOSTILE = '=1+1 & 50%_#{\\input{x}} $^~ <b>|[*] --"é 語\nnext'


@pytest.fixture
def study(make_run):
    return [
        make_run(
            f"study/{width}-{seed}",
            {"val/loss": {50: 4.0, 100: loss}, "val/other": 1.0, "perf/seconds": seed},
            seed=seed,
            model={"width": width},
        )
        for width, losses in LOSSES.items()
        for seed, loss in enumerate(losses)
    ]


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_results_has_a_row_for_each_run_however_they_are_named(study, make_run):
    frame = lightning_lm.results("study")
    assert frame.groupby("model.width")["val/loss"].apply(list).to_dict() == LOSSES
    assert frame.loc["64-1", ["seed_everything", "finished"]].tolist() == [1, True]
    assert frame.equals(lightning_lm.results(study)) and frame.equals(lightning_lm.results("study/*-*"))
    stopped = lightning_lm.results(make_run("stopped", {"val/loss": 5.0}, finished=False))
    assert stopped[["finished", "val/loss"]].to_numpy().tolist() == [[False, 5.0]]
    with pytest.raises(UserError, match="no run"):
        lightning_lm.results([])


def test_each_table_has_the_mean_and_interval_over_seeds(study):
    for name in ("t.csv", "t.md", "t.tex") * 2:  # A table of ours is replaced.
        command("report", "study", "--output", name)
    row = rows_of("t.csv")[1]
    found = [float(row[f"val/loss{end}"]) for end in ("", " (95% low)", " (95% high)")]
    assert found == pytest.approx([2.2, 2.2 - MARGIN, 2.2 + MARGIN]) and (row["width"], row["n"]) == ("64", "3")
    assert "val/other" in row and "perf/seconds" not in row
    assert (
        "| width | n | val/loss |" in Path("t.md").read_text()
        and "| 64 | 3 | 2.20 ± 0.50 |" in Path("t.md").read_text()
    )
    assert r"64 & 3 & 2.20 $\pm$ 0.50 \\" in Path("t.tex").read_text()
    command("report", "study", "--output", "t.md", "--metric", "val/o*")
    assert "| width | n | val/other |" in Path("t.md").read_text()


def test_an_unknown_file_type_an_unknown_metric_and_a_users_file_are_named(study, capsys):
    assert ".csv, .md or .tex" in refusal(capsys, "report", "study", "--output", "t.xlsx")
    assert "Did you mean 'val/loss'" in refusal(capsys, "report", "study", "--output", "t.md", "--metric", "val/los")
    command("report", "study", "--output", "t.tex")
    Path("t.tex").write_text(Path("t.tex").read_text().replace("width", "Width"))
    Path("t.csv").write_text("my,data\n")
    for name in ("t.tex", "t.csv"):
        assert "is not replaced" in refusal(capsys, "report", "study", "--output", name)


def test_names_and_texts_stay_text(make_run):
    runs = [make_run(name, {"val/loss": -1.5}, model={"note": note}) for name, note in (("=a", HOSTILE), ("@b", "[1]"))]
    for name in ("t.csv", "t.md", "t.tex"):
        report(runs, name)
    assert {(row["runs"], row["note"], row["val/loss"]) for row in rows_of("t.csv")} == {
        ("'=a", f"'{HOSTILE}", "-1.5"),
        ("'@b", "[1]", "-1.5"),
    }
    assert r"\<b\>\|\[\*\]" in Path("t.md").read_text()
    assert r"\& 50\%\_\#\{\textbackslash{}input\{x\}\}" in Path("t.tex").read_text()
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(
            r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
        )
        done = subprocess.run(
            ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], capture_output=True
        )
        assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.real_plots
def test_a_page_plots_the_result_against_what_was_varied_with_a_pdf_and_its_data(study):
    report(study, "page.html")
    rows = rows_of("page_plots/val_loss_by_width.csv")
    points = {float(row["x"]): float(row["y"]) for row in rows if row["kind"] == "point"}
    ends = [float(rows[-1][end]) for end in ("x", "low", "high")]
    assert points == pytest.approx({32: 3.2, 64: 2.2}) and ends == pytest.approx([64, 2.2 - MARGIN, 2.2 + MARGIN])
    band = [row for row in rows_of("page_plots/validation_loss.csv") if row["series"] == "width=64 (n = 3)"]
    assert [float(row["high"]) for row in band if row["kind"] == "interval"] == pytest.approx([4.0, 2.2 + MARGIN])
    pdf = Path("page_plots/val_loss_by_width.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 (\d+)", pdf)[1] == b"234" and b"/Type3" not in pdf
    before = sorted(Path("page_plots").iterdir())
    report(study, "page.html")
    assert sorted(Path("page_plots").iterdir()) == before


@pytest.mark.real_plots
def test_a_users_own_plot_has_its_data_too(make_run):
    def draw(figure):
        left, right = figure.subplots(1, 2)
        left.bar(["=a", "b"], [3, 4])
        left.axhline(2.5, label="chance")
        right.scatter([1], [7])
        right.imshow([[5.5]])

    run = make_run()
    (run.path / "plots").mkdir()
    (run.path / "plots/own.csv").write_text("my,data\n")
    write_report([run], sections=[lambda runs: Section("Own", [Plot("own", "", draw)])])
    assert (run.path / "plots/own.csv").read_text() == "my,data\n"
    assert [
        [row[key] for key in ("kind", "x", "y", "high", "value")] for row in rows_of(run.path / "plots/own-2.csv")
    ] == [
        ["level", "", "2.5", "", ""],
        ["bar", "'=a", "", "3.0", ""],
        ["bar", "b", "", "4.0", ""],
        ["point", "1.0", "7.0", "", ""],
        ["cell", "0", "0", "", "5.5"],
    ]


def test_a_run_shows_its_page_in_a_notebook(make_run):
    run = make_run(metrics={"val/loss": 1.0})
    assert run._repr_html_() is None
    report(run)
    [content] = re.findall(r'^<iframe sandbox srcdoc="([^"]*)"', run._repr_html_())
    assert html.unescape(content) == run.report_file.read_text()
