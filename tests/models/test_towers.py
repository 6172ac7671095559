"""Text never reaches a vision tower, so nothing is trained there."""

from pathlib import Path
from typing import get_args

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm import InstructionTuningModule, MemorizationModule, UserError
from lightning_lm.callbacks import EMA
from lightning_lm.models.tuning.methods import Method, MethodName
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.stores import state_widths
from lightning_lm.workflows.editing.low_rank import edited_layers
from tests import running
from tests.contracts.discovery import instance, tiny_config
from tests.tiny_models import tiny_model

METHODS = [Method(name) for name in get_args(MethodName) if name not in ("none", "ia3")]
METHODS += [Method("lora", ["q_proj", "fc1"]), Method("ia3", ["k_proj"]), Method("layer_tuning", ["layers.0"])]


def of_tower(model):
    return {name: p for name, p in model.named_parameters() if "vision_tower" in name or "projector" in name}


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.label)
def test_a_method_leaves_the_tower_alone_and_all_that_it_trains_gets_a_gradient(method):
    model = tiny_model("gemma3")
    size = len(of_tower(model))
    model = method.apply(model, [])
    assert len(of_tower(model)) == size and not any(p.requires_grad for p in of_tower(model).values())
    model(input_ids=torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert {p.grad is None for p in model.parameters() if p.requires_grad} == {False}


def test_targets_in_the_tower_alone_are_refused():
    with pytest.raises(UserError, match="no layer that text reaches"):
        Method("lora", ["fc1"]).apply(tiny_model("gemma3"), [])


def test_the_editor_and_the_probe_count_the_decoders_blocks(tiny):
    assert all("language_model" in name for name in edited_layers(tiny_model("gemma3"), None))
    with pytest.raises(UserError, match="expected 0 to 2"):
        state_widths(Pretrained(tiny.folder("gemma3")), [3])


def test_it_trains_under_ddp(tiny):
    folder, conversations, text = (
        tiny.folder("gemma3"),
        *(tiny_config(name, tiny)["data"] for name in ("instruction_tuning", "memorization")),
    )

    def fit():
        for module, data in (
            (InstructionTuningModule(folder), instance(conversations)),
            (MemorizationModule(pretrained=folder), instance(text, tokenizer=None)),
        ):
            running.trainer(max_steps=2, limit_val_batches=0, devices=2, strategy="ddp").fit(module, data)

    running.on_ranks(fit)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_that_tuned_the_tower_as_the_first_release_did_opens_and_resumes(method, tiny, monkeypatch):
    data = tiny_config("instruction_tuning", tiny)["data"]

    def fit(folder, ckpt_path=None):
        module = InstructionTuningModule(tiny.folder("gemma3"), method=method, learning_rate=0.01)
        callbacks = [EMA(), ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]
        running.trainer(max_steps=3, limit_val_batches=0, callbacks=callbacks).fit(
            module, instance(data), ckpt_path=ckpt_path
        )
        return module

    def of_text(module):
        return {name: p for name, p in module.model.named_parameters() if name not in of_tower(module.model)}

    with monkeypatch.context() as first_release:
        first_release.setattr("lightning_lm.models.towers.tower_names", lambda model: [])
        first_release.setattr("lightning_lm.runs.checkpoints.record.CHECKPOINT_FORMAT_VERSION", 1)
        whole = fit("old")
        whole.export("export")
    assert any(p.requires_grad for p in of_tower(whole.model).values())
    opened = [fit("new", "old/step=1.ckpt"), InstructionTuningModule.from_run(Path("old/step=3.ckpt"), ema=False)]
    if method == "lora":
        opened.append(InstructionTuningModule.from_export("export"))
        tokens = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(Pretrained("export").load()(tokens).logits, whole.eval()(tokens).logits)
    for module in opened:
        torch.testing.assert_close(of_text(module), of_text(whole), rtol=0, atol=0)
    InstructionTuningModule.from_run(Path("old/step=3.ckpt"))
