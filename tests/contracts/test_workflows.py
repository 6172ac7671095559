"""What every workflow promises."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm import RunFolder, testing
from lightning_lm.callbacks import EMA
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config, tiny_of
from tests.running import assert_identical, dying_at, fit, in_processes, on_ranks, results

pytestmark = pytest.mark.parametrize("workflow", TRAINED)

WITH_EMA = ("-c", "callbacks/ema")
STRATEGIES = {
    "single": (),
    "ddp": ("-c", "trainer/ddp", "--trainer.accelerator=cpu", "--trainer.devices=2"),
    "fsdp": ("-c", "trainer/fsdp", "--trainer.accelerator=cpu", "--trainer.devices=2"),
}


def skip_if_refused(workflow, strategy):
    if strategy == "fsdp" and hasattr(tiny_of(workflow), "NO_FSDP"):
        pytest.skip("this workflow refuses FSDP2")


def makers(config):
    return (partial(instance, config[part]) for part in ("model", "data"))


def test_a_stock_trainer_learns(workflow, tiny):
    testing.check_learns(*makers(tiny_config(workflow, tiny)), margin=0.01)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_run_resumes_as_the_same_run(workflow, strategy, tiny):
    skip_if_refused(workflow, strategy)
    ranks = 1 if strategy == "single" else 2
    config = tiny_config(workflow, tiny, dropout=0.1, max_steps=8, accumulate_grad_batches=2, val_check_interval=4)
    config["trainer"]["check_val_every_n_epoch"] = None
    config["trainer"]["callbacks"].append({"class_path": "tests.running.DieAt"})
    config["data"]["init_args"].update(batch_size=4 // ranks, num_workers=int(strategy == "single"))
    config["checkpoints"]["every_n_steps"] = 1 if strategy == "single" else 2

    def run(folder):
        return lambda: fit(config, folder, *WITH_EMA, *STRATEGIES[strategy], "--ckpt_path", "last")

    if ranks == 1:
        run("whole")()  # Here, so that the children inherit whatever the workflow imports and caches on first use.
    else:
        on_ranks(run("whole"), ranks)
    for step in (0, 3, 7) if strategy == "single" else (5,):
        assert in_processes(dying_at(step, signal.SIGKILL, run("killed")), ranks) == [-signal.SIGKILL] * ranks
    on_ranks(run("killed"), ranks)
    assert_identical(results("whole"), results("killed"))


def test_a_stock_trainer_resumes_exactly(workflow, tiny):
    testing.check_resume(*makers(tiny_config(workflow, tiny, dropout=0.1)), make_callbacks=lambda: [EMA(0.9)])


def test_ddp_agrees_with_one_process(workflow, tiny):
    config = tiny_config(workflow, tiny, dropout=0.0)

    def make_callbacks():
        return [EMA(), *map(instance, config["trainer"]["callbacks"])]

    running.import_for_children()
    testing.check_ranks(*makers(config), "ddp", tiny_of(workflow).SGD_RATE, make_callbacks)


@pytest.mark.parametrize("saved", [{"save_on_train_epoch_end": False}, {"save_on_train_epoch_end": True}])
def test_resume_is_exact_from_wherever_a_stock_checkpoint_was_saved(workflow, saved, tiny, tmp_path):
    config = tiny_config(workflow, tiny, dropout=0.1)

    def run(folder, ckpt_path=None):
        module, ema = instance(config["model"]), EMA(0.9)
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saved)
        trainer = running.trainer(
            max_steps=5,
            limit_train_batches=4,
            accumulate_grad_batches=2,
            val_check_interval=0.5,
            callbacks=[ema, saver],
        )
        trainer.fit(module, instance(config["data"]), ckpt_path=ckpt_path)
        with ema.averaged(module):
            averaged = {name: value.clone() for name, value in module.state_dict().items()}
        return module.state_dict(), averaged

    whole = run("whole")
    checkpoints = sorted(tmp_path.glob("whole/step=[1-4]*.ckpt"))
    assert checkpoints
    for checkpoint in checkpoints:
        torch.testing.assert_close(run(checkpoint.stem, checkpoint), whole, rtol=0, atol=0, msg=checkpoint.name)


@pytest.fixture(scope="module")
def run_alone():
    """Each workflow's results on one process, which all strategies are compared with."""
    return {}


@pytest.mark.parametrize("strategy", ["fsdp", "accumulated"])
def test_ranks_and_accumulation_agree_with_one_process(workflow, strategy, tiny, run_alone):
    skip_if_refused(workflow, strategy)
    config = tiny_config(workflow, tiny, dropout=0.0, max_steps=7)
    # Adam would turn the rounding noise in a gradient that should be 0 into a full step.
    config["model"]["init_args"]["optimizer"] = "sgd"
    config["model"]["init_args"]["learning_rate"] = tiny_of(workflow).SGD_RATE
    if workflow not in run_alone:
        run_alone[workflow] = results(fit(config, "alone", *WITH_EMA).path)
    config["data"]["init_args"]["batch_size"] = 2
    if strategy == "accumulated":
        fit(config, "split", *WITH_EMA, "--trainer.accumulate_grad_batches=2")
    else:
        on_ranks(lambda: fit(config, "split", *WITH_EMA, *STRATEGIES[strategy]))

    expected, found = run_alone[workflow], results("split")
    for name in ("weights", "average"):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-5)
    assert found["summary"] == pytest.approx(expected["summary"], rel=1e-4, abs=1e-5)
    losses = [[row["train/loss"] for row in run["metrics"] if "train/loss" in row] for run in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    share = RunFolder(Path("split")).summary()["perf/parameter_share"]
    assert share == pytest.approx(0.5 if strategy == "fsdp" else 1, abs=0.05)


def test_a_checkpoint_is_plain_data_and_rebuilds_the_module(workflow, tiny):
    testing.check_checkpoint(*makers(tiny_config(workflow, tiny)))
