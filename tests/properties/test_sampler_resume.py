"""An epoch that is interrupted anywhere, and resumed with any batch size and ranks, has the unbroken epoch's rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_lm.data.sampler import BatchPlan, Remaining
from tests.properties.seeded import seeded

# Each attempt's batch size, ranks, and the batches after which it is interrupted.
ATTEMPTS = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 4)), min_size=1, max_size=4)


@seeded(100)
@given(st.integers(1, 60), st.integers(0, 3), st.none() | st.integers(0, 2**32), st.integers(0, 6), ATTEMPTS)
def test_each_row_comes_once_at_its_place_in_the_run(rows, epoch, seed, group_size, attempts):
    order = {"shuffle_seed": seed}
    if group_size:
        order |= {"lengths": np.arange(rows) % 7, "group_size": group_size}
    unbroken, _ = next(BatchPlan(rows, rows, **order).draws(Remaining(epoch, range(1))))
    assert sorted(unbroken) == list(range(rows))

    seen = []
    for batch_size, ranks, batches in [*attempts, (2, 3, rows)]:
        plans = [BatchPlan(rows, batch_size, rank, ranks, **order) for rank in range(ranks)]
        first_batch = len(seen) // (batch_size * ranks)
        remaining = Remaining(epoch, range(first_batch, len(plans[0]))[:batches], first_row=len(seen))
        for step in zip(*(plan.draws(remaining) for plan in plans), strict=True):
            for own_rows, places in step:
                assert len(own_rows) <= batch_size
                seen += zip(places, own_rows, strict=True)
    assert seen == list(enumerate(unbroken, start=epoch * rows))
