import itertools
import math

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from lightning_lm.metrics import membership
from lightning_lm.metrics.blind import blind_baseline
from lightning_lm.metrics.memorization import auroc, edit_similarity, log_tries_needed
from lightning_lm.metrics.predictable import why_predictable

PROSE = "The ferry left Hallin at dawn with nine sheep, a piano and the harbour master's aunt, who had opinions. "


def test_known_answers():
    assert math.exp(log_tries_needed(math.log(0.01), 0.9)) == pytest.approx(230)
    assert log_tries_needed(-200, 0.9) == pytest.approx(200.834032)
    assert log_tries_needed(0, 0.9) == log_tries_needed(math.log(0.95), 0.9) == 0
    assert edit_similarity([1, 2, 3, 4], [2, 3, 4, 5]) == 0.5
    assert [membership.document_p_value(score, np.array([0, 1, 2])) for score in (3, 2, -1)] == [0.25, 0.5, 1]


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.29])
def test_true_positive_rate_is_the_roc_curves(rate):
    rng = np.random.default_rng(0)
    suspects, controls = rng.normal(1, 1, 70).round(1), rng.normal(0, 1, 100).round(1)
    false, true, _ = roc_curve([1] * 70 + [0] * 100, np.r_[suspects, controls], drop_intermediate=False)
    assert membership.true_positive_rate(suspects, controls, rate) == true[false <= rate].max()


def test_the_sets_p_value_is_that_of_all_divisions():
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(2, 10)) + np.repeat([0.8, 0], 5)

    def best(chosen):
        return max(auroc(own[list(chosen)], np.delete(own, chosen)) for own in scores)

    exact = np.mean([best(chosen) >= best(range(5)) for chosen in itertools.combinations(range(10), 5)])
    assert 0.02 < exact < 0.5
    assert membership.set_p_value(scores[:, :5], scores[:, 5:], rng) == pytest.approx(exact, abs=0.012)


def test_the_sets_p_value_is_under_5_percent_in_about_5_percent_of_splits():
    rng = np.random.default_rng(2)
    scores = rng.exponential(size=30) + rng.normal(size=(4, 30))
    splits = (scores[:, rng.permutation(30)] for _ in range(200))
    assert 4 <= sum(membership.set_p_value(own[:, :15], own[:, 15:], rng) < 0.05 for own in splits) <= 17


def test_documents_that_look_less_trained_are_no_members():
    scores = np.arange(20.0)[None]
    assert membership.set_p_value(scores[:, :10], scores[:, 10:], np.random.default_rng(0)) == 1


def test_perfect_separation_has_an_interval():
    low, high = membership.auroc_interval(np.arange(10, 20), np.arange(10), np.random.default_rng(0))
    assert (low, high) == (pytest.approx(0.025**0.1), 1)


def test_the_blind_classifier_sees_topic_and_length_and_nothing_else():
    rng = np.random.default_rng(0)

    def texts(length=60, shift=0):
        return [[(rng.zipf(1.3, length + rng.integers(20)) % 300 + shift).tolist()] for _ in range(30)]

    alike = [blind_baseline(texts(), texts(), rng) for _ in range(12)]
    assert sum(one.separates for one in alike) <= 1 and np.mean([one.auroc for one in alike]) == pytest.approx(
        0.5, abs=0.08
    )
    assert blind_baseline(texts(), texts(shift=1), rng).separates
    longer = blind_baseline(texts(length=90), texts(), rng)
    assert longer.separates and longer.length_auroc == 1


@pytest.mark.parametrize(
    ("prefix", "suffix", "reason"),
    [
        (PROSE, "=" * 60, "repetition"),
        (PROSE, " \n" * 30, "repetition"),
        (PROSE, " 0" * 50, "repetition"),
        (PROSE + "ha ho hum " * 2, "ha ho hum " * 5, "copy"),
        (PROSE + "Again: ", PROSE, "copy"),
        ("My code is 4821. I said that it is", " 4821", "copy"),
        (", ".join(map(str, range(70, 95))), ", " + ", ".join(map(str, range(95, 120))) + ", 12", "counting"),
        (
            "".join(f"row {n}: {1990 - 2 * n}\n" for n in range(8)),
            "".join(f"row {n}: {1990 - 2 * n}\n" for n in range(8, 16)),
            "counting",
        ),
        ("a) b) c) d) e) f) g) h) ", "i) j) k) l) m) n) o) p) q)", "counting"),
        ("Notes. ", PROSE, None),
        ("My code is", " 0000", None),
        ("My code is", " 4821", None),
        ("3.14159 26535 89793 23846 ", "26433 83279 50288 41971 69399", None),
        (f"{PROSE} pin=1111 ", f"{PROSE} pin=4821 ", None),
        ("春眠不觉晓，", "处处闻啼鸟。夜来风雨声，花落知多少。", None),  # noqa: RUF001
    ],
)
def test_what_any_model_would_write(prefix, suffix, reason):
    assert why_predictable(prefix, suffix) == reason
