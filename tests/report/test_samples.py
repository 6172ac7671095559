from lightning_lm.report import write_report
from lightning_lm.report.runs import load_runs
from lightning_lm.report.samples import samples_section

METRICS = {"samples/entropy": {50: 1.0, 100: 2.5}, "samples/entropy_real": {50: 3.0, 100: 3.0}, "samples/mauve": 0.25}
ROWS = [{"step": 100, "text": "<b>to be", "tokens": 5, "entropy": 1.5, "settings/temperature": 0.7}]


def test_the_section_sets_samples_beside_real_text_and_has_no_finding(make_run):
    run = make_run(metrics=METRICS, tables={"samples": ROWS})
    section = samples_section(load_runs([run]))
    assert section.finding is None
    assert section.blocks[0].rows == [["Samples", "2.500", "0.2500"], ["Real text", "3", "–"]]
    assert section.blocks[3].rows == [["temperature", "0.7"]]
    assert "&lt;b&gt;to be" in write_report([run]).path.read_text(encoding="utf-8")


def test_runs_without_samples_are_left_out(make_run):
    runs = [make_run("a", METRICS, model={"width": 1}), make_run("b", {"val/loss": 1.0}, model={"width": 2})]
    assert [row[1] for row in samples_section(load_runs(runs)).blocks[0].rows] == ["width=1"] * 2
    assert samples_section(load_runs(runs[1:])) is None
