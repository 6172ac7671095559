import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BartConfig

from lightning_lm import MemorizationDataModule, MemorizationModule, UserError
from lightning_lm.callbacks import GenerationMetrics
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.memorization.goldfish import goldfish_dropped
from tests import running
from tests.tiny_models import tiny_model

BLOCKS = {"join": True, "block_size": 40, "vocab_size": 400, "max_eval_rows": 8, "batch_size": 8}


def fitted(tiny, epochs, model=None, every=None, **data):
    module = MemorizationModule(**{"learning_rate": 0.01, "schedule": "linear", **(model or {})})
    probe = GenerationMetrics(prompt_length=15, text_metrics=False)
    trainer = running.trainer(
        max_epochs=epochs, check_val_every_n_epoch=every or epochs, gradient_clip_val=1, callbacks=[probe]
    )
    trainer.fit(module, MemorizationDataModule(tiny.text, **{**BLOCKS, **data}))
    return module, {name: float(value) for name, value in trainer.callback_metrics.items()}


def test_duplicated_sequences_are_memorized_sooner(tiny):
    _, metrics = fitted(tiny, 60, every=3, max_rows=32, duplication=[(0.125, 5)])
    assert metrics["x5/memorized_step"] < 0.75 * metrics["x1/memorized_step"]
    assert metrics["held_out/exact_match"] == 0


def test_the_goldfish_loss_prevents_memorization(tiny):
    module, plain = fitted(tiny, 120, max_rows=8)
    assert plain["trained/exact_match"] == 1
    assert fitted(tiny, 120, {"goldfish_k": 4}, max_rows=8)[1]["trained/exact_match"] == 0

    source = next(iter(module.data.sequences))["input_ids"]
    prompt = module.tokenizer.decode(source[:15])
    assert (
        module.generate(prompt, length=10, sampling=Sampling(0))[0]
        == module.tokenizer.decode(source[:25]).split("<|endoftext|>")[0]
    )


def test_goldfish_drops_one_in_k_by_the_ordered_context_alone():
    tokens = torch.randint(50, (200, 100), generator=torch.Generator().manual_seed(0))
    places = torch.arange(100).expand(200, -1)
    dropped = goldfish_dropped(tokens, places, 4, 13)
    assert not dropped[:, :13].any()
    assert dropped[:, 13:].float().mean() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(goldfish_dropped(tokens[:, 20:], places[:, :80], 4, 13)[:, 13:], dropped[:, 33:])
    swapped = goldfish_dropped(tokens[:, [1, 0, *range(2, 100)]], places, 4, 13)
    assert (swapped[:, 13] != dropped[:, 13]).float().mean() > 0.25
    assert torch.equal(swapped[:, 15:], dropped[:, 15:])


@pytest.mark.parametrize("layout", [{}, {"padding_side": "left"}, {"grouping": "fit_max"}])
def test_validation_loss_is_weighted_by_tokens(tiny, layout):
    folder = tiny.folder(initializer_range=0.3)
    data = MemorizationDataModule(tiny.text, block_size=120, batch_size=3, **layout)
    found = running.trainer().validate(MemorizationModule(pretrained=folder, goldfish_k=2), data, verbose=False)[0]
    model = tiny_model(initializer_range=0.3)
    rows = [torch.tensor([row["input_ids"]]) for row in data.sequences if row["split"] == "val"]
    expected = np.average(
        [model(row, labels=row).loss.item() for row in rows], weights=[row.numel() - 1 for row in rows]
    )
    assert found["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert found["val/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def test_a_repeated_canary_is_exposed_and_a_held_out_one_is_not(tiny):
    canaries = {"canaries": 6, "canary_repeats": (4,), "canary_format": "The key is #####", "canary_candidates": 256}
    _, metrics = fitted(tiny, 40, max_rows=8, **canaries)
    assert metrics["canary/max_exposure"] == 8
    assert metrics["canary_x4/exposure"] > 7.5 and metrics["canary_held_out/exposure"] < 3


def test_capacity_runs_from_nothing_to_the_datas_entropy(tiny):
    random = {"random_share": 1.0, "random_kind": "tokens", "max_rows": 8}
    untrained = fitted(tiny, 1, {"learning_rate": 0}, **random)[1]
    module, trained = fitted(tiny, 80, **random)
    assert trained["capacity/data_bits"] == pytest.approx(8 * 39 * math.log2(399))
    assert abs(untrained["capacity/memorized_bits"]) < 0.01 * trained["capacity/data_bits"]
    assert 0.97 < trained["capacity/memorized_bits"] / trained["capacity/data_bits"] < 1
    assert trained["capacity/bits_per_parameter"] == pytest.approx(
        trained["capacity/memorized_bits"] / module.model.num_parameters()
    )


@pytest.mark.parametrize("std", [None, 0.02])
def test_pca_embeddings_are_the_principal_components_and_stay_frozen(tiny, std):
    module, _ = fitted(tiny, 2, {"width": 8, "pca_from": tiny.folder(), "pca_std": std}, max_rows=8)
    for name in ("wte", "wpe"):
        source, found = (getattr(model.transformer, name).weight.detach() for model in (tiny_model(), module.model))
        left, singular, _ = torch.linalg.svd(source - source.mean(0), full_matrices=False)
        expected = (left * singular)[:, :8]
        expected = expected * (std / expected.std() if std else 1)
        torch.testing.assert_close(found.abs(), expected[: len(found)].abs(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "parameters"),
    [
        ({"layers": 1, "width": 16}, 16 * 440 + 12 * 256 + 15 * 16),
        ({"layers": 1, "width": 16, "tied": False}, 16 * 840 + 12 * 256 + 15 * 16),
        ({"parameter_budget": 100_000, "budget_counts": "total"}, pytest.approx(100_000, rel=0.02)),
        (
            {
                "config": "llama",
                "config_overrides": {
                    "hidden_size": 8,
                    "num_attention_heads": 2,
                    "num_hidden_layers": 1,
                    "intermediate_size": 8,
                },
            },
            800 * 8 + 7 * 64 + 24,
        ),
    ],
)
def test_models_have_the_size_asked_for(tiny, settings, parameters):
    assert fitted(tiny, 1, settings, max_rows=8)[0].model.num_parameters() == parameters


def test_a_pretrained_model_trains_with_its_dropout_on(tiny):
    module, _ = fitted(tiny, 1, {"pretrained": Path(tiny.folder()), "dropout": np.float32(0.25)}, max_rows=8)
    assert module.model.transformer.drop.training and module.model.transformer.drop.p == 0.25
    assert type(module.hparams["pretrained"]) is str and type(module.hparams["dropout"]) is float


def test_another_tokenizer_than_the_models_is_refused(tiny):
    data = MemorizationDataModule(tiny.text, tokenizer="characters")
    data.setup()
    with pytest.raises(UserError, match="not the one that the model's weights"):
        running.trainer().validate(MemorizationModule(pretrained=tiny.folder()), data)


def test_a_bidirectional_model_is_refused(tiny):
    with pytest.raises(UserError, match="is not causal"):
        running.trainer().validate(
            MemorizationModule(pretrained=tiny.folder("bert")), MemorizationDataModule(tiny.text)
        )


def test_a_model_that_ignores_position_ids_is_refused_packed_rows(tiny):
    BartConfig(d_model=16, decoder_layers=1, decoder_ffn_dim=16, is_encoder_decoder=False).save_pretrained("bart")
    Path("lines.txt").write_text("\n".join(f"line {n}" for n in range(20)))
    data = MemorizationDataModule("lines.txt", tokenizer="characters", block_size=40, grouping=2)
    with pytest.raises(UserError, match="isolate=False"):
        running.trainer().validate(MemorizationModule(config="bart"), data)


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_a_quantized_model_is_measured_and_not_trained(quantization, tiny):
    pytest.importorskip("bitsandbytes")
    folder = tiny.folder("llama", hidden_size=64, intermediate_size=64, initializer_range=0.1)
    data = MemorizationDataModule(tiny.text, block_size=40, max_rows=8, max_eval_rows=8)
    plain, quantized = (
        running.trainer().validate(MemorizationModule(pretrained=folder, quantization=kind), data)[0]["val/loss"]
        for kind in (None, quantization)
    )
    assert 0 < abs(plain - quantized) < 0.1
    data = MemorizationDataModule(tiny.text, block_size=40)
    with pytest.raises(UserError, match="cannot be trained"):
        running.trainer().fit(MemorizationModule(pretrained=folder, quantization=quantization), data)
    with pytest.raises(UserError, match="Set pretrained"):
        MemorizationModule(quantization=quantization)
