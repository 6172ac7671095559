import numpy as np
import pytest

from lightning_lm.data import overlap
from lightning_lm.data.overlap import Passages


@pytest.fixture(params=[5, 200])
def texts(request, monkeypatch):
    """Short texts of three letters, with runs and batches as short, so that every edge is met."""
    for name, value in {"SHARED_RUN": 8, "SHORTEST_EXCERPT": 5, "_STREAMED_TOKENS": request.param}.items():
        monkeypatch.setattr(overlap, name, value)
    rng = np.random.default_rng(0)
    return ["".join(map(str, rng.integers(3, size=rng.integers(1, 20)))) for _ in range(300)]


def passages(texts):
    return Passages.of(list(map(int, text)) for text in texts)


def runs(text, shortest):
    return [text[at : at + 8] for at in range(max(1, len(text) - 7))] if len(text) >= shortest else []


@pytest.mark.parametrize("excerpts", [False, True])
def test_overlaps_are_those_of_a_plain_search(texts, excerpts):
    trained, held_out, shortest = texts[:60], texts[60:], 5 if excerpts else 8
    expected = [text in trained or any(run in "".join(trained) for run in runs(text, shortest)) for text in held_out]
    assert overlap.overlapping(passages(held_out), passages(trained), excerpts=excerpts).tolist() == expected
    assert 50 < sum(expected) < 200


def test_repeats_are_those_of_a_plain_count(texts):
    rows, whole = texts[:60], "".join(texts[:60])
    expected = [any(whole.find(run) != whole.rfind(run) for run in runs(text, 5)) for text in rows]
    assert overlap.overlapping_each_other(passages(rows)).tolist() == expected
    assert 10 < sum(expected) < 50


def test_fifty_shared_tokens_overlap_and_forty_nine_do_not():
    held_out = Passages.of([[*range(500, 520), *range(10, 10 + shared), 999] for shared in (49, 50)])
    assert overlap.overlapping(held_out, Passages.of([range(200)])).tolist() == [False, True]
