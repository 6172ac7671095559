"""What a released version stored must open and resume in every later one. Migrate the code, never these files."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_lm import RunFolder
from tests.contracts.discovery import WORKFLOWS
from tests.running import command
from tests.stored_runs.make import RESUMED_TO, on_one_process, resume

RUNS = sorted(Path(__file__).parent.glob("*/runs/*"))


def test_every_workflow_has_a_stored_run():
    assert {run.name for run in RUNS} >= set(WORKFLOWS)


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_a_stored_run_opens_and_resumes(stored):
    shutil.copytree(stored.parents[1], ".", dirs_exist_ok=True)
    run = RunFolder(Path("runs", stored.name))
    summary, metrics = run.summary(), run.metrics()

    command("report", run.path)
    assert run.report_file.stat().st_size > 1000
    command("export", run.path, "--to", "exported")
    assert list(Path("exported").glob("*.safetensors"))
    command("validate", "--ckpt_path", run.path, "--trainer.default_root_dir=measured", *on_one_process(run.path))
    assert RunFolder(Path("measured")).summary()["val/loss"] == pytest.approx(summary["val/loss"], rel=1e-4)

    resume(run.path)
    assert run.record()["step"] == RESUMED_TO and run.metrics()[: len(metrics)] == metrics
    expected = json.loads(Path("resumed_losses.json").read_text())[stored.name]
    assert run.summary()["val/loss"] == pytest.approx(expected, rel=1e-3)
