from pathlib import Path

import numpy as np
import pytest

from lightning_lm.workflows.distance_head.store import Store, TokenTable
from lightning_lm.workflows.distance_head.windows import Windowing


@pytest.mark.parametrize("start", [[], [0]])
def test_random_documents_have_each_token_predicted_once_from_the_one_before(start):
    for rng in map(np.random.default_rng, range(50)):
        lengths, windowing = rng.integers(0, 20, 6), Windowing(start, int(rng.integers(2, 9)))
        documents, found = [np.arange(1, length + 1) for length in lengths], []
        for document, first, rows in windowing.plan(lengths):
            window = windowing.cut(documents[document], document, first, rows)
            assert len(window) == rows and len(window.inputs) <= windowing.block_size
            assert window.inputs[: len(start)] == start and (np.diff(window.tokens) == 1).all()
            found += [(document, window.position + at, token) for at, token in enumerate(window.tokens[1:])]
        assert found == [(n, at, at + 1) for n, length in enumerate(lengths) for at in range(1 - len(start), length)]


def test_few_or_many_rows_from_many_shards_are_the_ones_asked_for():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 40, 8).tolist()
    store = Store.create(Path("store"), identity={}, widths={"layer_0": 2, "final": 3}, top_k=None, shard_rows=sizes)
    states = rng.random(5 * sum(sizes), np.float32).view(store.parts["states"])
    for shard, records in enumerate(np.split(states, np.cumsum(sizes)[:-1])):
        np.save(store.file("states", shard), records)
    for count in (0, 1, 20, 100, 1000):
        rows = rng.integers(len(states), size=count)
        np.testing.assert_array_equal(TokenTable([store]).take(rows, "final")["final"], states["final"][rows])
