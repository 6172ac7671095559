import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lm.models.loss import Head, chunked_cross_entropy


def problem(positions=37, vocabulary=53, dtype=torch.float64):
    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((positions, 8), (vocabulary, 8), vocabulary)
    ]
    return *leaves, torch.randint(vocabulary, (positions,)), torch.rand(positions, dtype=dtype)


@pytest.mark.parametrize("chunk", [1, 16, 100])
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.25, None), (2.0, 3.0)])
def test_loss_and_gradients_equal_the_plain_ones(chunk, scale, softcap):
    states, weight, bias, targets, weights = problem()
    total, losses = chunked_cross_entropy(states, Head(weight, bias, scale, softcap), targets, weights, chunk)
    logits = (states @ weight.T + bias) * scale
    plain = F.cross_entropy(
        logits if softcap is None else softcap * (logits / softcap).tanh(), targets, reduction="none"
    )
    torch.testing.assert_close(losses, plain.detach())
    leaves = states, weight, bias
    torch.testing.assert_close(torch.autograd.grad(3 * total, leaves), torch.autograd.grad(3 * plain @ weights, leaves))


def test_a_large_head_in_slices_equals_the_plain_one():
    states, weight, bias, targets, _ = problem(vocabulary=5000, dtype=torch.float32)
    head, logits = Head(weight, bias, 0.5), (states @ weight.T + bias) * 0.5
    with torch.no_grad():
        torch.testing.assert_close(head(states), logits)
        assert head(states[:0]).shape == (0, 5000)
    totals = (
        chunked_cross_entropy(states, head, targets, chunk=16)[0],
        F.cross_entropy(logits, targets, reduction="sum"),
    )
    torch.testing.assert_close(*((total, *torch.autograd.grad(total, (states, weight, bias))) for total in totals))


def test_mixed_precision_keeps_float32_losses_and_gradients():
    states, weight, _, targets, _ = problem(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        total, _ = chunked_cross_entropy(states, Head(weight), targets, chunk=16)
    plain = F.cross_entropy(states @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(total, plain, rtol=0.01, atol=0)
    torch.testing.assert_close(torch.autograd.grad(total, weight), torch.autograd.grad(plain, weight), rtol=0, atol=0.1)


def test_no_positions_give_zero_loss_and_zero_gradients():
    states, weight, _, targets, _ = problem(positions=0)
    total, _ = chunked_cross_entropy(states, Head(weight), targets)
    total.backward()
    assert total == 0 and not weight.grad.any()


def test_the_logits_of_all_positions_never_exist_at_once():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    states, weight, _, targets, _ = problem(positions=400, vocabulary=300)
    with Largest() as largest:
        chunked_cross_entropy(states, Head(weight), targets, chunk=20)[0].backward()
    assert largest.size == 20 * 300
