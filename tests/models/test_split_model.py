import numpy as np
import pytest
import torch

from lightning_lm.data.packing import collate
from lightning_lm.models.split_model import SplitModel, causal_inputs
from tests.tiny_models import tiny_model

SEQUENCES = [np.array(tokens) for tokens in ([5, 6, 7, 0], [9, 0, 3], [4, 4, 8, 2, 1])]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "opt", "gemma2", "cohere", "granite", "bert"])
def test_states_and_head_give_the_models_own_logits(kind):
    model = tiny_model(kind)
    model.get_output_embeddings().weight.data *= 300  # Large enough for Gemma's cap to bite.
    split, tokens = SplitModel(model), torch.tensor([[5, 6, 7, 8]])
    assert split.separable
    torch.testing.assert_close(
        split.logits(split.states(input_ids=tokens)[0]), model(tokens).logits, rtol=1e-4, atol=1e-4
    )


def test_an_unknown_change_to_the_logits_falls_back_on_the_models_own():
    model = tiny_model("gemma2")
    original = model.forward

    def forward(**inputs):
        output = original(**inputs)
        output.logits = output.logits.clamp(max=50) * 2
        return output

    model.forward = forward
    split, tokens = SplitModel(model), torch.tensor([[5, 6, 7, 8]])
    assert not split.separable
    total, _ = split.cross_entropy(split.states(input_ids=tokens)[0][0, :-1], tokens[0, 1:])
    expected = torch.nn.functional.cross_entropy(
        forward(input_ids=tokens).logits[0, :-1], tokens[0, 1:], reduction="sum"
    )
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("isolate", [False, True])
def test_padding_and_packing_leave_the_logits_as_they_are(kind, side, isolate):
    model = tiny_model(kind)
    rows = [SEQUENCES, SEQUENCES[1:2]]
    batch = collate(rows, side, isolate)
    logits = model(**causal_inputs(model, batch)).logits
    for index, row in enumerate(rows):
        parts = row if isolate else [np.concatenate(row)]
        alone = torch.cat([model(torch.tensor(part)[None]).logits[0] for part in parts])
        torch.testing.assert_close(logits[index][batch["attention_mask"][index] > 0], alone, rtol=0, atol=1e-5)
