import numpy as np
import pytest

from lightning_lm.errors import UserError
from lightning_lm.metrics.mauve import cluster_histograms, divergence_curve, mauve, mauve_of_histograms


def cloud(seed, centre=0):
    return np.random.default_rng(seed).normal(centre, size=(100, 8))


def test_the_curve_of_given_histograms():
    # With P = (1, 0) and Q = (½, ½), the even mixture is (¾, ¼): KL(Q‖R) = ½ ln(4/3), and KL(P‖R) = ln(4/3).
    curve = divergence_curve(np.array([6, 0]), np.array([2, 2]))
    assert curve.shape == (27, 2)
    np.testing.assert_allclose(curve[[0, 13, 26]], [(1, 0), (0.75**2.5, 0.75**5), (0, 1)])


def test_disjoint_histograms_give_the_area_under_the_closed_form():
    # The curve is ((1 − λ)⁵, λ⁵), whose area is 5 B(6, 5).
    assert mauve_of_histograms(np.array([1, 0]), np.array([0, 1])) == pytest.approx(1 / 252, rel=0.03)


def test_identical_sets_score_one_and_disjoint_ones_nearly_zero():
    assert mauve(cloud(0), cloud(0)) == pytest.approx(1)
    assert mauve(np.ones((20, 4)), np.ones((30, 4))) == pytest.approx(1)
    assert mauve(cloud(0, 5), cloud(1, -5)) < 0.005
    assert 0.7 < mauve(cloud(0), cloud(1)) == mauve(cloud(0), cloud(1)) < 1


def test_duplicates_are_kept_so_that_collapse_shows():
    collapsed = cloud(0)[[0] * 100]
    assert sorted(cluster_histograms(cloud(0), collapsed)[1]) == [0] * 9 + [100]
    assert mauve(cloud(0), collapsed) < 0.1


def test_too_few_texts_are_refused():
    with pytest.raises(UserError, match="19 texts"):
        mauve(cloud(0), cloud(1)[:19])
