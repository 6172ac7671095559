import math

import pytest

from lightning_lm.metrics.entropy import token_entropy


@pytest.mark.parametrize(
    ("tokens", "expected"), [([], 0), ([7] * 5, 0), ([1, 2, 3], math.log(3)), ([4, 9, 4, 2], 1.5 * math.log(2))]
)
def test_known_entropies(tokens, expected):
    assert token_entropy(tokens) == pytest.approx(expected)
