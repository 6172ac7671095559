import json
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_lm import InstructionDataModule, InstructionTuningModule, RunFolder, UserError, load_model
from lightning_lm.callbacks import MMLU, Checkpointer, RunRecorder
from lightning_lm.cli.recipes import shipped
from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.likelihood import LikelihoodReader, Question
from lightning_lm.models.tuning.adapters import KroneckerLinear
from lightning_lm.models.tuning.methods import PEFT_METHODS, MethodName
from tests import running
from tests.contracts.discovery import tiny_config
from tests.tiny_models import tiny_model

METHODS = [name for name in get_args(MethodName) if name != "none"]
# What the name of each trained parameter has in it.
TRAINED = {
    "lora": ["lora_"],
    "ia3": ["ia3_"],
    "prompt_tuning": ["prompt_encoder"],
    "prefix_tuning": ["prompt_encoder"],
    "compacter": [".adapter.", "kronecker_rule"],
    "unipelt": [".adapter.", ".prefix."],
    "bitfit": [".bias"],
    "layer_tuning": ["h.1.", "layers.1.", "decoder.block.1."],
    "full": [""],
}


def base(tiny, kind):
    return tiny.folder(kind, **({} if kind == "t5" else {"initializer_range": 0.1}))


def few_rows(**options):
    for name, verb in (("rows.jsonl", "Say"), ("val.jsonl", "Sing")):
        rows = [{"prompt": f"{verb} {'it ' * n}", "completion": "yes " * (1 + n % 3)} for n in range(4)]
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return InstructionDataModule("rows.jsonl", val="val.jsonl", batch_size=4, **options)


@torch.no_grad()
def logits(model, tokens=(5, 6, 7, 8), decoded=(0, 9, 3)):
    more = {"decoder_input_ids": torch.tensor([decoded])} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=torch.tensor([tokens]), **more).logits[0, -len(decoded if more else tokens) :]


def plain_loss(model, data):
    """Per learned token, with each example alone."""
    losses = []
    for sequence in (data.rows["val"].store[index] for index in data.rows["val"].order):
        tokens, learned = np.where(sequence < 0, ~sequence, sequence), sequence < 0
        if model.config.is_encoder_decoder:
            scores = logits(model, tokens[~learned].tolist(), [0, *tokens[learned][:-1].tolist()])
        else:
            scores = logits(model, tokens.tolist())[:-1][learned[1:]]
        losses += torch.nn.functional.cross_entropy(
            scores, torch.tensor(tokens[learned]).long(), reduction="none"
        ).tolist()
    return np.mean(losses)


def plain_answer(module, text, length):
    prompt, answer = module.chat.prompt([{"role": "user", "content": text}]), []
    while len(answer) < length:
        seq2seq = module.model.config.is_encoder_decoder
        scores = logits(module.model, [*prompt, 0], [0, *answer]) if seq2seq else logits(module.model, prompt + answer)
        if (token := int(scores[-1].argmax())) == 0:
            break
        answer.append(token)
    return module.tokenizer.decode(answer).strip()


def fitted(module, data, steps=6):
    trainer = running.trainer(max_steps=steps, callbacks=[Checkpointer(dirpath="saved")], check_val_every_n_epoch=steps)
    trainer.fit(module, data)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_what_it_should_and_reloads(method, kind, tiny):
    folder, data = base(tiny, kind), few_rows()
    module = InstructionTuningModule(
        folder, method, virtual_tokens=3, reduction_factor=4, dropout=0, learning_rate=0.01
    )
    running.trainer().validate(module, data, verbose=False)
    untuned = load_model(folder, kind=module.base.kind)
    if method not in ("prompt_tuning", "prefix_tuning", "unipelt"):
        torch.testing.assert_close(logits(module.model), logits(untuned), rtol=0, atol=0)
    before = {name: value.detach().clone() for name, value in module.train().named_parameters()}

    metrics = fitted(module, data)
    changed = {name for name, value in module.named_parameters() if not torch.equal(value, before[name])}
    meant = {name for name in before if any(part in name for part in TRAINED.get(method, [".adapter."]))}
    assert changed and changed <= meant == {name for name, p in module.named_parameters() if p.requires_grad}
    assert len(changed) > 0.8 * len(meant) and not (method == "bitfit" and any("relative" in name for name in changed))
    assert metrics["val/loss_before"] == pytest.approx(plain_loss(untuned, data), rel=1e-5)
    assert metrics["val/loss"] == pytest.approx(plain_loss(module.model, data), rel=1e-5)
    start = InstructionTuningModule(**module.hparams)
    assert metrics["val/loss"] < running.trainer().validate(start, data, verbose=False)[0]["val/loss"] - 1e-3

    saved = torch.load(next(Path("saved").iterdir()), weights_only=True)["state_dict"]
    assert saved.keys() == meant or method == "full"
    module.export("exported")
    reloaded = [InstructionTuningModule.from_run("saved").model]
    reloaded += [
        load_model("exported", kind=module.base.kind) if method == "full" else module.from_export("exported").model
    ]
    if method in PEFT_METHODS:
        reloaded.append(PeftModel.from_pretrained(untuned, "exported"))
    if method in ("lora", "ia3", "layer_tuning"):
        module.export("merged", merge=True)
        reloaded.append(load_model("merged", kind=module.base.kind))
    for model in reloaded:
        torch.testing.assert_close(logits(model), logits(module.model), rtol=0, atol=2e-5)

    assert module.generate("Say it", length=5, sampling=Sampling(0)) == [plain_answer(module, "Say it", 5)]
    prompts = [[*range(10, 70), *range(70, 70 + size)] for size in (9, 1, 8, 3, 2, 4)]
    choices = ((5,), (6, 7), (8, 9))
    scorer = LanguageModelScorer(module.model, module.tokenizer)
    found = scorer.loglikelihoods([Question(tuple(prompt), choices) for prompt in prompts], "")
    for prompt, scores in zip(prompts, found, strict=True):
        for choice, log_p in zip(choices, scores.log_p, strict=True):
            read = (prompt, [0, *choice[:-1]]) if kind == "t5" else ([*prompt, *choice[:-1]], [0])
            plain = logits(module.model, *read)[-len(choice) :].log_softmax(-1)
            assert log_p == pytest.approx(float(plain[range(len(choice)), choice].sum()), abs=1e-4)
    with torch.no_grad():
        assert LikelihoodReader(module.split).shares_prefix == (kind != "t5")


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("method", ["prompt_tuning", "prefix_tuning", "unipelt"])
def test_mmlu_before_is_the_pretrained_models(method, kind, tiny):
    def loglikelihoods(method):
        module = InstructionTuningModule(base(tiny, kind), method=method, virtual_tokens=3)
        callbacks = [MMLU(tiny.mmlu, shots=0, max_length=30), RunRecorder()]
        running.trainer(max_steps=1, callbacks=callbacks, default_root_dir=method).fit(module, few_rows())
        return np.array([row["loglikelihoods"] for row in RunFolder(Path(method)).table("mmlu_before")])

    np.testing.assert_allclose(loglikelihoods(method), loglikelihoods("full"), atol=1e-5)


@pytest.mark.parametrize("method", ["compacter", "unipelt", "prefix_tuning"])
def test_a_method_agrees_under_fsdp(method, tiny):
    config = tiny_config("instruction_tuning", tiny, dropout=0.0)
    config["model"]["init_args"].update(method=method, optimizer="sgd", virtual_tokens=3)
    alone = running.fit(config, "alone").summary()
    config["data"]["init_args"]["batch_size"] = 2
    words = ("-c", "trainer/fsdp", "--trainer.accelerator=cpu", "--trainer.devices=2")
    recomputes = f"--trainer.strategy.activation_checkpointing={method != 'prefix_tuning'}"
    running.on_ranks(lambda: running.fit(config, "sharded", *words, recomputes))
    sharded = json.loads(Path("sharded/summary.json").read_text())
    assert [sharded[name] for name in ("val/loss", "val/loss_before")] == pytest.approx(
        [alone["val/loss"], alone["val/loss_before"]], rel=1e-5
    )


def test_a_compacter_weight_is_a_sum_of_kronecker_products():
    rule = torch.randn(2, 2, 2)
    layer, inputs = KroneckerLinear(6, 4, lambda: rule, rank=1, zero=False), torch.randn(5, 6)
    weight = sum(torch.kron(rule[i], layer.left[i] @ layer.right[i]) for i in range(2))
    torch.testing.assert_close(layer(inputs), inputs @ weight)


def test_adapters_sit_where_their_papers_put_them(tiny):
    def hosts(method):
        module = InstructionTuningModule(tiny.folder("llama"), method, prefix_bottleneck=8)
        running.trainer().validate(module, few_rows(), verbose=False)
        return {name.split(".", 3)[3] for name, part in module.model.named_modules() if "adapter" in part._modules}

    assert hosts("houlsby") == hosts("compacter") == {"self_attn.o_proj", "mlp.down_proj"}
    assert (hosts("pfeiffer"), hosts("parallel_adapter")) == ({"mlp.down_proj"}, {"mlp"})
    assert hosts("unipelt") == {"self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj"}


@pytest.mark.parametrize(
    ("method", "kind"), [("lora", "gpt2"), ("lora", "llama"), ("pfeiffer", "t5"), ("full", "llama")]
)
def test_added_tokens_are_trained_and_survive_an_export(method, kind, tiny):
    module = InstructionTuningModule(
        base(tiny, kind), method, added_tokens=["<|user|>", "<|assistant|>"], learning_rate=0.01
    )
    fitted(module, few_rows())
    module.export("exported", merge=method == "lora")
    assert AutoTokenizer.from_pretrained("exported")("<|assistant|>")["input_ids"] == [321]
    model = module.from_export("exported").model if method == "pfeiffer" else load_model("exported")
    torch.testing.assert_close(logits(model, (5, 321, 320)), logits(module.model, (5, 321, 320)), rtol=0, atol=2e-5)
    assert not torch.equal(*model.get_input_embeddings().weight[320:]) and model.generation_config.eos_token_id == [0]


def test_lora_refuses_added_tokens_where_the_config_wrongly_ties_the_head():
    model = tiny_model("t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    with pytest.raises(UserError, match="says wrongly that its head is tied"):
        InstructionTuningModule().method.apply(model, [319])


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_lora_trains_on_a_quantized_base(quantization, tiny):
    pytest.importorskip("bitsandbytes")
    module = InstructionTuningModule(
        tiny.folder("llama", hidden_size=64, intermediate_size=64, initializer_range=0.1),
        quantization=quantization,
        learning_rate=0.01,
    )
    metrics = fitted(module, few_rows())
    assert (
        any(not p.is_floating_point() for p in module.parameters()) and metrics["val/loss"] < metrics["val/loss_before"]
    )
    torch.testing.assert_close(logits(module.from_run("saved").model), logits(module.model), rtol=0, atol=0.02)


@pytest.mark.parametrize("method", ["houlsby", "parallel_adapter", "compacter", "unipelt", "bitfit"])
def test_what_is_added_is_on_the_device_of_the_base(method):
    model = InstructionTuningModule(method=method).method.apply(tiny_model("llama").to("meta"), [])
    assert all(p.is_meta for p in model.parameters())


def test_a_prefix_fits_a_t5_whose_heads_are_narrower_than_it(tiny):
    folder, data = tiny.folder("t5", d_kv=4, num_heads=3, num_decoder_layers=3), few_rows()
    module = InstructionTuningModule(folder, "prefix_tuning", virtual_tokens=3)
    assert fitted(module, data, 1)["val/loss"] == pytest.approx(plain_loss(module.model, data), rel=1e-5)
    assert module.generate("Say it", length=5, sampling=Sampling(0)) == [plain_answer(module, "Say it", 5)]
    module.export("exported")
    reloaded = PeftModel.from_pretrained(load_model(folder, kind="seq2seq"), "exported")
    torch.testing.assert_close(logits(reloaded), logits(module.model))


def test_a_model_that_cannot_keep_packed_examples_apart_is_grouped_or_refused(tiny):
    def saved(kind, **shape):
        config = AutoConfig.for_model(kind, vocab_size=320, hidden_size=32, num_attention_heads=2, **shape)
        AutoModelForCausalLM.from_config(config).save_pretrained(kind)
        tiny.tokenizer.save_pretrained(kind)
        return InstructionTuningModule(kind, "none")

    module = saved("lfm2", num_hidden_layers=2, num_key_value_heads=2, layer_types=["conv", "full_attention"])
    loss = running.trainer().validate(module, data := few_rows(), verbose=False)[0]["val/loss"]
    assert not data.packs and loss == pytest.approx(plain_loss(module.model.eval(), data), rel=1e-5)
    with pytest.raises(UserError, match="pack=False"):  # It ignores position ids.
        running.trainer().validate(saved("bart", decoder_layers=1, is_encoder_decoder=False), few_rows())


def test_an_export_keeps_the_frozen_weights_that_init_from_brought(tiny):
    def continued(first, method, folder):
        fitted(first, few_rows(), 1)
        start = shutil.move("saved", f"before-{method}")
        fitted(module := InstructionTuningModule(folder, method, init_from=start), few_rows(), 1)
        shutil.rmtree("saved")
        return module

    module = continued(InstructionTuningModule(tiny.folder(), "full", learning_rate=0.01), "bitfit", tiny.folder())
    module.export("exported")
    torch.testing.assert_close(logits(module.from_export("exported").model), logits(module.model))
    with pytest.raises(UserError, match="peft's layout cannot say"):
        continued(InstructionTuningModule(tiny.folder(seed=1)), "lora", tiny.folder()).export("adapter")


def test_mistakes_are_named(tiny):
    for options, message in (
        ({"target_modules": ["q_prj"]}, "'q_prj', which matches nothing in the model. Did you mean 'q_proj'"),
        ({"method": "layer_tuning", "target_modules": ["layers.7"]}, "matches nothing"),
        ({"method": "bitfit", "target_modules": ["mlp"]}, "no meaning"),
        ({"method": "parallel_adapter", "pretrained": tiny.folder("opt")}, "does not fit a opt model"),
        ({"method": "compacter", "kronecker_dimension": 5}, "must divide"),
        ({"method": "prefix_tuning", "activation_checkpointing": True}, "recomputing a block drops"),
        ({"method": "none"}, "use `validate`"),
        ({"method": "full", "quantization": "4bit"}, "frozen base"),
    ):
        with pytest.raises(UserError, match=message):
            fitted(InstructionTuningModule(**{"pretrained": tiny.folder("llama"), **options}), few_rows())
    folder = shutil.copytree(tiny.folder(), "base")
    fitted(module := InstructionTuningModule(folder, "houlsby"), few_rows(), steps=1)
    with pytest.raises(UserError, match="cannot be merged"):
        module.export("merged", merge=True)
    shutil.copytree(tiny.folder(seed=1), "base", dirs_exist_ok=True)
    with pytest.raises(UserError, match="holds another model"):
        InstructionTuningModule.from_run("saved")


def test_each_method_has_an_overlay():
    for method in get_args(MethodName):
        assert yaml.safe_load(shipped()[f"method/{method}"].read_text())["model"]["init_args"]["method"] == method


def test_the_commands(tiny, capsys):
    config = tiny_config("instruction_tuning", tiny, accumulate_grad_batches=2)
    exam = {"data": tiny.mmlu, "shots": 0, "before_training": False}
    config["trainer"]["callbacks"] = [{"class_path": "lightning_lm.callbacks.MMLU", "init_args": exam}]
    running.command("fit", config=config)
    running.command("fit", "-c", "method/pfeiffer", config=config)
    said = capsys.readouterr().out
    assert "lora-r8-a16 trains 2,048 of 41,856 parameters (4.893%)" in said and "<|assistant|>\n⟦" in said
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "recipe-lora-r8-a16-lr0.01-batch8",
        "recipe-pfeiffer-rf16-lr0.0003-batch8",
    ]
    running.command("report", "lora", "pfeiffer")
    assert (
        "Peak memory" in Path("comparison.html").read_text() and Path("comparison_plots/val-loss_by_cost.svg").exists()
    )
    assert "for a single run over questions" in Path("comparison.html").read_text()
    capsys.readouterr()
    running.command("generate", "lora", "--prompt", "Hello", "--temperature", "0", "--length", "6")
    assert capsys.readouterr().out.strip() == plain_answer(InstructionTuningModule.from_run("lora"), "Hello", 6)
    Path("ask.csv").write_text("Prompt\nHello\n")
    running.command(
        "predict",
        "--ckpt_path=lora",
        "--data.predict=ask.csv",
        "--model.predict_length=6",
        "--trainer.default_root_dir=out",
    )
    assert json.loads(Path("out/tables/predictions.jsonl").read_text())["answer"] == plain_answer(
        InstructionTuningModule.from_run("lora"), "Hello", 6
    )
    running.command("export", "lora", "--to", "adapter")
    running.command("export", "lora", "--to", "merged", "--merge")
    for name, model in (("lora", *Path("runs").glob("*lora*")), ("adapter", "adapter"), ("merged", "merged")):
        running.command("mmlu", model, "--data", tiny.mmlu, "--shots", "1", "--output", f"{name}.jsonl")
    found = [
        [json.loads(line)["loglikelihoods"] for line in Path(f"{name}.jsonl").read_text().splitlines()]
        for name in ("lora", "adapter", "merged")
    ]
    np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-4)
