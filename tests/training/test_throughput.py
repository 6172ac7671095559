import itertools
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lm.training.step_loss import StepLoss
from lightning_lm.training.throughput import peak_flops
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config


class Products(TorchDispatchMode):
    """Counts the FLOPs of every product of two matrices that is really computed."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.total += 2 * args[-2].numel() * args[-1].shape[1]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", [*TRAINED, "instruction_tuning/flan_t5", "editing/zsre"])
def test_the_flops_of_a_step_are_about_those_that_torch_does(recipe, tiny, monkeypatch):
    monkeypatch.setattr("lightning_lm.training.module.peak_flops", lambda trainer: 1)
    config, products, counted = tiny_config(recipe, tiny), Products(), []
    module, data = instance(config["model"]), instance(config["data"])
    watch = LambdaCallback(
        on_train_batch_start=lambda *_: products.__enter__(),
        on_after_backward=lambda *_: products.__exit__(None, None, None),
        on_train_end=lambda *_: counted.append(int(module.throughput.flops)),
    )
    running.trainer(max_steps=2, limit_val_batches=0, callbacks=[watch]).fit(module, data)
    # Of two blocks, the first's spared input gradient shows. Editing's count also leaves out padding.
    tolerance = {"instruction_tuning": 0.06, "editing": 0.2}.get(recipe.partition("/")[0], 0.01)
    assert counted == [pytest.approx(products.total, rel=tolerance)]


@pytest.mark.parametrize("interval", [2, 50], ids=["at a logged step", "in a run that ends before one"])
def test_rates_are_counts_over_the_time_without_validations(interval, tiny, monkeypatch):
    now = itertools.count(1)
    monkeypatch.setattr("lightning_lm.training.throughput.time", SimpleNamespace(perf_counter=lambda: next(now)))
    monkeypatch.setattr("lightning_lm.training.module.peak_flops", lambda trainer: 1000)
    config = tiny_config("memorization", tiny)
    module, data = instance(config["model"]), instance(config["data"])
    module.tokens_in_loss, module.training_flops = lambda *_: 30, lambda *_: 200
    module.on_validation_batch_end = lambda *_: next(now)
    trainer = running.trainer(max_steps=2, log_every_n_steps=interval, val_check_interval=1, limit_val_batches=2)
    trainer.fit(module, data)
    # The clock ticks once in each of the two steps.
    assert trainer.callback_metrics["perf/tokens_per_second"] == 30
    assert trainer.callback_metrics["perf/mfu"] == pytest.approx(0.2)
    assert trainer.callback_metrics["perf/flops_per_second"] == 200


def test_the_loss_is_fetched_only_at_logged_steps(tiny, monkeypatch):
    config, fetched_at = tiny_config("memorization", tiny), set()
    trainer = running.trainer(max_steps=3, log_every_n_steps=2, limit_val_batches=0)

    class OnDevice(torch.Tensor):
        def cpu(self):
            fetched_at.add(trainer.global_step)
            return self.as_subclass(torch.Tensor)

        def item(self):
            return self.cpu().item()

    monkeypatch.setattr(StepLoss, "mean", property(lambda self: self.totals[0].as_subclass(OnDevice)))
    watch = LambdaCallback(on_train_end=lambda *_: monkeypatch.delattr(OnDevice, "cpu"))  # Teardown may fetch.
    trainer.callbacks.append(watch)
    trainer.fit(instance(config["model"]), instance(config["data"]))
    assert fetched_at == {2}


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 80GB HBM3", 989.4e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40S", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_card_has_its_own_peak_or_none(card, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    trainer = SimpleNamespace(strategy=strategy, precision="bf16-mixed", lightning_module=torch.nn.Linear(1, 1))
    assert peak_flops(trainer) == peak
