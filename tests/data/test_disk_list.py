import copy
import tracemalloc

import numpy as np
import pytest

from lightning_lm.data.choosing import text_ranks
from lightning_lm.data.disk_list import DiskList


def random_texts(rng, count):
    return ["".join(rng.choice(list('aZé😀\n"'), size)) for size in rng.choice([0, 1, 2, 40, 300], count)]


@pytest.mark.parametrize("count", [0, 1, 50])
def test_it_behaves_as_a_list_when_selected_from_and_copied(count):
    rng = np.random.default_rng(count)
    values = list(enumerate(random_texts(rng, count)))
    stored, mask = DiskList(values, tuple), rng.random(count) < 0.5
    places = rng.permutation(mask.sum())
    assert list(copy.deepcopy(stored)) == values and stored[-3:] == values[-3:]
    chosen = copy.deepcopy(stored.select(mask).select(places))
    assert list(chosen) == [values[at] for at in np.flatnonzero(mask)[places]]
    assert stored.content_hash() == DiskList(values).content_hash() != DiskList([*values, 0]).content_hash()


def test_its_values_take_no_memory():
    tracemalloc.start()
    stored = DiskList("x" * 10_000 for _ in range(1000))
    total, peak = sum(map(len, stored)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 20


@pytest.mark.parametrize("count", [0, 500])
def test_texts_are_ranked_in_pythons_order(count):
    texts = random_texts(np.random.default_rng(0), count)
    distinct = sorted(set(texts))
    assert text_ranks(iter(texts)).tolist() == [distinct.index(text) for text in texts]


def test_texts_that_differ_only_after_a_nul_rank_apart():
    assert text_ranks(["a\0c", "a\0b", "a\0c"]).tolist() == [1, 0, 1]
