"""Every callback works in a foreign module, and leaves its training as it would have been."""

import importlib
import subprocess
import sys

import lightning as L
import pytest
import torch

import lightning_lm.callbacks
from lightning_lm import FSDP2Strategy
from lightning_lm.models.sharding import local, reshard
from tests import running
from tests.contracts.discovery import CALLBACKS
from tests.foreign import ForeignModule, loader


def build(name, tiny):
    """With its defaults, or with `tiny_arguments(tiny)` from its own test file."""
    kind = getattr(lightning_lm.callbacks, name)
    tests = importlib.import_module(f"tests.callbacks.test_{kind.__module__.rpartition('.')[2]}")
    return kind(**getattr(tests, "tiny_arguments", lambda tiny: {})(tiny))


def trained(callbacks, tiny, validates=True, **options):
    L.seed_everything(0, verbose=False)
    module = ForeignModule(tiny.tokenizer)  # With dropout and shuffling, which notice any use of the random state.
    trainer = running.trainer(max_epochs=3, callbacks=callbacks, default_root_dir="run", **options)
    trainer.fit(module, loader(shuffle=True), loader(seed=1) if validates else None)
    reshard(module)
    assert all(part.training for part in module.modules())
    return [local(parameter) for parameter in module.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("name", CALLBACKS)
def test_training_is_bit_identical(name, validates, tiny):
    with_it, without = trained([build(name, tiny)], tiny, validates), trained([], tiny, validates)
    torch.testing.assert_close(with_it, without, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_training_is_bit_identical_on_two_ranks(name, strategy, tiny):
    callback = build(name, tiny)

    def compare():
        runs = [
            trained(callbacks, tiny, devices=2, strategy=FSDP2Strategy() if strategy == "fsdp" else "ddp")
            for callbacks in ([callback], [])
        ]
        torch.testing.assert_close(*runs, rtol=0, atol=0)

    running.on_ranks(compare)


def test_ema_and_the_pruner_import_no_optional_weight():
    code = "import sys; from lightning_lm.callbacks import EMA, CheckpointPruner; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lightning_lm.callbacks.ema" in modules
    assert not {"datasets", "wandb", "nltk", "peft", "mup"} & set(modules)
