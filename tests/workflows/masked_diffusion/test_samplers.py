import math

import pytest
import torch

from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, sample
from tests.workflows.masked_diffusion.bayes import MASK, Bayes, P, index_of, law_in_steps

IDENTITY = NoiseSchedule("polynomial")
ALL = [Sampler(name, 5) for name in ("ancestral", "analytic", "first_hitting", "confidence")]
ALL += [Sampler("confidence", threshold=0.7), Sampler("remasking", 8, remask=0.5)]


def drawn(sampler, count=200_000, template=(MASK,) * 3, network=None, schedule=IDENTITY, **options):
    rows = torch.tensor(template).expand(count, -1)
    return sample(network or Bayes(), schedule, rows, sampler, torch.Generator().manual_seed(0), **options)


def distance(first, second):
    return float((first - second).abs().sum() / 2)


def law(samples):
    return index_of(samples.tokens, 2).bincount(minlength=8) / len(samples.tokens)


@pytest.mark.parametrize(("steps", "expected"), {1: 0.34850, 2: 0.18206, 4: 0.09298, 16: 0.02361, 64: 0.00593}.items())
def test_samples_follow_the_exact_law_in_steps(steps, expected):
    exact = law_in_steps(steps)
    assert distance(exact, P) == pytest.approx(expected, abs=1e-5)
    for name in ("ancestral", "analytic"):
        assert distance(law(drawn(Sampler(name, steps))), exact) < 0.006


@pytest.mark.parametrize("schedule", [IDENTITY, NoiseSchedule("linear", 0.3, 1.0)])
def test_first_hitting_draws_from_the_distribution_itself(schedule):
    samples = drawn(Sampler("first_hitting"), schedule=schedule)
    assert distance(law(samples), P) < 0.006 and samples.network_calls == 3


def test_a_prompt_gives_the_conditional_law():
    expected = torch.cat([P[:4] / P[:4].sum(), torch.zeros(4)])
    assert distance(law(drawn(Sampler("first_hitting"), template=(0, MASK, MASK))), expected) < 0.006


@pytest.mark.parametrize("sampler", ALL, ids=str)
@pytest.mark.parametrize("schedule", [IDENTITY, NoiseSchedule("linear", 0.3, 1.0)])
def test_no_mask_is_left_no_fixed_token_changes_and_calls_are_counted(sampler, schedule):
    network = Bayes()
    samples = drawn(sampler, 500, (MASK, 1, MASK), network, schedule, trajectory=True)
    assert (samples.tokens != MASK).all() and all((tokens[:, 1] == 1).all() for tokens in samples.trajectory)
    assert samples.network_calls == network.calls == len(samples.trajectory) - 1
    assert torch.equal(samples.trajectory[-1], samples.tokens)


def test_steps_that_reveal_nothing_cost_no_call():
    assert drawn(Sampler("ancestral", 1000), 50).network_calls == 3


@pytest.mark.parametrize(("excess", "revealed"), [(math.log(0.5), 0.125), (math.log(9), 1)])
def test_the_analytic_sampler_reveals_by_the_sum_of_the_scores(excess, revealed):
    first = drawn(Sampler("analytic", 4), 20_000, network=Bayes(excess), trajectory=True).trajectory[1]
    assert float((first != MASK).float().mean()) == pytest.approx(revealed, abs=0.006)


def test_remasking_masks_again_and_keeps_the_schedules_share_masked():
    trajectory = torch.stack(drawn(Sampler("remasking", 4, remask=0.3), 20_000, trajectory=True).trajectory) == MASK
    assert trajectory.float().mean((1, 2)).tolist() == pytest.approx([1, 0.75, 0.5, 0.25, 0], abs=0.006)
    assert float(trajectory[2][~trajectory[1]].float().mean()) == pytest.approx(0.3, abs=0.02)


def test_greedy_confidence_reveals_the_likeliest_token_first():
    samples = drawn(Sampler("confidence", sampling=Sampling(0)), 1, trajectory=True)
    assert [tokens[0].tolist() for tokens in samples.trajectory[1:]] == [[MASK, 1, MASK], [1, 1, MASK], [1, 1, 1]]


def test_a_long_text_goes_on_from_a_fixed_prefix_a_stride_at_a_time():
    tokens = drawn(Sampler("first_hitting", stride=1), 100_000, (MASK,) * 5, window=3).tokens
    follows = tokens[(tokens[:, 2] == 1) & (tokens[:, 3] == 1), 4]
    assert float(follows.float().mean()) == pytest.approx(float(P[7] / (P[6] + P[7])), abs=0.01)
