import math
import random

import pytest
from scipy import stats

from lightning_lm.metrics.intervals import critical_t
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.wording import natural_order, number, percent, visible_whitespace


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 5, 10, 29, 500])
def test_critical_t_is_scipys(degrees):
    assert critical_t(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-9)


@pytest.mark.parametrize("n", [2, 3, 8])
def test_interval_is_scipys(n):
    generator = random.Random(n)
    values = [generator.gauss(3, 2) for _ in range(n)]
    estimate = Estimate.of(values)
    interval = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert (estimate.mean - estimate.margin, estimate.mean + estimate.margin) == pytest.approx(tuple(interval))


@pytest.mark.parametrize(
    ("values", "text"),
    [([2.5], "2.500"), ([90, 90, 90], "90"), ([1, 2, 3], "2 ± 2.5"), ([1, math.nan], "NaN"), ([1, math.inf], "inf")],
)
def test_estimate_text(values, text):
    assert Estimate.of(values).text() == text


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (1, "100%"),
        (86 / 90, "96%"),
        (0.996, "99.6%"),
        (0.99996, "99.996%"),
        (0.003, "0.3%"),
        (0.00004, "0.004%"),
        (math.nan, "NaN"),
    ],
)
def test_percent_is_0_or_100_only_when_exact(share, text):
    assert percent(share) == text


@pytest.mark.parametrize(
    ("value", "text"), [(540.0, "540"), (123456.7, "123,457"), (0.99996, "1.000"), (3e-30, "3.000e-30")]
)
def test_number(value, text):
    assert number(value) == text


def test_multipliers_sort_by_value():
    assert sorted(["x10", "x2", "x1"], key=natural_order) == ["x1", "x2", "x10"]


def test_characters_without_ink_get_a_sign():
    assert visible_whitespace(" a\t\n\xa0\u200bé") == "␣a⇥↵\n\\xa0\\u200bé"
