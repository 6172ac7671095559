import math

import pytest

from lightning_lm import UserError
from lightning_lm.training.optimizers import Schedule


def multiplier(name, drop=None, total=110):
    return Schedule(
        name, 10, cycles=2, power=2.0, decay_per_epoch=0.5, decay_after_epoch=3, drop_at_epoch=drop
    ).multiplier(total)


@pytest.mark.parametrize(
    ("name", "quarter", "end"),
    [
        ("constant", 1, 1),
        ("linear", 0.75, 0),
        ("cosine", 0.5 + 0.5**1.5, 0),
        ("cosine_with_restarts", 0.5, 0),
        ("polynomial", 0.75**2, 0),
    ],
)
def test_schedules_warm_up_and_follow_their_formula(name, quarter, end):
    assert [multiplier(name)(step, 0) for step in (5, 10, 35, 110)] == pytest.approx([0.5, 1, quarter, end])


def test_decay_and_drop_count_epochs():
    assert [multiplier("exponential")(50, epoch) for epoch in (3, 4, 6)] == [1, 0.5, 0.125]
    assert [multiplier("linear", drop=2)(60, epoch) for epoch in (1, 2)] == pytest.approx([0.5, 0.05])


def test_a_schedule_needs_an_end():
    with pytest.raises(UserError, match="max_steps"):
        multiplier("cosine", total=math.inf)
