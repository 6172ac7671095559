"""The export of a tuning stands for the tuned model wherever a pretrained one is named."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from lightning_lm import InstructionTuningModule, MemorizationModule, UserError, audit
from lightning_lm.runs.pretrained import Pretrained
from tests.contracts.discovery import tiny_config
from tests.running import command, fit, refusal


def export(tiny, method, *words):
    shutil.copytree(tiny.folder(initializer_range=0.2), "base")
    config = tiny_config("instruction_tuning", tiny, max_steps=2, limit_val_batches=0)
    fit(config, "run", "--model.pretrained=base", f"--model.method={method}", "--model.learning_rate=0.03", *words)
    command("export", "run", "--to=tuned")
    return InstructionTuningModule.from_run("run")


@pytest.mark.parametrize("method", ["lora", "houlsby", "bitfit", "prompt_tuning", "prefix_tuning"])
def test_an_audit_measures_the_tuned_model(method, tiny):
    tuned = export(tiny, method, "--model.virtual_tokens=3")
    text = Path(tiny.text).read_text()[:120]
    [row] = audit("tuned", [text], "audit", prefix_length=8, suffix_length=10).table("documents")
    tokens = torch.tensor([tiny.tokenizer(text)["input_ids"]])
    logits = tuned(tokens).logits[0, -tokens.shape[1] : -1]
    assert row["loss"] == pytest.approx(F.cross_entropy(logits, tokens[0, 1:]).item(), rel=1e-4)


def test_a_merge_keeps_an_update_that_is_too_small_for_16_bits(tiny):
    tuned = export(tiny, "lora", "--model.dtype=bfloat16", "--model.learning_rate=1e-5")
    before = {name: value.clone() for name, value in tuned.state_dict().items()}
    tuned.export("merged", merge=True)
    torch.testing.assert_close(dict(tuned.state_dict()), before, rtol=0, atol=0)
    assert not [file for file in Path("merged").iterdir() if file.name.startswith("tmp")]
    layers = {name: part for name, part in tuned.model.base_model.model.named_modules() if hasattr(part, "lora_A")}
    assert layers
    for model in (AutoModelForCausalLM.from_pretrained("merged"), Pretrained("tuned", dtype="bfloat16").load()):
        for name, layer in layers.items():
            update = 2 * layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()
            update, base = update.T if layer.fan_in_fan_out else update, layer.base_layer.weight.double()
            assert ((base + update).bfloat16() == base).float().mean() > 0.5
            assert (model.get_submodule(name).weight - base - update).norm() < 0.02 * update.norm()


@pytest.mark.parametrize("words", [["lora", "--model.added_tokens=[<plan>]"], ["ia3"]])
def test_merging_leaves_the_module_as_it_was(words, tiny):
    tuned, tokens = export(tiny, *words), torch.arange(9)[None]
    logits = tuned(tokens).logits
    tuned.export("merged", merge=True)
    assert torch.equal(tuned(tokens).logits, logits)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(tokens).logits, logits, rtol=1e-4, atol=1e-4)


def test_a_lora_export_with_new_tokens_is_trained_further(tiny):
    tuned, tokens = export(tiny, "lora", "--model.added_tokens=[<plan>]"), torch.arange(9)[None]
    torch.testing.assert_close(Pretrained("tuned").load()(tokens).logits, tuned(tokens).logits, rtol=1e-4, atol=1e-4)
    fit(tiny_config("memorization/finetune", tiny, max_steps=1), "further", "--model.pretrained=tuned")
    assert "<plan>" in MemorizationModule.from_run("further").tokenizer.get_vocab()


def test_what_cannot_be_merged_is_not_trained_and_a_lost_base_is_named(tiny, capsys):
    export(tiny, "houlsby")
    for recipe in ("memorization/finetune", "editing"):
        config = tiny_config(recipe, tiny)
        assert "only be measured" in refusal(capsys, "fit", "--model.pretrained=tuned", config=config)
    shutil.rmtree("base")
    with pytest.raises(UserError, match="needs its base model"):
        Pretrained("tuned").load(for_evaluation=True)
