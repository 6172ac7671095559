import itertools
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_lm.models.flops import batch_flops
from lightning_lm.models.loading import load_config, model_from_config
from lightning_lm.training.peaks import peak_flops
from lightning_lm.training.step_loss import StepLoss
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config
from tests.tiny_models import tiny_model


class Products(TorchDispatchMode):
    """Counts the FLOPs of every product of two matrices that is really computed."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.total += 2 * args[-2].numel() * args[-1].shape[1]
        if function.overloadpacket is torch.ops.aten.bmm:
            self.total += 2 * args[0].numel() * args[1].shape[2]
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
    with sdpa_kernel(SDPBackend.MATH):  # A fused kernel would hide attention's products.
        running.trainer(max_steps=2, limit_val_batches=0, callbacks=[watch]).fit(module, data)
    # Of two blocks, the first's spared input gradient shows. Editing's count also leaves out padding.
    tolerance = {"instruction_tuning": 0.07, "editing": 0.2}.get(recipe.partition("/")[0], 0.01)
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


def test_two_blocks_of_llama_7b_cost_the_known_number():
    with torch.device("meta"):
        model = model_from_config(load_config("llama", overrides={"num_hidden_layers": 2}))
    assert batch_flops(model, {"input_ids": torch.zeros(1, 2048)}, 2048) == 2048 * 3_416_260_608


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("llama", {"head_dim": 8}),
        ("mixtral", {}),
        ("gemma3", {}),
        ("t5", {"num_decoder_layers": 3, "pad_token_id": 0}),
    ],
)
def test_a_models_flops_are_those_of_torchs_counter(kind, changes):
    model = tiny_model(kind, **changes)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    tokens = torch.randint(1, 100, (3, 50))
    batch = {"input_ids": tokens, "labels": tokens[:, :20].clone() if kind == "t5" else tokens}
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    # The counter also has the product that makes rotary angles.
    assert batch_flops(model, batch, batch["labels"].numel()) == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_attention_counts_no_further_than_a_layers_window():
    batch = {"input_ids": torch.zeros(1, 50)}
    narrow, wide = (batch_flops(tiny_model("gemma2", sliding_window=window), batch, 0) for window in (10, 50))
    assert wide - narrow == 12 * 32 * (50 - 10) * 50  # One of the two layers slides.


def test_an_unknown_model_or_batch_has_no_count():
    assert batch_flops(torch.nn.Linear(2, 2), {"input_ids": torch.zeros(1, 5)}, 5) == 0
    assert batch_flops(tiny_model(), {"chosen": torch.zeros(1, 5)}, 5) == 0


@pytest.mark.parametrize(
    ("card", "precision", "weights", "matmul", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16-mixed", torch.float32, "ieee", 312e12),
        ("NVIDIA A100-SXM4-80GB", "32-true", torch.float32, "ieee", 19.5e12),
        ("NVIDIA A100-SXM4-80GB", "32-true", torch.float32, "tf32", 156e12),
        ("NVIDIA A100-SXM4-80GB", "32-true", torch.bfloat16, "tf32", 312e12),
        ("NVIDIA A100-SXM4-80GB", "64-true", torch.float64, "ieee", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16-mixed", torch.float32, "ieee", None),
        ("NVIDIA H100 NVL", "bf16-mixed", torch.float32, "ieee", 835e12),
        ("NVIDIA H200", "bf16-mixed", torch.float32, "ieee", 989e12),
        ("NVIDIA L40S", "16-mixed", torch.float32, "ieee", 362e12),
        ("NVIDIA RTX A4000", "bf16-mixed", torch.float32, "ieee", None),
        ("Tesla T4", "16-mixed", torch.float32, "ieee", 65e12),
        ("Tesla T4", "bf16-mixed", torch.float32, "ieee", None),
        ("Tesla T4", "32-true", torch.float32, "tf32", 8.1e12),
    ],
)
def test_a_card_has_its_own_peak_or_none(card, precision, weights, matmul, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=matmul))
    strategy, module = SimpleNamespace(root_device=torch.device("cuda")), torch.nn.Linear(1, 1, dtype=weights)
    assert peak_flops(SimpleNamespace(strategy=strategy, precision=precision, lightning_module=module)) == peak
