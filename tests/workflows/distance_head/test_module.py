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
from lightning_lm.callbacks import Checkpointer, RunRecorder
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
    assert (
        summary["val/r2_entropy_only"] == pytest.approx(1) and "no margin over the best baseline (small entropy" in page
    )
    assert all(
        name in page for name in ("predicted", "by_depth", "calibration", "entropies", "deferral", "rgb(255 130")
    )


def test_balanced_natural_and_domain_sets_are_reported_apart(tiny, make_data):
    module = DistanceHeadModule("gapless", band=(0.5, None), epistemic_below=2.5)
    large = tiny.folder("llama", initializer_range=0.5)
    data = make_data(large_model=large, balance="token", test=tiny.text, domains={"docs": "builtin:python-docs"})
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
    with pytest.raises(UserError, match="The probe reads the states of"):
        running.trainer().validate(DistanceHeadModule.from_run("run"), other)
    with pytest.raises(UserError, match="target was 'log_jsd'"):
        running.trainer().validate(DistanceHeadModule("jsd"), make_data(), ckpt_path=checkpoint)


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
    assert "is for a MaskedDiffusionModule" in running.refusal(capsys, "generate", "run")

    running.command("export", "run", "--to", "exported")
    assert json.loads(Path("exported/probe.json").read_text())["target"] == "small_entropy"
    assert load_file("exported/probe.safetensors")["probes.final.mean"].shape == (33,)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm-256color")
    running.command("score", "run", "new.txt")
    shown = capsys.readouterr().out
    assert "\x1b[30;48;" in shown and "\x1b[2J" not in shown and "\nS\x1b" in shown
