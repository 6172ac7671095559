import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn import calibration, metrics

from lightning_lm.metrics import bootstrap
from lightning_lm.metrics.calibration import reliability


def test_weights_give_what_repeated_rows_give():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=200).round(1)
    scores, positive = (truth + rng.normal(size=200)).round(1), truth > 0.5  # Both have ties.
    weights = rng.integers(0, 4, (3, 200))
    for statistic, reference in (
        (bootstrap.area_under_roc(scores, positive), lambda at: metrics.roc_auc_score(positive[at], scores[at])),
        (
            bootstrap.average_precision(scores, positive),
            lambda at: metrics.average_precision_score(positive[at], scores[at]),
        ),
        (bootstrap.r_squared(scores, truth), lambda at: metrics.r2_score(truth[at], scores[at])),
        (bootstrap.spearman(scores, truth), lambda at: spearmanr(truth[at], scores[at]).statistic),
    ):
        expected = [reference(np.repeat(np.arange(200), copies)) for copies in weights]
        assert statistic(weights.astype(float)) == pytest.approx(expected)


def test_an_interval_is_as_wide_as_its_groups_make_it():
    rng = np.random.default_rng(0)
    groups, of_groups = np.repeat(np.arange(100), 30), rng.normal(size=100)
    low, high = bootstrap.interval(bootstrap.resample({"m": bootstrap.mean(of_groups[groups])}, groups, rng)["m"])
    assert high - low == pytest.approx(2 * 1.96 * of_groups.std() / 10, rel=0.15)
    assert bootstrap.interval(np.array([np.nan, 1.0])) is None


def test_reliability_is_scikit_learns():
    rng = np.random.default_rng(0)
    stated = rng.random(500)
    happened = rng.random(500) < stated**2
    observed, predicted = calibration.calibration_curve(happened, stated, n_bins=10)
    found = reliability(stated, happened)
    assert (found.observed, found.predicted) == (pytest.approx(observed), pytest.approx(predicted))
    assert reliability(np.array([1.0, 1.0, 0.25, 0.25]), np.array([1, 0, 0, 0])).error == pytest.approx(0.375)
