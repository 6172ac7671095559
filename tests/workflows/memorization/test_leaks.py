import numpy as np
import pytest

from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.workflows.memorization import leaks


@pytest.mark.parametrize("streamed", [5, 200])
@pytest.mark.parametrize("start", [[], [9]])
def test_leaks_are_those_of_a_plain_search_whatever_the_batches(tmp_path, monkeypatch, start, streamed):
    for name, value in {"SHARED_RUN": 8, "_STREAMED_TOKENS": streamed}.items():
        monkeypatch.setattr(leaks, name, value)
    rng = np.random.default_rng(0)
    texts = ["".join(map(str, rng.integers(3, size=rng.integers(1, 20)))) for _ in range(160)]
    write_store(tmp_path, [start + list(map(int, text)) for text in texts])
    trained = "".join(texts[:40])
    expected = [any(text[at : at + 8] in trained for at in range(max(1, len(text) - 7))) for text in texts[40:]]
    assert leaks.leaked(TokenStore(tmp_path), 40, np.arange(40, 160), start).tolist() == expected
    assert 20 < sum(expected) < 100
