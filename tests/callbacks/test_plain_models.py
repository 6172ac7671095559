"""Callbacks measure a model that is not Hugging Face's as they do the same weights behind its class."""

import lightning as L
import pytest
from torch import nn

from lightning_lm import UserError
from lightning_lm.callbacks import MMLU, GenerationMetrics, SampleQuality
from tests import running
from tests.foreign import ForeignModule, loader, rows
from tests.tiny_models import tiny_model

OUTPUTS = {"tensor": lambda logits: logits, "tuple": lambda logits: (logits, None), "dict": lambda x: {"logits": x}}


class Network(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.inner, self.output = tiny_model(), output

    def forward(self, tokens):
        return self.output(self.inner(tokens).logits)


class Holder(L.LightningModule):
    def __init__(self, output):
        super().__init__()
        self.model = Network(output)

    def validation_step(self, batch):
        return None


class Itself(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = tiny_model()

    def forward(self, tokens):
        return self.layers(tokens).logits

    validation_step = Holder.validation_step


def measured(module, tiny):
    callbacks = [
        GenerationMetrics(sequences={"a": rows()}, tokenizer=tiny.tokenizer),
        MMLU(tiny.mmlu, shots=0, max_length=100, sample_size=4, tokenizer=tiny.tokenizer),
        SampleQuality(count=2, judge=None, length=8, batch_size=2, tokenizer=tiny.tokenizer),
    ]
    found = running.trainer(callbacks=callbacks).validate(module, loader(), verbose=False)[0]
    return {name: value for name, value in found.items() if name != "val/loss"}


@pytest.mark.parametrize("kind", [*OUTPUTS, "itself"])
def test_a_module_that_returns_logits_gets_the_same_numbers(kind, tiny):
    module = Itself() if kind == "itself" else Holder(OUTPUTS[kind])
    assert measured(module, tiny) == pytest.approx(measured(ForeignModule(), tiny), rel=1e-4)


def test_logits_of_the_last_position_alone_are_refused(tiny):
    with pytest.raises(UserError, match=r"shape \[1, 1, 320\].*expected logits at every position"):
        measured(Holder(lambda logits: logits[:, -1:]), tiny)
