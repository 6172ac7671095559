"""Synthetic run folders, and a reader for the pages made from them."""

import csv
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest

from lightning_lm.report import write_report
from lightning_lm.runs.folder import RunFolder


@pytest.fixture
def make_run(tmp_path):
    """`metrics` maps a name to {step: value}, or to a number that is logged once, at step 100."""

    def make(name="run", metrics=None, *, seed=0, model=None, config=None, finished=True, tables=None, **record):
        run = RunFolder(tmp_path / name)
        run.update_record(finished=finished, **record)
        run.write_config(
            {
                "seed_everything": seed,
                "trainer": {"default_root_dir": str(run.path)},
                "model": {"class_path": "lightning_lm.MemorizationModule", "init_args": model or {}},
                **(config or {}),
            }
        )
        series = {key: value if isinstance(value, dict) else {100: value} for key, value in (metrics or {}).items()}
        rows = [{"step": step, "epoch": 0, key: value} for key, one in series.items() for step, value in one.items()]
        with run.metrics_file.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["step", "epoch", *series])
            writer.writeheader()
            writer.writerows(sorted(rows, key=lambda row: row["step"]))
        if finished:
            run.write_summary({key: one[max(one)] for key, one in series.items()})
        for table, table_rows in (tables or {}).items():
            run.write_table(table, table_rows)
        return run

    return make


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""
    children: list = field(default_factory=list)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.path, self.finding = report.path, report.finding
        self.html = report.path.read_text(encoding="utf-8")
        self.elements, self._open = [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        self.elements.append(element)
        if self._open:
            self._open[-1].children.append(element)
        if tag not in ("meta", "img"):
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def texts(self, selector):
        """The text of each element with a tag, or with a `.class`."""
        return [one.text for one in self.elements if selector in (one.tag, f".{one.attributes.get('class')}")]

    @property
    def rows(self):
        return [[cell.text for cell in one.children] for one in self.elements if one.tag == "tr"]

    @property
    def plots(self):
        return {file.stem: file for file in self.path.parent.glob("*plots/*.svg")}


@pytest.fixture
def page_of(tmp_path):
    def write(*runs, **options):
        return Page(write_report(runs, tmp_path / "comparison.html" if len(runs) > 1 else None, **options))

    return write
