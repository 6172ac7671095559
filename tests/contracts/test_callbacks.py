"""Every callback works in a foreign module, and leaves its training as it would have been."""

import importlib
import subprocess
import sys

import lightning as L
import pytest
import torch

import lightning_lm.callbacks
from lightning_lm.testing import check_callback
from tests import running
from tests.contracts.discovery import CALLBACKS


def build(name, tiny):
    """With its defaults, or with `tiny_arguments(tiny)` from its own test file."""
    kind = getattr(lightning_lm.callbacks, name)
    tests = importlib.import_module(f"tests.callbacks.test_{kind.__module__.rpartition('.')[2]}")
    return kind(**getattr(tests, "tiny_arguments", lambda tiny: {})(tiny))


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_training_is_bit_identical(name, strategy, tiny):
    running.import_for_children()
    build(name, tiny)  # Its tiny models are saved once, and not by each rank.
    check_callback(lambda: build(name, tiny), tiny.tokenizer, [strategy])


def test_the_check_notices_a_callback_that_draws():
    class Drawing(L.Callback):
        def on_train_epoch_end(self, *_):
            torch.rand(1)

    with pytest.raises(AssertionError, match="changes the weights or the random state"):
        check_callback(Drawing, strategies=["single"])


def test_ema_and_the_pruner_import_no_optional_weight():
    code = "import sys; from lightning_lm.callbacks import EMA, CheckpointPruner; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lightning_lm.callbacks.ema" in modules
    assert not {"datasets", "wandb", "nltk", "peft", "mup"} & set(modules)
