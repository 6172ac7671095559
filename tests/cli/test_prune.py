import json
import os

import pytest
import torch

from lightning_lm.cli.main import main
from lightning_lm.runs.checkpoints import pruning
from lightning_lm.runs.checkpoints.choice import SCORES_KEY


def lightning_run(folder, steps, losses=None):
    folder.mkdir(parents=True)
    for step in steps:
        scores = {"val/loss": {"mode": "min", "value": losses[step]}} if losses else {}
        content = {"global_step": step, "state_dict": {"weight": torch.zeros(500)}, SCORES_KEY: scores}
        torch.save(content, folder / f"step-{step}.ckpt")
    return folder


def hugging_face_run(folder, steps, best=None):
    for step in steps:
        (folder / f"checkpoint-{step}").mkdir(parents=True)
        (folder / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": best}))
        (folder / f"checkpoint-{step}" / "model.safetensors").write_bytes(bytes(2_000_000 if step == 9 else 10))
    return folder


def names(folder):
    return {path.name for path in folder.iterdir()}


def line_about(name, output):
    (line,) = [line for line in output.splitlines() if f"{name}  (" in line]
    return line


def test_each_folder_is_a_run_and_the_output_says_why_each_stays(tmp_path, capsys):
    scored = lightning_run(tmp_path / "a" / "checkpoints", [8, 9, 10, 100], {8: 0.25, 9: 3.0, 10: 2.0, 100: 1.0})
    short = lightning_run(tmp_path / "b" / "deep" / "checkpoints", [1])
    theirs = hugging_face_run(tmp_path / "c", [7, 9, 10, 100, 200, 300], best="out/checkpoint-7")
    for step in (200, 300):
        (theirs / f"checkpoint-{step}" / "trainer_state.json").unlink()
    for path in (theirs / "checkpoint-200", theirs / "checkpoint-200" / "model.safetensors"):
        os.utime(path, (0, 0))
    assert main(["prune", str(tmp_path), "--keep", "2"]) == 0
    assert names(scored) == {"step-8.ckpt", "step-10.ckpt", "step-100.ckpt"}
    assert names(short) == {"step-1.ckpt"}
    assert names(theirs) == {"checkpoint-7", "checkpoint-10", "checkpoint-100", "checkpoint-300"}
    output = capsys.readouterr().out
    assert "the best by val/loss (0.25)" in line_about("step-8.ckpt", output)
    assert "best_model_checkpoint" in line_about("checkpoint-7", output)
    assert "last hour" in line_about("checkpoint-300", output)
    assert output.endswith("Deleted 3 (2.0 MB) and kept 8.\n")


def test_a_dry_run_lists_sizes_and_changes_nothing(tmp_path, capsys):
    hugging_face_run(tmp_path, [9, 10])
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert main(["prune", str(tmp_path), "--keep", "1", "--dry-run"]) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    output = capsys.readouterr().out
    assert line_about("checkpoint-9", output).split()[:4] == ["would", "delete", "2.0", "MB"]
    assert output.endswith("Would delete 1 (2.0 MB) and keep 1. Nothing was changed.\n")


def test_links_are_not_followed_and_their_targets_stay(tmp_path, capsys):
    outside = lightning_run(tmp_path / "outside", [1, 2, 900])
    run = hugging_face_run(lightning_run(tmp_path / "tree" / "run", [3, 4, 5, 6]), [1, 2, 3])
    (tmp_path / "tree" / "linked-run").symlink_to(outside)
    (tmp_path / "tree" / "chosen.ckpt").symlink_to(run / "step-4.ckpt")
    (run / "last.ckpt").symlink_to("step-3.ckpt")
    (run / "step-1.ckpt").symlink_to(outside / "step-1.ckpt")
    (run / "step-900.ckpt").symlink_to(outside / "step-900.ckpt")
    (run / "loop.ckpt").symlink_to("loop.ckpt")
    (run / "checkpoint-1" / "data").symlink_to(outside)
    (run / "checkpoint-1" / "weights").symlink_to("model.safetensors")
    (run / "checkpoint-3" / "base.safetensors").symlink_to(run / "checkpoint-2" / "model.safetensors")
    before = names(run)
    assert main(["prune", str(tmp_path / "tree"), "--keep", "1"]) == 0
    assert before - names(run) == {"step-5.ckpt", "checkpoint-1"}
    assert "the link last.ckpt" in line_about("step-3.ckpt", capsys.readouterr().out)

    assert main(["prune", str(tmp_path / "tree" / "linked-run"), "--keep", "1"]) == 1
    assert f"Name the folder itself: {outside}" in capsys.readouterr().err
    assert names(outside) == {"step-1.ckpt", "step-2.ckpt", "step-900.ckpt"}


def test_a_refused_deletion_is_reported_after_the_rest_is_done(tmp_path, capsys, monkeypatch):
    run = lightning_run(tmp_path / "run", [1, 2, 3])

    def remove(path):
        if path.name == "step-1.ckpt":
            raise PermissionError(13, "Permission denied")
        path.unlink()

    monkeypatch.setattr(pruning, "remove", remove)
    assert main(["prune", str(run), "--keep", "1"]) == 1
    assert names(run) == {"step-1.ckpt", "step-3.ckpt"}
    assert "1 could not be deleted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folder", "keep", "message"),
    [("run", "0", "--keep 0: expected at least 1"), ("run", "-1", "--keep -1"), ("missing", "1", "is no folder")],
)
def test_mistakes_are_refused(tmp_path, capsys, folder, keep, message):
    run = lightning_run(tmp_path / "run", [1, 2])
    assert main(["prune", str(tmp_path / folder), "--keep", keep]) == 1
    assert message in capsys.readouterr().err
    assert len(names(run)) == 2


def test_a_tree_without_checkpoints_says_so(tmp_path, capsys):
    assert main(["prune", str(tmp_path), "--keep", "1"]) == 0
    assert capsys.readouterr().out == f"No checkpoints under {tmp_path}.\n"
