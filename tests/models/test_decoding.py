from unittest.mock import patch

import pytest
import torch
from transformers import GenerationConfig, LlamaForCausalLM, MambaConfig, MambaForCausalLM, RwkvConfig, RwkvForCausalLM

from lightning_lm.models.answering import answer_tokens
from lightning_lm.models.decoding import Sampling, continue_prompts, greedy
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


def without_a_cache(model, prompts, length):
    """Greedy decoding that reads every row whole at each step."""
    tokens = prompts[:, :1] * 0 if model.config.is_encoder_decoder else prompts
    for _ in range(length):
        inputs = {"input_ids": tokens}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": prompts, "decoder_input_ids": tokens}
        tokens = torch.cat([tokens, model(**inputs, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[:, -length:]


class TakesAnotherName(LlamaForCausalLM):
    """A user's model, written for the argument's former name."""

    def forward(self, input_ids, past_key_values=None, use_cache=None, **ignored):
        return super().forward(input_ids=input_ids, cache=past_key_values, use_cache=use_cache)


RECURRENT = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "tie_word_embeddings": False}
MODELS = {
    "causal": lambda: tiny_model("llama", initializer_range=0.5),
    "encoder-decoder": lambda: tiny_model("t5", initializer_factor=5.0),
    "a state as its cache": lambda: MambaForCausalLM(MambaConfig(**RECURRENT, initializer_range=0.5)),
    "returns another name": lambda: RwkvForCausalLM(RwkvConfig(**RECURRENT)),
    "takes another name": lambda: TakesAnotherName(tiny_model("llama", initializer_range=0.5).config),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_continuations_and_answers_equal_those_without_a_cache(name):
    torch.manual_seed(0)
    model, prompts = MODELS[name]().eval(), torch.randint(1, 300, (3, 5))
    expected, split = without_a_cache(model, prompts, 8), SplitModel(model)
    assert len(expected.unique()) > 4
    assert torch.equal(continue_prompts(split, prompts, 8), expected)

    stops = expected[:, 3].tolist()
    assert continue_prompts(split, prompts, 8, stops=stops).shape[1] <= 4
    row = expected[0].tolist()
    assert answer_tokens(split, prompts[0].tolist(), 2, 8, [row[5]], greedy) == [row[: row.index(row[5])]] * 2


@pytest.mark.parametrize("name", ["causal", "encoder-decoder", "a state as its cache"])
@torch.no_grad()
def test_each_token_is_read_once(name):
    """Without its cache, decoding would be right and only slow, so no other test would fail."""
    split = SplitModel(MODELS[name]().eval())
    with patch.object(split, "states", wraps=split.states) as states:
        continue_prompts(split, torch.tensor([[1, 2, 3]]), 4)
    assert ["cache" in call.kwargs for call in states.call_args_list] == [False, True, True, True]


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
