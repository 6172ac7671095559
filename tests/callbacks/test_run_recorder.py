from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_lm import RunFolder, UserError, last_checkpoint
from lightning_lm.callbacks import Checkpointer, RunRecorder
from tests import running
from tests.callbacks.test_checkpointer import Valley


def fit():
    trainer = running.trainer(max_steps=8, callbacks=[RunRecorder()], default_root_dir="run")
    trainer.fit(Valley(), DataLoader(range(3)), DataLoader([0]))
    return RunFolder(Path("run"))


def test_a_foreign_run_ends_with_a_validation_and_gets_a_whole_folder():
    run = fit()
    assert [list(row.values()) for row in run.metrics()] == [[3, 0, 4], [6, 1, 1], [8, 2, 1]]
    assert run.summary()["val/loss"] == run.summary()["perf/parameter_share"] == 1
    assert run.record()["parameters"] == {"total": 2, "trainable": 1}
    assert run.config()["trainer"]["max_steps"] == 8
    assert "val/loss" in run.report_file.read_text()


def test_a_folder_that_holds_a_run_is_refused():
    metrics = fit().metrics()
    with pytest.raises(UserError, match="already holds a run"):
        fit()
    assert RunFolder(Path("run")).metrics() == metrics


def attempt(dirpath=None, ckpt_path=None, at_step_7=lambda: None):
    hook = LambdaCallback(on_before_backward=lambda trainer, *_: trainer.global_step == 7 and at_step_7())
    callbacks = [RunRecorder(resume=True), Checkpointer(every_n_epochs=1, dirpath=dirpath), hook]
    trainer = running.trainer(max_steps=8, callbacks=callbacks, default_root_dir="run")
    trainer.fit(Valley(), DataLoader(range(3)), DataLoader([0]), ckpt_path=ckpt_path)


@pytest.mark.parametrize("dirpath", ["run/checkpoints", "scratch"])
def test_earlier_rows_are_kept_wherever_the_checkpoints_are(dirpath):
    with pytest.raises(ZeroDivisionError):
        attempt(dirpath, at_step_7=lambda: 1 / 0)
    with pytest.raises(UserError, match="already holds a run"):
        attempt(dirpath)
    attempt(dirpath, last_checkpoint(dirpath))
    assert [row["step"] for row in RunFolder(Path("run")).metrics()][:2] == [3, 6]


def test_a_second_job_is_kept_out_while_the_first_runs():
    def second():
        with pytest.raises(UserError, match="Another job"):
            attempt(ckpt_path=last_checkpoint("run"))

    attempt(at_step_7=lambda: running.on_ranks(second, 1))
    assert not Path("run/run.lock").exists()
