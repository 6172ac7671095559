"""A user's own questions, as they keep them."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

import lightning_lm
from lightning_lm import RunFolder, UserError
from lightning_lm.data.sources import resolve_source
from lightning_lm.evaluation.tasks.measures import Measure, Part
from lightning_lm.evaluation.tasks.question_files import read_questions
from lightning_lm.metrics.answers import answer_scores
from lightning_lm.metrics.intervals import paired_share_interval, wilson_interval
from tests.contracts.discovery import tiny_config
from tests.running import command, fit, refusal


def read(name, text):
    Path(name).write_text(text)
    return read_questions(resolve_source(name, "tasks"))[0]


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "question,A,B,C,answer\nSky?,red,blue,,B\nSun?,hot,cold,wet,a\n"),
        (
            "a.csv",
            "My quiz\n\nQuestion;Choice 1;Choice 2;Choice 3;Answer\nSky?;red;blue;;Blue\n;;;;\nSun?;hot;cold;wet;hot\n",
        ),
        ("a.csv", "question,choice_1,choice_2,choice_3,answer,topic\nSky?,red,blue,,2,x\nSun?,hot,cold,wet,1,y\n"),
        ("a.tsv", "question\tchoices\tanswer\nSky?\t['red', 'blue']\t1\nSun?\t['hot' 'cold' 'wet']\t0.0\n"),
        (
            "a.jsonl",
            lines(
                {"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"},
                {"question": "Sun?", "choices": {"A": "hot", "B": "cold", "C": "wet"}, "answerKey": "A"},
            ),
        ),
    ],
)
def test_every_spelling_gives_the_same_questions(name, text):
    found = [(one.prompt, one.choices, one.right) for one in read(name, text)]
    assert found == [("Sky?", ("red", "blue"), 1), ("Sun?", ("hot", "cold", "wet"), 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,A,B,answer\nSky?,red,blue,blue\nSun?,hot,cold,warm\n", "line 3: the answer 'warm' is not among"),
        ("question,A,B,answer\nSky?,red,blue,2\nSun?,hot,cold,1\n", "the answer '2' is not among"),
        (
            "question,A,B,C,answer\nSky?,red,blue,pink,2\nSun?,hot,cold,wet,1\n",
            "counted from 0 or as one counted from 1",
        ),
        ("question,A,B,answer\n1-1?,1,0,0\n2-1?,1,0,1\n", "a choice's text or as a position"),
        ("question,A,B,answer\nSky?,red,blue,\n", "an empty answer"),
        ("question,A,B,answer\nSky?,red,blue,A\nSun?,,,hot\n", "line 3 has no choices"),
        ("question,choices,answer\nSky?,red or blue,A\n", "expected a list of two or more"),
        ("question,opa,opb,answer\nSky?,red,blue,B\nSun?,hot,cold,A\n", "opa, opb are not read as such"),
        ('question,candidates,answer\nSky?,"[""red"", ""blue""]",1\n', "candidates are not read as such"),
        ("question,A,B,D,answer\nSky?,red,blue,pink,A\n", "'d' after a gap"),
        ("context,question,answer\nBob is 3.,Age?,3\n", "'context', which the model would not be shown"),
        ("question,solution\nSky?,blue\n", "no column answer"),
    ],
)
def test_a_doubtful_file_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", text)


def test_choices_and_answers_are_those_of_transformers(tiny, capsys):
    folder = tiny.folder("gpt2", initializer_range=0.2)
    command("evaluate", folder, "--tasks", ",".join(tiny.questions), "--shots=1", "--answer-length=6", "--to=run")
    model, run = AutoModelForCausalLM.from_pretrained(folder), RunFolder("run")
    chosen, written = ([row for row in run.table("answers") if row["task"] == task] for task in ("choose", "write"))
    assert (
        chosen[0]["prompt"]
        == "Question: What is item 0?\nAnswer: the list\n\nQuestion: What is the type of item 1?\nAnswer:"
    )
    right = []
    for row in chosen:
        start, log_p = len(tiny.tokenizer.encode(row["prompt"])), []
        for choice in row["choices"]:
            tokens = torch.tensor([tiny.tokenizer.encode(f"{row['prompt']} {choice}")])
            labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)
            log_p.append(-model(tokens, labels=labels).loss.item() * (tokens.shape[1] - start))
        assert row["loglikelihoods"] == pytest.approx(log_p, abs=1e-3)
        right.append(row["choices"][np.argmax(log_p)] == row["reference"])
    for row in written:
        tokens = torch.tensor([tiny.tokenizer.encode(row["prompt"])])
        text = tiny.tokenizer.decode(model.generate(tokens, max_new_tokens=6)[0, tokens.shape[1] :], True)
        assert row["answer"] == text.strip().split("\n")[0].strip()
    assert run.summary()["choose/acc"] == np.mean(right) and run.summary()["write/questions"] == 4
    assert "On 6 questions of choose, acc is" in capsys.readouterr().out
    assert "never overwritten" in refusal(capsys, "evaluate", folder, "--tasks", tiny.questions[0], "--to=run")


def test_an_end_token_that_the_tokenizer_appends_is_in_no_prompt(tiny):
    closing = copy.deepcopy(tiny.tokenizer)
    end = [(closing.eos_token, closing.eos_token_id)]
    closing.backend_tokenizer.post_processor = TemplateProcessing(f"$A {closing.eos_token}", special_tokens=end)
    assert closing.encode("a")[-1] == closing.eos_token_id
    for name, tokenizer in (("plain", tiny.tokenizer), ("closing", closing)):
        lightning_lm.evaluate(tiny.folder(), tiny.questions, name, tokenizer=tokenizer, answer_length=2)
    assert RunFolder("closing").table("answers") == RunFolder("plain").table("answers")


def test_a_run_against_its_starting_model(tiny, capsys):
    config = tiny_config("instruction_tuning", tiny, max_steps=4)
    fit(config, "tuned", "--model.learning_rate=0.1")
    base, words = config["model"]["init_args"]["pretrained"], ["--tasks", ",".join(tiny.questions), "--answer-length=4"]
    command("export", "tuned", "--to", "adapter")
    for model in ("adapter", base):
        command("evaluate", model, *words, "--to", f"of-{Path(model).name}")
    command("evaluate", "tuned", *words, "--against", base, "--to=paired")
    paired, after, before = (RunFolder(name) for name in ("paired", "of-adapter", f"of-{Path(base).name}"))
    assert (
        paired.table("answers") == after.table("answers") != before.table("answers") == paired.table("answers_before")
    )
    for name in ("choose/acc", "write/f1"):
        assert paired.summary()[f"{name}_change"] == pytest.approx(after.summary()[name] - before.summary()[name])
    pairs = list(zip(after.table("answers"), before.table("answers"), strict=True))
    differing = {(now["task"], now["id"], was["answer"]) for now, was in pairs if now["answer"] != was["answer"]}
    assert differing and differing <= {
        (row["task"], row["id"], row["answer_before"]) for row in paired.table("changed")
    }
    assert "the change from" in paired.report_file.read_text()
    command("report", "of-adapter", before.path, "--output=both.html")
    assert "expected 1 to 4" in refusal(
        capsys, "evaluate", base, *words, "--against", tiny.folder("gpt2", n_positions=4)
    )


def test_the_other_model_gets_the_same_template_and_answer_length_and_its_cuts_are_kept(tiny, capsys):
    chatting = copy.deepcopy(tiny.tokenizer)
    chatting.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    short = tiny.folder("gpt2", n_positions=24)
    found = lightning_lm.evaluate(tiny.folder(), tiny.questions, "run", against=short, chat=True, tokenizer=chatting)
    now, before = (RunFolder("run").table(name) for name in ("answers", "answers_before"))
    assert [row["prompt"] for row in now] == [row["prompt"] for row in before] and now[0]["prompt"].startswith("<")
    assert found["choose/cut_requests_before"] > 0 and "choose/cut_requests" not in found
    assert f"cut from the left to fit {short}" in capsys.readouterr().out
    lightning_lm.evaluate(tiny.folder(), tiny.questions, "twelve", chat=True, tokenizer=chatting, answer_length=12)
    assert now == RunFolder("twelve").table("answers")


def test_intervals_and_the_exact_test_have_their_known_answers():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    before, after = np.zeros(100), np.zeros(100)
    before[:5], after[5:20] = 1, 1
    difference = Measure([Part(after)]).minus(Measure([Part(before)]))
    assert (difference.value, difference.gained, difference.lost) == pytest.approx((0.1, 15, 5))
    assert difference.p_value == pytest.approx(0.041389, abs=1e-6) == stats.binomtest(5, 20).pvalue
    assert difference.interval == pytest.approx((0.013, 0.19), abs=0.003)
    # With no change, Tango's interval is ± z² / (n + z²).
    assert paired_share_interval(0, 0, 50) == pytest.approx((-(1.96**2) / 53.8416, 1.96**2 / 53.8416))


def test_the_bootstrap_of_a_mean_is_paired():
    values = np.random.default_rng(0).normal(size=400)
    shifted = values + 0.1 + np.random.default_rng(1).normal(size=400) / 10
    expected = stats.ttest_rel(shifted, values).confidence_interval()
    assert Measure([Part(shifted)]).minus(Measure([Part(values)])).interval == pytest.approx(expected, abs=0.002)


def test_answer_scores_are_the_usual_ones_on_english():
    from rouge_score.rouge_scorer import RougeScorer
    from torchmetrics.functional.text import squad

    for answer, reference in (("The cat sat on a mat.", "a cat, it sat upon the mat"), ("An APPLE!", "apple")):
        found = answer_scores(answer, ["nothing alike", reference])
        usual = squad({"prediction_text": answer, "id": "0"}, {"answers": {"text": [reference]}, "id": "0"})
        assert [found["exact_match"], found["f1"]] == pytest.approx(
            [float(usual[name]) / 100 for name in ("exact_match", "f1")]
        )
        rouge = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, answer)
        assert [found[f"rouge_{kind}"] for kind in "12l"] == pytest.approx([one.fmeasure for one in rouge.values()])


@pytest.mark.parametrize(
    ("answer", "reference", "is_match"),
    [
        ("-3.5", "35", 0), ("-5", "5", 0), ("1,000.", "1000", 1), ("the", "A", 0), ("", "A", 0), ("C++", "C", 0),
        ("Москва", "Киев", 0), ("москва.", "Москва", 1), ("x < 2", "x > 2", 0), ("$18", "18", 1), ("?", "!", 0),
        ("-5kg", "5kg", 0), ("-$5", "$5", 0), ("5", "\N{EN DASH}5", 0), ("3.5kg", "3,5kg", 0), ("1e-5", "1e 5", 0),
        ("10²", "102", 0), ("C", "A, C", 0), ("Vitamin", "Vitamin A", 0), ("US", "U.S.", 1), ("dont", "don't", 1),
        ("5 kg", "5kg", 1), ("a cat", "cat", 1), ("1990\N{EN DASH}95", "1990-95", 1),
    ],
)  # fmt: skip
def test_what_the_usual_scripts_would_confuse(answer, reference, is_match):
    assert answer_scores(answer, [reference])["exact_match"] == is_match
