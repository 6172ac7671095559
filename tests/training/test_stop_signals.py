"""A signal stops a run soon, and the run that resumes is the undisturbed one."""

import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_lm import best_checkpoint, last_checkpoint
from lightning_lm.callbacks import EMA, MMLU, Checkpointer, GenerationMetrics, RunRecorder
from lightning_lm.ranks import map_in_batches
from lightning_lm.testing.running import strategy_options
from tests import running
from tests.contracts.discovery import instance, tiny_config
from tests.running import assert_identical, final_state, in_processes, results

STOPPED = 128 + signal.SIGTERM


class SignalInValidation(L.Callback):
    """Signals the last rank in the first batch of a validation, or in the work after it. Nothing more may be done."""

    def __init__(self, step=None, in_work=False):
        self.step, self.in_work = step, in_work
        self.sent, self.validations = False, 0

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state_dict):
        self.validations = state_dict["validations"]

    def on_validation_start(self, trainer, pl_module):
        self.validations += not trainer.sanity_checking

    def on_validation_batch_end(self, trainer, *_):
        self.work(trainer, signals=not self.in_work)

    def on_validation_epoch_end(self, trainer, pl_module):
        map_in_batches(lambda items: [self.work(trainer, signals=self.in_work)], range(4), 1)
        pl_module.log("validations", float(self.validations), sync_dist=True)

    def work(self, trainer, signals):
        assert not self.sent
        if signals and trainer.global_step == self.step:
            self.sent = True
            if trainer.global_rank == trainer.world_size - 1:
                signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("strategy", "options", "stops"),
    [
        # The sanity check, the middle of an epoch (twice over), its end, and the validation that ends the run.
        (
            "single",
            {"max_steps": 8, "val_check_interval": 3},
            [(0, False), (3, True), (3, False), (6, True), (8, False)],
        ),
        ("single", {"max_epochs": 1, "val_check_interval": 3, "accumulate_grad_batches": 2}, [(1, True), (3, False)]),
        ("fsdp", {"max_steps": 2, "val_check_interval": 1}, [(1, False), (2, True)]),
    ],
)
def test_a_validation_is_cut_short_and_done_again(tiny, strategy, options, stops):
    config = tiny_config("memorization", tiny)
    config["data"]["init_args"]["eval_batch_size"] = 1

    def run(folder, *stop):
        def train():
            probe = GenerationMetrics(prompt_length=2, continuation_length=2, sample_size=2, text_metrics=False)
            saver = Checkpointer(monitor="val/loss")
            callbacks = [probe, EMA(), SignalInValidation(*stop), RunRecorder(resume=True), saver]
            settings = {**options, **strategy_options(strategy), "log_every_n_steps": 1}
            trainer = running.trainer(callbacks=callbacks, default_root_dir=folder, **settings)
            trainer.fit(instance(config["model"]), instance(config["data"]), ckpt_path=last_checkpoint(folder))

        return set(in_processes(train, strategy_options(strategy)["devices"]))

    assert run("whole") == {0}
    for step, in_work in stops:
        assert run("run", step, in_work) == {STOPPED}
        assert (final_state("run")["global_step"] if last_checkpoint("run") else 0) == step
    assert run("run") == {0}
    assert_identical(results("run"), results("whole"))
    assert best_checkpoint("run").name == best_checkpoint("whole").name
    assert final_state("run")["loops"]["fit_loop"].keys() == final_state("whole")["loops"]["fit_loop"].keys()


class Own(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        self.log("train/loss", loss := (self.weight * batch).square().sum())
        return loss

    def validation_step(self, batch):
        self.log("val/loss", (self.weight - 0.5).abs().sum())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit_own(folder, *callbacks, validation_rows=3, workers=0, **options):
    callbacks = [*callbacks, RunRecorder(resume=True), Checkpointer(monitor="val/loss")]
    trainer = running.trainer(callbacks=callbacks, default_root_dir=folder, log_every_n_steps=1, **options)
    loaders = DataLoader(range(3), num_workers=workers), DataLoader(range(validation_rows), num_workers=workers)
    trainer.fit(module := Own(), *loaders, ckpt_path=last_checkpoint(folder))
    return trainer, module


def signal_at(step, hook="on_before_backward", number=signal.SIGTERM):
    return LambdaCallback(**{hook: lambda trainer, *_: trainer.global_step == step and signal.raise_signal(number)})


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 12}])
def test_so_is_that_of_a_users_own_module(limit):
    def run(folder, *stop):
        return in_processes(lambda: fit_own(folder, SignalInValidation(*stop), EarlyStopping("val/loss"), **limit))

    assert [run("whole"), run("run", 9), run("run", 12), run("run")] == [[0], [STOPPED], [STOPPED], [0]]
    assert_identical(results("run"), results("whole"))
    assert best_checkpoint("run").name == best_checkpoint("whole").name == "step-000009.ckpt"


def test_weights_that_another_callback_has_swapped_in_are_never_saved_as_the_runs():
    def run(folder, *callbacks):
        return in_processes(lambda: fit_own(folder, WeightAveraging(), *callbacks, max_epochs=3))

    assert [run("whole"), run("run", signal_at(6, "on_validation_start"))] == [[0], [STOPPED]]
    stopped, whole = (torch.load(f"{run}/checkpoints/step-000006.ckpt") for run in ("run", "whole"))
    for weights in ("state_dict", "current_model_state"):
        torch.testing.assert_close(stopped[weights], whole[weights], rtol=0, atol=0)


def test_ranks_may_have_different_numbers_of_validation_batches():
    def run():
        options = {**strategy_options("ddp"), "use_distributed_sampler": False, "max_epochs": 1}
        fit_own("run", validation_rows=1 + 2 * torch.distributed.get_rank(), **options)

    running.on_ranks(run)
    assert final_state("run")["global_step"] == 3


def test_a_logger_hears_of_the_last_step_only_after_the_save_and_may_fail(capfd):
    class Dying(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if step == 1:
                Path("seen").write_text(str(last_checkpoint("run")))
                raise BrokenPipeError

    own_handler = LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, lambda *_: os._exit(1)))
    assert in_processes(lambda: fit_own("run", own_handler, signal_at(1), logger=Dying("logs"))) == [STOPPED]
    assert Path("seen").read_text() == "run/checkpoints/step-000002.ckpt"
    assert "Dying lacks what was logged after the signal" in capfd.readouterr().out
    assert [row["step"] for row in results("run")["metrics"]] == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_under_slurm_no_requeue_is_promised_and_an_evaluation_exits_with_the_signals_status(number, caplog):
    def run():
        before = signal.getsignal(number)
        with caplog.at_level("INFO", "lightning.pytorch"):
            L.pytorch._logger.addHandler(caplog.handler)
            trainer, module = fit_own("run", max_epochs=1, plugins=[SLURMEnvironment()])
        assert "max_epochs" in caplog.text and "requeue" not in caplog.text
        assert signal.getsignal(number) == before
        trainer.callbacks.append(signal_at(3, "on_validation_batch_end", number))
        trainer.validate(module, DataLoader(range(3)))

    assert in_processes(run) == [128 + number]


def test_the_workers_of_a_users_own_loader_outlast_a_signal_to_the_whole_job():
    def signal_all(trainer, *_):
        if trainer.global_step == 1:
            # From another process, as a scheduler does: a worker takes its parent's signal for a request to exit.
            workers = [str(worker.pid) for worker in multiprocessing.active_children()]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"; sleep 0.2', "sh", str(os.getpid()), *workers], check=True)

    assert in_processes(lambda: fit_own("run", LambdaCallback(on_before_backward=signal_all), workers=1)) == [STOPPED]
    assert final_state("run")["global_step"] == 2


def test_those_workers_are_seeded_as_lightning_seeds_them():
    def drawn(*callbacks):
        L.seed_everything(0, workers=True)
        loader = DataLoader(range(2), num_workers=1, collate_fn=lambda rows: torch.rand(1))
        batches = []
        watch = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch.item()))
        running.trainer(max_epochs=1, callbacks=[watch, *callbacks], default_root_dir="run").fit(Own(), loader)
        return batches

    assert drawn(Checkpointer()) == drawn()


def test_mmlu_is_cut_short_on_a_sharded_model(tiny):
    config = tiny_config("memorization", tiny)
    exam = MMLU(tiny.mmlu, shots=0, max_length=30, before_training=False)

    def run():
        callbacks = [signal_at(1, "on_validation_epoch_end"), exam, RunRecorder(), Checkpointer()]
        options = {"max_steps": 2, "val_check_interval": 1, **strategy_options("fsdp")}
        trainer = running.trainer(callbacks=callbacks, default_root_dir="run", **options)
        trainer.fit(instance(config["model"]), instance(config["data"]))

    assert in_processes(run, 2) == [STOPPED] * 2
    assert final_state("run")["global_step"] == 1
    assert not Path("run/tables/mmlu.jsonl").exists()
