"""A user's subclass gets the values that it asked for, or an error."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_lm import BaseDataModule, BaseModule, CollatedRows, MemorizationModule, RunFolder, UserError, load
from lightning_lm.callbacks import Checkpointer, RunRecorder
from lightning_lm.data.reader import read_texts
from tests import running
from tests.contracts.discovery import instance, tiny_config


class Lengths(BaseDataModule):
    def prepare(self):
        lines = {split: list(read_texts(source)) for split, source in self.sources.items()}
        self.tokenizer = self.choose_tokenizer(texts=lines["train"], vocab_size=260)
        return {split: CollatedRows(own, self.collate) for split, own in self.divide(lines, str).items()}

    def collate(self, lines):
        return {"lengths": torch.tensor([[len(line) / 10] for line in lines])}


class Regression(BaseModule):
    def __init__(self, scale: float = 1.0, **kwargs):
        super().__init__(**kwargs)

    def build_model(self, saved):
        return nn.Linear(1, 1)

    def summed_loss(self, batch):
        return (self.hparams["scale"] * self.model(batch["lengths"])).square().sum(), len(batch["lengths"])

    def summed_metrics(self, batch):
        return super().summed_metrics(batch) | {"recall": (torch.tensor(0), 0)}

    def predict_step(self, batch, batch_idx):
        return [{"length": length} for length in batch["lengths"]]


class Other(Regression):
    def predict_step(self, batch, batch_idx):
        return batch["lengths"]


@pytest.fixture
def data():
    Path("train.txt").write_text("\n".join("a" * n for n in range(1, 11)))
    Path("val.txt").write_text("a\n" + "b" * 20)
    return Lengths(train="train.txt", val="val.txt", predict="val.txt")


def fitted(module, data):
    running.trainer(max_steps=1, default_root_dir="run", callbacks=[Checkpointer()]).fit(module, data)
    return next(Path("run/checkpoints").glob("*.ckpt"))


def test_a_plain_model_is_measured_on_held_out_rows_and_exported(data):
    module = Regression(scale=2.0)
    (found,) = running.trainer().validate(Regression(scale=2.0), data, fitted(module, data), verbose=False)
    assert found == {"val/loss": pytest.approx((2 * module.model(torch.tensor([2.0]))).item() ** 2)}
    module.export("exported")
    torch.testing.assert_close(load_file("exported/model.safetensors"), dict(module.model.state_dict()))
    with pytest.raises(UserError, match="has no is_export and from_export"):
        load("exported")


def test_a_checkpoint_is_measured_only_with_its_class_and_arguments(data):
    checkpoint = fitted(Other(scale=2.0), data)
    with pytest.raises(UserError, match=r"model\.scale was 2\.0 and is now 1\.0"):
        running.trainer().validate(Other(), data, checkpoint)
    with pytest.raises(UserError, match="it is of Other, and not of Regression"):
        running.trainer().validate(Regression(scale=2.0), data, checkpoint)


def test_predictions_are_written_or_refused(data):
    running.trainer(default_root_dir="rows", callbacks=[RunRecorder()]).predict(Regression(), data)
    assert [row["length"] for row in RunFolder("rows").table("predictions")] == [[pytest.approx(0.1)], [2.0]]
    with pytest.raises(UserError, match="predict_step gave a Tensor"):
        running.trainer(default_root_dir="tensor", callbacks=[RunRecorder()]).predict(Other(), data)


def test_an_argument_is_passed_on_unchanged_or_under_another_name(tiny):
    class Widening(MemorizationModule):
        def __init__(self, width=4, **kwargs):
            super().__init__(width=4 * width, **kwargs)

    class Scaled(MemorizationModule):
        def __init__(self, scale=1, **kwargs):
            super().__init__(width=8 * scale, layers=None, **kwargs)

    with pytest.raises(UserError, match="takes width=4 and passes on width=16"):
        Widening()
    loaded = load(fitted(Scaled(scale=2), instance(tiny_config("memorization", tiny)["data"])))
    assert type(loaded) is Scaled and loaded.model.config.hidden_size == 16


def test_a_scripts_run_resumes_on_the_command_line_with_only_its_real_changes(data):
    callbacks = [Checkpointer(), RunRecorder()]
    running.trainer(max_steps=1, default_root_dir="run", callbacks=callbacks).fit(Regression(), data)
    running.command("fit", "--ckpt_path=run", "--trainer.max_steps=2", "--trainer.limit_val_batches=1")
    changed = {change["setting"] for change in RunFolder("run").record()["changes"]}
    assert changed == {"trainer.max_steps", "trainer.limit_val_batches"}
