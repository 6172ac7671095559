import pytest
import torch
from transformers import GenerationConfig

from lightning_lm.models.decoding import Sampling, continue_prompts
from lightning_lm.models.split_model import SplitModel
from tests.tiny_models import tiny_model

PROBABILITIES = torch.tensor([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt2", {}), ("llama", {}), ("opt", {}), ("gemma2", {"sliding_window": 6})]
)
def test_greedy_decoding_equals_generate(kind, changes):
    model = tiny_model(kind, initializer_range=0.5, **changes)
    prompts = torch.randint(1, 300, (5, 4), generator=torch.Generator().manual_seed(0))
    model.generation_config = GenerationConfig(max_new_tokens=20, do_sample=False)
    expected = model.generate(prompts, attention_mask=torch.ones_like(prompts))[:, 4:]
    model.generation_config = GenerationConfig(repetition_penalty=9.0, eos_token_id=int(expected[0, 2]))
    with torch.no_grad():
        assert torch.equal(continue_prompts(SplitModel(model), prompts, 20), expected)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
        (Sampling(top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_p=0.8), [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
    ],
)
def test_draws_follow_the_samplers_law(sampling, expected):
    assert sampling.apply(PROBABILITIES.log()).softmax(-1).tolist() == pytest.approx(expected, abs=1e-6)
    draws = sampling.draw(PROBABILITIES.log().expand(50_000, -1), torch.Generator().manual_seed(0))
    assert (draws.bincount(minlength=4) / 50_000).tolist() == pytest.approx(expected, abs=0.008)
