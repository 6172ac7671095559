import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_lm.models.split_model import SplitModel
from tests.tiny_models import tiny_model

TOKENS = torch.arange(24).view(2, 12)


@torch.no_grad()
def last_three(model):
    """Return the last three states by the short way and by the plain one, and the share of the FLOPs of the first."""
    split = SplitModel(model)
    with FlopCounterMode(display=False) as short:
        found = split.last_states(3, input_ids=TOKENS)[0]
    with FlopCounterMode(display=False) as plain:
        expected = split.states(input_ids=TOKENS)[0]
    return found[:, -3:], expected[:, -3:], short.get_total_flops() / plain.get_total_flops()


@pytest.mark.parametrize(("kind", "spares"), [("gpt2", True), ("gemma2", True), ("gpt_neox", True), ("opt", False)])
def test_the_states_that_are_read_equal_the_plain_ones_for_less_work(kind, spares):
    found, expected, share = last_three(tiny_model(kind))
    torch.testing.assert_close(found, expected)
    assert (share < 0.9) == spares


def test_a_last_block_that_also_runs_earlier_is_computed_whole():
    model = tiny_model("llama", initializer_range=0.3, use_cache=False)
    model.model.layers[0].mlp = model.model.layers[1].mlp
    found, expected, share = last_three(model)
    assert torch.equal(found, expected) and share == 1
