import math
from typing import get_args

import numpy as np
import pytest
import torch

from lightning_lm import UserError
from lightning_lm.workflows.masked_diffusion import noise
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseName, NoiseSchedule
from lightning_lm.workflows.masked_diffusion.objective import Levels, Objective
from tests.workflows.masked_diffusion.bayes import CLEAN, MASK, MASKS, Bayes, K, P

IDENTITY = NoiseSchedule("polynomial")  # m = t
SCHEDULES = [NoiseSchedule(name, power=2.0) for name in get_args(NoiseName)]
SCHEDULES.append(NoiseSchedule("linear", sigma_min=0.2, sigma_max=1.0))  # From m = 0.18 to 0.63 only.


def midpoints(count):
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count


def enumerated_nelbo(objective, clean, uniform, uniform_weights=None, fixed=(), on_mask=-math.inf):
    """The estimator's expectation for the Bayes denoiser: over every mask, and by quadrature over the time."""
    free = torch.tensor([place not in fixed for place in range(3)])
    levels = objective.levels(uniform, torch.full(uniform.shape, int(free.sum())))
    total = torch.zeros_like(uniform)
    for mask in (mask for mask in MASKS if not (mask & ~free).any()):
        masked, visible = int(mask.sum()), int((free & ~mask).sum())
        chance = levels.masked**masked * (1 - levels.masked) ** visible
        if objective.time_sampling == "count":
            chance = ((levels.masked * (masked + visible)).round() == masked) / math.comb(masked + visible, masked)
        logits = Bayes().states(clean.masked_fill(mask, MASK), None)
        for place in mask.nonzero()[:, 0]:
            summary = (
                logits[place, clean[place]],
                logits[place].logsumexp(0),
                torch.tensor(on_mask, dtype=torch.float64),
            )
            total += chance * levels.weight * objective.costs(levels, *summary, K)
    mean = total.mean() if uniform_weights is None else total @ uniform_weights
    return float(mean) + int(free.sum()) * objective.prior_cost(K)


def gauss_legendre():
    nodes, weights = np.polynomial.legendre.leggauss(8)
    return torch.tensor((nodes + 1) / 2), torch.tensor(weights / 2)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"steps": 8},
        {"time_sampling": "importance"},
        {"time_sampling": "count"},
        {"parameterization": "d3pm", "steps": 8},
        {"parameterization": "sedd", "time_conditioning": True},
    ],
    ids=str,
)
def test_a_uniform_predictor_costs_ln_k_a_token(schedule, settings):
    objective, uniform, real_tokens = Objective(schedule, **settings), midpoints(20_000), 27
    levels = objective.levels(uniform, torch.full(uniform.shape, 10))
    summary = torch.tensor([0, math.log(real_tokens), -math.inf], dtype=torch.float64)
    expected_cost = levels.masked * levels.weight * objective.costs(levels, *summary, real_tokens)
    assert float(expected_cost.mean()) + objective.prior_cost(real_tokens) == pytest.approx(
        math.log(real_tokens), rel=1e-3
    )


@pytest.mark.parametrize(
    "objective",
    [
        Objective(IDENTITY),
        Objective(IDENTITY, "d3pm"),
        Objective(IDENTITY, "sedd", time_conditioning=True),
        Objective(IDENTITY, time_sampling="count"),
    ],
)
def test_the_bayes_denoisers_bound_is_tight(objective):
    quadrature = (midpoints(3),) if objective.time_sampling == "count" else gauss_legendre()
    bounds = torch.tensor([enumerated_nelbo(objective, clean, *quadrature) for clean in CLEAN], dtype=torch.float64)
    torch.testing.assert_close(bounds, -P.log(), rtol=0, atol=1e-7)
    assert float(bounds @ P) == pytest.approx(1.7627727, abs=1e-7)


@pytest.mark.parametrize(
    ("steps", "expected"), {1: 2.072632, 2: 1.913756, 4: 1.837278, 16: 1.781214, 64: 1.767371}.items()
)
def test_the_bound_in_steps(steps, expected):
    bounds = [enumerated_nelbo(Objective(IDENTITY, steps=steps), clean, midpoints(steps)) for clean in CLEAN]
    assert np.dot(bounds, P.numpy()) == pytest.approx(expected, abs=1e-6)


def test_a_fixed_token_gives_the_conditional_bound():
    found = enumerated_nelbo(Objective(IDENTITY), torch.tensor([0, 1, 1]), *gauss_legendre(), fixed=[0])
    assert found == pytest.approx(math.log(5), abs=1e-7)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_every_schedule_gives_an_upper_bound_and_has_its_inverse_and_rate(schedule):
    bounds = [enumerated_nelbo(Objective(schedule), clean, midpoints(4000)) for clean in CLEAN]
    assert np.dot(bounds, P.numpy()) >= 1.7627727 - 1e-3  # No model's mean is below the entropy.
    time = midpoints(9)
    torch.testing.assert_close(schedule.time(schedule.masked(time)), time, rtol=0, atol=1e-7)
    slope = (schedule.masked(time + 1e-6) - schedule.masked(time - 1e-6)) / 2e-6
    torch.testing.assert_close(schedule.rate(time), slope, rtol=1e-5, atol=1e-8)


def random_positions(objective):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 6, dtype=torch.float64, generator=generator)  # The last is the mask's.
    levels = objective.levels(midpoints(40), torch.full((40,), 5))
    return logits, levels, (logits[:, 0], logits[:, :5].logsumexp(1), logits[:, 5], 5)


def test_sedd_with_ideal_scores_and_d3pm_with_no_mass_on_the_mask_equal_subs():
    _, levels, (target, log_total, mask_logit, _) = random_positions(Objective(IDENTITY, steps=8))
    subs = Objective(IDENTITY).costs(levels, target, log_total, mask_logit, 5)
    d3pm = Objective(IDENTITY, "d3pm", 8).costs(levels, target, log_total, mask_logit - math.inf, 5)
    ideal = target - log_total + math.log(5), torch.full_like(target, math.log(5))
    sedd = Objective(IDENTITY, "sedd", time_conditioning=True).costs(levels, *ideal, mask_logit, 5)
    torch.testing.assert_close([d3pm, sedd], [subs, subs])


def test_d3pm_is_the_divergence_between_the_reverse_steps():
    objective = Objective(IDENTITY, "d3pm", 8)
    logits, levels, summary = random_positions(objective)
    p, now, then = logits.softmax(1), levels.masked, levels.masked_next
    model = torch.stack([(now - then) * p[:, 0], then * (1 - p[:, 5]) + p[:, 5]]) / (now * (1 - p[:, 5]) + p[:, 5])
    truth = torch.stack([1 - then / now, then / now])
    torch.testing.assert_close(
        levels.weight * objective.costs(levels, *summary), 8 * torch.xlogy(truth, truth / model).sum(0)
    )

    almost_continuous = Levels(levels.time, now, now - 1e-8, levels.weight, levels.reconstructs)
    torch.testing.assert_close(
        Objective(IDENTITY, "d3pm").costs(levels, *summary),
        objective.costs(almost_continuous, *summary),
        rtol=1e-5,
        atol=1e-5,
    )


def test_sedd_and_soft_min_snr_follow_their_formulas_in_sigma():
    schedule = NoiseSchedule("linear", sigma_min=0.0, sigma_max=3.0)
    objective = Objective(schedule, "sedd", time_conditioning=True)
    logits, levels, summary = random_positions(objective)
    rho = 1 / torch.expm1(3 * levels.time)
    scores = logits[:, :5].exp() * rho[:, None] / 5
    expected = 3 * (scores.sum(1) - rho * scores[:, 0].log() + rho * (rho.log() - 1))
    torch.testing.assert_close(levels.weight * objective.costs(levels, *summary), expected)
    softened = Objective(schedule, min_snr_gamma=5).levels(midpoints(40), torch.ones(40))
    torch.testing.assert_close(softened.weight, 3 / (1 / rho + 1 / 5))


def test_counting_masks_exactly_k_tokens_and_never_a_fixed_one():
    objective, maskable = Objective(IDENTITY, time_sampling="count"), (torch.arange(9) % 3 > 0).expand(6, -1)
    uniform = noise.token_uniforms(torch.arange(6), maskable, 0)
    masked = objective.mask(objective.levels(midpoints(6), maskable.sum(1)), uniform, maskable)
    assert masked.sum(1).tolist() == [1, 2, 3, 4, 5, 6] and not (masked & ~maskable).any()


def test_times_are_stratified_over_a_whole_step():
    for step in (0, 1):
        numbers = noise.stratified_over_steps(torch.arange(8) + 21 + 8 * step, 21, 8, seed=0)
        assert sorted((numbers * 8).long().tolist()) == list(range(8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parameterization": "sedd"}, "needs time_conditioning=True"),
        ({"parameterization": "sedd", "time_conditioning": True, "steps": 4}, "continuous time only"),
        ({"time_sampling": "count", "time_conditioning": True}, "time_sampling='count' needs"),
        ({"min_snr_gamma": 5, "parameterization": "d3pm"}, "min_snr_gamma needs"),
    ],
)
def test_settings_that_do_not_go_together_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Objective(IDENTITY, **settings)
