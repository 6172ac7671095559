"""Whatever is built with deferred tensors has the very values that it has otherwise."""

import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_lm.models import deferred
from lightning_lm.models.causality import require_causal
from lightning_lm.models.deferred import computed, deferred_tensor, deferring, is_deferred, replace_tensors
from lightning_lm.models.loading import grow_vocabulary, load_model
from lightning_lm.models.sharding import in_memory
from lightning_lm.models.tuning.methods import Method
from tests.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def tiny_tensors_are_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_DEFERRED", 64)


def assert_same_either_way(build, all_deferred=True):
    torch.manual_seed(0)
    plain, next_number = build(), torch.rand(1)
    torch.manual_seed(0)
    with deferring():
        model = build()
    assert torch.rand(1) == next_number
    if all_deferred:
        assert all(is_deferred(weight) for weight in model.parameters() if weight.numel() >= 64)
    replace_tensors(model, in_memory)

    def described(model):
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())  # A tied one is listed once.
        return tensors, {name: (type(value), value.requires_grad) for name, value in tensors.items()}

    torch.testing.assert_close(described(model)[0], described(plain)[0], rtol=0, atol=0)
    assert described(model)[1] == described(plain)[1]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "opt", "modernbert", "t5"])
def test_new_weights(kind):
    assert_same_either_way(lambda: tiny_model(kind))


@pytest.mark.parametrize(
    ("kind", "stored", "dtype"),
    [
        ("gpt2", "float32", "float32"),
        ("gpt_neox", "bfloat16", "float32"),  # Its head is stored under another name.
        ("gemma2", "float32", "bfloat16"),
        ("mixtral", "bfloat16", "float32"),  # Its experts are stored singly, and held fused.
    ],
)
def test_pretrained_weights(kind, stored, dtype):
    if kind == "mixtral":
        shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=1, **shape)
        )
    else:
        model = tiny_model(kind)
    model.to(getattr(torch, stored)).save_pretrained("model", max_shard_size="20KB")
    assert_same_either_way(lambda: load_model("model", dtype=dtype))


def test_weights_in_a_bin_file(tiny):
    model = tiny_model("llama")
    model.config.save_pretrained("model")
    torch.save(load_file(f"{tiny.folder('llama')}/model.safetensors"), "model/pytorch_model.bin")
    assert_same_either_way(lambda: load_model("model"))


@pytest.mark.parametrize("method", ["lora", "prompt_tuning", "compacter", "unipelt", "bitfit"])
def test_a_model_that_is_checked_grown_and_tuned(tiny, method):
    folder = tiny.folder("llama")

    def build():
        model = load_model(folder)
        require_causal(model)
        grow_vocabulary(model, 323)
        return Method(method).apply(model, [321])

    assert_same_either_way(build, all_deferred=False)


def test_whatever_else_a_users_code_does():
    def build():
        layers = nn.Sequential(*(nn.Linear(16, 12) for _ in range(9)))
        first, scaled, orthogonal, own, copied, given, cast, read, iterated = (layer.weight for layer in layers)
        with torch.no_grad():
            first[::2].t().mul_(first[1::2].t())
            scaled.data = torch.randn(12, 16) * 0.02 + first
            nn.init.orthogonal_(orthogonal)
            own.normal_(generator=torch.Generator().manual_seed(3))
            source = torch.tensor([[1.0] * 16] * 12)
            copied.copy_(source)
            source += 1  # After it was copied.
            array = np.ones((12, 16), np.float32)
            own.add_(torch.from_numpy(array)).add_(torch.tensor(array))
            array *= 2  # Behind torch's back.
            torch.save(layers[0].state_dict(), "layer.pt")
            own.add_(torch.load("layer.pt", weights_only=True, mmap=True)["weight"])
            given.data = source
            given.add_(first)
            first.zero_()  # After it was read.
            with torch.inference_mode():
                rounded = cast.to(torch.bfloat16).reshape(-1)
            cast.copy_(rounded.view(12, 16))
            read.fill_(scaled.std().item() + scaled.tolist()[0][0] + float(scaled.detach().numpy()[1, 1]))
            torch.sort(scaled, out=(read, torch.empty(12, 16, dtype=torch.long)))
            for _ in range(40):  # A replay of this would never end.
                iterated.copy_((iterated + iterated.tanh()) / 2)
        assert first.data_ptr() != own.data_ptr() == own.detach().data_ptr()
        return nn.ModuleList([layers, copy.deepcopy(layers).double()])

    assert_same_either_way(build, all_deferred=False)


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux which memory is a file's")
def test_a_mapped_file_is_not_copied_and_keeps_its_value_for_earlier_readers():
    torch.save(torch.ones(20, 10), "weights.pt")
    mapped = torch.load("weights.pt", weights_only=True, mmap=True)
    with deferring():
        copied = mapped.clone()
        assert computed(copied, range(20)).data_ptr() == mapped.data_ptr()
        mapped.zero_()
    assert copied.sum() == 200


def test_a_deferred_tensor_reads_when_asked_and_keeps_nothing():
    value, reads = torch.arange(200.0).view(20, 10), []
    tensor = deferred_tensor(value.shape, value.dtype, lambda: reads.append(1) or value)
    with deferring():
        copied = torch.empty(20, 10).copy_(tensor)
    assert not reads
    assert torch.equal(computed(copied, range(5, 9)), value[5:9]) and torch.equal(tensor, value) and len(reads) == 2
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[0] = 1
