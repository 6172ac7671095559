import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_lm
from lightning_lm import DistanceHeadDataModule, DistanceHeadModule, RunFolder, Sampling, UserError, load_model
from lightning_lm.callbacks import Checkpointer, RunRecorder
from lightning_lm.report import write_report
from lightning_lm.workflows.distance_head.decisions import deferral, report
from lightning_lm.workflows.distance_head.decisions.answers import BASELINES, POOLINGS, given_answer
from lightning_lm.workflows.distance_head.decisions.calibration import require_calibratable
from lightning_lm.workflows.distance_head.decisions.prompt_files import Asked
from lightning_lm.workflows.distance_head.decisions.selective import selective_metrics
from tests import running

PROMPTS = ["the value of", "a list is", "x"]


def pair(tiny):
    return tiny.folder(initializer_range=0.5), tiny.folder("llama", initializer_range=0.5)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe") / "run"
    module = DistanceHeadModule("loss_saved", residual=True, learning_rate=0.02)
    data = DistanceHeadDataModule(tiny.text, *pair(tiny), layers=[1], block_size=40, max_tokens=900, val_share=0.4)
    running.trainer(max_steps=5, default_root_dir=folder, callbacks=[RunRecorder(), Checkpointer()]).fit(module, data)
    return folder


@pytest.fixture
def probe(trained):
    shutil.copytree(trained, "run")
    return lightning_lm.load("run")


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def test_a_residual_probe_starts_as_its_baseline_and_a_run_for_deferral_is_about_the_saving(trained, tiny):
    data = DistanceHeadDataModule(tiny.text, *pair(tiny), layers=[1], block_size=40, max_tokens=900, val_share=0.4)
    (untrained,) = running.trainer().validate(DistanceHeadModule("loss_saved", residual=True), data, verbose=False)
    assert untrained["val/r2"] == pytest.approx(untrained["val/r2_entropy_and_token"])
    summary = RunFolder(trained).summary()
    assert summary["val/r2"] != summary["val/r2_entropy_and_token"] == pytest.approx(untrained["val/r2"], abs=1e-5)
    finding = write_report([RunFolder(trained)], Path("page.html"), sections=DistanceHeadModule.report_sections).finding
    assert finding.startswith(("On val, deferring a fifth", "On val the large model is no better"))
    with pytest.raises(UserError, match="residual"):
        DistanceHeadModule.from_run(trained, residual=False)


def test_a_share_of_0_gives_the_small_models_text_and_1_the_large_ones(probe, tiny):
    tokens = probe.tokenizer(PROMPTS[0])["input_ids"]
    for share, folder in enumerate(pair(tiny)):
        model = load_model(folder)
        greedy = model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)[0, len(tokens) :]
        (written,) = probe.defer(PROMPTS[0], share, length=12, sampling=Sampling(temperature=0))
        assert written.tokens == greedy.tolist() and set(written.by_large) == {bool(share)}
        sampled = lightning_lm.sample_continuations(model, probe.tokenizer, tokens, count=2, length=12, seed=3)
        assert [probe.tokenizer.decode(one.tokens) for one in probe.defer(PROMPTS[0], share, 2, 12, seed=3)] == sampled


def test_the_large_model_catches_up_in_one_pass_and_writes_what_it_would_with_no_cache(probe, tiny, monkeypatch):
    turns, costs = iter(range(1, 99)), {}
    monkeypatch.setattr(deferral.Share, "defers", lambda *_: next(turns) in (5, 12))
    prompt = list(range(20, 30))
    monkeypatch.setattr(DistanceHeadModule, "_start_of", lambda *_: (prompt, 14))
    (written,) = probe.defer("", 0.2, sampling=Sampling(temperature=0), costs=costs)
    cost, models = costs["Deferral"], list(map(load_model, pair(tiny)))
    assert (cost.calls["large"], cost.positions["large"], cost.calls["small"]) == (2, 21, 14)
    assert (costs["Large alone"].calls, costs["Assisted generation"].tokens) == ({"large": 14}, 14)
    weights = sum(own.numel() for name, own in models[1].named_parameters() if "proj" in name)
    assert costs["Large alone"].flops == 2 * (23 * weights + 14 * models[1].lm_head.weight.numel())
    for at, (token, is_large) in enumerate(zip(written.tokens, written.by_large, strict=True)):
        assert token == models[is_large](torch.tensor([prompt + written.tokens[:at]])).logits[0, -1].argmax()


@pytest.mark.parametrize("drift", [0, 0.05, -0.05])
def test_about_the_share_is_deferred_and_they_are_the_highest(drift):
    priorities, share = np.random.default_rng(0).normal(size=400) + drift * np.arange(400), deferral.Share(0.2)
    deferred = np.array([share.defers(priority) for priority in priorities])
    assert deferred.mean() == pytest.approx(0.2, abs=0.04)
    assert drift or priorities[deferred].mean() > 1.2  # The top fifth of a normal has a mean of 1.4.


def test_a_terminal_shows_who_wrote_and_piped_text_is_plain(probe, capsys, monkeypatch):
    words = ["generate", "run", "--prompt", PROMPTS[0], "--length", "20", "--defer-share", "0.5"]
    capsys.readouterr()
    running.command(*words)
    said = capsys.readouterr()
    assert said.out == probe.generate(PROMPTS[0], length=20, defer_share=0.5)[0] + "\n"
    assert all(way in said.err for way in ("Deferral", "Large alone", "Assisted generation"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    running.command(*words, "--no-compare")
    assert capsys.readouterr().out.count("\x1b[30;48") > 2


def test_an_answers_scores_are_those_of_plain_transformers_and_of_an_attached_probe(probe, tiny):
    model, tokenizer = load_model(pair(tiny)[0]), probe.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    passes = []
    with probe.attach(model) as attached, model.register_forward_hook(lambda *_: passes.append(1)):
        output = model.generate(
            **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
    scores, log_p = attached.token_scores(output), torch.stack(output.logits, 1).log_softmax(-1)
    assert len(passes) == 6 and scores.shape == (3, 6) and scores.std() > 0
    rows = probe.score_answers(PROMPTS, answer_length=6, until=["never written"])
    for row, own, logs, written in zip(rows, scores, log_p, output.sequences[:, -6:], strict=True):
        assert row["answer"] == tokenizer.decode(written).strip()
        expected = {"probe_mean": own.mean(), "probe_max": own.max(), "length": torch.tensor(6)}
        expected["sequence_probability"] = -logs.gather(1, written[:, None]).sum()
        expected["mean_entropy"] = -(logs.exp() * logs).sum(1).mean()
        assert {name: row[name] for name in expected} == pytest.approx(
            {k: v.item() for k, v in expected.items()}, abs=1e-3
        )

    given = probe.score_answers("the value of", "a list")[0]
    by_token = probe.score("the value of a list")[-int(given["length"]) :]
    assert "".join(one["token"] for one in by_token) == " a list"
    assert given["probe_sum"] == pytest.approx(sum(one["score"] for one in by_token), abs=1e-4)


@pytest.mark.parametrize(("prompt", "answer"), [("it costs $", "5"), ('he said "', "no"), ("a list", ", or")])
def test_a_given_answer_gets_no_space_where_a_writer_puts_none(prompt, answer, probe):
    assert probe.tokenizer.decode(given_answer(probe.tokenizer, Asked(prompt, answer)).tokens) == answer


def test_an_attached_probe_knows_where_the_prompt_ends_and_what_ends_a_row(probe, tiny):
    model, prompts = load_model(pair(tiny)[0]), torch.tensor([[5, 6, 7, 8, 9], [9, 8, 7, 6, 20]])

    def scores(**options):
        with probe.attach(model) as attached:
            output = model.generate(prompts, max_new_tokens=5, do_sample=False, pad_token_id=1, **options)
        return output[:, 5:], attached.token_scores(output)

    written, plain = scores()
    assert "generate" not in vars(model) and written[0, 0] not in written[1]
    torch.testing.assert_close(scores(prefill_chunk_size=2)[1], plain, atol=1e-4, rtol=0)
    end = int(written[0, 0])
    for options in ({"eos_token_id": end}, {"stopping_criteria": [lambda ids, _: ids[:, -1] == end]}):
        assert scores(**options)[1].isnan().tolist() == [[False, True, True, True, True], [False] * 5]


def test_another_model_or_layer_and_a_beam_search_are_refused(probe, tiny):
    model = load_model(pair(tiny)[0])
    with probe.attach(model) as attached:
        output = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, num_beams=2)
    with pytest.raises(UserError, match="no beam search"):
        attached.token_scores(output)
    probe.attach(load_model(pair(tiny)[0], dtype="bfloat16"))
    model.transformer.h[0].mlp.c_proj.weight.data *= 1.2
    for other in (model, copy.deepcopy(model).bfloat16(), load_model(pair(tiny)[1])):
        with pytest.raises(UserError, match=r"trained on the states of .* gives other ones"):
            probe.attach(other)
    del model.transformer.h[:]
    with pytest.raises(UserError, match=r"reads layer_1 of .* has only 0 layers"):
        probe.attach(model)


def test_a_threshold_is_kept_with_the_run_and_its_export_and_is_applied(probe, capsys):
    prompts = [f"the value {number} is" for number in range(160)]
    rows = probe.score_answers(prompts, answer_length=3)
    middle = np.median([row["probe_mean"] for row in rows])
    judged = [
        {"prompt": r["prompt"], "reference": r["answer"] or "-" if r["probe_mean"] < middle else "no"} for r in rows
    ]
    words = ["calibrate", "run", "--data", write_rows("judged.jsonl", judged + judged[:9]), "--answer-length", "3"]
    running.command(*words, "--risk", "0.3", "--score", "probe_mean")
    assert "9 rows repeat a prompt" in capsys.readouterr().err
    running.command("export", "run", "--to", "export")
    found = lightning_lm.load("export").calibration
    assert found == lightning_lm.load("run").calibration and found.tested == 120 and 0.3 < found.accepted / 120 < 0.75
    running.command("score", "export", "judged.jsonl", "--to", "same", "--no-large")
    assert "answers/wrong_share" not in RunFolder("same").summary()
    write_rows("other.jsonl", judged[:-1])
    running.command("score", "export", "other.jsonl", "--to", "scored", "--output", "rows.jsonl")
    scored, summary = RunFolder("scored").table("scored_answers"), RunFolder("scored").summary()
    assert [row["accepted"] for row in scored] == [row["probe_mean"] <= found.threshold for row in rows[:-1]]
    assert summary["answers/count"] == 159 and summary["answers/wrong_share"] < 0.3 and summary["answers/prr"] > 0.9
    assert "The large model, with 0.0% right, is no better" in RunFolder("scored").report_file.read_text()
    for row in (min(scored, key=lambda row: row["score"]), max(scored, key=lambda row: row["score"])):
        capsys.readouterr()
        running.command("generate", "run", "--prompt", row["prompt"])
        assert capsys.readouterr().out == (row["answer"] if row["accepted"] else "[withheld]") + "\n"
    assert "holds only for the answers" in running.refusal(capsys, "generate", "run", "--prompt=a", "--top-k=3")
    assert "accepted" not in lightning_lm.load("run").score_answers("a", answer_length=4)[0]
    probe.model.probes["layer_1"].network[0].bias.data += 1
    probe.take_calibration(Path("run"))
    assert probe.calibration is None and "other weights" in capsys.readouterr().err

    assert "needs at least 398 different prompts, and there are 160" in running.refusal(capsys, *words, "--risk=0.01")
    write_rows("judged.jsonl", [{"prompt": prompt, "reference": "no"} for prompt in prompts])
    assert "The earlier threshold, for risk=0.3, still applies" in running.refusal(capsys, *words, "--risk=0.2")
    both = [{"prompt": prompt, "answer": "a", "correct": correct} for prompt in prompts for correct in (True, False)]
    write_rows("judged.jsonl", both)
    assert "No threshold on probe_" in running.refusal(capsys, *words, "--risk=0.2")
    write_rows("judged.jsonl", [{"question": "a", "answer": "b"}])
    assert "call that reference" in running.refusal(capsys, *words, "--risk=0.3")
    assert lightning_lm.load("run").calibration == found
    Path("export/calibration.json").write_text("{}")
    assert "is not replaced" in running.refusal(capsys, "calibrate", "export", *words[2:], "--risk=0.3")


def test_the_number_of_prompts_that_is_asked_for_is_the_least_that_can_pass():
    require_calibratable(38, 0.1, 0.95, "probe")  # 9 are set aside, and 29 are tested.
    with pytest.raises(UserError, match="at least 38"):
        require_calibratable(37, 0.1, 0.95, "probe")


@pytest.mark.parametrize(("noise", "verdict"), [(0.1, "which beats sequence"), (3, "does not beat sequence")])
def test_the_finding_says_whether_the_probe_beats_what_is_free(noise, verdict):
    rng, rows = np.random.default_rng(0), []
    for correct in rng.random(200) < 0.5:
        scores = {name: rng.normal() for name in (*POOLINGS, *BASELINES)}
        scores |= {"probe_mean": rng.normal(0, noise) - correct, "sequence_probability": rng.normal() - correct}
        rows.append({"correct": correct, **scores})
    final = {name.removeprefix("answers/"): value for name, value in selective_metrics(rows, "probe_mean").items()}
    assert verdict in " ".join(report.findings(final))
    assert final["prr_margin"] == pytest.approx(final["prr"] - final["prr_sequence_probability"])
