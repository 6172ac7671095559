from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_lm import RunFolder, UserError
from lightning_lm.callbacks import RunRecorder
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
