import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_lm import RunFolder, UserError, last_checkpoint
from lightning_lm.callbacks import Checkpointer, RunRecorder
from lightning_lm.report.runs import load_runs
from tests import running
from tests.callbacks.test_checkpointer import Valley
from tests.contracts.discovery import instance, tiny_config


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


class Underscores(L.LightningModule):
    """It names its metrics as Lightning's tutorials do."""

    def __init__(self, last=("val_loss", 0.25)):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.last = last

    def training_step(self, batch, batch_idx):
        self.log("train_loss", 1 / (self.global_step + 1))
        return self.weight.square().sum()

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": 0.5, "val_acc": 0.5} | dict([self.last] if self.global_step == 4 else []))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_underscores(**options):
    trainer = running.trainer(max_steps=4, callbacks=[RunRecorder()], default_root_dir="run", log_every_n_steps=1)
    trainer.fit(Underscores(**options), DataLoader(range(2)), DataLoader([0]))
    return RunFolder("run")


def test_losses_under_other_names_are_drawn_and_give_the_finding(capsys):
    (run,) = load_runs([fit_underscores()])
    assert "After 4 steps the validation loss is 0.2500." in capsys.readouterr().out
    assert run.history["val/loss"] == {2: 0.5, 4: 0.25} and len(run.history["train/loss"]) == 4
    assert Path("run/plots/loss.svg").exists()


@pytest.mark.parametrize("last", [("val_loss", math.nan), ("val_loss", math.inf), ("val_acc", math.nan)])
def test_a_last_validation_that_is_not_finite_is_no_result(last, capsys):
    run = fit_underscores(last=last)
    assert run.record()["finished"] is False and run.record()["stages_done"] == []
    assert f"This run has no result: its last evaluation gave no finite {last[0]}." in capsys.readouterr().out
    assert "the validation loss is" not in run.report_file.read_text()


def test_a_mistyped_folder_or_table_suggests_the_nearest():
    run = fit()
    run.write_table("ledger", [{"a": 1}])
    assert RunFolder("run") == run and run.table("ledger") == [{"a": 1}]
    with pytest.raises(UserError, match="Did you mean 'ledger'"):
        run.table("legder")
    mistyped = RunFolder("rnu")
    for read in (mistyped.summary, mistyped.metrics, mistyped.config, mistyped.record, lambda: mistyped.table("a")):
        with pytest.raises(UserError, match=r"rnu holds no run.*Did you mean 'run'"):
            read()


def test_rows_that_were_left_out_are_recorded_and_shown(tiny):
    config = tiny_config("memorization", tiny)
    data = instance(config["data"])
    hook = LambdaCallback(on_train_start=lambda *_: setattr(data, "left_out", {"val": 3, "test": 0}))
    trainer = running.trainer(max_steps=1, callbacks=[hook, RunRecorder()], default_root_dir="run")
    trainer.fit(instance(config["model"]), data)
    assert RunFolder("run").record()["left_out"] == {"val": 3, "test": 0}
    assert "leave out 3 rows of val, for overlap" in Path("run/report.html").read_text()
