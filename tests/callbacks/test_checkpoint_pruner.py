import argparse
import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_lm.callbacks.checkpoint_pruner import CheckpointPruner
from lightning_lm.callbacks.checkpointer import Checkpointer
from lightning_lm.errors import UserError
from lightning_lm.runs.checkpoints.choice import best_checkpoint, last_checkpoint
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.runs.checkpoints.inventory import Inventory

# By step. An epoch has two steps.
LOSSES = {2: 0.5, 4: 0.1, 6: 0.9, 8: 0.2, 10: 0.8, 12: 0.7}


class Foreign(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log_dict({"loss": LOSSES.get(self.global_step, 1.0), "other": -abs(self.global_step - 6.0)})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class EMA(L.Callback):
    def state_dict(self):
        return {"average": {"layer.bias": torch.ones(64)}}


def fit(folder, *callbacks, steps=12, ckpt_path=None, module=None, **options):
    trainer = L.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_steps=steps,
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    rows = torch.ones(2, 64)
    trainer.fit(module or Foreign(), DataLoader(rows), DataLoader(rows[:1]), ckpt_path=ckpt_path)
    return trainer


def steps_in(folder):
    return sorted(each.step for each in Inventory().of(folder / "checkpoints") if each.complete)


def resumable(folder):
    return ["optimizer_states" in read_checkpoint(path) for path in sorted(folder.glob("checkpoints/*.ckpt"))]


SAVERS = {
    "ours": lambda: Checkpointer(every_n_steps=2),
    "epoch end": lambda: ModelCheckpoint(save_top_k=-1),
    "validation end": lambda: ModelCheckpoint(save_top_k=-1, save_on_train_epoch_end=False),
    "batch end": lambda: ModelCheckpoint(save_top_k=-1, every_n_train_steps=2),
}


@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_the_last_and_the_best_are_kept_across_a_resume(tmp_path, saver):
    fit(tmp_path, saver(), CheckpointPruner(keep_last=1, keep_best=2, monitor="loss"), steps=6)
    assert steps_in(tmp_path) == [2, 4, 6]
    fit(tmp_path, saver(), CheckpointPruner(1, 2, "loss"), ckpt_path=last_checkpoint(tmp_path))
    assert steps_in(tmp_path) == [4, 8, 12]


def test_it_prunes_as_the_run_goes_keeps_milestones_and_leaves_training_alone(tmp_path):
    seen = []
    watcher = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(steps_in(tmp_path)))
    pruner = CheckpointPruner(keep_last=1, keep_every_n_steps=5, milestones=[3])
    pruned = fit(tmp_path, Checkpointer(every_n_steps=1), pruner, watcher)
    assert seen[3] == [3, 5, 6, 7]  # 6 goes only once the save of 7 is over.
    assert steps_in(tmp_path) == [3, 5, 10, 12]
    alone = fit(tmp_path / "alone", enable_checkpointing=False)
    assert torch.equal(pruned.lightning_module.layer.weight, alone.lightning_module.layer.weight)


@pytest.mark.parametrize(("ranking", "kept"), [({}, [6, 12]), ({"keep_best": 1, "monitor": "loss"}, [4, 6, 12])])
def test_the_run_still_means_the_checkpointers_best(tmp_path, ranking, kept):
    fit(tmp_path, CheckpointPruner(keep_last=1, **ranking), Checkpointer(every_n_steps=2, monitor="other", mode="max"))
    assert steps_in(tmp_path) == kept
    assert best_checkpoint(tmp_path).name == "step-000006.ckpt"


@pytest.mark.parametrize(("top_k", "kept"), [(-1, [4, 12]), (3, [2, 4, 8])])
def test_what_a_model_checkpoint_tracks_stays(tmp_path, top_k, kept):
    saver = ModelCheckpoint(monitor="loss", save_top_k=top_k, save_last="link")
    fit(tmp_path, saver, CheckpointPruner(keep_last=1))
    assert steps_in(tmp_path) == kept
    assert read_checkpoint(saver.best_model_path)["global_step"] == 4
    assert read_checkpoint(saver.last_model_path)["global_step"] == kept[-1]


def test_weights_only_saves_are_noticed_and_ranked(tmp_path):
    fit(tmp_path, ModelCheckpoint(save_top_k=-1, save_weights_only=True), CheckpointPruner(1, 2, "loss"))
    assert steps_in(tmp_path) == [4, 8, 12]


def test_checkpoints_with_other_objects_are_pruned_but_not_stripped(tmp_path, capsys):
    module = Foreign()
    module.hparams["options"] = argparse.Namespace(width=64)
    fit(tmp_path, ModelCheckpoint(save_top_k=-1), CheckpointPruner(1, 1, "loss", strip_finished=True), module=module)
    assert steps_in(tmp_path) == [4, 12]
    assert capsys.readouterr().out.count("is not stripped") == 2


def test_damaged_ones_stay_and_old_leftovers_go(tmp_path):
    fit(tmp_path, Checkpointer(every_n_steps=1), steps=4)
    folder = tmp_path / "checkpoints"
    os.truncate(folder / "step-000004.ckpt", 2000)
    data = bytearray((folder / "step-000003.ckpt").read_bytes())
    data[len(data) // 2] ^= 0xFF
    (folder / "step-000003.ckpt").write_bytes(data)
    (folder / "step-000005.ckpt.partial").touch()
    (folder / "step-000007.ckpt.lightning-lm.partial").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    saver = Checkpointer(every_n_steps=6)
    fit(tmp_path, saver, CheckpointPruner(keep_last=1, strip_finished=True), ckpt_path=last_checkpoint(tmp_path))
    assert {path.name for path in folder.iterdir()} == {"step-000003.ckpt", "step-000004.ckpt", "step-000012.ckpt"}
    assert (folder / "step-000003.ckpt").read_bytes() == data


def test_later_steps_of_another_attempt_neither_count_nor_go(tmp_path):
    fit(tmp_path, ModelCheckpoint(save_top_k=-1, every_n_train_steps=10))
    fit(tmp_path, ModelCheckpoint(save_top_k=-1), CheckpointPruner(keep_last=2), steps=6)
    assert steps_in(tmp_path) == [4, 6, 10]


def test_the_users_own_saver_is_pruned_on_rank_zero_alone(tmp_path, monkeypatch):
    folder = tmp_path / "checkpoints"
    saver = LambdaCallback(on_train_epoch_end=lambda t, _: t.save_checkpoint(folder / f"mine{t.global_step}.ckpt"))
    pruner = CheckpointPruner(keep_last=1, dirpath=folder)
    trainer = fit(tmp_path, saver, pruner, steps=4, enable_checkpointing=False)
    assert steps_in(tmp_path) == [4]
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 5
    trainer.save_checkpoint(folder / "mine5.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr(L.Trainer, "is_global_zero", False)
        pruner.on_fit_end(trainer, trainer.lightning_module)
    assert steps_in(tmp_path) == [4, 5]
    trainer.save_checkpoint(folder / "mine5.ckpt")
    pruner.on_fit_end(trainer, trainer.lightning_module)
    assert steps_in(tmp_path) == [5]


def test_a_run_that_has_diverged_keeps_its_good_checkpoints(tmp_path, monkeypatch):
    for step in (6, 8, 10, 12):
        monkeypatch.setitem(LOSSES, step, float("nan"))
    fit(tmp_path, Checkpointer(every_n_steps=2), CheckpointPruner(keep_last=1, strip_finished=True))
    assert steps_in(tmp_path)[0] == 4 and all(resumable(tmp_path))


@pytest.mark.parametrize("stoppers", [[], [EarlyStopping("loss", patience=1)]], ids=["max_steps", "early stopping"])
def test_a_finished_run_is_stripped_to_weights_and_ema(tmp_path, stoppers):
    trainer = fit(tmp_path, Checkpointer(every_n_steps=2), EMA(), CheckpointPruner(strip_finished=True), *stoppers)
    assert resumable(tmp_path) == [False, False]
    assert read_checkpoint(last_checkpoint(tmp_path))["callbacks"]["EMA"]["average"]["layer.bias"].sum() == 64
    loaded = Foreign.load_from_checkpoint(last_checkpoint(tmp_path))
    assert torch.equal(loaded.layer.weight, trainer.lightning_module.layer.weight)


def test_an_interrupted_run_stays_resumable(tmp_path):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 5

    def fail(trainer, *_):
        if trainer.global_step == 9:
            raise RuntimeError("pre-empted")

    def callbacks(interruption):
        pruner = CheckpointPruner(strip_finished=True)
        return Checkpointer(every_n_steps=2), pruner, LambdaCallback(on_train_batch_end=interruption)

    fit(tmp_path, *callbacks(stop), steps=-1, max_epochs=3)
    assert resumable(tmp_path) == [True, True]
    with pytest.raises(RuntimeError, match="pre-empted"):
        fit(tmp_path, *callbacks(fail), ckpt_path=last_checkpoint(tmp_path))
    assert all(resumable(tmp_path)) and steps_in(tmp_path)[-1] == 8


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"monitor": "los"}, {}, "Did you mean 'loss'"),
        ({"monitor": "loss"}, {"limit_val_batches": 0}, "needs a validation"),
        ({"dirpath": "memory://checkpoints"}, {}, "expected a local folder"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, options, message):
    with pytest.raises(UserError, match=message):
        fit(tmp_path, CheckpointPruner(**arguments), **options)
