import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_lm import UserError, load_model
from lightning_lm.models.causality import require_causal
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_model_that_sees_later_tokens_is_refused(dtype):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    experts = AutoConfig.for_model("mixtral", vocab_size=50, num_key_value_heads=1, **shape)
    for model in (tiny_model(), tiny_model("llama"), AutoModelForCausalLM.from_config(experts)):
        random_state = torch.get_rng_state()
        require_causal(model.to(dtype).train())
        assert model.training and torch.equal(torch.get_rng_state(), random_state)
    for kind in ("bert", "roberta"):
        with pytest.raises(UserError, match=f"'{kind}' .* is not causal"):
            require_causal(tiny_model(kind).to(dtype))


def test_an_8_bit_model_with_outliers_is_causal():
    pytest.importorskip("bitsandbytes")
    model = tiny_model(initializer_range=0.2)
    model.transformer.h[0].ln_1.weight.data *= 5  # Features above 6 are multiplied apart, in any row that has one.
    model.save_pretrained("model")
    quantized = load_model("model", quantization="8bit")
    alone = [quantized(torch.tensor([[160, second]])).logits[0, 0] for second in (160, 159)]
    assert not torch.allclose(*alone, atol=1e-3)
    require_causal(quantized)
