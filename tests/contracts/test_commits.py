"""A run goes on with its own commits after everything that it names has changed on the hub."""

import json
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm import BaseModule, RunFolder
from lightning_lm.data.builtin.catalog import TABLES
from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import call_under_way
from lightning_lm.runs.checkpoints.record import RECORD_KEY
from lightning_lm.runs.pretrained import Pretrained
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config
from tests.running import fit, refusal
from tests.tiny_models import tiny_model

# Beside what the quickstarts load: a tokenizer by name, a source of embeddings and a VQ model.
_CHANGES = {
    "masked_diffusion": lambda tiny: {"data": {"tokenizer": tiny.folder()}},
    "masked_diffusion/digits": lambda tiny: {"data": {"image_tokenizer": tiny.vq}},
    "memorization": lambda tiny: {"model": {"pca_from": tiny.folder()}, "data": {"tokenizer": tiny.folder()}},
}


def on_hub(workflow, tiny, hub, **trainer):
    """Return a workflow's config with its models and its data moved to the hub."""
    config = tiny_config(workflow, tiny, **trainer)
    config["trainer"]["callbacks"] = []
    for part, changes in _CHANGES.get(workflow, lambda tiny: {})(tiny).items():
        config[part]["init_args"].update(changes)
    for arguments in (config["model"]["init_args"], config["data"]["init_args"]):
        for name, value in arguments.items():
            if name != "train" and isinstance(value, str) and Path(value).is_absolute():
                arguments[name] = f"owner/{name}"
                hub.push(arguments[name], value)
    data = config["data"]["init_args"]
    if data["train"] == tiny.text:
        files = {"train.txt": Path(tiny.text).read_text()}
    elif data["train"].startswith("builtin:"):
        rows = TABLES[data["train"].removeprefix("builtin:")]()[:80]
        files = {"train.jsonl": "\n".join(map(json.dumps, rows))}
    else:
        return config
    hub.push("datasets/owner/corpus", {"README.md": "A corpus.", **files})
    data["train"] = "hf:owner/corpus"
    return config


def push_to_all(hub):
    """Nothing can be loaded from the new commits, so any use of one fails. Return the commits that they replace."""
    before = {repository: refs["main"] for repository, refs in hub.refs.items()}
    for repository in before:
        hub.push(repository, {"README.md": "Withdrawn."})
    return before


def stock_fit(module, data, ckpt_path=None):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    running.trainer(max_steps=4, limit_val_batches=0, callbacks=[saver]).fit(module, data, ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize("workflow", TRAINED)
def test_a_run_resumes_after_a_push(workflow, tiny, hub):
    config = on_hub(workflow, tiny, hub)
    whole = stock_fit(instance(config["model"]), instance(config["data"]))
    commits = push_to_all(hub)
    assert whole.commits == commits
    resumed = stock_fit(instance(config["model"]), instance(config["data"]), "saved/step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert type(whole).from_run("saved/step=4.ckpt").commits == commits


def test_the_command_line_resumes_with_its_judge_and_knows_a_finished_run(tiny, hub, capsys):
    config = on_hub("masked_diffusion", tiny, hub)
    hub.push("owner/judge", tiny.folder())
    config["trainer"]["callbacks"] = [
        {"class_path": "lightning_lm.callbacks.SampleQuality", "init_args": {"count": 2, "judge": "owner/judge"}}
    ]
    fit(config, "run")
    commits = push_to_all(hub)
    fit(config, "run", "--ckpt_path", "last")
    assert "is finished, and is left as it is" in capsys.readouterr().out
    hub.set_offline(True)
    fit(config, "run", "--ckpt_path", "last", "--trainer.max_steps", 6)
    record = RunFolder(Path("run")).record()
    assert (record["step"], record["commits"]) == (6, commits)


def test_a_revision_that_is_named_anew_must_be_the_same_commit(tiny, hub, capsys):
    config = on_hub("masked_diffusion", tiny, hub, limit_val_batches=0)
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    for name in ("layers", "width", "head_size", "condition_width"):
        del model[name]
    model["pretrained"], data["tokenizer"] = "owner/bert", None
    old_model, old_data = hub.push("owner/bert", tiny.masked_lm_folder()), hub.refs["datasets/owner/corpus"]["main"]
    fit(config, "run")
    hub.push("owner/bert", tiny.masked_lm_folder(seed=1))
    hub.push("datasets/owner/corpus", {"README.md": "", "train.txt": Path(tiny.unseen_text).read_text()})
    resume = ("fit", "--trainer.default_root_dir", "run", "--ckpt_path", "last", "--trainer.max_steps", 6)
    assert "owner/bert@main differs in its weights" in refusal(capsys, *resume, "--model.revision=main", config=config)
    message = refusal(capsys, *resume, "--data.train=hf:owner/corpus@main", config=config)
    assert re.search(r"data\.train \(content hash\) was", message)
    running.command(*resume, f"--model.revision={old_model}", f"--data.train=hf:owner/corpus@{old_data}", config=config)
    assert RunFolder(Path("run")).record()["step"] == 6


class Own(BaseModule):
    def __init__(self, base: str = "owner/model", **kwargs):
        super().__init__(**kwargs)
        self.base = Pretrained(base)
        self.width = self.base.config.n_embd  # Read before any Trainer has named a checkpoint.

    def pretrained_tokenizer(self):
        return self.base.tokenizer()

    def build_model(self, saved):
        self.teacher = self.load_pretrained(self.base).requires_grad_(False)
        return self.load_pretrained(self.base)

    def frozen_pretrained_names(self):
        return [name for name in self.state_dict() if name.startswith("teacher.")]

    def summed_loss(self, batch):
        return self.model(batch["input_ids"], labels=batch["labels"]).loss, 1


def test_a_users_module_resumes_and_opens_also_from_a_checkpoint_with_no_commits(tiny, hub):
    data = tiny_config("memorization", tiny)["data"]
    hub.push("owner/model", tiny.folder())
    whole = stock_fit(Own(), instance(data))
    hub.push("owner/model", tiny.folder(seed=1))
    checkpoint = torch.load("saved/step=2.ckpt")
    del checkpoint[RECORD_KEY]["commits"]  # As release 0.1.0 wrote it.
    torch.save(checkpoint, "first.ckpt")
    resumed = stock_fit(Own(), instance(data), "first.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert Own.from_run("saved/step=4.ckpt").teacher.lm_head.weight.equal(tiny_model().lm_head.weight)
    assert stock_fit(Own(), instance(data)).teacher.lm_head.weight.equal(tiny_model(seed=1).lm_head.weight)


def test_the_checkpoint_of_a_trainers_call_is_known_before_lightning_shows_it(tiny):
    class Stops(L.LightningDataModule):
        def setup(self, stage):
            raise UserError(call_under_way(), self.trainer.ckpt_path)

    module = instance(tiny_config("memorization", tiny)["model"])
    with pytest.raises(UserError) as raised:
        running.trainer().validate(module, datamodule=Stops(), ckpt_path="some.ckpt")
    assert raised.value.args == ((module, "some.ckpt"), None)
    assert call_under_way() is None
