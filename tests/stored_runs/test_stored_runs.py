"""What a released version stored must open and resume in every later one. Migrate the code, never these files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from lightning_lm import RunFolder, best_checkpoint
from lightning_lm.data.store import TokenStore
from lightning_lm.report.runs import load_runs
from lightning_lm.runs.checkpoints.files import read_outline
from tests.contracts.discovery import WORKFLOWS
from tests.running import command
from tests.stored_runs.make import RESUMED_TO, on_one_process, resume

RUNS = sorted(Path(__file__).parent.glob("*/runs/*"))

# Two of their seven validation sequences equal training sequences, and counted in the stored val/loss.
LEAKED = {"0.1.0/runs/memorization", "0.1.0/runs/sharded"}


def sequences(run, split):
    with np.load(run / "manifest" / "sequences.npz") as table:
        places = np.flatnonzero(table["splits"] == ["train", "val"].index(split))
    return [TokenStore(run / "manifest")[place].tolist() for place in places]


def plain_loss(export, rows):
    model, rows = AutoModelForCausalLM.from_pretrained(export), [torch.tensor([row]) for row in rows]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def test_the_first_releases_command_for_a_quickstart_still_resumes_with_that_releases_settings(capsys):
    shutil.copytree(Path(__file__).parent / "0.1.0", ".", dirs_exist_ok=True)
    words = [
        "-c",
        "masked_diffusion/quickstart",
        "--ckpt_path=last",
        "--trainer.default_root_dir=runs/masked_diffusion",
    ]
    stored = RunFolder("runs/masked_diffusion").config()
    del stored["checkpoints"]["every_n_steps"]  # The recipe's is to show.
    Path("tiny.yaml").write_text(yaml.safe_dump(stored))
    for steps in (5, 6):
        command("fit", *words, "-c", "tiny.yaml", f"--trainer.max_steps={steps}")
        assert RunFolder("runs/masked_diffusion").config()["checkpoints"]["every_n_steps"] == 400
        assert "the recipe `longer`" in capsys.readouterr().out


def test_every_workflow_has_a_stored_run():
    assert {run.name for run in RUNS} >= set(WORKFLOWS)


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_a_stored_run_opens_and_resumes(stored, capsys):
    shutil.copytree(stored.parents[1], ".", dirs_exist_ok=True)
    run = RunFolder(Path("runs", stored.name))
    summary, metrics = run.summary(), run.metrics()

    command("report", run.path)
    assert run.report_file.stat().st_size > 1000
    command("export", run.path, "--to", "exported")
    assert list(Path("exported").glob("*.safetensors"))
    command("validate", "--ckpt_path", run.path, "--trainer.default_root_dir=measured", *on_one_process(run.path))
    leaked = stored.relative_to(Path(__file__).parent).as_posix() in LEAKED
    expected = summary["val/loss"]
    if leaked:
        assert "These figures are corrected: 2 such rows are left out" in capsys.readouterr().out
        trained, held_out = sequences(stored, "train"), sequences(Path("measured"), "val")
        assert [row in held_out for row in sequences(stored, "val")].count(False) == 2
        assert not any(row in trained for row in held_out)
        expected = plain_loss("exported", held_out)
    assert RunFolder(Path("measured")).summary()["val/loss"] == pytest.approx(expected, rel=1e-4)

    if not on_one_process(run.path):
        command("fit", "--ckpt_path", run.path)
        assert "is finished, and is left as it is" in capsys.readouterr().out
    resume(run.path)
    assert not [change for change in run.record()["changes"] if change["setting"].startswith("model.")]
    assert run.record()["step"] == RESUMED_TO and run.metrics()[: len(metrics)] == metrics
    found = run.summary()["val/loss"]
    if leaked:  # The stored loss is of the stored rows.
        assert sequences(run.path, "train") == trained
        assert min(load_runs([run])[0].history["val/loss"]) > metrics[-1]["step"]
        assert read_outline(best_checkpoint(run.path))["global_step"] > metrics[-1]["step"]
        command("export", run.path, "--to", "resumed")
        assert found == pytest.approx(plain_loss("resumed", held_out), rel=1e-4)
        found = plain_loss("resumed", sequences(stored, "val"))
    assert found == pytest.approx(json.loads(Path("resumed_losses.json").read_text())[stored.name], rel=1e-3)
