import signal
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_lm import UserError, best_checkpoint, last_checkpoint
from lightning_lm.callbacks import Checkpointer, CheckpointPruner
from tests import running
from tests.callbacks.test_ema import Counter


class Valley(Counter):
    def validation_step(self, batch):
        self.log("val/loss", abs(self.global_step - 7.0))


def saved_steps(checkpointer, **options):
    trainer = running.trainer(max_epochs=5, callbacks=[checkpointer], default_root_dir="run", **options)
    trainer.fit(Valley(), DataLoader(range(3 * trainer.accumulate_grad_batches)), DataLoader([0]))
    return sorted(int(path.stem.removeprefix("step-")) for path in Path("run/checkpoints").iterdir())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [15]),
        ({"every_n_steps": 4}, [4, 8, 12, 15]),
        ({"every_n_epochs": 2}, [6, 12, 15]),
        ({"count": 3}, [5, 10, 15]),
    ],
)
def test_intervals_count_optimizer_steps(settings, expected, accumulation):
    assert saved_steps(Checkpointer(**settings), accumulate_grad_batches=accumulation) == expected
    assert best_checkpoint("run") == last_checkpoint("run") == Path("run/checkpoints/step-000015.ckpt")


def test_a_monitored_run_means_its_best_checkpoint():
    assert saved_steps(Checkpointer(every_n_steps=7, monitor="val/loss")) == [3, 6, 7, 14, 15]
    assert best_checkpoint("run").name == "step-000006.ckpt"


def test_a_mistyped_monitor_is_named_before_training():
    with pytest.raises(UserError, match="Did you mean 'val/loss'"):
        saved_steps(Checkpointer(monitor="val_loss"))


def test_an_earlier_run_is_not_overwritten():
    saved_steps(Checkpointer())
    with pytest.raises(UserError, match="last_checkpoint"):
        saved_steps(Checkpointer())


def test_a_step_that_is_saved_already_can_still_become_the_best():
    saver = Checkpointer(every_n_steps=1, monitor="val/loss")
    saved_steps(saver, accumulate_grad_batches=2, val_check_interval=3)
    assert best_checkpoint("run").name == "step-000007.ckpt"
    assert not list(Path("run/checkpoints").glob("*.damaged*"))


def test_weights_only_saves_neither_hide_nor_displace_the_one_to_resume_from():
    def fail(trainer, *_):
        if trainer.global_step == 7:
            raise InterruptedError

    stock = ModelCheckpoint("run/checkpoints", save_weights_only=True, every_n_train_steps=1, save_top_k=-1)
    callbacks = [LambdaCallback(on_before_backward=fail), CheckpointPruner(1), Checkpointer(every_n_steps=4), stock]
    with pytest.raises(InterruptedError):
        running.trainer(max_steps=9, callbacks=callbacks, default_root_dir="run").fit(
            Valley(), DataLoader(range(3)), DataLoader([0])
        )
    assert last_checkpoint("run").name == "step-000004.ckpt"


def test_a_failed_save_is_raised_on_every_rank():
    Path("file").touch()

    def run():
        with pytest.raises(UserError, match="could not be written"):
            saved_steps(Checkpointer(every_n_steps=2, dirpath="file/below"), devices=2, strategy="ddp")

    running.on_ranks(run)


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 15), (signal.SIGUSR1, 3)])
def test_a_signal_in_the_last_validation_or_slurms_own_saves_and_exits(number, step):
    class Signalled(Checkpointer):
        def on_validation_start(self, trainer, pl_module):
            if trainer.global_step == step:
                signal.raise_signal(number)

    def run():
        saved_steps(Signalled(), plugins=[SLURMEnvironment()] if number == signal.SIGUSR1 else [])

    assert running.in_processes(run) == [128 + number]
    assert [path.name for path in Path("run").rglob("*.ckpt")] == [f"step-{step:06d}.ckpt"]
