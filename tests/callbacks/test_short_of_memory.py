"""The callbacks that evaluate give the same results however little memory there is, and on any ranks."""

import os
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from lightning_lm import (
    FSDP2Strategy,
    MaskedDiffusionDataModule,
    MaskedDiffusionModule,
    MemorizationDataModule,
    MemorizationModule,
    RunFolder,
)
from lightning_lm.callbacks import MMLU, GenerationMetrics, RunRecorder, SampleQuality
from lightning_lm.errors import UserError
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.models import memory_budget
from lightning_lm.models.decoding import continue_prompts
from lightning_lm.models.sharding import call_gathered
from lightning_lm.ranks import rank_and_size
from tests import running

ROWS = torch.randint(1, 300, (7, 16), generator=torch.Generator().manual_seed(0))


def free(size):
    return patch.object(memory_budget, "free_bytes", lambda device: size)


@contextmanager
def running_out(fits):
    """Within a budget's batches, any model runs out of memory on more rows than `fits`. Yields those row counts."""
    failures, map_alone = [], memory_budget.MemoryBudget.map_alone

    def check(module, arguments):
        if isinstance(module, nn.Embedding) and len(arguments[0]) > fits:
            failures.append(len(arguments[0]))
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")

    def checked(*arguments, **named):
        with nn.modules.module.register_module_forward_pre_hook(check):
            return map_alone(*arguments, **named)

    # Each collection of garbage would take half a second.
    with patch.object(memory_budget.MemoryBudget, "map_alone", checked), patch.object(memory_budget, "gc"):
        yield failures


def evaluating_callbacks(tiny):
    return {
        "mmlu": MMLU(tiny.mmlu, shots=1),
        "extraction": GenerationMetrics(6, 10, sequences={"trained": ROWS.tolist()}, tokens_as_words=True, examples=7),
        "samples": SampleQuality(5, tiny.folder(seed=1), length=6),
    }


def measured(tiny, folder, callbacks, module=None, **options):
    data = MemorizationDataModule(train=tiny.text, val_share=0.3, tokenizer=tiny.folder(), block_size=16)
    module = module or MemorizationModule(pretrained=tiny.folder())
    callbacks = [*callbacks, RunRecorder(quiet=True)]
    trainer = running.trainer(callbacks=callbacks, default_root_dir=folder, limit_val_batches=1, **options)
    metrics = trainer.validate(module, data, verbose=False)[0]
    return {name: value for name, value in metrics.items() if name.startswith(("mmlu/", "trained/", "samples/"))}


def assert_same_tables(first, second):
    def column(table, name):
        return [[row[name] for row in RunFolder(Path(folder)).table(table)] for folder in (first, second)]

    np.testing.assert_allclose(*column("mmlu", "loglikelihoods"), atol=1e-5)
    np.testing.assert_array_equal(*column("samples", "text"))
    np.testing.assert_array_equal(*column("recitations", "generated_rest"))


def test_one_row_at_a_time_and_halved_batches_give_the_same(tiny):
    expected = pytest.approx(measured(tiny, "plenty", evaluating_callbacks(tiny).values()), rel=1e-4, nan_ok=True)
    with free(0), running_out(fits=1) as failures:
        assert measured(tiny, "none", evaluating_callbacks(tiny).values()) == expected
    assert not failures
    with running_out(fits=1) as failures:
        assert measured(tiny, "halved", evaluating_callbacks(tiny).values()) == expected
    assert {6, 5, 2} <= set(failures)
    assert_same_tables("plenty", "none")
    assert_same_tables("plenty", "halved")


@pytest.mark.parametrize("name", ["mmlu", "extraction", "samples"])
def test_a_row_that_does_not_fit_is_explained(name, tiny):
    with running_out(fits=0), pytest.raises(UserError, match="out of memory on cpu with a single row"):
        measured(tiny, "run", [evaluating_callbacks(tiny)[name]])


def test_a_diffusion_models_extraction_is_halved_too(tiny):
    module = MaskedDiffusionModule(pretrained=tiny.masked_lm_folder())
    data = MaskedDiffusionDataModule(train=tiny.text, val_share=0.1, tokenizer=tiny.masked_lm_folder(), block_size=16)
    running.trainer(limit_val_batches=1).validate(module, data, verbose=False)
    probe = evaluating_callbacks(tiny)["extraction"].probe
    sequences = [ProbeSequence("", row, 6) for row in ROWS.tolist()]
    expected = [result.generated for result in probe.by_filling(module, sequences)]
    with running_out(fits=2) as failures:
        assert [result.generated for result in probe.by_filling(module, sequences)] == expected
    assert failures == [7, 4]


def test_ranks_with_unequal_memory_keep_in_step(tiny):
    expected = pytest.approx(measured(tiny, "alone", evaluating_callbacks(tiny).values()), rel=1e-4, nan_ok=True)

    def on_rank():
        rank = rank_and_size()[0]
        with running_out(fits=1) if rank else nullcontext():
            assert measured(tiny, "ddp", evaluating_callbacks(tiny).values(), devices=2, strategy="ddp") == expected
        module, sharded = MemorizationModule(pretrained=tiny.folder()), {"devices": 2, "strategy": FSDP2Strategy()}
        with free(0) if rank else nullcontext(), torch.no_grad():
            assert measured(tiny, "fsdp", evaluating_callbacks(tiny).values(), module, **sharded) == expected
            # Each rank has its own prompts, which stop at other times.
            prompts, model = ROWS[: 3 + rank, rank : 4 + rank], module.model.eval()
            whole = call_gathered(model, lambda: continue_prompts(module.split, prompts, 8))
            stops = whole[:, 5 * rank].tolist()
            stopped = call_gathered(model, lambda: continue_prompts(module.split, prompts, 8, stops=stops))
        assert torch.equal(stopped[:, 0], whole[:, 0])

    running.on_ranks(on_rank)
    assert_same_tables("alone", "ddp")
    assert_same_tables("alone", "fsdp")


def test_a_sharded_rank_that_runs_out_ends_the_job(tiny):
    def on_rank():
        with running_out(fits=1) if rank_and_size()[0] else nullcontext():
            try:
                measured(tiny, "run", [evaluating_callbacks(tiny)["extraction"]], devices=2, strategy=FSDP2Strategy())
            except UserError as error:
                os._exit(7 if "batch_size below 3" in str(error) else 0)

    assert running.in_processes(on_rank, ranks=2) == [1, 7]
