from pathlib import Path

import pytest

from lightning_lm import MemorizationModule, RunFolder, UserError, last_checkpoint
from lightning_lm.callbacks import EMA, Checkpointer, GenerationMetrics
from tests import running
from tests.contracts.discovery import instance, tiny_config


@pytest.fixture
def config(tiny):
    return tiny_config("memorization", tiny)


def data(config, **changes):
    return instance({**config["data"], "init_args": {**config["data"]["init_args"], **changes}})


def trained(config, *callbacks):
    trainer = running.trainer(max_steps=2, callbacks=[*callbacks, Checkpointer()], default_root_dir="run")
    trainer.fit(instance(config["model"]), data(config))


def loss(config, *callbacks, **changes):
    trainer, module = running.trainer(callbacks=list(callbacks)), instance(config["model"])
    return trainer.validate(module, data(config, **changes), last_checkpoint("run"), verbose=False)[0]["val/loss"]


def test_an_average_is_never_silently_dropped(config, capsys):
    trained(config, EMA(0.9))
    assert loss(config) == loss(config, EMA(0.9))
    assert capsys.readouterr().out.count("EMA weights") == 2
    with pytest.raises(UserError, match="has an EMA"):
        running.trainer(max_steps=3).fit(instance(config["model"]), data(config), ckpt_path=last_checkpoint("run"))


def test_another_split_of_the_training_text_is_named(config, tiny):
    trained(config)
    with pytest.raises(UserError, match=r"data\.seed was 0 and is now 1"):
        loss(config, seed=1)
    with pytest.raises(UserError, match=r"data\.val_share was 0\.1 and is now 0\.5"):
        running.trainer().validate(MemorizationModule.from_run("run/checkpoints"), data(config, val_share=0.5))
    loss(config, max_eval_rows=3, eval_batch_size=2)
    Path("other.txt").write_text(Path(tiny.text).read_text()[:300].upper())
    with pytest.raises(UserError, match=r"the run held out a share of train.*from_run"):
        loss(config, val="other.txt")  # The checkpoint is loaded too late for the data module to do the same.


def test_another_val_leaves_the_trained_rows_as_they_were(config, tiny):
    trained(config)
    Path("other.txt").write_text(Path(tiny.text).read_text()[:300].upper())
    own, other = data(config), data(config, val="other.txt")
    own.setup()
    running.trainer().validate(MemorizationModule.from_run("run/checkpoints"), other, verbose=False)
    assert other.sequences.training_hash() == own.sequences.training_hash()


def test_a_changed_training_file_is_refused_and_the_runs_manifest_serves(config, tiny, capsys):
    Path("my.txt").write_text(Path(tiny.text).read_text())
    run = running.fit(config, "run", "--data.train=my.txt")
    Path("my.txt").write_text("A title\n" + Path(tiny.text).read_text())
    assert "its content has changed" in running.refusal(capsys, "validate", "--ckpt_path=run")
    running.command("validate", "--ckpt_path=run", "--data.manifest=run", "--trainer.default_root_dir=again")
    for name in ("val/loss", "trained/loss"):
        assert RunFolder(Path("again")).summary()[name] == pytest.approx(run.summary()[name])


def test_a_manifest_is_refused_with_another_val_or_other_weights(config, tiny, capsys):
    running.fit(config, "run")
    running.fit(config, "other", "--data.seed=1")
    Path("new.txt").write_text(Path(tiny.text).read_text()[:300].upper())
    measure = ("validate", "--ckpt_path=run")
    assert "would not be read" in running.refusal(capsys, *measure, "--data.manifest=run", "--data.val=new.txt")
    assert "trained on" in running.refusal(capsys, *measure, "--data.manifest=other")


def test_a_resumed_run_with_nothing_held_out_goes_on_without_validation(config, monkeypatch, capsys):
    leaky = {"val": config["data"]["init_args"]["train"]}
    with monkeypatch.context() as patch:  # As 0.1.0 trained it.
        patch.setattr("lightning_lm.data.datamodule.BaseDataModule._require_held_out_rows", lambda *_: None)
        trainer = running.trainer(max_steps=2, callbacks=[Checkpointer()], default_root_dir="run")
        trainer.fit(instance(config["model"]), data(config, **leaky))
    trainer = running.trainer(max_steps=3)
    trainer.fit(instance(config["model"]), data(config, **leaky), ckpt_path=last_checkpoint("run"))
    assert trainer.global_step == 3 and "goes on without val" in capsys.readouterr().out


@pytest.mark.parametrize("workflow", ["memorization", "masked_diffusion"])
def test_max_rows_is_kept_where_it_chooses_the_rows_to_recite(workflow, tiny):
    config = tiny_config(workflow, tiny)
    trained(config)
    with pytest.raises(UserError, match=r"data\.max_rows was 21 and is now 30"):
        loss(config, max_rows=30)


def test_max_rows_may_change_where_only_held_out_rows_are_measured(tiny):
    config = tiny_config("instruction_tuning", tiny)
    trained(config)
    assert loss(config, max_rows=5) == loss(config)
    with pytest.raises(UserError, match=r"data\.max_rows was 21 and is now 5"):
        loss(config, GenerationMetrics(), max_rows=5)


def test_random_weights_are_announced(config, capsys):
    loss(config)
    assert "random weights" in capsys.readouterr().out
