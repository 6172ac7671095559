import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lightning_lm.metrics import auroc, exposure, extraction_within, min_k
from lightning_lm.metrics.ledger import Ledger
from lightning_lm.metrics.ratio import Ratio
from tests.running import on_ranks


def test_auroc_equals_scikit_learns_with_ties():
    scores, labels = np.random.default_rng(0).integers(0, 6, 200), np.arange(200) % 3 == 0
    assert auroc(scores[labels], scores[~labels]) == pytest.approx(roc_auc_score(labels, scores))


def test_known_answers():
    assert extraction_within(math.log(0.5), 3) == pytest.approx(0.875)
    assert extraction_within(-100, 10) == pytest.approx(10 * math.exp(-100), abs=0)
    assert extraction_within(0.0, 5) == 1
    assert min_k(range(10)) == 0.5
    assert [exposure(loss, range(1, 1024)) for loss in (0, 3.5, 2000)] == [10, 8, 0]
    assert exposure(1.0, [1.0] * 1023) == pytest.approx(1, abs=0.01)


def test_the_ledger_yields_first_lasting_and_forgetting():
    ledger = Ledger(["a", "b", "c"], {"all": [0, 1, 2], "two": [0, 1]})
    for step, recited in zip(
        (10, 20, 30, 40, 40), ([0, 0, 0], [1, 1, 1], [0, 1, 0], [0, 0, 1], [1, 1, 0]), strict=True
    ):
        ledger.add(step, step // 10, {"exact_match": np.array(recited)})
    names = "first_memorized_step", "lastingly_memorized_step", "forgetting_events"
    assert [[row[name] for name in names] for row in ledger.histories()] == [[20, 40, 1], [20, 20, 0], [20, None, 1]]
    assert len(ledger.rows()) == 12
    assert ledger.summary("two") == {
        **{"memorized_step": 20, "memorized_epoch": 2, "forgetting_events": 1, "forgotten_share": 0.5},
        **{"max_exact_match": 1, "max_exact_match_step": 20, "max_exact_match_epoch": 2},
    }


def test_a_ratio_weighs_by_count_across_ranks_and_keeps_nan():
    def two_ranks():
        ratio = Ratio()
        total, count = ((9.0, 3), (1.0, 1))[torch.distributed.get_rank()]
        ratio.update(torch.tensor(total), torch.tensor(count))
        ratio.update(torch.tensor(0.0), torch.tensor(0))
        assert ratio.take() == 2.5
        ratio.update(torch.tensor(math.nan), torch.tensor(1))
        assert ratio.take().isnan()

    on_ranks(two_ranks)
