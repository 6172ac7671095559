"""Rounding the widths of training batches changes neither a loss nor a gradient."""

import lightning as L
import pytest
import torch

from lightning_lm.data import datamodule
from lightning_lm.workflows.editing import low_rank
from tests import running
from tests.contracts.discovery import instance, tiny_config, tiny_of

# A recipe, and the arguments of its module and of its data that make the widths vary.
CASES = {
    "left padding": ("memorization", {}, {"padding_side": "left", "overlong": "split"}),
    "packed conversations": ("instruction_tuning", {}, {"pack": True}),
    "virtual tokens": ("instruction_tuning", {"method": "prompt_tuning"}, {"block_size": None}),
    "encoder-decoder": ("instruction_tuning/flan_t5", {}, {}),
    "diffusion": ("masked_diffusion", {}, {}),
    "stream": ("masked_diffusion", {}, {"streaming": True, "tokenizer": "bpe", "max_rows": None}),
    "editing": ("editing", {}, {}),
}


def trained(config, rounds, monkeypatch):
    """Return each step's loss, the weights after SGD, and the shapes of the model's inputs."""
    for user in (datamodule, low_rank):
        monkeypatch.setattr(user, "gains_from_few_shapes", lambda *_: rounds)
    losses, shapes = [], []

    class Watch(L.Callback):
        def on_train_start(self, trainer, module):
            if hasattr(module, "editable"):  # Its batches hold cases, which it pads itself.
                table = module.model.get_input_embeddings()
                table.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            shapes.extend(batch[name].shape for name in ("input_ids", "labels") if name in batch)
            losses.append(outputs["loss"])

    module = instance(config["model"])
    running.trainer(max_steps=5, limit_val_batches=0, callbacks=[Watch()]).fit(module, instance(config["data"]))
    return torch.stack(losses), module.state_dict(), shapes


@pytest.mark.parametrize("case", CASES)
def test_rounded_widths_train_the_same_model(case, tiny, monkeypatch):
    recipe, model, data = CASES[case]
    config = tiny_config(recipe, tiny, dropout=0.0)
    config["model"]["init_args"].update(model, optimizer="sgd", learning_rate=tiny_of(recipe).SGD_RATE)
    config["data"]["init_args"].update({"batch_size": 2, "max_rows": 12, **data})
    if config["data"]["init_args"].get("block_size") == 40:
        config["data"]["init_args"]["block_size"] = 125 if recipe == "memorization" else 900
    *plain, plain_shapes = trained(config, False, monkeypatch)
    *rounded, rounded_shapes = trained(config, True, monkeypatch)
    torch.testing.assert_close(rounded, plain, rtol=1e-4, atol=1e-5)
    assert rounded_shapes != plain_shapes
    assert len({shape[-1] for shape in rounded_shapes if shape[-1] % 8}) <= 1  # Only the limit is no round size.


def test_a_cpu_rounds_only_for_compiled_blocks(tiny):
    config = tiny_config("memorization", tiny)
    for compiled in (False, True):
        data, trainer = instance(config["data"]), running.trainer()
        trainer.strategy.connect(instance(config["model"], compile=compiled))
        data.trainer = trainer
        data.setup("fit")
        assert (data.train_dataloader().rows is not data.rows["train"]) == compiled
        assert data.val_dataloader().rows is data.rows["val"]
