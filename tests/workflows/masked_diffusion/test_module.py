import copy
import csv
import json
import math
import sys
from pathlib import Path

import mup
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_lm import MaskedDiffusionDataModule, MaskedDiffusionModule, MemorizationDataModule, UserError
from lightning_lm.callbacks import GenerationMetrics
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion.coordinate_check import check_coordinates
from lightning_lm.workflows.masked_diffusion.dit import DiT, DiTShape
from tests import running
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES
from tests.running import command, final_state, fit, on_ranks, refusal

SMALL = {"layers": 1, "width": 32, "head_size": 16, "condition_width": 8}
LEARNS = {
    "layers": 2,
    "width": 32,
    "head_size": 8,
    "learning_rate": 0.01,
    "schedule": "linear",
    "time_sampling": "count",
}


def data_of(tiny, **settings):
    data = MaskedDiffusionDataModule(tiny.text, **{"tokenizer": "characters", "block_size": 24, **settings})
    data.setup()
    return data


def built(data, **settings):
    module = MaskedDiffusionModule(**{**SMALL, **settings})
    module.build_for(data)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(parameter.numel()))
    return module


def validated(module, data):
    return running.trainer().validate(module, data, verbose=False)[0]


@pytest.mark.parametrize(
    "settings", [{}, {"time_conditioning": True, "noise": "linear", "sigma_min": 0.2, "sigma_max": 1.0}]
)
def test_an_untrained_model_scores_ln_k_within_its_standard_error(tiny, settings):
    data = data_of(tiny, pack=True, eval_batch_size=64)
    found, expected = validated(MaskedDiffusionModule(**SMALL, **settings), data), math.log(len(data.tokenizer))
    assert found["val/nelbo"] == pytest.approx(expected, abs=max(3 * found["val/nelbo_standard_error"], 1e-5))
    assert found["val/bits_per_token"] == pytest.approx(found["val/nelbo"] / math.log(2))
    assert found["val/perplexity"] == pytest.approx(math.exp(found["val/nelbo"]), rel=1e-5)
    assert [value for name, value in found.items() if "by_time" in name] == pytest.approx([expected] * 10, rel=1e-5)


def test_the_bound_is_that_of_the_rows_whatever_the_batches(tiny):
    data = data_of(tiny, eval_batch_size=5, max_eval_rows=11, test=tiny.unseen_text)
    module = built(data, eval_draws=16)
    found = running.trainer().test(module, data, verbose=False)[0]
    data.eval_batch_size = 1
    rows = [row for batch in running.trainer().predict(module, data) for row in batch]
    sums, counts = np.array([[row["nelbo"] * row["tokens"], row["tokens"]] for row in rows]).T
    mean = sums.sum() / counts.sum()
    assert found["test/nelbo"] == pytest.approx(mean, rel=1e-5)
    error = np.std(sums - mean * counts, ddof=1) / math.sqrt(11) / counts.mean()
    assert found["test/nelbo_standard_error"] == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(("padding", "given"), [(None, 0), ("invisible", 1)])
def test_filler_adds_to_the_cost_but_not_to_the_tokens_and_given_lengths_are_declared(padding, given):
    Path("a.txt").write_text("abc\nab\n" * 4)
    Path("b.txt").write_text("cba\nba\n" * 4)
    data = MaskedDiffusionDataModule("a.txt", val="b.txt", tokenizer="characters", block_size=14, padding=padding)
    found = validated(MaskedDiffusionModule(**SMALL), data)
    assert found["val/nelbo"] == pytest.approx(math.log(5) * (1 if given else 14 / 3.5))
    assert found["val/lengths_given"] == given


@pytest.mark.parametrize("parameterization", ["subs", "d3pm"])
def test_the_head_at_masked_positions_equals_logits_everywhere(tiny, parameterization):
    data = data_of(tiny, join=True)
    module = built(data, parameterization=parameterization, noise="polynomial")
    module.model.output_layer["linear"].bias.data[-1] = -50  # With no mass on the mask, D3PM is SUBS.
    batch = module.with_noise(next(iter(data.train_dataloader())), training=False)
    levels, masked, *_ = batch["noise"][0]
    logits = module.model.output_layer["linear"](
        module.model(batch["input_ids"].masked_fill(masked, len(data.tokenizer)))
    )
    losses = F.cross_entropy(logits[..., :-1].mT, batch["input_ids"], reduction="none")
    plain, (fast, count) = (losses * masked / levels.masked[:, None]).sum(), module.summed_loss(batch)
    assert count == 8 * 24
    torch.testing.assert_close(fast, plain)
    parameters = list(module.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(fast, parameters), torch.autograd.grad(plain, parameters), rtol=1e-4, atol=1e-4
    )


def test_a_prompt_is_never_masked_and_its_completion_is_learned():
    rows = [
        {"prompt": prompt, "completion": completion}
        for prompt, completion in (("a?", "yes"), ("bb?", "no"), ("", "hm"), ("c", " "))
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows * 8)))
    data = MaskedDiffusionDataModule(
        "pairs.jsonl",
        prompt_column="prompt",
        tokenizer="characters",
        block_size=8,
        padding="eos",
        val_share=0,
        batch_size=24,
    )
    module = MaskedDiffusionModule(**LEARNS)
    running.trainer(max_steps=150, gradient_clip_val=1).fit(module, data)
    batch = module.with_noise(next(iter(data.train_dataloader())), training=False)
    kept = {
        data.tokenizer.decode(ids[~maskable])
        for ids, maskable in zip(batch["input_ids"], batch["maskable"], strict=True)
    }
    assert kept == {"a?", "bb?", ""} and len(batch["input_ids"]) == 24
    assert [module.generate(prompt, sampler="confidence", sampling=Sampling(0))[0] for prompt in ("a?", "bb?")] == [
        "a?yes",
        "bb?no",
    ]


def test_the_probe_sees_a_diffusion_model_memorize(tiny):
    copies = {"max_rows": 16, "duplication": [(0.125, 8)], "batch_size": 16}  # Each copy has its own masks.
    data = MemorizationDataModule(tiny.text, join=True, block_size=8, vocab_size=400, max_eval_rows=6, **copies)
    probe = GenerationMetrics(prompt_length=3, continuation_length=5)
    trainer = running.trainer(max_epochs=300, check_val_every_n_epoch=300, callbacks=[probe], gradient_clip_val=1)
    trainer.fit(MaskedDiffusionModule(**LEARNS), data)
    metrics = trainer.callback_metrics
    assert (metrics["trained/exact_match"], metrics["held_out/exact_match"]) == (1, 0)
    assert "trained/teacher_forced_accuracy" not in metrics


def test_a_rows_filling_does_not_depend_on_its_batch_when_the_time_is_told(tiny):
    module = built(data_of(tiny), time_conditioning=True).eval()
    told, states = [], module.denoiser.states
    module.denoiser.states = lambda tokens, masked, segments: (
        told.append(float(masked[0])) or states(tokens, masked, segments)
    )
    with torch.no_grad():
        module.fill_continuations([[5, 6], [7, 8]], [2, 12], passes=2)
    assert told == pytest.approx([0.999, 0.5])


def test_filling_equals_a_plain_loop_for_rows_of_any_length(tiny):
    module = built(data_of(tiny)).eval()
    starts, lengths, mask_id = [[5, 6], [7, 8], [9, 3]], [6, 2, 4], module.denoiser.mask_id
    expected = []
    with torch.no_grad():
        for start, length in zip(starts, lengths, strict=True):
            tokens = torch.tensor(start + [mask_id] * length)
            while (tokens == mask_id).any():
                confidence, best = (
                    module.model.output_layer["linear"](module.model(tokens[None]))[0, :, :-1].softmax(-1).max(-1)
                )
                place = (confidence * (tokens == mask_id)).argmax()
                tokens[place] = best[place]
            expected.append(tokens[2:].tolist())
        assert module.fill_continuations(starts, lengths, passes=6) == expected


def test_generate_fills_in_and_refuses_by_name(tiny, capsys, monkeypatch):
    fit(tiny_config("masked_diffusion", tiny), "run")

    def generated(*words):
        capsys.readouterr()
        command("generate", "run", *words)
        return capsys.readouterr()

    module = MaskedDiffusionModule.from_run("run")
    module.model.output_layer["linear"].bias.data[:2] = -1e4  # The special tokens' names are longer than a character.
    monkeypatch.setattr(MaskedDiffusionModule, "from_run", lambda *_: module)
    text = generated("--prompt", "a [MASK][MASK] b").out
    assert (text[:2], text[4:]) == ("a ", " b\n")
    long = generated("--prompt=The", "--length=70", "--stride=30", "--sampler=confidence", "--steps=3")
    assert long.out.startswith("The") and len(long.out) == 74 and "change the sampling distribution" in long.err
    assert "does not fit parameterization='subs'" in refusal(capsys, "generate", "run", "--sampler=analytic")
    assert "no room in the model's window of 40" in refusal(capsys, "generate", "run", "--prompt", "a" * 41)
    assert "outside the vocabulary: '☃'" in refusal(capsys, "generate", "run", "--prompt", "a☃")

    shown = []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("rich.live.Live.update", lambda self, text, **_: shown.append(text.plain))
    command("generate", "run", "--sampler=confidence", "--steps=4")
    assert [text.count("░") for text in shown] == [30, 20, 10, 0]


def test_an_export_loads_again_with_mups_multiplier_folded_in(tiny):
    data = data_of(tiny, max_eval_rows=8)
    module = built(data, mup_base_width=16)
    module.export("exported")
    again = MaskedDiffusionModule(**SMALL, mdlm_checkpoint="exported")
    assert validated(again, data) == pytest.approx(validated(module, data), rel=1e-4)
    with pytest.raises(UserError, match="time_conditioning was False"):
        validated(MaskedDiffusionModule(**SMALL, mdlm_checkpoint="exported", time_conditioning=True), data)


def test_mup_trains_as_the_stock_package_does(tiny):
    module = built(data_of(tiny), width=64, mup_base_width=16, weight_decay=0.1, learning_rate=0.01)
    stock = copy.deepcopy(module.model)
    shapes = [DiT(DiTShape(stock.shape.ids, 1, width, 16, 8)) for width in (16, 32)]
    for model in (stock, *shapes):
        plain = model.output_layer["linear"]
        model.output_layer["linear"], model.readout_multiplier = mup.MuReadout(plain.in_features, plain.out_features), 1
        model.output_layer["linear"].load_state_dict(plain.state_dict())
    mup.set_base_shapes(stock, shapes[0], rescale_params=False, delta=shapes[1])
    theirs = mup.MuAdamW(module.optimizer_settings.groups(stock.parameters()), betas=(0.9, 0.95))
    ours, tokens = module.optimizer_settings.build(module.parameter_groups(), fused=False), torch.arange(12).view(2, 6)
    for model, optimizer in ((stock, theirs), (module.model, ours)):
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model.output_layer["linear"](model(tokens)).mT, tokens).backward()
            optimizer.step()
    torch.testing.assert_close(module.model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_mup_holds_under_fsdp_and_after_a_resume(tiny):
    config = tiny_config("masked_diffusion", tiny)
    config["trainer"]["callbacks"] = []
    config["model"]["init_args"].update(
        width=32, mup_base_width=8, optimizer="sgd", learning_rate=0.1, schedule="constant"
    )
    whole = final_state(fit(config, "whole").path)
    words = [
        *STRATEGIES["fsdp"],
        "--trainer.strategy.activation_checkpointing=true",
        "--data.batch_size=2",
        "--ckpt_path=last",
    ]
    for steps in (2, 4):
        on_ranks(lambda: fit(config, "split", *words, f"--trainer.max_steps={steps}"))  # noqa: B023
    split = final_state("split")
    torch.testing.assert_close(split["state_dict"], dict(whole["state_dict"]), rtol=0, atol=1e-5)
    assert {group["lr"] for group in split["optimizer_states"][0]["param_groups"]} == {0.1, 0.4}


def test_the_coordinate_check_is_flat_with_mup_only(tiny, capsys):
    config = tiny_config("masked_diffusion", tiny)
    config["model"]["init_args"]["layers"] = 1
    config["data"]["init_args"]["block_size"] = 8
    command("coord-check", "--output=check", config=config)
    assert "pass: " in capsys.readouterr().out and Path("check/coord_check.svg").stat().st_size > 1000
    with Path("check/coord_check.csv").open() as table:
        slopes = {
            row["mup"]: float(row["slope"])
            for row in csv.DictReader(table)
            if (row["layer"], row["step"]) == ("logits", "4")
        }
    assert slopes == pytest.approx({"True": 0, "False": 0.85}, abs=0.15)
    assert "is for MaskedDiffusionModule" in refusal(capsys, "coord-check", "-c", "memorization/quickstart")


@pytest.mark.parametrize("left_out", ["the readout's multiplier", "the rates"])
def test_the_coordinate_check_fails_without_a_part_of_mup(tiny, left_out):
    data = data_of(tiny, block_size=8)

    def broken(**changes):
        module = MaskedDiffusionModule(**{**SMALL, **changes})
        module.build_for(data)
        if left_out == "the rates":
            module._mup_shapes = {}
        else:
            module.model.readout_multiplier = 1
        return module

    assert check_coordinates(broken, data, widths=(64, 256)).finding().startswith("fail")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parameterization": "sedd", "time_conditioning": True, "sampler": "ancestral"}, "SEDD gives scores"),
        ({"pretrained": "a/b", "width": 64}, "width=64 is for the DiT"),
        ({"width": 50}, "head_size=32: expected an even number that divides width=50"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        MaskedDiffusionModule(**settings)
