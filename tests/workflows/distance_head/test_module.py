import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import r2_score, roc_auc_score

from lightning_lm import DistanceHeadModule, UserError
from lightning_lm.callbacks import EMA, Checkpointer, RunRecorder
from tests import running
from tests.contracts.discovery import tiny_config

VARIANTS = {
    "linear": ({"append_entropy": True}, {}),
    "mlp": ({"head": "mlp", "hidden_layers": 2, "hidden_width": 8, "append_top_token": True}, {}),
    "layers": ({"target": "small_entropy", "loss": "relative_mse"}, {"layers": [0, "final", 1]}),
    "logits": ({"inputs": "logits", "target": "jsd", "loss": "asymmetric_mse"}, {}),
    "trained head": ({"inputs": "probabilities", "train_lm_head": True, "bins": 3, "binning": "quantile"}, {}),
    "third": ({"inputs": "third", "target": "log_large_entropy"}, {"third_model": "gpt_neox"}),
    "distribution": ({"target": "large_distribution"}, {"top_k": 8}),
    "weighted": ({"target": "small_entropy", "bins": 2, "bin_range": (0, 2), "class_weights": "balanced"}, {}),
}


def fitted(module, data, steps=30):
    trainer = running.trainer(
        max_steps=steps, default_root_dir="run", callbacks=[RunRecorder(), Checkpointer()], log_every_n_steps=5
    )
    trainer.fit(module, data)
    return trainer, json.loads(Path("run/summary.json").read_text())


def held_out_scores(module, data, split="val"):
    rows = data.rows[split]
    places = rows.sets[split]
    with torch.no_grad():
        return (
            module.eval()(rows.batch(places)).numpy(),
            rows.extras["label"][places],
            rows.take(places, "document", "position", "small_entropy"),
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_reloaded_probe_scores_text_as_it_scored_the_store(variant, tiny, make_data):
    options, data_options = VARIANTS[variant]
    data_options = {
        name: tiny.folder(value) if name == "third_model" else value for name, value in data_options.items()
    }
    module, data = DistanceHeadModule(**options), make_data(max_document_tokens=None, **data_options)
    _, summary = fitted(module, data, steps=10)
    expected, _, stored = held_out_scores(module, data)
    assert expected.std() > 0 and ("loss" in options) == ("train/mse" in summary) and "val/mse" in summary

    texts = Path(tiny.text).read_text().splitlines()
    numbers = sorted(set(stored["document"].tolist()))
    scored = DistanceHeadModule.from_run("run").score([texts[number] for number in numbers])
    module.export("export")
    assert DistanceHeadModule.from_export("export").score([texts[number] for number in numbers]) == scored
    by_place = {(numbers[row["document"]], row["position"]): row for row in scored}
    rows = [by_place[place] for place in zip(stored["document"].tolist(), stored["position"].tolist(), strict=True)]
    np.testing.assert_allclose([row["score"] for row in rows], expected, atol=2e-4)
    np.testing.assert_allclose([row["entropy"] for row in rows], stored["small_entropy"], atol=2e-4)


def test_a_probe_learns_and_its_control_does_not(make_data):
    module = DistanceHeadModule("small_entropy", append_entropy=True, learning_rate=0.02)
    data = make_data(layers=[0, "final"])
    _, summary = fitted(module, data, steps=120)
    scores, labels, _ = held_out_scores(module, data)
    assert summary["val/r2"] == summary["val/r2_layer_final"] == pytest.approx(r2_score(labels, scores), abs=1e-5)
    assert summary["val/loss"] == pytest.approx(summary["val/mse"], rel=1e-4)
    assert summary["val/r2"] > 0.95 and summary["val/r2_layer_0"] > 0.95 and summary["val/r2_shuffled_labels"] < 0.1
    assert summary["train/loss"] < 0.1 * labels.var()  # The headline's alone.
    page = Path("run/report.html").read_text()
    width = data.stores["train"].manifest["widths"]["final"]
    assert f"{width + 2} parameters" in page  # One probe's, with a weight for the entropy and a bias.
    assert "the probe for small_entropy" in page
    assert (
        summary["val/r2_entropy_only"] == pytest.approx(1) and "no margin over the best baseline (small entropy" in page
    )
    assert all(
        name in page for name in ("predicted", "by_depth", "calibration", "entropies", "deferral", "rgb(255 130")
    )


def test_balanced_natural_and_domain_sets_are_reported_apart(tiny, make_data):
    module = DistanceHeadModule("gapless", band=(0.5, None), epistemic_below=2.5)
    large = tiny.folder("llama", initializer_range=0.5)
    data = make_data(large_model=large, balance="token", test=tiny.unseen_text, domains={"docs": "builtin:python-docs"})
    trainer, summary = fitted(module, data)
    scores, labels, _ = held_out_scores(module, data)
    assert summary["val/auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4) and labels.mean() == 0.5
    assert summary["val/auroc_token_identity"] == summary["val/auroc_majority_class"] == 0.5
    assert summary["val_natural/rows"] > summary["val/rows"] == len(labels)
    tested = trainer.test(module, data, verbose=False)[0]
    scores, labels, _ = held_out_scores(module, data, "test")
    assert tested["test/auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)
    assert tested["test_docs/auroc"] != tested["test/auroc"] and "test_docs_natural/auroc_entropy_only" in tested


def test_class_weights_move_the_decision(make_data):
    def predicted_share(weights):
        module = DistanceHeadModule("small_entropy", bins=2, binning="quantile", class_weights=weights)
        data = make_data()
        running.trainer(max_steps=10).fit(module, data)
        return held_out_scores(module, data)[0].mean()

    assert predicted_share([50, 1]) < 0.2 < predicted_share("balanced") < 0.8 < predicted_share([1, 50])


def test_a_distribution_probe_starts_as_the_small_model_and_improves_on_it(make_data):
    module, data = DistanceHeadModule("large_distribution", learning_rate=0.01), make_data(top_k=300)
    before = running.trainer().validate(module, data, verbose=False)[0]
    _, after = fitted(module, data)
    assert (
        before["val/loss"] == pytest.approx(after["val/loss_small_model"])
        and after["val/loss"] < 0.8 * before["val/loss"]
    )


def test_a_probe_is_refused_for_another_model_or_target(tiny, make_data):
    fitted(DistanceHeadModule(), make_data(), steps=2)
    checkpoint, other = next(Path("run/checkpoints").iterdir()), make_data(small_model=tiny.folder(seed=4))
    with pytest.raises(UserError, match=r"The probe was made with .* differs from that in its weights"):
        running.trainer().validate(DistanceHeadModule.from_run("run"), other)
    with pytest.raises(UserError, match="target was 'log_jsd'"):
        running.trainer().validate(DistanceHeadModule("jsd"), make_data(), ckpt_path=checkpoint)


def test_a_checkpoint_is_refused_for_other_bins_or_layers(tiny, make_data):
    options = {"target": "small_entropy", "bins": 2, "bin_range": (0, 2)}
    fitted(DistanceHeadModule(**options), make_data(layers=[0, "final"]), steps=2)
    checkpoint = next(Path("run/checkpoints").iterdir())
    for name, value in (("bins", 3), ("bin_range", (0, 3)), ("layers", [0])):
        with pytest.raises(UserError, match=f"probe's {name} was"):
            DistanceHeadModule.from_run("run", **{name: value})
    with pytest.raises(UserError, match="columns was"):
        running.trainer().validate(DistanceHeadModule(**options), make_data(layers=["final", 0]), ckpt_path=checkpoint)
    with pytest.raises(UserError, match="The probe reads layer_0"):
        running.trainer().validate(DistanceHeadModule.from_run("run"), make_data())


def test_a_checkpoint_is_refused_for_another_third_model(tiny, make_data):
    fitted(DistanceHeadModule(inputs="third"), make_data(third_model=tiny.folder(seed=3)), steps=2)
    checkpoint, data = next(Path("run/checkpoints").iterdir()), make_data(third_model=tiny.folder(seed=4))
    with pytest.raises(UserError, match=r"probe's third_model \(weights\) was"):
        running.trainer().validate(DistanceHeadModule(inputs="third"), data, ckpt_path=checkpoint)


def test_an_unfair_margin_is_refused_and_an_untrained_probe_is_warned_of(tiny, make_data, capsys):
    def said(module, **options):
        capsys.readouterr()
        running.trainer().validate(module, make_data(**options), verbose=False)
        return "".join(capsys.readouterr())

    fitted(DistanceHeadModule(), make_data(), steps=2)
    assert "Warning" not in "".join(capsys.readouterr()) + said(DistanceHeadModule.from_run("run"), max_eval_rows=50)
    assert "Warning" not in said(DistanceHeadModule.from_run("run"), layers=[1])
    with pytest.raises(UserError, match="fitted on other rows"):
        said(DistanceHeadModule.from_run("run"), max_rows=20)
    with pytest.raises(UserError, match="fitted on other rows"):
        said(DistanceHeadModule.from_run("run", band=(1, None)))
    with pytest.raises(UserError, match="not what these weights were trained on"):
        said(DistanceHeadModule.from_run("run"), train="builtin:python-docs")
    assert "not trained" in said(DistanceHeadModule())


def test_weighted_quantile_bins_with_an_average_resume_exactly(make_data):
    def fit(steps, checkpoint=None):
        module = DistanceHeadModule("small_entropy", bins=3, binning="quantile", class_weights=[1, 2, 5])
        trainer = running.trainer(max_steps=steps, callbacks=[EMA(decay=0.5)])
        trainer.fit(module, make_data(), ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return module.state_dict()

    fit(3)
    torch.testing.assert_close(fit(6, "3.ckpt"), fit(6), rtol=0, atol=0)


def test_init_from_keeps_the_head_of_the_model_that_is_probed(tiny, make_data):
    def small_models_loss(**options):
        data = make_data(top_k=8, small_model=tiny.folder(seed=4))
        module = DistanceHeadModule("large_distribution", **options)
        trainer = running.trainer(max_steps=1, val_check_interval=1)
        trainer.fit(module, data)
        return trainer.callback_metrics["val/loss_small_model"]

    fitted(DistanceHeadModule("large_distribution"), make_data("builtin:python-docs", top_k=8), steps=2)
    assert small_models_loss(init_from="run") == small_models_loss()


def test_init_from_another_fold_is_refused(make_data):
    fitted(DistanceHeadModule(), make_data(), steps=2)
    running.trainer(max_steps=1).fit(DistanceHeadModule(init_from="run"), make_data())
    with pytest.raises(UserError, match=r"data\.fold was 0 and is now 1.*may have been trained on"):
        running.trainer(max_steps=1).fit(DistanceHeadModule(init_from="run"), make_data(fold=1))


def test_a_character_that_spans_two_windows_is_scored_whole(make_data):
    module, text = DistanceHeadModule(), "日本語の文章" * 12
    running.trainer(max_steps=1).fit(module, make_data())
    assert "".join(row["token"] for row in module.score(text)) == text


def test_mixed_precision_leaves_the_small_models_logits_alone(make_data):
    def small_models_loss(precision):
        module, data = DistanceHeadModule("large_distribution"), make_data(top_k=8)
        return running.trainer(precision=precision).validate(module, data, verbose=False)[0]["val/loss_small_model"]

    assert small_models_loss("bf16-mixed") == small_models_loss("32-true")


def test_a_stock_trainer_predicts_from_a_checkpoint_as_score_does(make_data):
    def predicted(precision="32-true", **options):
        trainer, data = running.trainer(precision=precision), make_data(predict="new.txt")
        return trainer.predict(DistanceHeadModule(), data, **options)[0]

    fitted(DistanceHeadModule(), make_data(), steps=2)
    Path("new.txt").write_text("Some new text.")
    checkpoint, rows = (
        next(Path("run/checkpoints").iterdir()),
        DistanceHeadModule.from_run("run").score("Some new text."),
    )
    assert predicted(ckpt_path=checkpoint) == predicted("bf16-mixed", ckpt_path=checkpoint) == rows
    assert len(predicted("bf16-true", ckpt_path=checkpoint)) == len(rows)
    with pytest.raises(UserError, match="no probe to predict with"):
        predicted()


def test_a_bfloat16_model_scores_with_the_entropies_of_its_store(make_data):
    Path("one.txt").write_text("A short line of text.")
    module, data = DistanceHeadModule(), make_data(dtype="bfloat16", val="one.txt", max_tokens=200)
    running.trainer(max_steps=1).fit(module, data)
    found = [row["entropy"] for row in module.score("A short line of text.")]
    assert found == pytest.approx(held_out_scores(module, data)[2]["small_entropy"], abs=1e-4)


def test_the_commands(tiny, capsys, monkeypatch):
    config = tiny_config("distance_head", tiny)
    large = config["data"]["init_args"]["large_model"] = shutil.copytree(tiny.folder("llama"), "large")
    running.fit(config, "run")
    Path("new.txt").write_text("The café [bold]is\x1b[2J open.\n\nA\nSecond line\n", encoding="utf-8")
    running.command("predict", "--ckpt_path", "run", "--data.predict", "new.txt", "--trainer.default_root_dir", "out")
    shutil.rmtree(large)

    running.command("score", "run", "new.txt", "--output", "scores.jsonl")
    assert "Skipped 1 documents that are empty" in capsys.readouterr().err
    rows = [json.loads(line) for line in Path("scores.jsonl").read_text(encoding="utf-8").splitlines()]
    assert list(rows[0]) == ["document", "position", "token", "entropy", "score"] and rows[0]["position"] == 1
    texts = {number: "".join(row["token"] for row in rows if row["document"] == number) for number in range(4)}
    assert "The café [bold]is\x1b[2J open.".endswith(texts[0]) and "café" in texts[0] and texts[3] == "econd line"
    predicted = [json.loads(line) for line in Path("out/tables/predictions.jsonl").read_text().splitlines()]
    assert predicted == [pytest.approx(row, abs=1e-5) for row in rows]
    running.command("score", "run", "new.txt")
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == rows
    assert "is an input" in running.refusal(capsys, "score", "run", "new.txt", "--output", "new.txt")
    Path("blank.txt").write_text("\n")
    assert "no text to score" in running.refusal(capsys, "score", "run", "blank.txt")
    running.command("generate", "run", "--prompt", "The", "--length", "2")  # The small model needs no large one.
    assert capsys.readouterr().out.startswith("The")

    running.command("export", "run", "--to", "exported")
    assert json.loads(Path("exported/probe.json").read_text())["target"] == "small_entropy"
    assert load_file("exported/probe.safetensors")["probes.final.mean"].shape == (33,)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm-256color")
    running.command("score", "run", "new.txt")
    shown = capsys.readouterr().out
    assert "\x1b[30;48;" in shown and "\x1b[2J" not in shown and "\nS\x1b" in shown
