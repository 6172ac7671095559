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


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_random_rows_are_collated_as_a_plain_loop_does(side, isolate):
    names = "input_ids", "attention_mask", "position_ids", "segments", "offsets", "labels"
    for rng in map(np.random.default_rng, range(50)):
        rows = [[rng.integers(3, size=rng.integers(1, 6)) for _ in range(size)] for size in rng.integers(4, size=3)]
        lines = [[] for _ in rows]
        for line, row in zip(lines, rows, strict=True):
            for number, sequence in enumerate(row, start=1):
                for offset, token in enumerate(sequence):
                    position, segment = (offset, number) if isolate else (len(line), 1)
                    line.append((token, 1, position, segment, offset, token if position else IGNORED))
        width, batch = max(2, *map(len, lines)), collate(rows, side, isolate)
        for at, line in enumerate(lines):
            padding = [(0, 0, 0, 0, 0, IGNORED)] * (width - len(line))
            found = list(zip(*(batch[name][at].tolist() for name in names), strict=True))
            assert found == (padding + line if side == "left" else line + padding)
        assert batch["padded"] == any(len(line) < width for line in lines)
        # Under plain causal attention, a token sees all that is before it.
        sees_others = [
            own[at] and set(own[:at]) - {own[at]} for own in batch["segments"].tolist() for at in range(width)
        ]
        assert batch["needs_mask"] or not any(sees_others)
