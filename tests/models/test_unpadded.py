import numpy as np
import pytest
import torch

from lightning_lm.data.packing import collate
from lightning_lm.models.split_model import SplitModel
from lightning_lm.models.unpadded import reads_unpadded, unpadded
from tests.tiny_models import tiny_model

# A shared start, a longer one within it, a repeat, a whole sequence that begins another, and equal tokens further on.
ROWS = [[[5, 6, 7, 8, 9], [5, 6, 1]], [[5, 6, 7, 2]], [[4, 6, 7], [5, 6, 1], [5, 6]]]
BATCH = collate([list(map(np.array, row)) for row in ROWS], "right", isolate=True)


def test_each_shared_beginning_stands_once():
    inputs = unpadded(BATCH).inputs
    assert inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9, 1, 2, 4, 6, 7]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 3, 0, 1, 2]]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "opt"])
def test_states_and_gradients_equal_those_of_each_sequence_alone(kind):
    split = SplitModel(tiny_model(kind, initializer_range=0.3).double())
    assert reads_unpadded(split)
    row = unpadded(BATCH)
    found = split.states(**row.inputs)[0][0, row.places[BATCH["segments"].flatten() > 0]]
    alone = torch.cat([split.states(input_ids=torch.tensor([one]))[0][0] for own in ROWS for one in own])
    torch.testing.assert_close(found, alone)
    weights, direction = list(split.model.parameters()), torch.randn_like(alone)
    gradients = [torch.autograd.grad(states, weights, direction, allow_unused=True) for states in (found, alone)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)  # Norms and rotations are in float32.


def test_a_model_with_its_own_attention_or_with_experts_keeps_its_padding():
    eager = tiny_model("llama")
    eager.set_attn_implementation("eager")
    assert not reads_unpadded(SplitModel(eager))
    assert not reads_unpadded(SplitModel(tiny_model("mixtral")))
