"""Held out means never trained on, in every workflow."""

import json
from pathlib import Path

import pytest

from lightning_lm import RunFolder, UserError
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config, tiny_of
from tests.running import command, fit, refusal

pytestmark = pytest.mark.parametrize("workflow", TRAINED)

TRAINING, UNSEEN = range(24), range(24, 32)


def source(name, workflow, tiny, numbers):
    """Write a file of some of the workflow's `distinct_rows`, no two of which overlap."""
    rows = tiny_of(workflow).distinct_rows(tiny, workflow)
    Path(name).write_text("".join(json.dumps(rows[number]) + "\n" for number in numbers))
    return name


@pytest.fixture
def config(workflow, tiny):
    config = tiny_config(workflow, tiny, max_steps=2)
    config["trainer"]["callbacks"] = []
    train = source("train.jsonl", workflow, tiny, TRAINING)
    config["data"]["init_args"].update(train=train, val_share=0.25, max_rows=None, max_eval_rows=None)
    if "max_tokens" in config["data"]["init_args"]:
        config["data"]["init_args"]["max_tokens"] = None
    return config


def data(config, **changes):
    return instance({**config["data"], "init_args": {**config["data"]["init_args"], **changes}})


@pytest.mark.parametrize(("split", "stage"), [("val", "validate"), ("test", "test")])
def test_trained_rows_are_left_out_and_counted(workflow, split, stage, config, tiny):
    module = instance(config["model"])
    running.trainer(max_steps=2).fit(module, data(config))

    def measured(name, numbers):
        own = data(config, **{split: source(name, workflow, tiny, numbers)})
        loss = getattr(running.trainer(), stage)(module, own, verbose=False)[0][f"{split}/loss"]
        return loss, own.left_out.get(split, 0)

    (clean, none), (leaky, some) = measured("clean.jsonl", UNSEEN), measured("leaky.jsonl", [*UNSEEN, *TRAINING[:6]])
    assert leaky == pytest.approx(clean, rel=1e-5) and none == 0 and some >= 6


def test_a_folder_that_holds_its_own_val_is_refused(workflow, config, tiny, capsys):
    Path("rows").mkdir()
    source("rows/train.jsonl", workflow, tiny, TRAINING)
    val = source("rows/test.jsonl", workflow, tiny, UNSEEN)
    message = refusal(capsys, "fit", "--data.train=rows/*.jsonl", f"--data.val={val}", config=config)
    assert "nothing is held out" in message and f"includes {val}" in message
    assert not list(Path().glob("runs/*/run.json"))


def test_a_share_of_repeated_rows_is_never_trained_on(workflow, config, tiny):
    """Either all copies of a row are on one side, or the row is left out."""
    repeated = data(config, train=source("repeated.jsonl", workflow, tiny, [*TRAINING] * 12))
    if workflow in getattr(tiny_of(workflow), "KEEPS_COPIES_TOGETHER", ()):
        running.trainer().validate(instance(config["model"]), repeated, verbose=False)
        assert not repeated.left_out
    else:
        with pytest.raises(UserError, match="nothing is held out"):
            running.trainer().validate(instance(config["model"]), repeated, verbose=False)


def test_a_run_is_measured_only_with_its_own_training_data(workflow, config, tiny, capsys):
    run = fit(config, "run")
    val = source("val.jsonl", workflow, tiny, [*UNSEEN, *TRAINING])
    command("validate", "--ckpt_path=run", f"--data.val={val}", "--trainer.default_root_dir=other")
    assert RunFolder(Path("other")).summary()["val/loss"] != run.summary()["val/loss"]
    assert "data.seed was 0" in refusal(capsys, "validate", "--ckpt_path=run", "--data.seed=1")
    assert "data.seed was 0" in refusal(capsys, "fit", "--model.init_from=run", "--data.seed=1", config=config)
    source("train.jsonl", workflow, tiny, [UNSEEN[0], *TRAINING])
    assert "is not what these weights were trained on" in refusal(capsys, "validate", "--ckpt_path=run")
