"""Packing keeps every sequence whole and in order, and fills rows as a plain loop does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_lm.data.packing import IGNORED, PackedRows, row_bounds
from tests.properties.seeded import seeded

SEQUENCES = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=8), min_size=1, max_size=12)


def grouped(sequences, grouping, block_size):
    rows = [[]]
    for sequence in sequences:
        if grouping == "fit_max":
            is_full = sum(map(len, rows[-1])) + len(sequence) > block_size
        else:
            is_full = len(rows[-1]) == grouping
        if is_full and rows[-1]:
            rows.append([])
        rows[-1].append(sequence)
    return rows


@seeded(100)
@given(
    SEQUENCES, st.sampled_from(["fit_max", 1, 3]), st.integers(1, 16), st.sampled_from(["left", "right"]), st.booleans()
)
def test_rows_hold_their_sequences_and_predict_all_but_first_tokens(sequences, grouping, block_size, side, isolate):
    bounds = row_bounds(np.array([len(sequence) for sequence in sequences]), grouping, block_size)
    rows = PackedRows([np.array(one) for one in sequences], np.arange(len(sequences)), bounds, side, isolate)
    expected = grouped(sequences, grouping, block_size)
    assert len(rows) == len(expected)

    batch = rows.batch(np.arange(len(rows)))
    for index, row in enumerate(expected):
        tokens = [token for sequence in row for token in sequence]
        contexts = row if isolate else [tokens]
        padding = batch["input_ids"].shape[1] - len(tokens)
        mask = [0] * padding + [1] * len(tokens) if side == "left" else [1] * len(tokens) + [0] * padding
        assert batch["attention_mask"][index].tolist() == mask

        real = batch["attention_mask"][index].bool()
        found = {
            name: batch[name][index, real].tolist() for name in ("input_ids", "labels", "position_ids", "segments")
        }
        assert found["input_ids"] == tokens
        assert found["labels"] == [label for context in contexts for label in [IGNORED, *context[1:]]]
        assert found["position_ids"] == [position for context in contexts for position in range(len(context))]
        assert found["segments"] == [number for number, context in enumerate(contexts, start=1) for _ in context]
        assert (batch["labels"][index, ~real] == IGNORED).all()
