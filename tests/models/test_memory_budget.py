import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from lightning_lm.errors import UserError
from lightning_lm.models import free_memory, memory_budget
from lightning_lm.models.answering import seeded_choice
from lightning_lm.models.decoding import Sampling, continue_prompts
from lightning_lm.models.footprint import Footprint
from lightning_lm.models.likelihood import LikelihoodReader, Question
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.scoring import score_tokens
from lightning_lm.models.split_model import SplitModel
from tests.tiny_models import tiny_model

GB = 10**9
LLAMA_2_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(memory_budget, "free_bytes", lambda device: size)


def tokens(*shape):
    return torch.randint(1, 300, shape, generator=torch.Generator().manual_seed(0))


# What a token takes.


def test_a_token_of_llama_2_7b_takes_half_a_megabyte():
    assert Footprint.of(LlamaConfig(**LLAMA_2_7B)).cache_bytes(torch.bfloat16) == 2**19
    assert Footprint.of(LlamaConfig(**LLAMA_2_7B, num_key_value_heads=8)).cache_bytes(torch.float32) == 2**18


@pytest.mark.parametrize(("dtype", "token_bytes"), [(torch.bfloat16, 2**19), (torch.float32, 2**20)])
def test_the_caches_of_a_7b_model_follow_what_is_free(dtype, token_bytes, free):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_2_7B), dtype=dtype)
    for size in (10 * GB, 60 * GB):
        free(size)
        for read, cached in ((60, 700), (30, 100)):  # A question of MMLU, and a probe of extraction.
            assert size / 8 < MemoryBudget(model).rows(read, cached) * cached * token_bytes < size / 2


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "gpt_neox", "opt", "t5"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@torch.no_grad()
def test_the_bytes_of_a_token_are_those_of_the_real_cache(kind, precision):
    changes = {"gemma2": {"head_dim": 8}, "t5": {"d_kv": 8, "num_decoder_layers": 3}}.get(kind, {})
    model = tiny_model(kind, **changes).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    decoded = {"decoder_input_ids": tokens(1, 5)} if kind == "t5" else {}
    with torch.autocast("cpu", enabled=precision == "autocast"):
        cache = model(input_ids=tokens(1, 5), **decoded, use_cache=True).cache
        budget = MemoryBudget(model)
    real = sum(
        layer.keys.nbytes + layer.values.nbytes for layer in getattr(cache, "self_attention_cache", cache).layers
    )
    counted = 5 * budget.footprint.cache_bytes(budget.dtype)
    if precision == "autocast":  # Values are in 16 bits, and keys too unless they are rotated in float32.
        assert real / counted in (0.5, 0.75)
    else:
        assert real == counted


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within held at once."""

    def __init__(self, model):
        super().__init__()
        self.alive, self.bytes = {weight.untyped_storage().data_ptr(): 0 for weight in model.parameters()}, 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in self.alive:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr())
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


def next_tokens(split):
    prompts = [tokens(100).tolist() + rest for rest in tokens(48, 6).tolist()]
    reader = LikelihoodReader(split)
    jobs = reader.plan([Question(tuple(prompt), ((3,), (4,))) for prompt in prompts])
    return torch.tensor(np.stack([scores.log_p for job in jobs for scores in reader.score(job)]))


def samples(split):
    return continue_prompts(split, tokens(48, 40), 4, seeded_choice(Sampling(top_p=0.9), 300, seed=1))


def scores(split):
    scored = score_tokens(split, tokens(48, 40).tolist(), standardized=True, sampling=Sampling(top_k=320))
    return torch.tensor(np.stack([list(one.values()) for one in scored]))


@pytest.mark.parametrize("work", [next_tokens, samples, scores])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_a_small_budget_is_kept_and_changes_no_result(work, kind, free):
    split = SplitModel(tiny_model(kind, num_hidden_layers=4))
    with Peak(split.model) as unbounded:
        expected = work(split)
    free(2 * (allowed := unbounded.bytes // 2))
    with Peak(split.model) as bounded:
        found = work(split)
    assert allowed / 10 < bounded.bytes < allowed
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@torch.no_grad()
def test_seeded_samples_that_stop_are_the_same_one_row_at_a_time(kind, free):
    split, choice, stops = SplitModel(tiny_model(kind)), seeded_choice(None, 300, seed=3), list(range(60))
    together = continue_prompts(split, tokens(1, 4).repeat(6, 1), 30, choice, stops)
    assert len(together[:, 0].unique()) > 1 and together.shape[1] < 30
    free(0)
    assert torch.equal(continue_prompts(split, tokens(1, 4).repeat(6, 1), 30, choice, stops), together)


def test_a_seed_gives_the_noise_of_one_generator_over_all_rows():
    logits, generator = torch.randn(3, 5, 50), torch.Generator().manual_seed(7)
    choose = seeded_choice(None, 50, seed=7).for_rows([3, 4], count=5)
    for step in logits:
        assert torch.equal(choose(step[3:]), Sampling().draw(step, generator)[3:])


@torch.no_grad()
def test_a_sequence_with_nothing_to_score_may_be_alone_in_a_batch(free):
    free(0)
    assert [len(one["log_p"]) for one in score_tokens(SplitModel(tiny_model()), [[1], [1, 2, 3]])] == [0, 2]


# Running out.


def too_large_for_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def too_large_for_a_gpu():
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("run_out", [too_large_for_the_cpu, too_large_for_a_gpu])
def test_a_batch_is_halved_until_it_fits_and_stays_so(run_out):
    budget, sizes, held = MemoryBudget(tiny_model()), [], weakref.WeakSet()

    def doubled(batch):
        assert not held, "the tensors of a failed pass must be gone before the next"
        held.add(activations := torch.tensor(batch))
        sizes.append(len(batch))
        if len(batch) > 3:
            run_out()
        return (2 * activations).tolist()

    assert budget.map(doubled, range(11), tokens=8) == list(range(0, 22, 2))
    assert budget.map(doubled, range(4), tokens=8) == [0, 2, 4, 6]
    assert sizes == [11, 6, 3, 3, 3, 2, 3, 1]


def test_one_row_that_does_not_fit_has_a_way_out_and_other_errors_pass():
    with pytest.raises(UserError, match=r"on cpu with a single row of 900 tokens.*16 bits"):
        MemoryBudget(tiny_model()).map(lambda batch: too_large_for_a_gpu(), range(4), tokens=8, cached=900)
    with pytest.raises(RuntimeError, match="must match"):
        MemoryBudget(tiny_model()).map(lambda batch: torch.ones(2) + torch.ones(3), range(4), tokens=8)


# What is free.


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 5 + 70 - 20), (0.5, 40 - 20)])
def test_a_gpus_room_includes_what_torch_has_reserved_and_not_filled(fraction, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5 * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 20 * GB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: fraction)
    assert free_memory.free_bytes(torch.device("cuda", 1)) == expected * GB


CGROUPS = {
    "version 2": {
        "own": "0::/job/task",
        "job/task/memory.max": "max",
        "job/memory.max": 16 * GB,
        "job/memory.current": 15 * GB,
        "job/memory.stat": f"anon {8 * GB}\nactive_file {3 * GB}\ninactive_file {4 * GB}",
    },
    "version 1 in a container": {
        "own": "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/",
        "memory/memory.limit_in_bytes": 16 * GB,
        "memory/memory.usage_in_bytes": 15 * GB,
        "memory/memory.stat": f"inactive_file 5\ntotal_active_file {3 * GB}\ntotal_inactive_file {4 * GB}",
    },
    "none": {},
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_the_cpus_room_is_within_the_cgroup_and_shared_by_the_nodes_ranks(layout, tmp_path, monkeypatch):
    for name, content in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(free_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(free_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=80 * GB))
    monkeypatch.setattr(free_memory, "rank_and_size", lambda: (0, 8))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    room, cpu = 80 * GB if layout == "none" else 8 * GB, torch.device("cpu")
    monkeypatch.setenv("SLURM_NNODES", "2")
    assert free_memory.free_bytes(cpu) == room / 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free_memory.free_bytes(cpu) == room / 2
