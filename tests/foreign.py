"""Someone else's project, which has never heard of this package."""

import lightning as L
import torch
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader

from tests.tiny_models import VOCABULARY, tiny_model


class ForeignModule(L.LightningModule):
    def __init__(self, tokenizer=None, kind="gpt2", rate=0.01, **changes):
        super().__init__()
        self.model = tiny_model(kind, **changes).train()
        self.tokenizer = tokenizer
        self.rate = rate

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.model, FSDPModule):
            for part in (*self.model.transformer.h, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


def rows(count=7, length=40, seed=0):
    tokens = torch.randint(1, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row} for row in tokens]


def loader(count=7, length=40, seed=0, **options):
    return DataLoader(rows(count, length, seed), **{"batch_size": 4, **options})
