import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_lm import EditingDataModule, EditingModule, FSDP2Strategy, UserError, load_model
from lightning_lm.callbacks import Checkpointer
from lightning_lm.workflows.editing import evaluation
from lightning_lm.workflows.editing.baselines import FineTuning
from lightning_lm.workflows.editing.low_rank import Term, edited_layers
from lightning_lm.workflows.editing.objective import Items, edit_factors
from tests import running
from tests.contracts.discovery import tiny_config
from tests.tiny_models import tiny_model
from tests.workflows.editing import plain
from tests.workflows.editing.test_data import prepared

KINDS = ["gpt2", "llama", "t5", "opt"]


def base(tiny, kind):
    return tiny.folder(kind, **({"initializer_range": 0.2} if kind in ("gpt2", "llama") else {}))


def few(**options):
    return EditingDataModule(**{"max_rows": 12, "max_eval_rows": 6, "batch_size": 4, **options})


def trained(tiny, kind="gpt2", steps=3, data=None, callbacks=(), **options):
    module = EditingModule(
        base(tiny, kind), **{"rank": 4, "learning_rate": 0.003, "many_edits": (), "finetune_steps": 2, **options}
    )
    data = data or few()
    running.trainer(max_steps=steps, limit_val_batches=0, callbacks=list(callbacks)).fit(module, data)
    return module.eval(), data


def first_groups(data, split="train", rows=3):
    return data.rows[split].batch(np.arange(rows))["groups"].cases


def as_weights(module, edit, group=0):
    return module.editable.edited_weights(
        {name: Term(u[group : group + 1], d[group : group + 1]) for name, (u, d) in edit.items()}
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_factors_multiply_to_autograds_gradient(kind, tiny):
    module, data = trained(tiny, kind, steps=1)
    groups = first_groups(data)
    assert max(len(case.edit.answer) for (case,) in groups) > 1
    factors = edit_factors(module.editable, groups, {})
    assert all(own.d.any(1).all() for own in factors.values())
    for at, (case,) in enumerate(groups):
        expected = plain.gradient(module, lambda weights, case=case: plain.nll(module.model, case.edit, weights))
        for name, own in factors.items():
            found = own.term(len(groups)).change()[at]
            torch.testing.assert_close(
                found.T if kind == "gpt2" else found, expected[f"{name}.weight"], rtol=1e-4, atol=1e-5
            )


@pytest.mark.parametrize(("kind", "together"), [*((kind, 1) for kind in KINDS), ("gpt2", 2)])
def test_a_batch_of_low_rank_edits_is_each_edit_alone_in_real_weights(kind, together, tiny):
    module, data = trained(tiny, kind, data=few(edits_at_once=together))
    groups, model, expected = first_groups(data), module.model, 0
    for group in groups:
        edits = [module.editor(edit_factors(module.editable, [[case]], {}), 1) for case in group]
        weights = as_weights(
            module,
            {name: Term(*(torch.cat([one[name][part] for one in edits], 1) for part in (0, 1))) for name in edits[0]},
        )
        for case in group:
            expected += 0.1 * sum(plain.nll(model, item, weights) for item in [case.edit, *case.rephrasings]) / 2
            expected += sum(plain.kl(model, item, weights) for item in [*case.neighbours, *case.unrelated]) / 2
    found, count = module.summed_loss(data.rows["train"].batch(np.arange(3)))
    assert (found.item(), count) == (pytest.approx(expected.item(), rel=1e-5), 3 * together)
    for ours, theirs in zip(
        *(torch.autograd.grad(loss, list(module.editor.parameters())) for loss in (found, expected)), strict=True
    ):
        assert theirs.any() and (ours - theirs).norm() < 2e-3 * theirs.norm()

    items, edit = Items.of(groups, "rephrasings"), module._by_editor(groups, {})
    outputs = module.editable.split.logits(module.editable.states(items.items, items.owners, edit))[-items.sizes[-1] :]
    torch.testing.assert_close(outputs, plain.logits(model, items.items[-1], weights), rtol=0, atol=1e-4)
    assert (outputs - plain.logits(model, items.items[-1])).abs().max() > 1e-3


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_a_quantized_base_gives_nearly_the_plain_ones_gradients(quantization, tiny):
    pytest.importorskip("bitsandbytes")
    folder = tiny.folder("llama", hidden_size=64, intermediate_size=64)

    def gradients(quantization):
        module, data = EditingModule(folder, quantization=quantization, rank=4, finetune_steps=1), few()
        running.trainer().validate(module, data, verbose=False)
        factors = edit_factors(module.editable, first_groups(data, "val"), {})
        return [own.term(3).change() for own in factors.values()]

    for found, expected in zip(gradients(quantization), gradients(None), strict=True):
        assert (found - expected).norm() < 0.3 * expected.norm()


def test_edits_in_one_batch_do_not_touch_each_other(tiny):
    module, data = trained(tiny)
    groups = first_groups(data)
    items, edit = Items.of(groups, "edit"), module._by_editor(groups, {})
    louder = {name: Term(u, d * torch.tensor([1, 1, 50.0])[:, None, None]) for name, (u, d) in edit.items()}
    before, after = (
        module.editable.states(items.items, items.owners, one).split(items.sizes) for one in (edit, louder)
    )
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, False]


def test_the_editor_has_a_gradient_at_the_first_step_and_statistics_move_in_training_only(tiny):
    module, data = EditingModule(base(tiny, "gpt2"), rank=4, many_edits=(), finetune_steps=1), few()
    assert (
        np.isfinite(running.trainer().validate(module, data, verbose=False)[0]["val/loss"])
        and not module.editor.has_statistics
    )
    module.eval().summed_loss(data.rows["train"].batch(np.arange(2)))[0].backward()
    assert all(
        p.grad.any()
        for name, p in module.editor.named_parameters()
        if "up." in name or name.endswith(("shift", "step"))
    )
    module.zero_grad()
    running.trainer(max_epochs=1).fit(module.train(), data)
    factors, layer = (
        edit_factors(module.editable, first_groups(data, rows=12), {}),
        module.editor._layer("transformer.h.0.mlp.c_fc"),
    )
    z = torch.cat(
        factors["transformer.h.0.mlp.c_fc"][:2], dim=1
    )  # Each row was seen twice: to start with, and in the epoch.
    assert layer.count == 2 * len(z)
    torch.testing.assert_close((layer.mean, layer.variance), (z.mean(0), z.var(0, correction=0)), rtol=1e-3, atol=1e-7)


def test_the_default_weights_follow_the_architecture():
    def names(kind, **changes):
        return list(edited_layers(tiny_model(kind, **changes), None))

    assert names("gpt2", n_layer=5) == [
        f"transformer.h.{n}.mlp.{part}" for n in (2, 3, 4) for part in ("c_fc", "c_proj")
    ]
    assert [name.rpartition(".")[2] for name in names("llama")] == ["gate_proj", "up_proj", "down_proj"] * 2
    assert {name.partition(".layer")[0] for name in names("t5", num_layers=3)} == {
        f"{side}.block.{n}" for side in ("encoder", "decoder") for n in (1, 2)
    }


@pytest.mark.parametrize("kl_weight", [0, 10])
def test_the_baseline_is_gradient_descent_on_real_weights_until_the_edit_holds(kl_weight, tiny):
    module, data = trained(tiny, steps=1)
    groups, model = first_groups(data, "val"), module.model
    edit = FineTuning(module.editable, 1.0, 8, kl_weight)(groups, {})
    for at, (case,) in enumerate(groups):
        weights = {f"{name}.weight": layer.weight for name, layer in module.editable.layers.items()}
        for _ in range(8):
            if plain.logits(model, case.edit, weights).argmax(-1).tolist() == case.edit.answer:
                break
            gradient = plain.gradient(
                module,
                lambda own, c=case: plain.nll(model, c.edit, own) + kl_weight * plain.kl(model, c.spare[0], own),
                weights,
            )
            rate = min(1.0, plain.nll(model, case.edit, weights) / 2) / sum(
                one.square().sum() for one in gradient.values()
            )
            weights = {name: weight - rate * gradient[name] for name, weight in weights.items()}
        torch.testing.assert_close(as_weights(module, edit, at), weights, rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_the_metrics_are_those_of_really_edited_weights(kind, tiny):
    module, data = trained(tiny, kind, steps=8, many_edits=(3, 50), finetune_steps=30)
    found, model = running.trainer().validate(module, data, verbose=False)[0], module.model
    rows = data.rows["val"]

    def expected(groups, edit):
        pairs = [(case, as_weights(module, edit, at)) for at, group in enumerate(groups) for case in group]

        def top(item, weights=None):
            return plain.logits(model, item, weights).argmax(-1).tolist()

        def wins(case, score, weights):
            record = case.record
            prompt, *answers = (record.prompt, record.target, record.truth)
            if score == "neighbourhood":
                prompt, *answers = (*record.neighbours[0], record.target)
            wanted, rival = (plain.nll(model, module.encoder.item(prompt, one, ""), weights) for one in answers)
            return math.nan if answers[0] == answers[1] else float(wanted < rival)

        tokens = [len(case.text[0].answer) for case, _ in pairs]
        return {
            "edit_success": np.mean([top(case.edit, weights) == case.edit.answer for case, weights in pairs]),
            "rephrase_success": np.mean(
                [top(case.rephrasings[0], weights) == case.edit.answer for case, weights in pairs]
            ),
            "locality": np.mean(
                [top(case.neighbours[0], weights) == top(case.neighbours[0]) for case, weights in pairs]
            ),
            "efficacy": np.mean([wins(case, "efficacy", weights) for case, weights in pairs]),
            "neighbourhood": np.nanmean([wins(case, "neighbourhood", weights) for case, weights in pairs]),
            "locality_kl": np.mean([plain.kl(model, case.neighbours[0], weights) for case, weights in pairs]),
            "drawdown": np.average(
                [plain.nll(model, case.text[0], weights) - plain.nll(model, case.text[0]) for case, weights in pairs],
                weights=tokens,
            ),
        }

    singles, one_group = first_groups(data, "val", 6), [rows.group(rows.compatible[:3], 0)]
    for pattern, groups, edit in (
        ("val/{}", singles, module._by_editor(singles, {})),
        ("val/{}_finetune", singles, module._methods(1)["finetune"](singles, {})),
        ("val_at_once_3/{}", one_group, module._by_editor(one_group, {})),
        ("val_in_sequence_3/{}", one_group, evaluation.in_sequence(module._by_editor, one_group)),
    ):
        values = expected(groups, edit)
        assert {name: found[pattern.format(name)] for name in values} == pytest.approx(values, rel=5e-3, abs=1e-4)
    assert (
        found["val/edit_success_finetune"] == found["val/locality_no_edit"] == 1 and found["val/drawdown_no_edit"] == 0
    )
    assert (
        found["val_at_once_3/locality_kl"] != found["val_in_sequence_3/locality_kl"]
        and "val_at_once_50/edits" not in found
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_an_edit_undoes_itself_and_a_saved_one_loads(kind, tiny):
    module, _ = trained(tiny, kind, callbacks=[Checkpointer(dirpath="saved")])
    item, original = module.encoder.item("A is", "b c", ""), load_model(base(tiny, kind), kind=module.base.kind)
    original.requires_grad_(False)  # Or attention would take another kernel.
    with pytest.raises(KeyError), module.edit("A is", "b c") as model, module.edit([("D is", "e"), ("F", "g")]):
        module.save_edited("edited")
        edited = plain.logits(model, item)
        assert module.ask("A is", "b c")["probability"] == pytest.approx(
            (-plain.nll(model, item) * len(item.answer)).exp().item(), rel=1e-4
        )
        raise KeyError
    torch.testing.assert_close(
        plain.logits(load_model("edited", kind=module.base.kind), item), edited, rtol=0, atol=1e-4
    )
    torch.testing.assert_close(module.model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert torch.equal(plain.logits(module.model, item), plain.logits(original, item)) and not torch.equal(
        edited, plain.logits(original, item)
    )
    assert not any(
        name.startswith("model.") for name in torch.load(next(Path("saved").iterdir()), weights_only=True)["state_dict"]
    )


def test_steps_with_a_bad_gradient_are_skipped_on_all_ranks_and_many_stop_the_run(tiny):
    class Spoiled(EditingModule):
        def summed_loss(self, batch):
            loss, count = super().summed_loss(batch)
            return loss * (torch.nan if self.global_step in (1, 2) and self.global_rank == 0 else 1), count

    def fit(steps, limit=3, **options):
        module = Spoiled(base(tiny, "gpt2"), rank=4, max_skipped_steps=limit)
        running.trainer(max_steps=steps, limit_val_batches=0, **options).fit(module, few())
        return module

    def compare():
        first, third, fourth = (fit(steps, devices=2, strategy="ddp") for steps in (1, 3, 4))
        torch.testing.assert_close(first.editor.state_dict(), third.editor.state_dict(), rtol=0, atol=0)
        assert fourth.skipped.tolist() == [2, 0] and not torch.equal(fourth.editor.steps[0], third.editor.steps[0])

    running.on_ranks(compare)
    with pytest.raises(UserError, match="gradients in 2 steps in a row"):
        fit(4, limit=2)


def test_a_run_that_starts_from_another_saves_no_base_either(tiny):
    first, _ = trained(tiny, steps=1, callbacks=[Checkpointer(dirpath="first")])
    second, _ = trained(tiny, steps=1, init_from="first", learning_rate=0, callbacks=[Checkpointer(dirpath="second")])
    saved = torch.load(next(Path("second").iterdir()), weights_only=True)["state_dict"]
    assert not any(name.startswith("model.") for name in saved)
    torch.testing.assert_close(list(second.from_run("second").parameters()), list(first.parameters()), rtol=0, atol=0)


def test_mistakes_are_named(tiny):
    for names, message in (
        (["mlp.c_prj"], "matches nothing.*'mlp.c_proj'"),
        (["h.0.ln_1.weight"], "no linear layer"),
        (["lm_head"], "no linear"),
    ):
        with pytest.raises(UserError, match=message):
            trained(tiny, target_modules=names)
    trained(tiny, steps=1, target_modules=["h.1.attn.c_attn.weight"], callbacks=[Checkpointer(dirpath="saved")])
    other, checkpoint = tiny.folder(seed=5), next(Path("saved").iterdir())
    for attempt in (
        lambda: EditingModule.from_run("saved", pretrained=other),
        lambda: running.trainer().validate(EditingModule(other), few(), ckpt_path=checkpoint),
        lambda: running.trainer(max_steps=1).fit(EditingModule(other, init_from="saved"), few()),
    ):
        with pytest.raises(UserError, match="another base model"):
            attempt()
    assert EditingModule.from_run(
        "saved", pretrained=shutil.copytree(base(tiny, "gpt2"), "moved")
    ).editor.has_statistics

    def sharded():
        with pytest.raises(UserError, match="FSDP2 cannot serve editing"):
            running.trainer(devices=2, strategy=FSDP2Strategy()).fit(EditingModule(other), few())

    running.on_ranks(sharded)


def test_a_test_on_subjects_that_were_trained_on_is_refused(tiny):
    Path("other.csv").write_text("prompt,target\na,b\nc,d\n")
    for ran, tested in (({}, {"test_share": 0.5}), ({}, {"seed": 7}), ({"test": "other.csv"}, {})):
        module, _ = trained(tiny, steps=1, data=few(test_share=0.1, **ran), callbacks=[Checkpointer(dirpath="saved")])
        with pytest.raises(UserError, match="may have been trained on"):
            running.trainer().test(module, few(**{"test_share": 0.1, **tested}), next(Path("saved").iterdir()))
        shutil.rmtree("saved")


def test_an_untrained_editor_is_named_and_groups_are_scored_in_the_trainers_precision(tiny, capsys):
    module, types = EditingModule(base(tiny, "gpt2"), rank=4, many_edits=(2,), finetune_steps=1), set()
    with pytest.raises(UserError, match="precision='bf16-true'"):
        running.trainer(precision="bf16-true").validate(module, few())
    module.build_for(data := prepared(tiny, max_eval_rows=2))
    module.model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    found = running.trainer(precision="bf16-mixed").validate(module, data, verbose=False)[0]
    assert types == {torch.bfloat16} and found["val_at_once_2/edits"] == 2
    assert "the editor is untrained" in capsys.readouterr().out


def test_the_baseline_steps_alike_in_float16_and_without_a_spare_prompt(tiny):
    module, data = trained(tiny, steps=1, target_modules=["h.1.mlp.c_fc"])
    block = module.model.transformer.h[1]
    block.ln_2.weight.mul_(100)  # The square of the layer's input is now beyond float16.
    block.mlp.c_fc.weight.div_(100)
    groups = [[replace(case, spare=[])] for (case,) in first_groups(data, "val", 1)]
    (expected,) = FineTuning(module.editable, 1.0, 1, 0)(groups, {}).values()
    with torch.autocast("cpu", torch.float16):
        (found,) = FineTuning(module.editable, 1.0, 1, 10)(groups, {}).values()
    assert (found.change() - expected.change()).norm() < 0.05 * expected.change().norm()


def test_the_commands(tiny, capsys):
    config = tiny_config("editing", tiny)
    config["data"]["init_args"]["test_share"] = 0.1
    run = running.fit(config, "run")
    assert {"test/locality_finetune_kl", "test_in_sequence_2/edit_success", "val/drawdown"} <= run.summary().keys()
    assert all(
        name in run.report_file.read_text() for name in ("success_and_locality", "many_edits", "must not change")
    )
    capsys.readouterr()
    running.command("edit", "run", "--prompt", "The sky is", "--target", "green")
    module, said = EditingModule.from_run("run"), capsys.readouterr().out
    before = module.ask("The sky is", "green")
    assert f"before: p(target) = {before['probability']:<9.3g} {before['continuation']!r}\n  after:" in said
    with module.edit([("The sky is", "green")]):
        assert ("does not hold" in said) != module.ask("The sky is", "green")["holds"]
    Path("edits.csv").write_text("Prompt;Target\nThe sky is;green\nGrass is;None\n")
    running.command("edit", "run", "--edits", "edits.csv", "--to", "edited")
    assert "of 2 edits hold" in capsys.readouterr().out
    with module.edit([("The sky is", "green"), ("Grass is", "None")]) as model:
        item = module.encoder.item("The sky is", "green", "")
        torch.testing.assert_close(
            plain.logits(load_model("edited"), item), plain.logits(model, item), rtol=0, atol=1e-4
        )
    assert "is an editor, whose model is unedited" in running.refusal(
        capsys, "evaluate", "run", "--tasks", tiny.questions[0]
    )
    running.command("mmlu", "edited", "--data", tiny.mmlu, "--shots", "0")
    running.command("predict", "--ckpt_path=run", "--data.predict=edits.csv", "--trainer.default_root_dir=out")
    row = json.loads(Path("out/tables/predictions.jsonl").read_text().splitlines()[0])
    assert (
        row["probability_before"] == pytest.approx(before["probability"])
        and row["probability"] != row["probability_before"]
    )
    assert "beyond the model's context" in running.refusal(
        capsys, "edit", "run", "--prompt", "a b " * 99, "--target", "c"
    )
    assert "--target" in running.refusal(capsys, "edit", "run", "--prompt", "a")


@pytest.mark.parametrize("terms", [3, 100])
def test_each_row_gets_the_change_of_its_own_group(terms):
    generator, owners = torch.Generator().manual_seed(0), torch.tensor([2, 0, 3, 2, 0])
    u, d, inputs = (
        torch.randn(shape, generator=generator).double() for shape in ((4, terms, 6), (4, terms, 7), (5, 2, 6))
    )
    expected = torch.stack([row @ Term(u, d).change()[owner].T for row, owner in zip(inputs, owners, strict=True)])
    torch.testing.assert_close(Term(u, d).outputs(inputs, owners), expected)


def test_edits_that_break_the_model_are_a_result(tiny, monkeypatch):
    def overflowing(method, groups):
        return {name: Term(u * torch.nan, d) for name, (u, d) in method(groups, {}).items()}

    module, data = trained(tiny, steps=1, many_edits=(3,))
    monkeypatch.setattr(evaluation, "in_sequence", overflowing)
    (found,) = running.trainer().validate(module, data, verbose=False)
    assert np.isfinite(list(found.values())).all() and "val_at_once_3/broken" not in found
    broken = {name: found.get(f"val_in_sequence_3/{name}") for name in ("broken", "edit_success", "locality", "loss")}
    assert broken == {"broken": 1, "edit_success": 0, "locality": 0, "loss": None}
