import json
from pathlib import Path

import pytest
import torch

from lightning_lm import UserError, load_model
from lightning_lm.models.identity import model_revision
from lightning_lm.models.loading import load_config, model_from_config, transformer_blocks
from lightning_lm.models.modes import evaluating, in_float32
from tests.tiny_models import tiny_model


def test_a_model_stored_in_16_bits_loads_in_float32_unless_asked():
    tiny_model().bfloat16().save_pretrained("half")
    assert load_model("half").dtype == torch.float32
    assert load_model("half", dtype="bfloat16", device_map="cpu").dtype == torch.bfloat16


def test_remote_code_is_not_run_by_default():
    Path("custom").mkdir()
    Path("custom/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}))
    Path("custom/code.py").write_text("open('ran', 'w').close()")
    with pytest.raises(UserError, match="set trust_remote_code"):
        load_model("custom")
    assert not Path("ran").exists()


def test_a_model_without_a_trained_head_is_refused():
    tiny_model("llama").model.save_pretrained("body")
    with pytest.raises(UserError, match="no weights for lm_head"):
        load_model("body")


def test_unknown_names_and_settings_are_named():
    with pytest.raises(UserError, match="'no/such-model' cannot be loaded"):
        load_model("no/such-model")
    with pytest.raises(UserError, match="no setting 'hiden_size'"):
        load_config("llama", overrides={"hiden_size": 8})
    assert load_config("llama", overrides={"hidden_size": 64, "num_attention_heads": 4}).head_dim == 16


def test_a_folders_revision_follows_its_weights(tiny):
    tiny_model().save_pretrained("copy")
    assert model_revision("copy") == model_revision(tiny.folder()) != model_revision(tiny.folder(seed=1))


@pytest.mark.parametrize(("kind", "count"), [("gpt2", 2), ("llama", 2), ("bert", 2), ("t5", 4)])
def test_blocks_are_found(kind, count):
    assert len(transformer_blocks(tiny_model(kind))) == count


def test_measuring_is_in_float32_and_restores_everything():
    model = tiny_model().bfloat16().train()
    model.transformer.h[0].eval()
    weights, modes = [p.clone() for p in model.parameters()], [module.training for module in model.modules()]
    random_state, tokens = torch.get_rng_state(), torch.tensor([[1, 2, 3]])
    with torch.autocast("cpu", torch.bfloat16), evaluating(model), in_float32(model):
        logits = model(tokens).logits
        torch.rand(3)
    assert torch.equal(logits, tiny_model().bfloat16().float()(tokens).logits)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("llama", {"hidden_size": 65}, "not a multiple of the number of attention heads"),
        ("gpt2", {"n_embd": "wide"}, "'n_embd' expected int"),
        ("gpt2", {"n_embd": 5}, "must be divisible"),
        ("gpt2", {"n_embd": 12, "activation_function": "zz"}, "'zz' is unknown"),
        ("t5", {"d_model": 32}, "no causal language model"),
    ],
)
def test_a_bad_setting_is_not_blamed_on_the_connection(kind, overrides, message):
    with pytest.raises(UserError, match=message) as caught:
        model_from_config(load_config(kind, overrides=overrides))
    assert "connection" not in str(caught.value)


def test_settings_that_do_not_fit_the_weights_are_named(tiny):
    with pytest.raises(UserError, match=r"^The weights of .* cannot be loaded with the settings \{'n_embd': 16\}"):
        load_model(tiny.folder(), config_overrides={"n_embd": 16})


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("width", [64, 80])
def test_a_4bit_model_has_the_logits_and_gradients_of_its_rounded_weights(width, stored, tiny, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # So that every CPU meets the kernel that bitsandbytes chooses for some.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True, raising=False)
    folder = tiny.folder("llama", hidden_size=64, intermediate_size=width, initializer_range=0.1)
    model, plain = load_model(folder, quantization="4bit"), load_model(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            rounded = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(name).weight.data = rounded
    if stored:
        model.save_pretrained("stored")
        model = load_model("stored")

    def evaluated_then_trained(model):
        tokens = torch.arange(5, 25).view(2, 10)
        with torch.no_grad():
            logits = model(tokens).logits
        model.train()(tokens, labels=tokens).loss.backward()
        return logits, model.get_input_embeddings().weight.grad

    torch.testing.assert_close(evaluated_then_trained(model), evaluated_then_trained(plain), rtol=0, atol=1e-5)
