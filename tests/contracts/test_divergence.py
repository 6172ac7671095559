"""A diverged run gives no number and no model, and keeps the way back."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm import EditingModule, RunFolder, UserError, last_checkpoint
from lightning_lm.callbacks import Checkpointer, CheckpointPruner, RunRecorder
from lightning_lm.models.decoding import Sampling
from lightning_lm.training.divergence import LossWatch
from tests import running
from tests.contracts.discovery import WORKFLOWS, instance, tiny_config
from tests.foreign import ForeignModule, loader
from tests.running import command, fit, refusal

every_workflow = pytest.mark.parametrize("workflow", WORKFLOWS)


def spoil(module, value=math.nan):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.copy_(value * torch.randn(parameter.shape, generator=generator))


class SpoilAfter(L.Callback):
    """Gives the weights the size that `sizes` has for a step."""

    def __init__(self, sizes):
        self.sizes = sizes

    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_step in self.sizes:
            spoil(pl_module, self.sizes[trainer.global_step])


def train(config, *callbacks, ckpt_path=None, **options):
    module = instance(config["model"])
    trainer = running.trainer(default_root_dir="run", num_sanity_val_steps=0, callbacks=list(callbacks), **options)
    trainer.fit(module, instance(config["data"]), ckpt_path=ckpt_path)
    return module


@every_workflow
def test_nan_in_the_final_validation_finishes_nothing(workflow, tiny, capsys):
    with pytest.raises(UserError, match="diverged"):
        train(tiny_config(workflow, tiny), SpoilAfter({2: math.nan}), RunRecorder(), max_steps=2)
    run = RunFolder(Path("run"))
    assert not run.record()["finished"] and not run.summary() and "Report" not in capsys.readouterr().out


@every_workflow
def test_the_advice_leads_to_weights_from_before_they_blew_up(workflow, tiny):
    config = tiny_config(workflow, tiny)
    config["model"]["init_args"]["schedule"] = "constant"

    def callbacks():
        return Checkpointer(every_n_steps=1), CheckpointPruner(keep_last=1)

    with pytest.raises(UserError, match=r"before the divergence is .*step-000002\.ckpt"):
        train(config, SpoilAfter({3: 1e4, 6: math.nan}), *callbacks(), max_steps=8, limit_val_batches=0)
    assert last_checkpoint("run").name == "step-000002.ckpt"
    resumed = train(config, *callbacks(), ckpt_path="last", max_steps=8, limit_val_batches=0)
    assert max(parameter.abs().max() for parameter in resumed.parameters()) < 100


def test_a_loss_that_stays_blown_up_stops_the_run_even_across_a_resume(tiny):
    config = tiny_config("memorization", tiny)
    train(config, SpoilAfter({3: 20}), Checkpointer(every_n_steps=2), max_steps=6, limit_val_batches=0)
    with pytest.raises(UserError, match=r"above .* for 10 steps .*step-000002\.ckpt"):
        train(config, Checkpointer(every_n_steps=2), ckpt_path="last", max_steps=30, limit_val_batches=0)
    assert [path.name for path in Path("run/checkpoints").glob("*.ckpt")] == ["step-000002.ckpt"]


def test_a_spike_that_is_falling_again_is_no_divergence():
    def follow(losses):
        watch = LossWatch()
        for step, loss in enumerate(losses):
            watch.observe(torch.tensor(loss), step)
            watch.require_no_blow_up(step)
        return watch.sound_step

    assert follow([1.0, *(1e6 * 0.5**step for step in range(20))]) == 20
    with pytest.raises(UserError, match="above 3 for 10 steps"):
        follow([1.0, *[1e6] * 20])


@pytest.mark.parametrize("saves", [True, False])
def test_a_foreign_run_without_validation_neither_saves_nor_finishes_on_nan(saves):
    savers = [Checkpointer(every_n_steps=1), CheckpointPruner(keep_last=1)] if saves else []
    callbacks = [SpoilAfter({3: math.nan}), *savers, RunRecorder()]
    with pytest.raises(UserError, match="diverged"):
        running.trainer(default_root_dir="run", max_steps=5, callbacks=callbacks).fit(ForeignModule(), loader())
    assert not RunFolder(Path("run")).record()["finished"]
    assert [path.name for path in Path("run").rglob("*.ckpt")] == ["step-000002.ckpt"] * saves


def test_checkpoints_of_nan_do_not_displace_the_last_good_one():
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    running.trainer(max_steps=4, callbacks=[SpoilAfter({3: math.nan}), saver]).fit(ForeignModule(), loader())
    command("prune", "saved", "--keep=1")
    assert sorted(path.name for path in Path("saved").glob("*.ckpt")) == [f"step={step}.ckpt" for step in (2, 3, 4)]


@every_workflow
def test_diverged_weights_are_neither_measured_nor_written(workflow, tiny, capsys):
    config = tiny_config(workflow, tiny)
    module = train(config, Checkpointer(), max_steps=1, limit_val_batches=0)
    spoil(module)
    checkpoint = torch.load(last_checkpoint("run"), weights_only=True)
    checkpoint["state_dict"] = {name: module.state_dict()[name] for name in checkpoint["state_dict"]}
    torch.save(checkpoint, "nan.ckpt")

    assert "diverged" in refusal(capsys, "export", "nan.ckpt", "--to=exported")
    with pytest.raises(UserError, match="diverged"):
        module.export("exported")
    assert not Path("exported").exists()
    with pytest.raises(UserError, match="diverged"):
        running.trainer().validate(instance(config["model"]), instance(config["data"]), ckpt_path="nan.ckpt")
    for sampling in (Sampling(), Sampling(temperature=0)) if hasattr(module, "generate") else ():
        with pytest.raises(UserError, match="diverged"):
            module.generate("The", length=3, sampling=sampling)


def test_an_editor_with_too_high_a_rate_fails_and_keeps_its_good_checkpoint(tiny, capsys):
    config = tiny_config("editing", tiny, max_steps=2)
    config["checkpoints"]["every_n_steps"] = 1
    run = fit(config, "run", "-c", "callbacks/prune")
    resume = ("fit", "--ckpt_path=run", "--trainer.max_steps=8")
    assert "step-000002.ckpt" in refusal(capsys, *resume, "--model.learning_rate=1000")
    assert not run.record()["finished"]
    command(*resume, "--model.learning_rate=0.001")
    assert run.record()["finished"] and run.summary()["val/loss"] < 10


def test_a_blown_up_edit_is_neither_made_nor_saved(tiny):
    module = train(tiny_config("editing", tiny), max_steps=1, limit_val_batches=0)
    assert isinstance(module, EditingModule)
    spoil(module, 1e4)
    with pytest.raises(UserError, match="blown up"), module.edit("The sky is", "green"):
        module.save_edited("edited")
    assert not Path("edited").exists()
