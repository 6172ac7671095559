"""The fake tensors and kernels under `estimate`. These fail too when a private name of torch that they use changes."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_lm import UserError
from lightning_lm.hub import pinned_commit
from lightning_lm.torch_internals import FakeTensorMode, fake_ranks, is_fake, is_faking, works_as_cpu
from lightning_lm.training.simulation.fake_weights import FakeWeights
from lightning_lm.training.simulation.gpu_kernels import IN_FLOAT32, IN_WIDEST_TYPE, gpu_kernels
from lightning_lm.training.simulation.memory_log import ACTIVATIONS, COMMUNICATION, WEIGHTS, MemoryLog


def test_weights_are_fake_and_a_batch_keeps_its_values():
    with FakeWeights("cuda", MemoryLog()):
        assert is_faking() and not works_as_cpu(torch.device("cpu"))
        tokens = torch.tensor([[1, 2, 0], [3, 0, 0]])
        states = nn.Embedding(10**6, 10**6)(tokens)
        assert is_fake(states) and (tokens > 0).sum() == 3
        assert states[tokens > 0].shape == (3, 10**6)
        assert tokens[states.sum(-1) > 0].tolist() == [1, 2, 0, 3, 0, 0]
        assert states.isfinite().all() and not states.isnan().any() and states.sum().item() == 0
        assert torch.allclose(states, states)
        assert is_fake(tokens[0, :1].expand(10**6) == tokens[0, :1].expand(10**6, 1))
        with pytest.raises(UserError, match="nonzero"):
            states.nonzero()
    assert not is_faking() and works_as_cpu(torch.device("cpu"))


def test_a_repeated_operation_has_the_layout_of_a_real_one():
    def layouts():
        values = torch.ones(2, 3, 4).transpose(0, 2)
        results = [values * 2, values.long() * 2, values.long() * 2.0, values.sum(0), values.sum(1), *values.max(0)]
        return [(one.shape, one.stride(), one.dtype) for one in [*results, *values.split(3), values.reshape(-1)]]

    expected = layouts()
    with FakeWeights("cpu", MemoryLog()):
        assert layouts() == layouts() == expected


def test_the_log_counts_shared_memory_once_and_follows_resizes():
    log = MemoryLog(granularity=512)
    with log.following_resizes(), FakeWeights("cuda", log):
        weights, gathered = torch.empty(1024), torch.empty(256)
        gathered.untyped_storage().resize_(0)
        for _ in range(3):
            kept = weights[:10] + 1
        del kept
        gathered.untyped_storage().resize_(2048)
        view = (weights * 2).view(2, -1)
        del view
        log.label([weights[1:]], WEIGHTS)
    assert {part: size for part, size in log.peak_by_part().items() if size} == {
        WEIGHTS: 4096,
        COMMUNICATION: 2048,
        ACTIVATIONS: 4096,
    }


def test_fake_ranks_send_nothing_in_any_group():
    with fake_ranks(8), FakeWeights("cuda", MemoryLog()):
        gathered = [None] * 8
        torch.distributed.all_gather_object(gathered, "own", group=torch.distributed.new_group(backend="gloo"))
        assert gathered == ["own"] * 8
        assert pinned_commit("a/model", None, "model", lambda: "a commit") == "a commit"  # Agreed through the store.
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("name", [*IN_FLOAT32, *IN_WIDEST_TYPE])
def test_autocast_gives_the_types_that_it_gives_on_cuda(name):
    def result_type(device):
        narrow, wide = (torch.empty(2, 4, dtype=kind, device=device) for kind in (torch.float16, torch.float32))
        further = {"group_norm": [2], "pow.Tensor_Scalar": [2], "log_softmax.int": [1], "softmax.int": [1]}
        further |= {"logsumexp": [[1]], "layer_norm": [[4]], "rms_norm": [[4]]}
        further |= dict.fromkeys(IN_WIDEST_TYPE, (narrow, wide))
        torch.set_autocast_enabled(device, True)  # `torch.autocast` would turn itself off for want of a GPU.
        try:
            return operator.attrgetter(name)(torch.ops.aten)(narrow, *further.get(name, ())).dtype
        finally:
            torch.set_autocast_enabled(device, False)

    with FakeTensorMode():
        on_cuda = result_type("cuda")
    with gpu_kernels(), FakeWeights("cuda", MemoryLog()):
        assert result_type("cpu") == on_cuda == torch.float32


def test_attention_and_dropout_keep_what_cudas_kernels_keep():
    def kept(function):
        saved = []
        values = torch.empty(2, 64, 4, 16, dtype=torch.bfloat16, requires_grad=True).transpose(1, 2)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            output = function(values)
        return output.stride(), sorted(one.numel() * one.element_size() for one in saved if one.numel() > 2)

    def efficient(values):
        return torch.ops.aten._scaled_dot_product_efficient_attention(values, values, values, mask, True, 0.1)[0]

    with FakeWeights("cuda", MemoryLog()):
        mask = torch.empty(2, 4, 64, 64, dtype=torch.bfloat16)
        expected = kept(efficient)
        with gpu_kernels():
            assert kept(lambda values: F.scaled_dot_product_attention(values, values, values, mask, 0.1)) == expected
            assert kept(lambda values: F.dropout(values, 0.1))[1] == [2 * 64 * 4 * 16]
