import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_lm.callbacks import EMA
from tests import running


class Counter(L.LightningModule):
    """Its weight is 0 at first, and `after(n)` after n optimizer steps."""

    def __init__(self, after=float, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=dtype))
        self.frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        self.after = after
        self.evaluated = []

    def training_step(self, batch):
        return self.weight.sum() * 0

    def on_before_optimizer_step(self, optimizer):
        self.weight.data.fill_(self.after(self.global_step + 1))

    def validation_step(self, batch):
        self.evaluated.append(self.weight.item())

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0)


def fit(module, callbacks, batches=3, ckpt_path=None, **options):
    trainer = running.trainer(**{"max_epochs": 1, "num_sanity_val_steps": 0, **options}, callbacks=callbacks)
    trainer.fit(module, DataLoader(range(batches)), DataLoader([0]), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize(
    ("ema", "after", "options", "expected"),
    [
        ({"decay": 0.999}, lambda step: 1, {}, 0.986014),
        ({"warmup": False, "decay": 0.5}, float, {}, 2.125),
        ({"warmup": False, "decay": 0.5, "offload": True}, float, {"batches": 6, "accumulate_grad_batches": 2}, 2.125),
        ({"warmup": False, "decay": 0.5, "start_step": 1}, float, {}, 2.25),
        ({"warmup": False, "decay": 0.5, "start_step": 9}, float, {}, 3),
        ({"warmup": False, "decay": 0.5, "every_n_steps": 2}, float, {"batches": 5}, 2.5),
    ],
)
def test_known_averages_are_evaluated_and_the_weights_come_back(ema, after, options, expected):
    module = Counter(after)
    trainer = fit(module, [EMA(**ema)], **options)
    trainer.test(module, DataLoader([0]), verbose=False)
    trainer.predict(module, DataLoader([0]))
    assert module.evaluated == pytest.approx([expected] * 3, abs=1e-6)
    assert module.weight == after(trainer.global_step)


@pytest.mark.parametrize("first", [True, False])
def test_other_callbacks_see_the_average_whatever_the_order(first):
    seen = []
    hooks = ("on_validation_start", "on_validation_epoch_end", "on_validation_end", "on_train_end")
    watch = LambdaCallback(**dict.fromkeys(hooks, lambda trainer, module: seen.append(module.weight.item())))
    fit(Counter(), [EMA(0.5, warmup=False), watch] if first else [watch, EMA(0.5, warmup=False)])
    assert seen == [2.125, 2.125, 2.125, 3]


def test_a_checkpoint_has_the_training_weights_even_from_inside_a_validation():
    inside = LambdaCallback(on_validation_epoch_end=lambda trainer, _: trainer.save_checkpoint("inside.ckpt"))
    fit(Counter(), [EMA(0.5, warmup=False), inside, ModelCheckpoint(".", "after", save_on_train_epoch_end=False)])
    for name in ("inside.ckpt", "after.ckpt"):
        checkpoint = torch.load(name, weights_only=True)
        assert checkpoint["state_dict"]["weight"] == 3
        assert checkpoint["callbacks"]["EMA"]["average"] == {"weight": 2.125}
    module = Counter()
    running.trainer(callbacks=[EMA(0.5, warmup=False)]).validate(
        module, DataLoader([0]), ckpt_path="after.ckpt", verbose=False
    )
    assert module.evaluated == [2.125]


def test_the_average_of_bfloat16_weights_moves():
    module = Counter(lambda step: 2, torch.bfloat16)
    module.weight.data.fill_(1)
    fit(module, [EMA(0.999, warmup=False)], batches=200)
    assert module.evaluated == pytest.approx([2 - 0.999**200], abs=0.01)
