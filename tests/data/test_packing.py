import itertools

import numpy as np
import pytest

from lightning_lm.data.packing import IGNORED, collate, row_bounds


@pytest.mark.parametrize("seed", range(20))
def test_fit_max_packs_as_a_plain_loop_does(seed):
    lengths = np.random.default_rng(seed).integers(1, 17, 60)
    rows = [[]]
    for length in lengths:
        if sum(rows[-1]) + length > 16:
            rows.append([])
        rows[-1].append(length)
    assert [lengths[a:b].tolist() for a, b in itertools.pairwise(row_bounds(lengths, "fit_max", 16))] == rows


def test_a_number_puts_that_many_in_a_row():
    assert row_bounds(np.ones(7), 3, 16).tolist() == [0, 3, 6, 7]


def test_labels_skip_padding_and_first_tokens_but_not_the_token_that_pads():
    rows = [[np.array([5, 0]), np.array([7, 8, 0])], [np.array([3, 0])], []]
    none = IGNORED
    assert collate(rows, "right", False)["labels"].tolist() == [
        [none, 0, 7, 8, 0],
        [none, 0, none, none, none],
        [none] * 5,
    ]
    assert collate(rows, "left", True)["labels"].tolist() == [
        [none, 0, none, 8, 0],
        [none, none, none, none, 0],
        [none] * 5,
    ]
