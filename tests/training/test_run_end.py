"""A run that is at its end, or seems to be: its folder must say only what was done."""

import shutil
import signal
from pathlib import Path

import lightning as L
import pytest

from lightning_lm import best_checkpoint
from tests.contracts.discovery import tiny_config
from tests.running import assert_identical, dying_at, fit, in_processes, refusal, results
from tests.training.test_resume import AGAIN, LAST, snapshot


@pytest.fixture
def config(tiny):
    config = tiny_config("memorization", tiny, num_sanity_val_steps=0)
    config["trainer"]["callbacks"] = []
    return config


class FailsInTest(L.Callback):
    def on_test_start(self, trainer, pl_module):
        if not Path("failed").exists():
            Path("failed").touch()
            raise InterruptedError


def test_settings_are_recorded_only_if_a_step_uses_them(config, capsys):
    run = fit(config, "run")
    before = snapshot("run")
    assert "max_steps=2: the checkpoint, at step 4" in refusal(capsys, *AGAIN, "--trainer.max_steps=2", config=config)
    assert "never used: model.learning_rate was" in refusal(capsys, *AGAIN, "--model.learning_rate=0.5", config=config)
    assert snapshot("run") == before
    fit(config, "run", "--trainer.max_steps=5", *LAST)
    assert run.record()["changes"] == [{"step": 4, "setting": "trainer.max_steps", "was": 4, "now": 5}]


def test_a_changed_test_file_or_a_damaged_end_is_not_finished(config, tiny, capsys):
    config["data"]["init_args"]["test"] = shutil.copy(tiny.unseen_text, "test.txt")
    run = fit(config, "run")
    first = run.summary()
    Path("test.txt").write_text(Path("test.txt").read_text().upper())
    second = fit(config, "run", *LAST).summary()
    assert second["test/loss"] != first["test/loss"] and second["perf/fit_seconds"] == first["perf/fit_seconds"]
    (run.checkpoints / "step-000004.ckpt").write_bytes(b"x")
    assert fit(config, "run", *LAST).summary()["test/loss"] == second["test/loss"]
    assert "Resuming from step 2" in capsys.readouterr().out


def test_a_time_limit_does_not_finish_a_run(config, capsys):
    run = fit(config, "run", "--trainer.max_time=00:00:00:00")
    assert not run.record()["finished"] and "before its end" in capsys.readouterr().out
    assert fit(config, "run", *LAST).record()["step"] == 4 and run.record()["finished"]


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_stripped_run_still_gets_its_test(config, tiny, capsys, stops_early):
    config["data"]["init_args"]["test"] = tiny.unseen_text
    stopper = {"monitor": "val/loss", "stopping_threshold": 99.0 * stops_early}
    config["trainer"]["val_check_interval"] = 2
    config["trainer"]["callbacks"] = [
        {"class_path": "lightning_lm.callbacks.CheckpointPruner", "init_args": {"strip_finished": True}},
        {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": stopper},
        {"class_path": f"{__name__}.FailsInTest"},
    ]
    with pytest.raises((InterruptedError, AssertionError)):
        fit(config, "run")
    run = fit(config, "run", *LAST)
    assert [row["step"] for row in run.metrics() if "test/loss" in row] == [2 if stops_early else 4]
    fit(config, "run", *LAST)
    assert "left as it is" in capsys.readouterr().out


def test_a_best_in_the_middle_of_an_accumulation_is_saved_named_and_resumed_from(tiny, capsys):
    config = tiny_config(
        "memorization", tiny, dropout=0.1, max_steps=3, accumulate_grad_batches=2, val_check_interval=3
    )
    config["trainer"]["callbacks"].append({"class_path": "tests.running.DieAt"})
    config["checkpoints"] = {"monitor": "val/loss", "mode": "max", "every_n_steps": 3}
    run = fit(config, "whole")
    first = next(row for row in run.metrics() if "val/loss" in row)
    assert best_checkpoint("whole").name == "step-000001.ckpt"
    assert (run.summary()["best/step"], run.summary()["best/val/loss"]) == (1, first["val/loss"])
    assert "its best checkpoint, at step 1" in capsys.readouterr().out
    assert in_processes(dying_at(2, signal.SIGKILL, lambda: fit(config, "run"))) == [-signal.SIGKILL]
    assert_identical(results(fit(config, "run", *LAST).path), results("whole"))
