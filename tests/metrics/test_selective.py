import numpy as np
import pytest

from lightning_lm.metrics.rejection import prediction_rejection_ratio
from lightning_lm.metrics.risk_control import Rows, fewest_accepted, risk_p_value, safe_threshold


def test_the_prediction_rejection_ratio_has_its_known_answers():
    quality, scores = np.array([1.0, 1, 0, 0, 1, 0]), np.arange(6)
    assert prediction_rejection_ratio(scores, quality, 1) == pytest.approx(0.684685, abs=1e-6)
    assert prediction_rejection_ratio(scores, quality, 0.5) == pytest.approx(2 / 7)
    assert prediction_rejection_ratio(0 * scores, quality) == pytest.approx(0)
    assert np.isnan(prediction_rejection_ratio(scores, np.ones(6)))


def test_tied_scores_give_the_same_ratio_in_any_order():
    rng = np.random.default_rng(0)
    scores, quality, order = rng.integers(3, size=40), rng.integers(2, size=40).astype(float), rng.permutation(40)
    assert prediction_rejection_ratio(scores, quality) == pytest.approx(
        prediction_rejection_ratio(scores[order], quality[order])
    )


def test_learn_then_test_has_its_known_answers():
    assert fewest_accepted(0.1, 0.95) == 29
    assert risk_p_value(100, np.array([4, 5]), 0.1) == pytest.approx([0.023711, 0.057577], abs=1e-6)
    for count, expected in ((28, None), (29, np.inf)):
        planning, testing = (Rows(np.zeros(size), np.zeros(size, bool)) for size in (9, count))
        assert safe_threshold(planning, testing, 0.1, 0.95) == expected


@pytest.mark.parametrize("count", [38, 45, 60, 100])
def test_enough_answers_of_which_none_is_wrong_always_pass(count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        planning, testing = (Rows(rng.random(size), np.zeros(size, bool)) for size in (count // 4, count - count // 4))
        assert safe_threshold(planning, testing, 0.1, 0.95) == np.inf


# The share of wrong answers among those with a uniform score up to t, and its density.
WORLDS = {
    "the score tells": (lambda t: 0.3 * t**2, lambda s: 0.9 * s**2, 0.5),
    "it tells nothing, just above the risk": (lambda t: 0.105, lambda s: 0.105, 0),
    "the surest are the worst": (lambda t: 0.2 - 0.095 * t, lambda s: 0.2 - 0.19 * s, 0),
}


@pytest.mark.parametrize("world", WORLDS)
def test_the_guarantee_fails_no_more_often_than_its_confidence_allows(world):
    true_risk, chance, least_found = WORLDS[world]
    rng, found = np.random.default_rng(0), []
    for _ in range(1000):
        planning, testing = (
            Rows(own, rng.random(len(own)) < chance(own)) for own in (rng.random(100), rng.random(300))
        )
        found.append(safe_threshold(planning, testing, risk=0.1, confidence=0.95))
    risks = [true_risk(min(threshold, 1)) for threshold in found if threshold is not None]
    assert sum(risk > 0.1 for risk in risks) <= 50 and len(risks) >= 1000 * least_found
