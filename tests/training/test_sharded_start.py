"""Under FSDP2 a rank builds only its share, and weights are gathered in the precision that the arithmetic has."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_lm import FSDP2Strategy, UserError
from lightning_lm.models import deferred
from lightning_lm.models.modes import in_float32
from lightning_lm.models.sharding import call_gathered
from tests import running
from tests.contracts.discovery import WORKFLOWS, instance, tiny_config, tiny_of
from tests.tiny_models import tiny_model

SHARDED = [workflow for workflow in WORKFLOWS if not hasattr(tiny_of(workflow), "NO_FSDP")]
TOKENS = torch.arange(12).view(2, 6)


def whole(module):
    return {name: getattr(value, "full_tensor", value.detach)() for name, value in module.state_dict().items()}


class Start(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        self.weights = {name: value.clone() for name, value in whole(pl_module).items()}

    def on_before_backward(self, trainer, pl_module, loss):
        self.loss = float(trainer.strategy.reduce(loss.detach().clone()))


def one_step(config, ranks, **options):
    module, data = instance(config["model"], seed=0), instance(config["data"], batch_size=6 // ranks)
    if ranks > 1:
        options |= {"devices": ranks, "strategy": FSDP2Strategy()}
    running.trainer(max_steps=1, limit_val_batches=0, callbacks=[start := Start()], **options).fit(module, data)
    return start


@pytest.mark.parametrize("workflow", SHARDED)
def test_three_ranks_in_bfloat16_start_from_the_weights_and_loss_of_one_device(workflow, tiny, monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_DEFERRED", 64)
    config = tiny_config(workflow, tiny, dropout=0.0)
    alone = one_step(config, 1)

    def check():
        sharded = one_step(config, 3, precision="bf16-mixed")
        torch.testing.assert_close(sharded.weights, alone.weights, rtol=0, atol=0)
        assert sharded.loss == pytest.approx(alone.loss, rel=0.02)

    running.on_ranks(check, 3)


class Own(L.LightningModule):
    """A user's module, with a frozen reference that is not sharded."""

    def __init__(self, shard):
        super().__init__()
        self.shard, self.gathered = shard, []

    def configure_model(self):
        self.model, self.reference = tiny_model("llama"), tiny_model("llama").requires_grad_(False)
        assert deferred.is_deferred(self.model.lm_head.weight)
        self.shard(self.trainer.strategy, self.model)
        layer = self.model.model.layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda part, _: self.gathered.append(part.weight.dtype))

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(TOKENS.repeat(4, 1), batch_size=2)

    def training_step(self, batch, batch_idx):
        return self.model(batch, labels=batch).loss

    def on_train_batch_end(self, *_):
        assert self.model.lm_head.weight.dtype == self.model.lm_head.weight.grad.dtype == torch.float32
        with torch.no_grad():
            exact = self.reference(TOKENS).logits
            with in_float32(self.model):
                assert torch.equal(self.model(TOKENS).logits, exact)
            assert torch.equal(call_gathered(self.model, lambda: self.model.forward(TOKENS).logits), exact)


def test_a_users_module_trains_in_bfloat16_and_is_measured_in_float32():
    def check():
        for shard, trained_in in (
            (FSDP2Strategy.shard, torch.bfloat16),
            (lambda strategy, model: fully_shard(model, mesh=strategy.mesh), torch.float32),
        ):
            module = Own(shard)
            running.trainer(devices=2, strategy=FSDP2Strategy(), precision="bf16-mixed", max_epochs=1).fit(module)
            assert module.gathered == [trained_in, torch.float32, torch.float32] * 2
            assert {type(weight) for weight in module.reference.parameters()} == {torch.nn.Parameter}

    running.on_ranks(check)


class InitializedLate(L.LightningModule):
    def __init__(self, has_unsharded_head=False):
        super().__init__()
        self.head = nn.Linear(4, 1).requires_grad_(has_unsharded_head)

    def configure_model(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        if self.trainer.world_size > 1:
            self.trainer.strategy.shard(self.model)
        nn.init.normal_(self.model[0].weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch, batch_idx):
        return self.head(self.model(batch)).sum()


def test_weights_drawn_after_sharding_are_those_of_one_device_and_nothing_unsharded_is_trained():
    def fit(module, **options):
        trainer = running.trainer(max_steps=1, precision="bf16-mixed", callbacks=[start := Start()], **options)
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS.repeat(2, 1).float(), batch_size=2))
        return start.weights["model.0.weight"]

    def check():
        assert torch.equal(fit(InitializedLate(), devices=2, strategy=FSDP2Strategy()), alone)
        with pytest.raises(UserError, match=r"head\.weight is not"):
            fit(InitializedLate(has_unsharded_head=True), devices=2, strategy=FSDP2Strategy())

    alone = fit(InitializedLate())
    running.on_ranks(check)


@pytest.mark.parametrize("switch", [torch.backends, torch.backends.cuda.matmul])
def test_tf32_by_the_newer_switch_is_lifted_for_a_measurement_and_raises_nowhere(switch, tiny):
    def check():
        switch.fp32_precision = "tf32"
        with in_float32(tiny_model()):
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"

    def check_for_lightning():
        switch.fp32_precision = "tf32"
        on_cpu = torch.backends.mkldnn.matmul.fp32_precision
        one_step(tiny_config("memorization", tiny), 1)
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.mkldnn.matmul.fp32_precision == on_cpu

    assert running.in_processes(check) == running.in_processes(check_for_lightning) == [0]
