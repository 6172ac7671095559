"""`estimate` against real tensors, on a user's own workflow, and with bad input."""

import gc
import importlib
import json
import os
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

import lightning_lm as lm
from lightning_lm.callbacks import EMA, Checkpointer
from lightning_lm.torch_internals import fake_ranks
from lightning_lm.training.simulation.memory_log import (
    ACTIVATIONS,
    AVERAGE,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER,
    WEIGHTS,
)
from lightning_lm.training.simulation.steps import FirstRank
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config
from tests.tiny_models import tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "preference_tuning"
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}


class Marks(L.Callback):
    def on_train_start(self, trainer, pl_module):
        if isinstance(trainer.strategy.model, nn.parallel.DistributedDataParallel):
            trainer.strategy.model.register_comm_hook(None, noop_hook)  # A fake rank returns no bucket.

    def on_train_batch_start(self, *_):
        with record_function("a batch"):
            pass


def measured_peak(module, data, **options):
    """The most bytes that torch's allocator has out during real steps, by the profiler's events."""
    callbacks = [Marks(), *options.pop("callbacks", [])]
    trainer = running.trainer(max_steps=2, limit_val_batches=0, callbacks=callbacks, **options)
    gc.collect()  # The freeing of an earlier test's tensors would be counted against this one's.
    # The profiler sees one thread, and transformers would load the weights in others.
    in_this_thread = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    with in_this_thread, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        trainer.fit(module, data)
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "a batch")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = accumulate(event.nbytes() for event in changes)
    return max(total for event, total in zip(changes, totals, strict=True) if event.start_ns() >= start)


@pytest.fixture(scope="module")
def tuning(tiny, tmp_path_factory):
    """Makes a module and a data module whose every example is cut to `block_size`."""
    folder = tmp_path_factory.mktemp("tuning")
    # In 16 bits, so that loading allocates. The profiler does not see weights that stay a mapped file.
    tiny_model("llama", **SHAPE).bfloat16().save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    rows = [{"prompt": f"{n}?", "completion": f"It is {n}. " * 40} for n in range(16)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def made(method, **changes):
        data = lm.InstructionDataModule(str(folder / "rows.jsonl"), block_size=128, batch_size=2, val_share=0)
        return lm.InstructionTuningModule(str(folder), method=method, **changes), data

    return made


CASES = [(method, recomputes) for method in ("full", "lora") for recomputes in (False, True)]


@pytest.mark.parametrize(("method", "recomputes"), CASES)
def test_one_device_is_within_15_percent_of_real_tensors(tuning, method, recomputes):
    module, data = tuning(method, activation_checkpointing=recomputes)
    estimated = lm.estimate(module, data, accelerator="cpu")
    measured = measured_peak(module, data)  # The same objects, which the estimate has left as they were.
    assert estimated.peak == pytest.approx(measured, rel=0.15)


ACCUMULATING = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {"strategy": lm.FSDP2Strategy(recomputes)}) for method, recomputes in CASES),
        ("full", {"strategy": lm.FSDP2Strategy(), "precision": "bf16-mixed", **ACCUMULATING}),
        ("full", {"strategy": "ddp", "callbacks": [EMA()], **ACCUMULATING}),
    ],
)
def test_a_rank_is_within_15_percent_of_real_tensors(tuning, method, options):
    estimated = lm.estimate(*tuning(method), 2, accelerator="cpu", **options)
    # Real tensors on fake ranks. gloo frees some of its buffers in a thread that the profiler does not see.
    with fake_ranks(2):
        measured = measured_peak(*tuning(method), devices=2, plugins=[FirstRank()], **options)
    assert estimated.peak == pytest.approx(measured, rel=0.15)


def test_a_mixture_of_experts_is_within_15_percent_of_real_tensors(tiny, tuning):
    tiny_model("mixtral").bfloat16().save_pretrained("experts")
    tiny.tokenizer.save_pretrained("experts")
    module, data = lm.InstructionTuningModule("experts", method="full"), tuning("full")[1]
    assert lm.estimate(module, data, accelerator="cpu").peak == pytest.approx(measured_peak(module, data), rel=0.15)


def test_the_parts_and_the_checkpoint_are_those_of_a_real_run(tuning):
    module, data = tuning("lora", rank=64)
    estimated = lm.estimate(module, data, accelerator="cpu", callbacks=[EMA(start_step=9)], accumulate_grad_batches=4)
    running.trainer(max_steps=1, callbacks=[EMA(), Checkpointer()], default_root_dir="run").fit(module, data)
    weights, trained = (sum(4 * p.numel() for p in own) for own in (module.parameters(), module.trained_parameters()))
    expected = {WEIGHTS: weights, GRADIENTS: trained, OPTIMIZER: 2 * trained, AVERAGE: trained}
    assert {part: estimated.parts[part] for part in expected} == pytest.approx(expected, rel=0.01)
    assert estimated.checkpoint == pytest.approx(lm.last_checkpoint("run").stat().st_size, rel=0.05)

    offloaded = lm.estimate(*tuning("lora", rank=64), accelerator="cpu", callbacks=[EMA(offload=True)])
    assert (offloaded.parts[AVERAGE], offloaded.checkpoint) == (0, estimated.checkpoint)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("memorization/pca_embeddings", {}),
        ("distance_head", {"inputs": "logits", "append_top_token": True}),
        ("instruction_tuning", {"method": "prefix_tuning", "virtual_tokens": 4}),
    ],
)
def test_what_is_built_from_pretrained_values_is_estimated_and_leaves_no_cache(recipe, changes, tiny, monkeypatch):
    config = tiny_config(recipe, tiny)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", "cache")
    estimated = lm.estimate(instance(config["model"], **changes), instance(config["data"]), precision="bf16-mixed")
    assert 0 < estimated.trained_parameters < estimated.parameters and not Path("cache").exists()


@pytest.mark.parametrize("workflow", TRAINED)
def test_a_workflows_widest_batch_needs_no_data_and_no_less_memory_than_its_real_one(workflow, tiny):
    config = tiny_config(workflow, tiny)
    module, data = instance(config["model"]), instance(config["data"])
    estimated = lm.estimate(module, instance(config["data"], train="no-such-file.txt"), accelerator="cpu")
    module.on_train_end = lambda: None
    assert estimated.peak >= 0.95 * measured_peak(module, data)
    assert estimated.parameters >= sum(parameter.numel() for parameter in module.parameters())


def test_a_users_workflow_is_estimated_on_its_real_batches_or_on_its_own_widest(tiny, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    dpo = importlib.import_module("preference_tuning")
    pairs = [{"prompt": f"Is {n} a number?", "chosen": "Yes.", "rejected": "No."} for n in range(8)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))

    class WithWidest(dpo.PreferenceDataModule):
        def widest_batch(self):
            self.tokenizer = self.choose_tokenizer()
            tokens = torch.ones(2 * self.batch_size, 128, dtype=torch.long)
            return {"input_ids": tokens, "in_answer": tokens.bool()}, "Rows of 128 tokens."

    class WithOtherRows(WithWidest):
        def prepare(self):
            return super().prepare()

    real, widest, inherited = (
        lm.estimate(dpo.PreferenceModule(tiny.folder()), kind(train="pairs.jsonl", val_share=0, batch_size=4), 2)
        for kind in (dpo.PreferenceDataModule, WithWidest, WithOtherRows)
    )
    assert "first batches of its real data" in real.notes[0] and widest.notes[0] == "Rows of 128 tokens."
    assert widest.parts[ACTIVATIONS] > 2 * real.parts[ACTIVATIONS]
    assert inherited.parts == real.parts
    assert real.parts[COMMUNICATION] == pytest.approx(4 * real.trained_parameters, rel=0.01)  # DDP's buckets.
    assert {file.name for file in Path().iterdir()} == {"pairs.jsonl"}


class Plain(L.LightningModule):
    def configure_model(self):
        self.layer = nn.Linear(50_000, 50_000, bias=False)

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        assert loss.isfinite() and loss.item() == 0
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class PlainData(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.ones(2, 50_000))


def test_a_plain_lightning_module_of_10_gb_counts_the_temporaries_of_an_optimizer_that_is_not_fused():
    estimated = lm.estimate(Plain(), PlainData())
    expected = {WEIGHTS: 1e10, GRADIENTS: 1e10, OPTIMIZER: 2e10, AVERAGE: 0, COMMUNICATION: 0, ACTIVATIONS: 1e10}
    assert estimated.parts == pytest.approx(expected, rel=1e-3)
    assert "50.00 GB" in str(estimated) and estimated.checkpoint == 3e10


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_the_precision_is_the_trainers(tuning, precision):
    estimated = lm.estimate(*tuning("full"), precision=precision)
    each = 2 if precision == "bf16-true" else 4
    assert estimated.parts[WEIGHTS] == pytest.approx(each * estimated.parameters, rel=0.01)
    assert estimated.setting == f"1 GPU, in precision {precision}"


def test_an_estimate_leaves_the_process_as_it_was(tuning, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "3")
    monkeypatch.setenv("LOCAL_RANK", "1")
    before = torch.get_rng_state()
    assert lm.estimate(*tuning("lora"), 2, strategy="ddp_spawn", num_nodes=4).setting.startswith("8 GPUs under DDP")
    with pytest.raises(lm.UserError, match="block_size=128 is beyond"):
        lm.estimate(*tuning("prompt_tuning"), 8, strategy=lm.FSDP2Strategy())
    assert torch.get_rng_state().equal(before) and not torch.distributed.is_initialized()
    values = torch.randn(1, 1, 3, 8)
    expected = (values @ values.mT / np.sqrt(8)).softmax(-1) @ values
    torch.testing.assert_close(nn.functional.scaled_dot_product_attention(values, values, values), expected)


def test_the_command_takes_overlays_and_options_and_writes_nothing(capsys):
    words = ["-c", "memorization/quickstart", "-c", "trainer/fsdp", "-c", "callbacks/ema", "--data.batch_size=3"]
    running.command("estimate", *words, "--devices", "4")
    printed = capsys.readouterr().out
    for expected in ("4 GPUs under FSDP2", "  EMA ", "batch is 3 × ", "CUDA's context", "GenerationMetrics"):
        assert expected in printed
    assert not list(Path().iterdir())


def test_what_cannot_be_estimated_is_refused(capsys):
    refusal = partial(running.refusal, capsys, "estimate", "-c", "instruction_tuning/quickstart")
    assert "Give --devices N" in refusal("-c", "trainer/ddp")
    assert "devices=0" in refusal("--devices=0")
    assert "quantization='4bit' cannot be estimated" in refusal("--devices=1", "--model.quantization=4bit")
    assert "strategy='deepspeed'" in refusal("--devices=2", "--trainer.strategy=deepspeed")
    assert "Did you mean 'batch_size'" in refusal("--devices=1", "--data.batchsize=2")
