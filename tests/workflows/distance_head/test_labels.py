import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.linear_model import LinearRegression

from lightning_lm import UserError
from lightning_lm.workflows.distance_head import evaluation, saving
from lightning_lm.workflows.distance_head.baselines import Prediction, best_threshold, fit_baselines
from lightning_lm.workflows.distance_head.losses import row_losses, top_k_divergence
from lightning_lm.workflows.distance_head.prior import Prior
from lightning_lm.workflows.distance_head.selection import Selection
from lightning_lm.workflows.distance_head.targets import Target


def columns(small=3.0, large=1.0, jsd=0.1, token=0):
    values = np.broadcast_arrays(small, large, jsd, token)
    return dict(zip(("small_entropy", "large_entropy", "jsd", "token"), values, strict=True))


def labels(target, **given):
    return target.fitted(columns(**given)).labels(columns(**given)).tolist()


def random_columns(rows=5000):
    rng = np.random.default_rng(0)
    return columns(rng.uniform(2, 6, rows), rng.exponential(2, rows), token=rng.zipf(1.5, rows) % 50)


def test_labels_are_as_defined():
    assert labels(Target("log_jsd", bins=2), jsd=[0, 0.02514, 0.025142, 0.69]) == [0, 0, 1, 1]
    assert labels(Target("large_entropy", bins=4, bin_range=(1, 5)), large=[0, 1.99, 2, 4, 5, 9]) == [0, 0, 1, 3, 3, 3]
    assert labels(Target("log_large_entropy"), large=[0, 1, 11]) == pytest.approx([math.log(0.05), 0, math.log(10)])
    assert Counter(labels(Target("jsd", 4, "quantile"), jsd=np.arange(100) ** 2 / 1e5)) == dict.fromkeys(range(4), 25)
    pairs = {"small": [1.9, 2, 2, 3, 3, 3], "large": [0.1, 0.19, 0.2, 2.95, 3.05, 3.2]}
    np.testing.assert_equal(labels(Target("gap"), **pairs), [np.nan, 1, np.nan, 0, 0, np.nan])
    np.testing.assert_equal(labels(Target("gapless"), **pairs), [np.nan, 1, 1, 0, 0, 0])
    np.testing.assert_equal(labels(Target("small_entropy", band=(2, 3)), **pairs), [np.nan, 2, 2, *[np.nan] * 3])
    with pytest.raises(UserError, match="not finite for 1 tokens"):
        labels(Target("gap"), large=[0.1, np.nan])


@pytest.mark.parametrize("limit", [None, 101])
@pytest.mark.parametrize(("balance", "width"), [("class", None), ("token", None), ("token", 0.5)])
def test_balance_is_exact_and_keeps_all_that_it_can(balance, width, limit):
    given = random_columns()
    selected = Selection(balance, width, False, 0).select(given, Target("gapless"), "train", limit)
    strata = list(zip(given["token"] * (balance == "token"), given["small_entropy"] // (width or 100), strict=True))
    kept, there = (
        Counter((strata[row], selected.labels[row]) for row in rows) for rows in (selected.chosen, range(5000))
    )
    assert len(set(selected.chosen)) == len(selected.chosen) == (100 if limit else len(selected.chosen))
    for stratum in set(strata):
        assert kept[stratum, 0] == kept[stratum, 1]
        assert limit or kept[stratum, 0] == min(there[stratum, 0], there[stratum, 1])
    again, other = (
        Selection(balance, width, False, seed).select(given, Target("gapless"), "train", limit) for seed in (0, 1)
    )
    assert again.chosen.tolist() == selected.chosen.tolist() != other.chosen.tolist()


def test_thinning_keeps_one_in_entropy_cubed_and_only_in_training():
    given, thin = columns(large=np.repeat([0.5, 2.0], 8000)), Selection("none", None, True, 0)
    chosen = thin.select(given, Target("large_entropy"), "train", None).chosen
    assert (chosen < 8000).sum() == 8000 and (chosen >= 8000).sum() == pytest.approx(1000, rel=0.1)
    assert len(thin.select(given, Target("large_entropy"), "val", None).chosen) == 16000


@pytest.mark.parametrize(("large", "left"), [([1.0, 1.0], "nothing"), ([0.1, 1.0], "one class")])
def test_a_selection_that_cannot_be_learned_is_named_with_its_stages(large, left):
    with pytest.raises(UserError, match=f"leaves {left} of val: 2 tokens → 2 in the band"):
        Selection("none", None, False, 0).select(columns(large=large), Target("gap"), "val", None)


@pytest.mark.parametrize("seed", range(6))
def test_the_best_threshold_is_the_best_of_all_cuts_in_both_directions(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 6, 40).astype(float)
    positive = rng.random(40) < (values if seed % 2 else 5 - values) / 5
    cut, above = best_threshold(values, positive)
    best = max((((values > at - 0.5) == side) == positive).mean() for at in range(7) for side in (True, False))
    assert (((values > cut) == above) == positive).mean() == best


def test_baselines_are_fitted_on_training_rows_alone():
    given, asked = random_columns(), columns(small=[1.0, 5.0], token=[1, 999])
    values = given["small_entropy"] ** 2 + (given["token"] == 1) * 10
    found = {name: predict(asked).scores[:, 0] for name, predict in fit_baselines(given, values, None).items()}
    line = LinearRegression().fit(given["small_entropy"][:, None], values)
    assert found["entropy_only"] == pytest.approx(line.predict([[1.0], [5.0]]))
    assert found["token_identity"] == pytest.approx([values[given["token"] == 1].mean(), values.mean()], rel=1e-3)
    assert found["mean"] == pytest.approx(values.mean())
    falling = fit_baselines(given, given["small_entropy"] < 3, 2)
    assert falling["entropy_only"](asked).choice.tolist() == [1, 0]
    assert np.diff(falling["entropy_only"](asked).scores[:, 1]) < 0
    assert falling["majority_class"](asked).scores.argmax(1).tolist() == [0, 0]


def test_the_margin_is_over_the_best_baseline_and_has_an_interval():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=3000)
    probe, near, far = (Prediction((truth + rng.normal(0, noise, 3000))[:, None]) for noise in (0.3, 0.5, 0.9))
    given = {"document": np.arange(3000) // 30, "large_entropy": np.full(3000, 1.5)}
    found = evaluation.measure(probe, {"far": far, "near": near}, {"better": Prediction(truth[:, None])}, truth, given)
    assert found["r2_margin"] == found["r2"] - found["r2_near"]
    assert 0.12 < found["r2_margin_low"] < 0.25 - 0.09 < found["r2_margin_high"] < 0.2
    assert found["mse_below_2"] == pytest.approx(found["mse"]) and "mse_below_1" not in found
    few = evaluation.measure(probe, {"near": near}, {}, truth, {**given, "document": np.arange(3000) % 4})
    assert "r2_margin_low" not in few


def test_deferral_recovers_the_gains_in_order():
    given = {"small_nll": np.array([3.0, 1, 2, 2]), "large_nll": np.array([1.0, 2, 2, 1]), "small_entropy": np.ones(4)}
    given["document"] = np.arange(4)
    curves = saving.deferral_curves(np.array([0, 9, 5, 1]), given)
    at_half = {name: curve[25] for name, curve in curves.items()}
    assert at_half == pytest.approx({"probe": -1 / 4, "entropy_only": 1 / 4, "chance": 1 / 4, "oracle": 3 / 4})
    assert [curve[-1] for curve in curves.values()] == pytest.approx([0.5] * 4)


def test_the_saving_at_a_fifth_is_that_of_the_highest_rows_and_has_a_paired_interval():
    rng = np.random.default_rng(0)
    gain = rng.normal(0.3, 1, 1000)
    priority, doubt = gain + rng.normal(0, 1, 1000), gain + rng.normal(0, 3, 1000)
    given = {"small_nll": gain, "large_nll": 0 * gain, "small_entropy": doubt, "document": np.arange(1000) // 10}
    found = {name.removeprefix("deferral_saving"): value for name, value in saving.measure(priority, given).items()}
    probe, entropy_only, oracle = (gain[np.argsort(order)[-200:]].sum() / 1000 for order in (priority, doubt, gain))
    expected = {"": probe, "_entropy_only": entropy_only, "_oracle": oracle, "_chance": gain.mean() / 5}
    expected |= {"_margin": probe - entropy_only, "_ratio": probe / entropy_only, "_all": gain.mean()}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert 0 < found["_margin_low"] < found["_margin"] < found["_margin_high"]
    assert saving.measure(doubt, given)["deferral_saving_margin_high"] == 0


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_the_prior_recovers_a_bend_in_entropy_plus_a_term_for_each_token(classes):
    rng = np.random.default_rng(0)
    doubt, tokens = rng.uniform(0, 6, 20000).astype(np.float32), rng.integers(5, size=20000)
    truth = np.abs(doubt - 3) + np.array([-2, -1, 0, 1, 2])[tokens] - 1.5
    if classes:
        logits = truth[:, None] * np.linspace(0, 1, classes)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    else:
        labels = truth + rng.normal(size=20000)
    prior = Prior(7, classes or 1)
    prior.fit(doubt, tokens, labels.astype(np.float32))
    added = prior(torch.from_numpy(doubt), torch.from_numpy(tokens)).numpy()
    base = np.log(np.mean(labels == classes - 1) / np.mean(labels == 0)) if classes else labels.mean()
    assert np.abs(base + added[:, -1] - (added[:, 0] if classes else 0) - truth).mean() < 0.15  # Of a range of 7.
    assert torch.equal(*prior(torch.ones(2), torch.tensor([6, 99])))  # Neither was seen, and one has no text.


def test_losses_are_as_defined():
    outputs, wanted = torch.tensor([[1.0], [1.0], [1.0]]), torch.tensor([0.0, 0.5, 3.0])
    assert row_losses("relative_mse", outputs, wanted).tolist() == pytest.approx([10, 0.5, 4 / 3])
    assert row_losses("asymmetric_mse", outputs, wanted).tolist() == pytest.approx([1, 0.25, 8])
    torch.manual_seed(0)
    logits, q = torch.randn(4, 6), torch.randn(4, 6).softmax(-1)
    full, top = entropy(q, logits.softmax(-1), axis=1), q.log().topk(5)
    assert top_k_divergence(logits, top.indices, top.values).numpy() == pytest.approx(full, abs=1e-5)
    assert (top_k_divergence(logits, top.indices[:, :2], top.values[:, :2]).numpy() < full).all()


@pytest.mark.parametrize("binning", ["equal", "quantile"])
def test_random_values_fall_in_the_bins_that_a_plain_count_gives(binning):
    for rng in map(np.random.default_rng, range(40)):
        bins, rows = int(rng.integers(2, 9)), int(rng.integers(30, 90))
        small, large = rng.uniform(0, 4, (2, rows)).astype(np.float32)
        given, inside = columns(small, large), (small >= 1) & (small < 3.5)
        bin_range = (1, 3) if binning == "equal" else None
        target = Target("large_entropy", bins, binning, bin_range, band=(1, 3.5)).fitted(given)
        found = target.labels(given)
        assert np.isnan(found).tolist() == (~inside).tolist()
        assert found[inside].tolist() == [
            sum(edge <= value for edge in target.edges) for value in large[inside].tolist()
        ]
        if binning == "equal":
            assert found[inside].tolist() == np.clip((large[inside] - 1) / 2 * bins // 1, 0, bins - 1).tolist()
        else:
            assert all(abs((found < at).sum() - inside.sum() * at / bins) <= 1 for at in range(bins))
        assert target.fitted(columns(small, large + 1)) == target  # Evaluation keeps the training rows' edges.
