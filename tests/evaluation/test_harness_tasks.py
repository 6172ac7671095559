"""lm-evaluation-harness's tasks give what the stock harness gives, and run no code unasked."""

import importlib.util
import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

import lightning_lm
from lightning_lm import RunFolder, UserError
from lightning_lm.evaluation.tasks.suite import Suite
from lightning_lm.evaluation.tasks.task import TaskSettings
from tests.running import refusal

lm_eval = pytest.importorskip("lm_eval")
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from lightning_lm.evaluation.tasks import harness_internals  # noqa: E402

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)
ASKING = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "answer"}
TASKS = {
    "pick": {
        **ASKING,
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "acc_mutual_info")],
    },
    "last": {"output_type": "loglikelihood", "doc_to_text": "{{question}} ", "doc_to_target": "{{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 12}}"},
    "write": {
        **ASKING,
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["e ", "Q:"], "max_gen_toks": 8, "do_sample": False},
        "filter_list": [
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {"name": "word", "filter": [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]},
        ],
    },
}


def write_task(name, data, **config):
    Path("tasks").mkdir(exist_ok=True)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}}, "test_split": "test"}
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name, **source, **config}))


@pytest.fixture
def tasks(tiny):
    for name, config in TASKS.items():
        write_task(name, tiny.questions[0], **config)
    means = [{"metric": "acc", "weight_by_size": True}]
    Path("tasks/all.yaml").write_text(
        yaml.safe_dump({"group": "all", "task": [*TASKS], "aggregate_metric_list": means})
    )
    return "tasks"


def stock(model, names, **options):
    manager = TaskManager(include_path="tasks", include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0, **options)


@pytest.mark.parametrize(("kind", "shots", "chat"), [("gpt2", 0, False), ("llama", 3, True), ("t5", 1, False)])
def test_the_stock_harness_agrees(kind, shots, chat, tiny, tasks):
    folder = tiny.folder(kind, pad_token_id=0) if kind == "t5" else tiny.folder(kind, initializer_range=0.2)
    model, tokenizer = lightning_lm.Pretrained(folder).load(), AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    names = ["all"] if shots == 0 else ["pick", "last", "write"]
    ours = lightning_lm.evaluate(
        model, names, "run", include_path=tasks, shots=shots, chat=chat, tokenizer=tokenizer, max_length=100
    )
    options = {"num_fewshot": shots, "apply_chat_template": chat}
    through_ours = stock(lightning_lm.harness_model(model, tokenizer, max_length=100), names, **options)
    theirs = stock(HFLM(model, tokenizer=tokenizer, max_length=100, batch_size=4), names, **options)

    rows = RunFolder("run").table("answers")
    for task, samples in theirs["samples"].items():
        own = [row for row in rows if row["task"] == task]
        for row, sample, other in zip(own, samples, through_ours["samples"][task], strict=False):
            assert row["prompt"] == sample["arguments"][0][0]
            if task == "write":
                assert [[row["answer"]]] == sample["resps"] == other["resps"]
            else:
                np.testing.assert_allclose(other["resps"], sample["resps"], atol=1e-3)
                expected = np.reshape(sample["resps"], (len(sample["resps"]), -1))[:, 0]
                np.testing.assert_allclose(row["loglikelihoods"], expected, atol=1e-3)
    compared = 0
    for task, results in theirs["results"].items():
        for key, value in results.items():
            if "," in key and "stderr" not in key:
                assert ours[f"{task}/{key.replace(',none', '').replace(',', ':')}"] == pytest.approx(value, rel=1e-3)
                compared += 1
    assert compared >= 7 and ("pick/cut_requests" in ours) == (shots == 3)
    chance = {row["metric"]: row["chance"] for row in RunFolder("run").table("tasks") if row["task"] == "pick"}
    assert chance["acc"] == pytest.approx((3 / 5 + 2 / 4 + 2 / 3) / 7)


def test_building_requests_leaves_the_random_state(tasks):
    before = random.getstate(), np.random.get_state()[1].tolist()
    Suite("pick", TaskSettings(tasks, shots=2))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_bundled_tasks_are_found_and_near_names_offered(tiny, tasks, monkeypatch, tmp_path, capsys):
    # A part of the harness's index stands in for all of it, which takes a quarter of a minute to build.
    def few_tasks(**options):
        folders = [harness_internals.BUNDLED / name for name in ("arc", "humaneval")]
        return TaskManager(include_path=folders, include_defaults=False)

    monkeypatch.setattr(harness_internals, "TaskManager", few_tasks)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", str(tmp_path / "cache"))
    assert "arc_easy" in refusal(capsys, "evaluate", "no-model", "--tasks", "arc_eazy")
    assert "runs code that the model writes" in refusal(capsys, "evaluate", "no-model", "--tasks", "humaneval")
    Path("tasks/mine.yaml").write_text("group: mine\ntask:\n  - pick\n  - task: humaneval\n    unsafe_code: false\n")
    with pytest.raises(UserError, match="--allow-code"):
        Suite("mine", TaskSettings(tasks))
    Path("tasks/broken.yaml").write_text("task: broken\n  doc_to_text: [")
    with pytest.raises(UserError, match=r"broken\.yaml cannot be read"):
        Suite("broken", TaskSettings(tasks))


def test_a_tasks_own_code_needs_the_flag(tiny, tasks):
    Path("tasks/own.py").write_text("open('ran', 'w').close()\n\ndef text(doc):\n    return doc['question']\n")
    Path("tasks/base").write_text("include: pick.yaml\ndoc_to_text: !function own.text\n")
    Path("tasks/own.yaml").write_text("include: base\ntask: own\n")
    with pytest.raises(UserError, match="runs Python code of its own"):
        Suite("own", TaskSettings(tasks))
    assert not Path("ran").exists()
    assert Suite("own", TaskSettings(tasks, allow_code=True)).tasks[0].requests(None)[0].context == "What is item 0?"


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ("pick", {"doc_to_text": "{{ question.__class__.__mro__ }}"}, "cannot be rendered.*unsafe"),
        ("pick", {"doc_to_target": "{{ answer + 4 }}"}, "question 1: the answer 5 is not among the choices"),
        ("write", {"metric_list": [{"metric": "someone/metric"}]}, "fetch from the hub"),
        ("write", {"generation_kwargs": {"until": ["."], "num_beams": 4}}, "num_beams=4"),
        ("write", {"generation_kwargs": {"until": ["."]}}, "leaves no room for a prompt"),
        ("rolling", {}, "an encoder-decoder does not give"),
    ],
)
def test_what_cannot_be_done_is_named(base, changes, message, tiny):
    write_task("bad", tiny.questions[0], **TASKS[base] | changes)
    with pytest.raises(UserError, match=message):
        lightning_lm.evaluate(tiny.folder("t5" if base == "rolling" else "gpt2"), "tasks/bad.yaml", "run")
    assert not Path("run").exists()


def test_without_the_extra_files_work_and_names_say_what_to_install(tiny, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "lm_eval" else find(name, *rest)
    )
    with pytest.raises(UserError, match=r"\.\[evaluate\]"):
        lightning_lm.evaluate("no-model", "arc_easy")
    assert json.dumps(lightning_lm.evaluate(tiny.folder(), tiny.questions[0])["choose/questions"]) == "7.0"
