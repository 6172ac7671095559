"""`test` judges the model's own answers."""

import os
import signal
from pathlib import Path

import pytest

from lightning_lm import InstructionDataModule, InstructionTuningModule, RunFolder
from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.models.completion import Completion
from lightning_lm.workflows.instruction_tuning import module as module_file
from tests import running
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES
from tests.data.conversations.chats import answer, call, save, user
from tests.workflows.instruction_tuning.test_chats import GREEDY, ROWS, base_model

CHATS = [[user("Hi"), answer("Yes")] * (n % 2) + [user("Say " + "it " * n), answer("Red")] for n in range(7)]


def run_test(module, chats, monkeypatch, data=None, **options):
    """Return the metrics and the table of answers."""
    tables = []
    monkeypatch.setattr(module_file, "log_table", lambda trainer, name, rows, **_: tables.append(rows))
    test = save([{"messages": chat} for chat in chats], "test.jsonl")
    data = InstructionDataModule(save(ROWS), test=test, val_share=0, eval_batch_size=2, **(data or {}))
    return running.trainer(**options).test(module, data, verbose=False)[0], tables and tables[0]


@pytest.mark.parametrize(("kind", "method"), [("gpt2", "lora"), ("llama", "prefix_tuning"), ("t5", "lora")])
def test_each_last_turn_is_answered_as_generate_answers_it(kind, method, tiny, monkeypatch):
    folder = tiny.folder(kind, **({} if kind == "t5" else {"initializer_range": 0.2}))
    module = InstructionTuningModule(folder, method, virtual_tokens=2, predict_length=4)
    metrics, rows = run_test(module, CHATS, monkeypatch)
    assert metrics["test/questions"] == 7
    expected = [module.generate(chat[:-1], sampling=GREEDY)[0] for chat in CHATS]
    assert [(row["row"], row["answer"]) for row in rows] == list(enumerate(expected))


def test_texts_calls_and_what_cannot_be_judged_are_counted_apart(tiny, monkeypatch, capsys):
    module = InstructionTuningModule(base_model(tiny, max_position_embeddings=200), "none")
    calls = [user("Go"), answer("", call())]
    too_long = [user("Hi"), answer("Yes"), user("x " * 200), answer("Red")]
    chats = [[user("A"), answer("red fox")], [user("B"), answer("red fox")], calls, [user("Do"), calls[1]], too_long]

    def complete(scorer, prompts, label):
        tokens, learned = module.chat.encode(calls)
        called = module.tokenizer.decode(tokens[learned.index(True) :], skip_special_tokens=True)
        texts = ["<think>Hm</think> Red fox.", "red", called, "No"]
        return [Completion(text, text != "red") for text in texts]

    monkeypatch.setattr(LanguageModelScorer, "complete", complete)
    metrics, rows = run_test(module, chats, monkeypatch)
    expected = {"questions": 2, "exact_match": 0.5, "f1": 5 / 6, "call_questions": 2, "calls_match": 0.5}
    expected |= {"stopped": 0.75, "unjudged": 1, "exact_match_low": 0.094531}
    assert {name: metrics[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
    printed = capsys.readouterr().out
    assert "3 of 4 test answers stopped by themselves" in printed and "unjudged" in rows[4]
    assert "1 of 5 test conversations are not judged: the prompt is beyond the model's 200 tokens" in printed


def test_only_rows_that_the_loss_counts_are_answered_up_to_the_limit(tiny, monkeypatch, capsys):
    def answered(chats=CHATS, most=200, **options):
        module = InstructionTuningModule(tiny.folder(), "none", predict_length=1, max_test_answers=most)
        return [row["row"] for row in run_test(module, chats, monkeypatch, **options)[1]]

    assert answered(limit_test_batches=1) == [3, 5]  # The longest come first.
    trained, dropped = [user("Ask 0"), answer("Red")], [user("x " * 200), answer("Red")]
    assert answered([trained, dropped, *CHATS[:3]]) == [2, 3, 4]
    assert "A sample" not in capsys.readouterr().out
    assert len(answered(most=3)) == 3
    assert "A sample of 3 of the 7 test conversations" in capsys.readouterr().out
    assert answered(most=0) == []


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_answer_each_row_once_and_the_page_shows_it(strategy, tiny):
    config = tiny_config("instruction_tuning", tiny, max_steps=1)
    config["model"]["init_args"]["predict_length"] = 4
    config["data"]["init_args"]["test"] = str(save([{"messages": chat} for chat in CHATS], "test.jsonl"))
    running.on_ranks(lambda: running.fit(config, "run", *STRATEGIES[strategy]))
    run, module = RunFolder("run"), InstructionTuningModule.from_run("run")
    expected = [module.generate(chat[:-1], sampling=GREEDY)[0] for chat in CHATS]
    assert [row["answer"] for row in run.table("test_answers")] == expected
    assert run.summary()["test/questions"] == 7
    page = run.report_file.read_text()
    assert "Test answers" in page and "% to 35.4%)" in page  # Wilson's interval for 0 of 7.


def test_a_run_that_is_stopped_while_its_start_is_measured_resumes_identically(tiny):
    config = tiny_config("instruction_tuning", tiny, max_steps=2)
    config["data"]["init_args"] |= {"eval_batch_size": 1, "val_share": 0.5}
    summed_loss = InstructionTuningModule.summed_loss

    def signalling(module, batch):
        if not module.trainer.sanity_checking:
            assert not module.training and not Path("signalled").exists()
            Path("signalled").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return summed_loss(module, batch)

    def stopped():
        InstructionTuningModule.summed_loss = signalling  # In a process of its own.
        running.fit(config, "stopped")

    assert running.in_processes(stopped) == [128 + signal.SIGTERM]
    running.fit(config, "stopped", "--ckpt_path=last")
    running.fit(config, "whole")
    running.assert_identical(running.results("stopped"), running.results("whole"))
