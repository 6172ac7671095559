"""`lightning_lm.edit` and its command."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_lm
from lightning_lm import RunFolder, UserError, load_model
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.blocks import Blocks
from lightning_lm.workflows.editing.locating.facts import encoded_fact, mean_keys, written_prefixes
from lightning_lm.workflows.editing.mass.corpus import Corpus
from lightning_lm.workflows.editing.mass.damage import Damage, generation_scores
from lightning_lm.workflows.editing.mass.editing import is_on_curve
from lightning_lm.workflows.editing.mass.model_cache import weights_hash
from lightning_lm.workflows.editing.records import given_records
from tests import running
from tests.workflows.editing import plain

ROWS = [
    {
        "prompt": f"It is said that {subject}",
        "subject": subject,
        "target": target,
        "ground_truth": truth,
        "rephrase_prompts": [f"We know that {subject}", f"And {subject}"],
        "locality_prompt": f"{other} is",
        "locality_ground_truth": "of it",
    }
    for subject, target, truth, other in [
        ("Peru", "the", "a", "Chile"),
        ("Oslo", "in", "is not", "Bergen"),
        ("Kant", "of", "the", "Hume"),
        ("Java", "is", "to", "Bali"),
    ]
]
STRONG = {"clip": 4.0, "preserve": 1.0, "steps": 25}  # A random model knows nothing to build on.


@pytest.fixture
def folder(tiny):
    return tiny.folder(n_layer=3, initializer_range=0.2)


@pytest.fixture
def edit(tiny, folder):
    def edit(model=folder, edits=ROWS, method="memit", **options):
        return lightning_lm.edit(model, edits, method, **{"corpus": tiny.text, "max_loss_rise": math.inf, **options})

    return edit


def expected_scores(model, tiny):
    encoder = Encoder(tiny.tokenizer, False, 128)

    def prefers(prompt, wanted, rival):
        first, second = (plain.nll(model, encoder.item(prompt, answer, "")) for answer in (wanted, rival))
        return float(first < second)

    def writes(row):
        prompt = torch.tensor([encoder.item(row["prompt"], row["target"], "").prompt])
        return tiny.tokenizer.decode(model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :], True)

    passages = [torch.tensor([one.prompt + one.answer]) for one in Corpus(model, encoder, tiny.text).held_out]
    scores = {
        "efficacy": [prefers(row["prompt"], row["target"], row["ground_truth"]) for row in ROWS],
        "paraphrase": [
            prefers(one, row["target"], row["ground_truth"]) for row in ROWS for one in row["rephrase_prompts"]
        ],
        "neighbourhood": [prefers(row["locality_prompt"], "of it", row["target"]) for row in ROWS],
        "text_loss": [model(one, labels=one).loss.item() for one in passages],
    }
    return {name: np.mean(values) for name, values in scores.items()}, list(map(writes, ROWS))


@pytest.mark.parametrize(
    ("method", "settings"), [("memit", STRONG), ("alphaedit", STRONG), ("rome", {}), ("finetune", {"rate": 0.1})]
)
def test_the_scores_are_those_of_the_saved_model_and_the_edit_undoes_itself(method, settings, edit, folder, tiny):
    model = load_model(folder).train()
    original = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), edit(model, ROWS, method, to="out", settings=settings, tokenizer=folder) as edited:
        torch.testing.assert_close(load_model("out").state_dict(), model.state_dict(), rtol=0, atol=0)
        raise KeyError
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())

    summary, rows = RunFolder("out").summary(), list(map(json.loads, Path("out/edits.jsonl").read_text().splitlines()))
    assert summary == edited.metrics and summary["edit/efficacy"] == 1 > summary["edit/efficacy_before"]
    for suffix, name in (("", "out"), ("_before", folder)):
        scores, written = expected_scores(load_model(name), tiny)
        assert {score: summary[f"edit/{score}{suffix}"] for score in scores} == pytest.approx(scores, rel=1e-5)
        assert [row[f"continuation{suffix}"] for row in rows] == written


def test_a_later_batch_keeps_the_earlier_ones(edit, folder, monkeypatch, capsys):
    first = edit(edits=ROWS[:3], to="first", settings=STRONG)
    again = {**ROWS[2], "target": "to"}
    with monkeypatch.context() as patch:
        patch.setattr(statistics, "second_moments", lambda *_: pytest.fail("The unedited model's are in the cache."))
        second = edit("first", [again, ROWS[3]], to="second", settings=STRONG)
    assert "1 of the model's 3 earlier edits are replaced" in capsys.readouterr().out
    assert [(row["target"], row["earlier"]) for row in second.outcomes] == [
        ("the", True),
        ("in", True),
        ("to", False),
        ("is", False),
    ]
    assert second.metrics["earlier/efficacy"] == second.metrics["edit/efficacy"] == 1
    rises = [one.metrics["edit/text_loss_change"] for one in (first, second)]
    assert RunFolder("second").record()["edits"]["loss_rise"] == pytest.approx(sum(rises))

    with edit(first.model, [again, ROWS[3]], settings=STRONG, tokenizer=folder) as in_memory:
        torch.testing.assert_close(in_memory.model.state_dict(), second.model.state_dict())
        with pytest.raises(UserError, match="Undo those first"):
            first.undo()
    first.undo()
    torch.testing.assert_close(first.model.state_dict(), load_model(folder).state_dict(), rtol=0, atol=0)

    encoder, blocks = Encoder(first.tokenizer, False, 128), Blocks(load_model("first"))
    facts = [encoded_fact(one, encoder, written_prefixes(blocks, encoder, 2, 0)) for one in given_records(ROWS[:2])]

    def drift(result):
        """How far the first layer's outputs at the earlier edits' keys have moved."""
        return (
            mean_keys(blocks, facts, 0) @ (Blocks(result.model).matrices[0].weight - blocks.matrices[0].weight)
        ).norm()

    Path("first/run.json").unlink()
    assert drift(second) < 0.2 * drift(edit("first", [again, ROWS[3]], settings=STRONG))


def test_the_damage_is_measured_on_the_same_text_anywhere_and_other_weights_have_no_earlier_edits(
    edit, folder, monkeypatch, capsys
):
    options = {"method": "finetune", "settings": {"epochs": 2, "rate": 0.1}, "corpus": None}
    first = edit(edits=ROWS[:2], to="first", **options)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", "another")
    second = edit("first", ROWS[2:], dtype="bfloat16", **options).metrics
    assert second["edit/text_loss_before"] == pytest.approx(first.metrics["edit/text_loss"], abs=5e-3)
    assert second["earlier/edits"] == 2 and "earlier/locality" not in second
    first.model.load_state_dict(load_model(folder).state_dict())
    assert "earlier/edits" not in edit(first.model, ROWS[2:], tokenizer=folder, **options).metrics
    assert "The weights have changed since" in capsys.readouterr().out


def test_a_wrecked_model_is_put_back_and_not_saved(edit, folder):
    class Adds:
        def __init__(self, value):
            self.change = value * torch.randn(32, 128, generator=torch.Generator().manual_seed(0))

        def check(self, edited, records):
            pass

        def prepare(self, edited):
            return lambda _: edited.add("transformer.h.2.mlp.c_proj", self.change)

    model = load_model(folder)
    with pytest.raises(UserError, match=r"wrecked the model.*no longer finite.*--max-loss-rise inf"):
        edit(model, method=Adds(torch.nan), max_loss_rise=9, tokenizer=folder, to="out")
    torch.testing.assert_close(model.state_dict(), load_model(folder).state_dict(), rtol=0, atol=0)
    assert not Path("out").exists()
    kept = edit(method=Adds(torch.nan), to="out").metrics
    assert kept["edit/efficacy"] == kept["edit/neighbourhood"] == kept["edit/generation_success"] == 0

    edit(method=Adds(0), to="worn")
    RunFolder("worn").update_record(edits=RunFolder("worn").record()["edits"] | {"loss_rise": 0.6})
    with pytest.raises(UserError, match=r"rose by 0\.00 nats for each token, after 0\.60 from the earlier edits"):
        edit("worn", method=Adds(0), max_loss_rise=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edits": [("Peru is", "a")]}, "Edit 1 has no subject.*finetune needs none"),
        ({"edits": [("Peru is", "a", "Chile")]}, "'Chile', which is not in its prompt"),
        ({"edits": [("Peru is", "a", "Peru"), ("peru  is", "b", "Peru")]}, "Edit 1 and Edit 2 contradict"),
        ({"edits": [("Romania is", "a", "Oman")]}, "'Oman', which is not in its prompt"),
        ({"corpus": None, "column": "text"}, "Name a corpus"),
        ({"edits": []}, "edits is empty"),
        ({"corpus": "short.txt"}, "too little text for the statistics.*at least 896 tokens"),
        ({"layers": [2]}, "expected some of 0 to 1"),
        ({"layers": [0, 1], "method": "rome"}, "edits 1 layer"),
        ({"settings": {"step": 3}}, "Did you mean 'steps'"),
        ({"settings": {"steps": 2.5}}, "a whole number"),
        ({"method": "mend"}, "needs a trained editor"),
        ({"limit": 3}, "are for tasks"),
        ({"tasks": "missing.csv"}, "missing.csv"),
        ({"trace": "builtin:facts"}, "The model knows"),
    ],
)
def test_bad_input_is_named_before_any_work(options, message, edit, monkeypatch):
    Path("short.txt").write_text("Too few words. " * 70)
    monkeypatch.setattr(Damage, "before", lambda _: pytest.fail("The work began."))
    with pytest.raises(UserError, match=message):
        edit(**options)


def test_a_quantized_or_adapted_model_is_refused(edit, tiny):
    pytest.importorskip("bitsandbytes")
    import peft

    folder = tiny.folder("llama", hidden_size=64, intermediate_size=64)
    with pytest.raises(UserError, match="layers are quantized"):
        edit(load_model(folder, quantization="4bit"), tokenizer=folder)
    offloaded = load_model(folder)
    offloaded.model.layers[1].mlp.down_proj.weight = torch.nn.Parameter(torch.empty(64, 64, device="meta"))
    with pytest.raises(UserError, match="is offloaded"):
        weights_hash(offloaded)
    adapted = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), load_model(folder))
    with pytest.raises(UserError, match="has adapters"):
        edit(adapted, tokenizer=folder, to="out")


def test_scores_without_their_columns_are_left_out_and_edited_neighbours_too(edit, capsys):
    rows = [{"prompt": "Peru is", "target": "the"}, {"prompt": "Oslo is", "target": "in", "locality_prompt": "peru is"}]
    metrics, said = edit(edits=rows, method="finetune", settings={"epochs": 1}).metrics, capsys.readouterr().out
    assert not {"edit/efficacy", "edit/paraphrase", "edit/neighbourhood", "edit/locality", "edit/score"} & set(metrics)
    assert "edit/efficacy is left out" in said and "1 of 1 locality prompts are themselves edited" in said
    assert "the target for 2 of them" in said and "Edit 2: 'Oslo is' → 'in', but it writes" in said


def test_the_commands(edit, tiny, capsys):
    edit(method="finetune", settings={"rate": 0.1}, to="knowing")
    Path("knowing/run.json").unlink()
    folder, known = (
        "knowing",
        [{"prompt": r["prompt"], "subject": r["subject"], "attribute": r["target"]} for r in ROWS],
    )
    Path("known.json").write_text(json.dumps(known))
    Path("edits.json").write_text(json.dumps([*ROWS, {**ROWS[0], "prompt": "It is said that Peru has"}]))
    common = ["edit", folder, "--edits=edits.json", "--corpus", tiny.text, "--max-loss-rise=inf"]
    running.command(*common, "--to=a", "--set=steps=2", "--trace=known.json", "--tasks", tiny.questions[0])
    said = capsys.readouterr().out
    assert "2 edits read as another does" in said and "edit/neighbourhood" in said and "Gained, lost" in said
    assert all(name in Path("a/report.html").read_text() for name in ("causal_trace", "With memit, 5 edits moved"))

    compared = lightning_lm.evaluate("a", tiny.questions[0], against=folder)
    assert compared == pytest.approx({name: RunFolder("a").summary()[name] for name in compared})
    running.command("mmlu", "a", "--data", tiny.mmlu, "--shots=0")

    running.command(*common, "--to=b", "--method=finetune", "--batch-size=2", "--set", "epochs=2")
    assert [row["edits"] for row in RunFolder("b").table("curve")] == [2, 4, 5]
    running.command("report", "a", "b")
    assert "edit/score is" in capsys.readouterr().out and Path("comparison_plots/edit_curve.svg").exists()


@pytest.mark.parametrize(
    ("written", "target", "opens", "exact"),
    [
        (" Rome. It is", "Rome", 1, 1),
        (" the Rome\nof", "rome", 1, 1),
        (" Rome, which is", "Rome", 1, 0),
        (" Rome's walls", "Rome", 1, 0),
        (" Romeo.", "Rome", 0, 0),
        (" Paris or Rome.", "Rome", 0, 0),
        (" 3.5 million", "3", 0, 0),
        (" St. Louis. It is", "St. Louis", 1, 1),
        (" Apple Inc. It", "Apple Inc.", 1, 1),
        ("", "Rome", 0, 0),
    ],
)
def test_free_generation_is_judged_by_its_first_sentence(written, target, opens, exact):
    assert generation_scores(written, target) == {"generation_success": opens, "generation_exact_match": exact}


def test_many_batches_are_not_all_scored():
    assert [number for number in range(1, 301) if is_on_curve(number, 300)] == [1, 2, 5, 10, 20, 50, 100, 200]
    assert [number for number in range(1, 5) if is_on_curve(number, 4)] == [1, 2, 3]
