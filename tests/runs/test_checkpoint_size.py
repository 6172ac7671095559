"""The size that is foretold is that of the file which is then written."""

from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_lm.callbacks import EMA
from lightning_lm.runs.checkpoints.size import checkpoint_bytes
from tests import running

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "amsgrad": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "sgd": torch.optim.SGD,
}


class PartlyFrozen(L.LightningModule):
    def __init__(self, optimizer="adamw"):
        super().__init__()
        self.optimizer = optimizer
        self.layers = nn.Sequential(*(nn.Linear(500, 500) for _ in range(4)))
        self.layers[0].requires_grad_(False)
        self.layers[3].weight = self.layers[2].weight

    def training_step(self, batch):
        return self.layers(batch.to(self.dtype)).square().mean()

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


@pytest.mark.parametrize(
    ("optimizer", "ema", "precision"),
    [("adamw", True, "bf16-true"), ("amsgrad", False, "32"), ("momentum", True, "32"), ("sgd", False, "32")],
)
def test_the_size_is_that_of_the_file(optimizer, ema, precision):
    module = PartlyFrozen(optimizer)
    trainer = running.trainer(max_steps=1, callbacks=[EMA()] * ema, precision=precision)
    trainer.fit(module, DataLoader(torch.ones(1, 500)))
    trainer.save_checkpoint("a.ckpt")
    with torch.device("meta"):
        unbuilt = PartlyFrozen(optimizer).to(module.dtype)
    foretold = checkpoint_bytes(unbuilt, [unbuilt.configure_optimizers()], ema)
    assert 0.99 * Path("a.ckpt").stat().st_size < foretold < Path("a.ckpt").stat().st_size
