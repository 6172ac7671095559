"""The files of one run. Imports neither torch nor Lightning."""

import csv
import html
import json
import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lightning_lm.errors import UserError, require_known_format, suggest
from lightning_lm.files import write_json, write_text, written_aside
from lightning_lm.runs.migrations import migrated_config
from lightning_lm.runs.registry import require_same_workflow

RUN_FORMAT_VERSION = 1


@dataclass(frozen=True, init=False)
class RunFolder:
    """Reads and writes a run's files. Reading a folder that holds no run is an error."""

    path: Path

    def __init__(self, path: str | Path) -> None:
        object.__setattr__(self, "path", Path(path))

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def holds_run(self) -> bool:
        """Return whether the folder has any of a run's main files."""
        names = ("run.json", "config.yaml", "metrics.csv", "summary.json", "report.html")
        return any((self.path / name).exists() for name in names) or any(self.checkpoints.glob("*"))

    def occupied(self) -> UserError:
        return UserError(
            f"default_root_dir={str(self.path)!r} already holds a run, which is never overwritten. "
            "Name another folder, or go on with that run: --ckpt_path last, or ckpt_path=last_checkpoint(folder)."
        )

    def require_run_of(self, kind: type) -> None:
        """Refuse to go on in a folder whose run was made by another of our workflows."""
        stored = self.record_so_far().get("module", "")
        if stored.startswith("lightning_lm."):
            require_same_workflow(self.path, stored, kind)

    def id(self) -> str:
        """The run's id, or a new one if it has not begun. Give it to `WandbLogger` to continue the run there."""
        return self.record_so_far().get("id") or secrets.token_hex(6)

    def record(self) -> dict[str, Any]:
        """Return what the run was made with, and whether it finished."""
        self._require_run()
        return self.record_so_far()

    def record_so_far(self) -> dict[str, Any]:
        """Return the record, which is empty for a run that has not begun."""
        record = self._read_json("run.json")
        require_known_format(self.path, record.get("format_version", 0), RUN_FORMAT_VERSION)
        return record

    def update_record(self, **entries: Any) -> None:
        write_json(self.path / "run.json", {"format_version": RUN_FORMAT_VERSION, **self.record_so_far(), **entries})

    def config(self) -> dict[str, Any]:
        """Return the run's settings, from `config.yaml`."""
        self._require_run()
        file = self.path / "config.yaml"
        return migrated_config(yaml.safe_load(file.read_bytes()) or {}) if file.exists() else {}

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    def summary(self) -> dict[str, float]:
        """Return each metric's final value."""
        self._require_run()
        return self._read_json("summary.json")

    def write_summary(self, summary: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity; metrics.csv keeps them.
        write_json(
            self.path / "summary.json",
            {name: summary[name] for name in sorted(summary) if math.isfinite(summary[name])},
        )

    def metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, each with `step`, `epoch` and the metrics that were logged in it."""
        self._require_run()
        if not self.metrics_file.exists():
            return []
        text = self.metrics_file.read_text(encoding="utf-8")
        whole_lines = text[: text.rfind("\n") + 1].splitlines()  # A kill can leave half a row at the end.
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(whole_lines)]

    def table(self, name: str) -> list[dict[str, Any]]:
        """Return the rows of `tables/<name>.jsonl`."""
        file = self._table_file(name)
        if not file.exists():
            self._require_run()
            names = self.table_names()
            raise UserError(
                f"The run {str(self.path)!r} has no table {name!r}.{suggest(name, names)} "
                f"Its tables are: {', '.join(names) or 'none'}."
            )
        with file.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    def table_names(self) -> list[str]:
        """Return the names that `table` takes."""
        return sorted(file.stem for file in self.path.glob("tables/*.jsonl"))

    def write_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        write_json_lines(self._table_file(name), rows)

    def _repr_html_(self) -> str | None:
        """Return the run's page for a notebook, or None if it has none yet."""
        return framed_page(self.report_file)

    def _require_run(self) -> None:
        if not self.holds_run():
            others = [str(path) for path in self.path.parent.glob("*") if RunFolder(path).holds_run()]
            raise UserError(
                f"{self.path} holds no run: expected a folder with run.json or metrics.csv in it."
                f"{suggest(str(self.path), others)}"
            )

    def _table_file(self, name: str) -> Path:
        return self.path / "tables" / f"{name}.jsonl"

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            return json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}. Restore it from a copy of the run.") from error


def framed_page(page: Path) -> str | None:
    """Return a page as a frame, in which its styles stay and no script runs. It is None if there is no such page."""
    if page.suffix.lower() not in (".html", ".htm") or not page.is_file():
        return None
    content = html.escape(page.read_text(encoding="utf-8"))
    return (
        f'<iframe sandbox srcdoc="{content}" style="width: 100%; height: 600px; border: 0; background: white"></iframe>'
    )


def write_json_lines(file: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace `file` with one JSON object a line. A number that is not finite becomes null."""
    with written_aside(file) as partial, partial.open("w", encoding="utf-8") as lines:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            lines.write(json.dumps(finite, ensure_ascii=False) + "\n")
