from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_lm import UserError, best_checkpoint, last_checkpoint
from lightning_lm.callbacks import Checkpointer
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
