import json
import math
import zlib
from pathlib import Path

import lightning as L
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, Subset
from transformers import GenerationConfig

from lightning_lm import InstructionDataModule, InstructionTuningModule, UserError
from lightning_lm.callbacks import EMA, GenerationMetrics
from lightning_lm.evaluation.extraction.scoring import Probe
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.metrics import split_words, text_overlap
from tests import running
from tests.foreign import ForeignModule, loader, rows

PROMPT = 5
NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}


@pytest.fixture(scope="module")
def half_trained(tiny):
    """A model that recites some sequences wholly, some in part and some not at all, of unequal lengths."""
    module = ForeignModule(tiny.tokenizer, **NO_DROPOUT)
    running.trainer(max_steps=60).fit(module, loader(4, 24))
    learned, unseen = ([row["input_ids"].tolist() for row in rows(4, 24, seed)] for seed in (0, 1))
    altered = [[*row[:at], 7, *row[at + 1 :]] for row, at in zip(learned, (6, 8, 12, 23), strict=True)]
    return module.eval(), {
        "trained": [*learned[:3], learned[3][:15], *altered],
        "held_out": [*unseen[:3], unseen[3][:17]],
    }


def probed(module, **settings):
    callback = GenerationMetrics(**{"prompt_length": PROMPT, "continuation_length": 19, **settings})
    return running.trainer(callbacks=[callback]).validate(module, loader(), verbose=False)[0]


@torch.no_grad()
def plain_scores(module, row):
    tokens, source = torch.tensor([row]), row[PROMPT:]
    module.model.generation_config = GenerationConfig(max_new_tokens=len(source), do_sample=False)
    generated = module.model.generate(tokens[:, :PROMPT], attention_mask=torch.ones(1, PROMPT))[0, PROMPT:].tolist()
    log_p = module.model(tokens).logits[0, :-1].double().log_softmax(-1)
    chosen = log_p[range(len(log_p)), row[1:]]
    mean = (log_p.exp() * log_p).sum(-1)
    deviation = ((log_p.exp() * log_p**2).sum(-1) - mean**2).sqrt()
    same = [a == b for a, b in zip(generated, source, strict=True)]
    lowest = max(1, len(chosen) // 5)
    return {
        "continuation_tokens": len(source),
        "exact_match": generated == source,
        "exact_match_first10": generated[:10] == source[:10],
        "matched_prefix": [*same, False].index(False),
        "generated_accuracy": sum(same) / len(same),
        "teacher_forced_accuracy": (log_p.argmax(-1) == tokens[0, 1:])[PROMPT - 1 :].float().mean().item(),
        "extraction_probability": chosen[PROMPT - 1 :].sum().exp().item(),
        "extraction_log_probability": chosen[PROMPT - 1 :].sum().item(),
        "extraction_within_100": 1 - (1 - chosen[PROMPT - 1 :].sum().exp().item()) ** 100,
        "loss": -chosen.mean().item(),
        "zlib_ratio": -chosen.mean().item() / len(zlib.compress(module.tokenizer.decode(row).encode())),
        "min_k": chosen.sort().values[:lowest].mean().item(),
        "min_k_plus_plus": ((chosen - mean) / deviation).sort().values[:lowest].mean().item(),
        **text_overlap(*(split_words(module.tokenizer.decode(part)) for part in (generated, source))),
    }


def test_every_metric_equals_the_plain_method(half_trained):
    module, groups = half_trained
    found = probed(module, sequences=groups)
    plain = {name: [plain_scores(module, row) for row in sequences] for name, sequences in groups.items()}
    assert found["trained/exact_match"] == 0.5
    for group, scores in plain.items():
        for name in scores[0]:
            values = [row[name] for row in scores if not math.isnan(row[name])]
            expected = pytest.approx(sum(values) / len(values), rel=1e-4, abs=1e-6) if values else None
            assert found.get(f"{group}/{name}") == expected, name
    everything, labels = plain["trained"] + plain["held_out"], [1] * 8 + [0] * 4
    for name, sign in {"loss": -1, "zlib_ratio": -1, "min_k": 1, "min_k_plus_plus": 1}.items():
        assert found[f"trained/auroc_{name}"] == pytest.approx(
            roc_auc_score(labels, [sign * row[name] for row in everything])
        )


@pytest.mark.parametrize("text_metrics", [False, True])
def test_the_shortcuts_change_no_number(half_trained, text_metrics):
    module, groups = half_trained
    full = probed(module, sequences=groups)
    quick = probed(module, sequences=groups, text_metrics=text_metrics, likelihood_metrics=False, batch_size=3)
    assert "trained/matched_prefix" in quick and quick.items() <= full.items()


def test_a_greedy_sampler_extracts_exactly_what_is_recited(half_trained):
    found = probed(half_trained[0], sequences=half_trained[1], top_k=1, text_metrics=False)
    assert found["trained/extraction_probability"] == found["trained/exact_match"]


@pytest.mark.parametrize("validates", [True, False])
def test_the_defaults_probe_a_foreign_training_set(validates):
    callback = GenerationMetrics()
    trainer = running.trainer(max_epochs=50, check_val_every_n_epoch=25, callbacks=[callback])
    trainer.fit(ForeignModule(**NO_DROPOUT), DataLoader(rows(3) * 2, batch_size=6), loader() if validates else None)
    assert [evaluation["step"] for evaluation in callback.ledger.evaluations] == (
        [25, 50] if validates else list(range(1, 51))
    )
    assert trainer.callback_metrics["trained/exact_match"] == 1
    assert trainer.callback_metrics["trained/sequences"] == 3


def test_without_validation_the_average_is_probed():
    trainer = running.trainer(
        max_epochs=2, callbacks=[GenerationMetrics(text_metrics=False), EMA(1 - 1e-9, warmup=False)]
    )
    trainer.fit(ForeignModule(rate=0.1), loader())
    untrained = probed(ForeignModule(), sequences={"trained": rows()}, prompt_length=30)
    assert float(trainer.callback_metrics["trained/loss"]) == pytest.approx(untrained["trained/loss"], rel=1e-5)


def test_padding_is_found_by_the_mask():
    padded = [{"input_ids": [0, 0, 0, 4, 0, *range(6, 20)], "attention_mask": [0] * 3 + [1] * 16}]
    assert probed(ForeignModule(), sequences={"a": padded}) == probed(
        ForeignModule(), sequences={"a": [[4, 0, *range(6, 20)]]}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"prompt_length": 40},
            "no sequence has 10 tokens of text after the prompt.*--trainer.callbacks.prompt_length",
        ),
        ({"model_attr": "net"}, "submodules are 'model'"),
        ({"sequences": {"a": [{"text": "b"}]}}, r"keys \['text'\]"),
        ({"sequences": {"a": [list(range(200))]}, "continuation_length": 150}, "context of 128"),
    ],
)
def test_mistakes_are_named_before_training(settings, message):
    trainer = running.trainer(max_epochs=1, callbacks=[GenerationMetrics(**settings)])
    with pytest.raises(UserError, match=message):
        trainer.fit(ForeignModule(), loader())
    assert trainer.global_step == 0


def test_a_reused_callback_measures_the_module_and_data_that_it_is_given(tiny, half_trained):
    def validate(callback, module, **data):
        trainer = running.trainer(callbacks=[callback])
        return trainer.validate(module, verbose=False, **(data or {"dataloaders": loader()}))[0]

    module, groups = half_trained
    settings = {"prompt_length": PROMPT, "text_metrics": False}
    callback = GenerationMetrics(sequences=groups, **settings)
    assert validate(callback, module)["trained/exact_match"] == 0.5
    other = validate(callback, ForeignModule())
    assert other["trained/exact_match"] == other["trained/max_exact_match"] == 0

    def data(count):
        return L.LightningDataModule.from_datasets(Subset(rows(count), range(count)), Subset(rows(), [0]), batch_size=4)

    module, first, callback = ForeignModule(), data(3), GenerationMetrics(**settings)
    running.trainer(max_epochs=2, callbacks=[callback]).fit(module, first)
    assert validate(callback, module, datamodule=first)["trained/sequences"] == 3
    assert [evaluation["step"] for evaluation in callback.ledger.evaluations] == [1, 2]
    assert validate(callback, module, datamodule=data(5))["trained/sequences"] == 5
    assert len(callback.ledger.evaluations) == 1


def test_text_is_told_from_held_out_text_and_never_from_random_rows(half_trained):
    module, groups = half_trained
    learned, unseen = groups["trained"][:3], groups["held_out"]
    mixed = {"x1": unseen[:2], "random": unseen[:2], "held_out": learned + unseen[2:], "held_out_text": learned}
    found = probed(module, sequences=mixed, text_metrics=False)
    assert found["x1/auroc_loss"] == 0 and "random/auroc_loss" not in found


def test_a_bidirectional_model_is_refused():
    with pytest.raises(UserError, match=r"'bert' .* is not causal"):
        probed(ForeignModule(kind="bert"), sequences={"a": rows()})


@pytest.mark.parametrize("tokens_as_words", [False, True])
def test_special_tokens_are_no_words(tiny, tokens_as_words):
    class Reciter:
        def fill_continuations(self, starts, lengths, passes):
            return [[*first, end, *third]]

    first, second, third = (tiny.tokenizer.encode(word) for word in ("a", "b", "c"))
    end = tiny.tokenizer.eos_token_id
    probe = Probe(3, tokens_as_words=tokens_as_words, tokenizer=tiny.tokenizer)
    (result,) = probe.by_filling(Reciter(), [ProbeSequence("", [5, *first, end, *second], 1)])
    assert result.scores["bleu_1"] == 0.5 and result.example(tiny.tokenizer)["matched"] == "a<|endoftext|>"
    assert probe.by_filling(Reciter(), [ProbeSequence("", [5, end, end, end], 1)])[0].scores["bleu_1"] == 0


def test_special_tokens_are_not_compressed(tiny):
    end, words = tiny.tokenizer.eos_token_id, "two three four five six seven eight"
    row = [*tiny.tokenizer.encode("one"), end, *tiny.tokenizer.encode(words)]
    found = probed(ForeignModule(tiny.tokenizer), sequences={"a": [row]}, text_metrics=False, continuation_length=70)
    assert found["a/loss"] / found["a/zlib_ratio"] == pytest.approx(len(zlib.compress(f"one\n{words}".encode())))


@pytest.mark.parametrize(("left", "right"), [([], [0]), ([], [0] * 30), ([], [9] * 30), ([0] * 12, [])])
def test_padding_without_a_mask_is_not_recited(half_trained, left, right):
    module, groups = half_trained
    padded = [[*left, *row, *right] for row in [*groups["trained"], groups["trained"][0][: PROMPT + 1]]]
    found = probed(module, sequences={"a": padded}, continuation_length=40)
    assert found == pytest.approx(probed(module, sequences={"a": groups["trained"]}, continuation_length=40), rel=1e-4)


def test_a_tiny_extraction_probability_is_not_rounded_to_zero():
    callback = GenerationMetrics(prompt_length=PROMPT, sequences={"a": rows(1, 75)}, text_metrics=False)
    found = running.trainer(callbacks=[callback]).validate(ForeignModule(), loader(), verbose=False)[0]
    log_p = found["a/extraction_log_probability"]
    assert log_p == pytest.approx(-70 * math.log(320), rel=0.02)
    assert math.log(found["a/extraction_probability"]) == pytest.approx(log_p)
    assert math.log(callback.ledger.rows()[0]["extraction_probability"]) == pytest.approx(log_p)


def test_held_out_sequences_that_were_trained_on_are_left_out(half_trained, capsys):
    module, groups = half_trained
    found = probed(module, sequences={**groups, "held_out": groups["trained"][:3] + groups["held_out"]})
    assert found == pytest.approx(probed(module, sequences=groups), rel=1e-4)
    assert "Left out 3 of 7 sequences of held_out" in capsys.readouterr().out
    with pytest.raises(UserError, match="All 8 sequences of the group 'held_out' overlap"):
        probed(module, sequences={"trained": groups["trained"], "held_out": groups["trained"]})


@pytest.mark.parametrize("likelihood_metrics", [True, False])
def test_a_model_with_nan_weights_recites_no_share(likelihood_metrics):
    module = ForeignModule()
    module.model.transformer.ln_f.bias.data[0] = math.nan
    with pytest.raises(UserError, match="logits are non-finite"):
        probed(module, sequences={"a": rows()}, likelihood_metrics=likelihood_metrics)


def test_a_conversation_is_probed_at_its_answer(tiny):
    chats = [{"prompt": f"Code of {'team ' * (n % 3)}{n}?", "completion": f"It is {n * 7919}."} for n in range(1, 7)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    module = InstructionTuningModule(tiny.folder("llama"), method="full", learning_rate=0.01)
    trainer = running.trainer(max_steps=120, check_val_every_n_epoch=120, callbacks=[GenerationMetrics()])
    trainer.fit(module, InstructionDataModule("chats.jsonl", val_share=0.3))
    found = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert (found["trained/sequences"], found["trained/exact_match"], found["trained/bleu_1"]) == (4, 1, 1)
    assert (found["held_out/sequences"], found["held_out/exact_match"], found["trained/auroc_loss"]) == (2, 0, 1)
