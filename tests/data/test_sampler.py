import numpy as np
import pytest

from lightning_lm.data.sampler import BatchPlan, Remaining


def steps(rows, batch_size, ranks, accumulation, epoch=0):
    """The rows of each optimizer step, with their positions in the run."""
    plans = [BatchPlan(rows, batch_size, rank, ranks, shuffle_seed=3) for rank in range(ranks)]
    by_rank = [list(plan.draws(Remaining(epoch, range(len(plan))))) for plan in plans]
    assert len({len(draws) for draws in by_rank}) == 1
    batches = [[pair for drawn in batch for pair in zip(*drawn, strict=True)] for batch in zip(*by_rank, strict=True)]
    return [
        [pair for batch in batches[at : at + accumulation] for pair in batch]
        for at in range(0, len(batches), accumulation)
    ]


@pytest.mark.parametrize("rows", np.random.default_rng(0).integers(1, 80, 12).tolist())
def test_each_row_comes_once_and_a_step_is_the_same_however_it_is_divided(rows):
    whole = steps(rows, 12, 1, 1, epoch=2)
    assert sorted(row for step in whole for row, _ in step) == list(range(rows))
    assert [place for step in whole for _, place in step] == list(range(2 * rows, 3 * rows))
    for division in ((6, 2, 1), (2, 3, 2), (1, 4, 3), (3, 1, 4)):
        assert steps(rows, *division, epoch=2) == whole


def test_epochs_have_different_orders():
    plan = BatchPlan(50, 5, shuffle_seed=0)
    assert plan.order(0).tolist() != plan.order(1).tolist()
