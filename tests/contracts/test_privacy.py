"""The user's text stays on their machine: a logger gets numbers, and texts and images only on request."""

import json
import shutil
import sys
import traceback
from pathlib import Path

import pytest
from lightning.pytorch.loggers import WandbLogger

from lightning_lm import UserError
from lightning_lm.callbacks import RunRecorder
from tests import running
from tests.contracts.discovery import CALLBACKS, TRAINED, instance, tiny_config
from tests.contracts.test_callbacks import build
from tests.foreign import ForeignModule, loader
from tests.recording_logger import RecordingLogger

MARK = "Zqmark"


def marked_config(workflow, tiny):
    """A workflow's tiny recipe, with the mark in every row of its data and in its options that hold text."""
    config = tiny_config(workflow, tiny, max_steps=2)
    data = config["data"]["init_args"]
    if data["train"] == tiny.digits:
        shutil.copytree(tiny.digits, "marked")
        rows = [f"{number}.png,{MARK} {number % 3}\n" for number in range(40)]
        Path("marked/metadata.csv").write_text("file_name,text\n" + "".join(rows))
        data["train"] = "marked"
    elif data["train"] == tiny.text:
        lines = Path(tiny.text).read_text().splitlines()
        Path("marked.txt").write_text("".join(f"{MARK} {line}\n" for line in lines))
        data["train"] = "marked.txt"
    else:
        answer = "target" if workflow == "editing" else "completion"
        rows = [{"prompt": f"{MARK} {number} lives in", answer: f"{MARK} {number * 7}"} for number in range(40)]
        if workflow == "editing":
            rows = [row | {"loc": f"{MARK} {n} eats", "loc_ans": MARK} for n, row in enumerate(rows)]
        Path("marked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data["train"] = "marked.jsonl"
    if workflow == "memorization":
        data.update(canaries=1, canary_format=f"{MARK} ####")
    return config


def assert_only_numbers(logger):
    assert {kind for kind, _ in logger.sent} <= {"metrics", "hyperparams"}
    values = [value for kind, sent in logger.sent if kind == "metrics" for value in sent.values()]
    assert values and all(isinstance(value, int | float) for value in values)
    assert MARK not in repr(logger.sent)


@pytest.mark.parametrize("workflow", TRAINED)
def test_a_workflow_sends_only_numbers(workflow, tiny):
    config, logger = marked_config(workflow, tiny), RecordingLogger()
    callbacks = [RunRecorder(), *map(instance, config["trainer"]["callbacks"])]
    trainer = running.trainer(max_steps=2, logger=logger, callbacks=callbacks, default_root_dir="run")
    trainer.fit(instance(config["model"]), instance(config["data"]))
    assert_only_numbers(logger)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_sends_only_numbers(name, tiny):
    logger = RecordingLogger()
    trainer = running.trainer(max_epochs=1, logger=logger, callbacks=[build(name, tiny)], default_root_dir="run")
    trainer.fit(ForeignModule(tiny.tokenizer), loader(), loader(seed=1))
    assert_only_numbers(logger)


@pytest.fixture
def sent_to_wandb(monkeypatch):
    """A function that ends the offline run, and returns every byte that W&B would upload."""
    import wandb
    from wandb.sdk.lib import console_capture

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path("wandb-home").absolute()))

    def finish():
        wandb.finish()
        wandb.teardown()
        (folder,) = Path().rglob("offline-run-*")
        files = [*folder.glob("*.wandb"), *folder.glob("files/**/*"), *Path("wandb-home").rglob("artifacts/**/*")]
        return b"".join(file.read_bytes() for file in files if file.is_file())

    def watch(*streams):
        """W&B patched the streams that there were at its import, and pytest has replaced those since."""
        for stream, callbacks in zip(streams, ("_stdout_callbacks", "_stderr_callbacks"), strict=True):
            monkeypatch.setattr(stream, "write", stream.write, raising=False)
            console_capture._patch(stream, getattr(console_capture, callbacks))

    wandb.finish()
    wandb.teardown()
    finish.watch = watch
    yield finish
    wandb.finish()
    wandb.teardown()


def test_the_overlay_sends_no_text_to_wandb(tiny, sent_to_wandb, monkeypatch):
    sent_to_wandb.watch(sys.stdout, sys.stderr)
    words = ["fit", "-c", "logger/wandb", "--data.canary_format", f"{MARK} ###"]
    monkeypatch.setattr(sys, "argv", ["lightning-lm", *words])
    running.command(*words, "--trainer.max_steps=1", config=marked_config("memorization", tiny))
    sent = sent_to_wandb()
    assert b"val/loss" in sent and b"recipe-canary_format=" in sent
    assert MARK.encode() not in sent and b"table-file" not in sent


def test_a_scripts_own_wandb_logger_gets_no_text_from_the_console(tiny, sent_to_wandb, capsys):
    sent_to_wandb.watch(sys.stdout, sys.stderr)
    config = marked_config("instruction_tuning", tiny)
    running.trainer(max_steps=1, logger=WandbLogger()).fit(instance(config["model"]), instance(config["data"]))
    print("the script's own line")
    try:
        raise UserError(f"Line 3 is {MARK!r}.")
    except UserError:
        traceback.print_exc()
    shown = capsys.readouterr()
    assert MARK in shown.out and MARK in shown.err
    sent = sent_to_wandb()
    assert b"the script's own line" in sent and MARK.encode() not in sent
