import pytest
import torch

from lightning_lm.models.loading import model_from_config
from lightning_lm.models.shapes import gpt_config, width_for_budget

NON_EMBEDDING = [(0.5, 2, 144), (1, 2, 204), (2, 3, 235), (4, 3, 333), (8, 4, 408), (12, 4, 500), (16, 5, 516)]
NON_EMBEDDING += [(20, 5, 577), (24, 5, 632), (28, 5, 683), (32, 6, 666)]
TOTAL = [(16, 1, 292), (16, 16, 184), (16, 48, 128), (32, 1, 552), (32, 8, 368), (32, 24, 256), (32, 48, 196)]
TOTAL += [(124, 12, 768)]


@pytest.mark.parametrize(("table", "rows"), [(NON_EMBEDDING, 0), (TOTAL, 50_257 + 1024)])
def test_budgets_give_the_known_widths(table, rows):
    for millions, layers, width in table:
        assert width_for_budget(millions * 1e6, layers, 1, rows) == pytest.approx(width, rel=0.02)


def test_the_count_is_that_of_a_real_gpt2():
    with torch.device("meta"):
        model = model_from_config(gpt_config(3, 96, 4, 1024, None, True, 0.0))
    assert width_for_budget(model.num_parameters(), 3, 4, 50_257 + 1024) == 96
