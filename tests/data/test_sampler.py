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


def test_an_epoch_resumed_with_another_batch_size_has_each_row_that_is_left_once():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        rows, size, ranks = (int(rng.integers(1, most)) for most in (80, 7, 4))
        seen = int(rng.integers(rows + 1))
        plans = [BatchPlan(rows, size, rank, ranks, shuffle_seed=seed) for rank in range(ranks)]
        remaining = Remaining(1, range(seen // (size * ranks), len(plans[0])), seen)
        drawn = sorted(
            pair for plan in plans for own, at in plan.draws(remaining) for pair in zip(at, own, strict=True)
        )
        assert drawn == list(enumerate(BatchPlan(rows, 1, shuffle_seed=seed).order(1), start=rows))[seen:]


def test_groups_by_length_hold_each_row_once_and_do_not_interleave():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        lengths, size = rng.integers(1, 30, rng.integers(1, 50)), int(rng.integers(1, 9))
        order = BatchPlan(len(lengths), 2, shuffle_seed=seed, lengths=lengths, group_size=size).order(0)
        assert sorted(order) == list(range(len(lengths)))
        groups = sorted(sorted(lengths[order[at : at + size]]) for at in range(0, len(order) - size + 1, size))
        chained = [length for group in groups for length in group]
        assert chained == sorted(chained)
