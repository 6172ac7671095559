import copy
import json
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lm import FSDP2Strategy, RunFolder, UserError, load_model, next_token_probabilities
from lightning_lm.callbacks import MMLU, Checkpointer, CheckpointPruner, RunRecorder
from lightning_lm.data.mmlu_subjects import CATEGORY_OF
from lightning_lm.data.tokenizers import learn_bpe, learn_characters
from lightning_lm.evaluation.mmlu.exam import Exam, Protocol
from lightning_lm.evaluation.mmlu.questions import read_questions
from tests import running
from tests.foreign import ForeignModule, loader
from tests.tiny_models import tiny_model


def tiny_arguments(tiny):
    return {"data": tiny.mmlu, "shots": 0, "max_length": 30, "sample_size": 5}


def prompt(subject, rows):
    """The protocol, written out."""
    shown = [
        f"{q}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:" + (f" {answer}\n\n" if answer else "")
        for q, a, b, c, d, answer in rows
    ]
    return f"The following are multiple choice questions (with answers) about {subject}.\n\n" + "".join(shown)


def anatomy_prompt(index, shots):
    def row(n, size, answer):
        return f"{n}+{'1+' * (n % 3)}{size}=", n, "None", 3, "4,5", answer

    return prompt("anatomy", [*(row(n, 2, "AB"[n]) for n in range(shots)), row(index, 7, None)])


@torch.no_grad()
def plain_loglikelihoods(model, tokenizer, text, limit=None):
    context, found = tokenizer(text)["input_ids"], []
    for letter in "ABCD":
        answer = tokenizer(f" {letter}")["input_ids"]
        if model.config.is_encoder_decoder:
            output = model(torch.tensor([[*context, 0]]), decoder_input_ids=torch.tensor([[0, *answer[:-1]]]))
        else:
            output = model(torch.tensor([context[-(limit or 0) :] + answer[:-1]]))
        found.append(float(output.logits[0, -len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()))
    return found


def sit(model, tokenizer, **protocol):
    exam = Exam(Protocol(**protocol))
    exam.prepare(model, tokenizer)
    return exam, exam.loglikelihoods(model)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "t5"])
@pytest.mark.parametrize("one_token_letters", [(), "AB", "ABCD"])
def test_it_is_the_protocol_run_one_question_at_a_time(kind, one_token_letters, tiny):
    tokenizer = learn_bpe(["".join(f" {letter}" * 9 for letter in one_token_letters)], 320)
    changes = {
        "initializer_range": 0.3,
        "max_position_embeddings": 256,
        **({"sliding_window": 40} if kind == "gemma2" else {}),
    }
    model = tiny_model(kind, **({} if kind == "t5" else changes))
    exam, found = sit(model, tokenizer, data=tiny.mmlu, shots=2, subjects=["Anatomy"])
    expected = [plain_loglikelihoods(model, tokenizer, anatomy_prompt(index, 2)) for index in range(7)]
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert exam.shots == [2] * 7


def test_a_long_prompt_loses_examples_by_itself_or_is_cut(tiny):
    model, tokenizer = tiny_model(initializer_range=0.3, n_positions=256), tiny.tokenizer
    room = len(tokenizer(anatomy_prompt(1, 2))["input_ids"])
    settings = {"data": tiny.mmlu, "shots": 2, "subjects": ["anatomy"], "max_length": room + 1}  # A letter is 2 tokens.
    exam, dropped = sit(model, tokenizer, **settings)
    assert exam.shots == [2, 2, 1, 2, 2, 1, 2] and "2 prompts have fewer examples" in exam.notes[0]
    _, cut = sit(model, tokenizer, **settings, long_prompts="cut_left")
    for index, shots in enumerate(exam.shots):
        assert dropped[index] == pytest.approx(
            plain_loglikelihoods(model, tokenizer, anatomy_prompt(index, shots)), abs=2e-4
        )
        assert cut[index] == pytest.approx(
            plain_loglikelihoods(model, tokenizer, anatomy_prompt(index, 2), room), abs=2e-4
        )
    _, wrapped = sit(model, tokenizer, data=tiny.mmlu, shots=0, chat_format="markers")
    text = f"<|user|>\n{anatomy_prompt(0, 0)}\n<|assistant|>\nThe answer is:"
    assert wrapped[0] == pytest.approx(plain_loglikelihoods(model, tokenizer, text), abs=2e-4)


def test_metrics_are_means_over_questions(tiny):
    exam = Exam(Protocol(tiny.mmlu, shots=0))
    always_a = np.log(np.tile([0.07, 0.01, 0.01, 0.01], (11, 1)))
    found = exam.metrics(always_a, np.zeros(11, bool))
    expected = {
        "accuracy": 3 / 11,
        "anatomy": 2 / 7,
        "other": 2 / 7,
        "stem": 1 / 4,
        "change": 3 / 11,
        "calibration_error": 0.7 - 3 / 11,
    }
    assert {name: found[f"mmlu/{name}"] for name in expected} == pytest.approx(expected)
    assert found["mmlu/accuracy_standard_error"] == pytest.approx((3 / 11 * 8 / 11 / 10) ** 0.5)
    samples = [
        [(q.subject, q.index) for q in Exam(Protocol(tiny.mmlu, sample_size=4, shots=0, seed=s)).questions]
        for s in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2]


def test_the_real_files_are_read_whole():
    questions = read_questions(running.shared("mmlu"), "test")
    assert (len(questions), sum(map(len, questions.values()))) == (57, 14042)
    assert sum("None" in question.choices for own in questions.values() for question in own) == 10
    categories = json.loads(Path(running.shared("mmlu_categories.json")).read_text())
    assert {name: kind.lower().replace(" ", "_") for name, kind in categories.items()} == CATEGORY_OF


def test_files_as_people_save_them_and_the_hubs_layout(tiny):
    clean, file = (
        read_questions(tiny.mmlu, "test"),
        Path(shutil.copytree(tiny.mmlu, "saved")) / "test/astronomy_test.csv",
    )
    rows = [";".join([q.text, *q.choices, "abcd"[q.answer]]) for q in clean["astronomy"]]
    file.write_bytes("\r\n".join(["\ufeffAstronomy", "Question;A;B;C;D;Answer", *rows, ";;;;;", ""]).encode())
    assert read_questions("saved", "test") == clean
    Path("hub").mkdir()
    Path("hub/README.md").write_text(
        "---\nconfigs:\n- config_name: all\n  data_files:\n  - split: test\n    path: t.jsonl\n---\n"
    )
    records = [
        {"question": q.text, "subject": q.subject, "choices": q.choices, "answer": q.answer}
        for own in clean.values()
        for q in own
    ]
    Path("hub/t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert read_questions("hf:hub", "test") == clean
    for row, message in (
        ("q,a,b,c,A", "has the cells"),
        ("q,a,,c,d,A", "has a missing or empty cell"),
        ("q,a,b,c,d,E", "has the answer 'E'"),
    ):
        file.write_text(f'"two\nlines",a,b,c,d,A\n{row}\n')
        with pytest.raises(UserError, match=f"astronomy_test.csv, line 3 {message}"):
            read_questions("saved", "test")
    with pytest.raises(UserError, match=r"no subject 'anatomi'.*Did you mean 'anatomy'"):
        read_questions(tiny.mmlu, "test", ["anatomi"])


def fit(tiny, folder, steps=5, ckpt_path=None, every_n_steps=2, **options):
    L.seed_everything(0, verbose=False)
    callbacks = [
        MMLU(**{**tiny_arguments(tiny), "sample_size": None}, every_n_steps=every_n_steps),
        RunRecorder(),
        Checkpointer(),
    ]
    trainer = running.trainer(max_steps=steps, callbacks=callbacks, default_root_dir=folder, **options)
    trainer.fit(module := ForeignModule(tiny.tokenizer), loader(), loader(seed=1), ckpt_path=ckpt_path)
    return module


def test_it_measures_the_start_every_n_steps_and_the_end_and_resumes(tiny):
    module, run = fit(tiny, "run", accumulate_grad_batches=2), RunFolder(Path("run"))
    assert [row["step"] for row in run.metrics() if "mmlu/accuracy" in row] == [0, 2, 4, 5]
    rows, before = run.table("mmlu"), run.table("mmlu_before")
    _, expected = sit(module.model, tiny.tokenizer, **{**tiny_arguments(tiny), "sample_size": None})
    np.testing.assert_allclose([row["loglikelihoods"] for row in rows], expected, atol=1e-5)
    assert rows[0]["loglikelihoods"] != before[0]["loglikelihoods"]
    assert "indistinguishable from chance; the change from the starting model is" in run.report_file.read_text()
    fit(tiny, "run", 7, "run/checkpoints/step-000005.ckpt", accumulate_grad_batches=2)
    assert (
        run.metrics()[-1]["step"] == 7 and "mmlu/change" in [row for row in run.metrics() if "mmlu/accuracy" in row][-1]
    )


def test_a_test_after_fit_has_the_accuracy(tiny):
    module, trainer = (
        ForeignModule(tiny.tokenizer),
        running.trainer(max_steps=1, callbacks=[MMLU(**tiny_arguments(tiny))]),
    )
    module.test_step = module.validation_step
    trainer.fit(module, loader(), loader())
    assert {"mmlu/accuracy", "mmlu/change"} <= trainer.test(module, loader(), verbose=False)[0].keys()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_share_the_questions_and_agree(strategy, tiny):
    fit(tiny, "alone", 1, every_n_steps=None)
    running.on_ranks(
        lambda: fit(
            tiny, "split", 1, every_n_steps=None, devices=2, strategy=FSDP2Strategy() if strategy == "fsdp" else "ddp"
        )
    )
    alone, split = (
        [row["loglikelihoods"] for row in RunFolder(Path(name)).table("mmlu_before")] for name in ("alone", "split")
    )
    np.testing.assert_allclose(split, alone, atol=1e-5)


def test_next_token_probabilities(tiny):
    model, prompts = (
        tiny_model("llama", initializer_range=0.3),
        ["The same long opening, then " + end for end in ("a", "the end", "")],
    )
    expected = torch.stack(
        [model(torch.tensor([tiny.tokenizer(text)["input_ids"]])).logits[0, -1].softmax(-1) for text in prompts]
    ).detach()
    torch.testing.assert_close(next_token_probabilities(model, tiny.tokenizer, prompts), expected)
    the = tiny.tokenizer(" the")["input_ids"]
    torch.testing.assert_close(
        next_token_probabilities(model, tiny.tokenizer, prompts, [" the", 7]), expected[:, [*the, 7]]
    )
    with pytest.raises(UserError, match="is 3 tokens"):
        next_token_probabilities(model, tiny.tokenizer, prompts, [" QZ"])


def test_the_command(tiny, capsys):
    running.command(
        "mmlu", tiny.folder(), "--data", tiny.mmlu, "--subjects", "anatomy", "--shots", "1", "--output", "out.jsonl"
    )
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert list(rows[0]) == ["subject", "index", "answer", "prediction", "loglikelihoods", "shots"] and len(rows) == 7
    expected = plain_loglikelihoods(load_model(tiny.folder()), tiny.tokenizer, anatomy_prompt(0, rows[0]["shots"]))
    assert rows[0]["loglikelihoods"] == pytest.approx(expected, abs=1e-4)
    assert f"{np.mean([row['answer'] == row['prediction'] for row in rows]):.4f}" in capsys.readouterr().out
    assert "not causal" in running.refusal(capsys, "mmlu", tiny.folder("bert"), "--data", tiny.mmlu, "--shots", "0")


@pytest.mark.parametrize("chooser", [Checkpointer, ModelCheckpoint, EarlyStopping, CheckpointPruner])
def test_no_checkpoint_is_chosen_by_the_test_split(chooser, tiny):
    def fit(split):
        callbacks = [MMLU(**tiny_arguments(tiny), split=split), chooser(monitor="mmlu/accuracy", mode="max")]
        trainer = running.trainer(max_epochs=1, callbacks=callbacks)
        trainer.fit(ForeignModule(tiny.tokenizer), loader(), loader(seed=1))
        return trainer.callback_metrics["mmlu/questions"]

    with pytest.raises(UserError, match=r"monitor='mmlu/accuracy'.*split='val'"):
        fit("test")
    assert fit("val") == 4


@pytest.mark.parametrize(("chat_format", "opening"), [("none", ""), ("markers", "<|user|>\n")])
@pytest.mark.parametrize("long_prompts", ["drop_examples", "cut_left"])
def test_a_cut_prompt_keeps_its_opening_and_its_end(chat_format, opening, long_prompts, tiny):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.bos_token, tokenizer.add_bos_token = tokenizer.eos_token, True
    settings = {"shots": 1, "chat_format": chat_format, "long_prompts": long_prompts}
    exam = Exam(Protocol(tiny.mmlu, max_length=60, **settings))
    exam.prepare(tiny_model(), tokenizer)
    for tokens in exam._prompts:
        text = tokenizer.decode(tokens)
        assert len(tokens) == 59  # A letter is two tokens here, and the model reads the first.
        assert text.startswith(tokenizer.bos_token + opening) and text.endswith(":")
    with pytest.raises(UserError, match="leaves nothing of a question"):
        Exam(Protocol(tiny.mmlu, max_length=4, **settings)).prepare(tiny_model(), tokenizer)


def test_a_letter_that_the_tokenizer_lacks_is_not_scored_as_unknown(tiny):
    with pytest.raises(UserError, match="letters A to D"):
        Exam(Protocol(tiny.mmlu, shots=0)).prepare(tiny_model(), learn_characters(["ABC :"]))
