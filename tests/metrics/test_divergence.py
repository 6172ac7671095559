import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from lightning_lm.metrics import jensen_shannon
from lightning_lm.metrics.divergence import compare


def test_the_known_answer():
    found = compare(torch.tensor([2.0, 0, -1]).log_softmax(0), torch.tensor([0, 1, 0.5]).log_softmax(0))
    assert [float(value) for value in found] == pytest.approx([0.5242666, 1.0201913, 0.2373477], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("distance", [0.03, 1, 10])
def test_it_is_scipys_distance_squared(dtype, distance):
    torch.manual_seed(0)
    p = torch.randn(2, 3, 500) * 3
    p, q = p.to(dtype), (p + distance * torch.randn_like(p)).to(dtype)
    expected = jensenshannon(softmax(p.double().numpy(), -1), softmax(q.double().numpy(), -1), axis=-1) ** 2
    np.testing.assert_allclose(jensen_shannon(p, q), expected, rtol=1e-4, atol=3e-7)


@pytest.mark.parametrize("gap", [110, math.inf])
def test_it_and_its_gradient_stay_finite_at_the_extremes(gap):
    p, q = torch.tensor([0, -gap, -gap], dtype=torch.float32, requires_grad=True), torch.tensor([-gap, 0.0, -gap])
    assert jensen_shannon(p, q).item() == pytest.approx(math.log(2))
    assert jensen_shannon(p, p).item() == pytest.approx(0, abs=1e-7)
    assert torch.autograd.grad(jensen_shannon(p, q), p)[0].isfinite().all()
