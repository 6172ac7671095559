from pathlib import Path

import pytest

from lightning_lm import MemorizationModule, UserError, last_checkpoint
from lightning_lm.callbacks import EMA, Checkpointer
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


def test_another_split_of_the_training_text_is_named(config, tiny, capsys):
    trained(config)
    with pytest.raises(UserError, match=r"data\.seed was 0 and is now 1"):
        loss(config, seed=1)
    with pytest.raises(UserError, match=r"data\.val_share was 0\.1 and is now 0\.5"):
        running.trainer().validate(MemorizationModule.from_run("run/checkpoints"), data(config, val_share=0.5))
    loss(config, max_eval_rows=3, eval_batch_size=2)
    loss(config, audit=True)
    assert "Warning" not in capsys.readouterr().out
    Path("other.txt").write_text(Path(tiny.text).read_text()[:300].upper())
    loss(config, val="other.txt")  # Now no share of `train` is held out.
    assert "rows that count as trained may not" in capsys.readouterr().out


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


def test_random_weights_are_announced(config, capsys):
    loss(config)
    assert "random weights" in capsys.readouterr().out
