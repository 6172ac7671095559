"""What the module adds to a chat template: another template, its date, new tokens, turn ends and tool calls."""

import copy
import datetime
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_lm import InstructionDataModule, InstructionTuningModule, UserError
from lightning_lm.models.decoding import Sampling
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.settings import TRAINING_ROWS
from lightning_lm.workflows.instruction_tuning import module as module_file
from lightning_lm.workflows.instruction_tuning.turn_ends import ends_to_train
from tests import running
from tests.data.conversations.chats import answer, call, save, template, user
from tests.tiny_models import tiny_model

GREEDY = Sampling(temperature=0)
ROWS = [{"prompt": f"Ask {n}", "completion": "Red"} for n in range(10)]


def base_model(tiny, source=None, **changes):
    """A base model's folder. The last two rows of its head, of which one is for `<|end|>`, were never trained."""
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.add_tokens(["<|end|>", "<|spare|>"], special_tokens=True)
    tokenizer.chat_template = source or template()
    model = tiny_model("llama", vocab_size=322, initializer_range=0.2, **changes)
    model.lm_head.weight.data[320:] = 0
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return "base"


def fit(module, rows, steps, checkpoint=None, **options):
    data = InstructionDataModule(save(rows), **{"val_share": 0, "batch_size": 2, **options})
    trainer = running.trainer(max_steps=steps, num_sanity_val_steps=0)
    trainer.fit(module, data, ckpt_path=checkpoint)
    return trainer


def training_tokens(trainer):
    return trainer.datamodule.rows["train"].store.tokens.tolist()


def test_an_added_token_is_used_by_the_texts_and_a_marker_is_not(tiny, capsys):
    module = InstructionTuningModule(tiny.folder("llama"), added_tokens=["<plan>", "<|user|>", "<typo>"])
    tokens = training_tokens(fit(module, [{"prompt": "Ask <|user|>", "completion": "<plan>Red"}], 1))
    assert [tokens.count(token) for token in (~320, 321)] == [1, 1]
    assert "No training example has '<typo>'" in capsys.readouterr().out


def test_lora_learns_to_stop_with_a_token_that_the_base_never_saw(tiny):
    module = InstructionTuningModule(base_model(tiny), learning_rate=0.02, target_modules=["*_proj"])
    trainer = fit(module, ROWS[:2], 40)
    assert trainer.callback_metrics["train/loss"] < 1
    assert module.generate("Ask 0", length=9, sampling=GREEDY) == ["Red"]
    module.export("adapter")
    assert InstructionTuningModule.from_export("adapter").generate("Ask 0", length=9, sampling=GREEDY) == ["Red"]
    with pytest.raises(UserError, match=r"never trained on <\|end\|>.*Use LoRA"):
        fit(InstructionTuningModule("base", "ia3"), ROWS, 1)


def test_a_run_keeps_its_date(tiny, monkeypatch):
    def on_day(day):
        class Date(datetime.date):
            @classmethod
            def today(cls):
                return datetime.date(2020, 1, day)

        monkeypatch.setattr(module_file, "datetime", SimpleNamespace(date=Date))
        return InstructionTuningModule("base")

    base_model(tiny, "{{ strftime_now('%d %b') }}" + template())
    first = fit(module := on_day(1), ROWS, 1, val_share=0.2)
    first.save_checkpoint("first.ckpt")
    module.export("adapter")
    assert training_tokens(fit(on_day(2), ROWS, 1, val_share=0.2)) != training_tokens(first)
    assert training_tokens(fit(on_day(2), ROWS, 2, "first.ckpt", val_share=0.2)) == training_tokens(first)
    expected = first.validate(module, first.datamodule, verbose=False)
    data = InstructionDataModule("rows.jsonl", val_share=0.2, batch_size=2)
    assert running.trainer().validate(on_day(2), data, "first.ckpt", verbose=False) == expected
    for later in (InstructionTuningModule.from_run("first.ckpt"), InstructionTuningModule.from_export("adapter")):
        assert later.tokenizer.decode(later.chat.prompt([user("Ask")])).startswith("01 Jan")


def test_a_template_from_a_file_teaches_calls_that_predict_returns(tiny):
    Path("tools.jinja").write_text(template(end="{{ eos_token }}"))
    calling = {"messages": [user("Ask"), answer("", call("f", {"a": 1}))], "tools": [{"name": "f"}]}
    module = InstructionTuningModule(tiny.folder("llama"), "full", chat_template="tools.jinja", learning_rate=0.005)
    fit(module, [calling], 150)
    data = InstructionDataModule(save([{"messages": []}, *[calling] * 19]), eval_batch_size=1)
    ((row,),) = running.trainer(limit_predict_batches=1).predict(module, data)
    assert row["row"] == 1 and row["answer"] == '[f {"a": 1}]'
    assert row["tool_calls"] == row["reference_calls"] == [{"name": "f", "arguments": {"a": 1}}]
    assert module.generate("Ask", sampling=GREEDY, tools=json.dumps(calling["tools"])) == [row["answer"]]


def test_a_template_from_another_model_needs_its_tokens(tiny):
    options = {"pretrained": tiny.folder("llama"), "chat_template": base_model(tiny)}
    with pytest.raises(UserError, match=r"with '<\|end\|>'.*in added_tokens"):
        fit(InstructionTuningModule(**options), ROWS, 1)
    assert training_tokens(fit(InstructionTuningModule(**options, added_tokens=["<|end|>"]), ROWS, 1))[-1] == ~320
    with pytest.raises(UserError, match=r"chat_template=.missing\.jinja. was not found"):
        fit(InstructionTuningModule(tiny.folder("llama"), chat_template="missing.jinja"), ROWS, 1)


def as_of_first_release(trainer):
    """Save a checkpoint without what 0.1.0 did not keep."""
    trainer.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt", weights_only=True)
    record = CheckpointRecord.read(checkpoint)
    del record.data[TRAINING_ROWS], record.architecture["chat_date"], record.architecture["ends_to_train"]
    record.write(checkpoint)
    torch.save(checkpoint, "old.ckpt")
    return "old.ckpt"


TWO_ENDS = template(end="{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}")


@pytest.mark.parametrize(
    ("source", "row", "change", "divides_otherwise"),
    [
        (template(), {"messages": [user("Ask"), answer("", call()), user("More"), answer("Red")]}, None, False),
        (template(), {"prompt": "Ask", "completion": "Bad", "label": False}, "are now left out", True),
        (template(), {"prompt": "Ask", "instruction": "Do", "completion": "Red"}, "line 11 is now read other", True),
        (TWO_ENDS, {"messages": [user("Ask"), answer("Red")] * 2}, "line 11 now gives another example", False),
        ("{{ strftime_now('%Y') }}" + template(), ROWS[0], "writes the date", False),
    ],
)
def test_an_older_run_goes_on_only_with_the_same_examples(source, row, change, divides_otherwise, tiny):
    def module(**options):
        return InstructionTuningModule("base", "full", **options)

    def validate():
        running.trainer().validate(module(), InstructionDataModule("rows.jsonl"), old, verbose=False)

    base_model(tiny, source)
    old = as_of_first_release(fit(module(), [*ROWS, row], 1, val_share=0.1))
    if change is None:
        assert fit(module(), [*ROWS, row], 2, old, val_share=0.1).global_step == 2
    else:
        with pytest.raises(UserError, match=f"0.1.0.*{change}"):
            fit(module(), [*ROWS, row], 2, old, val_share=0.1)
    if not divides_otherwise:
        validate()
        return
    for use in (validate, lambda: fit(module(init_from=old), [*ROWS, row], 1, val_share=0.1)):
        with pytest.raises(UserError, match=f"{change}.*give a val source"):
            use()


@pytest.mark.parametrize(("stops_at", "noise", "expected"), [(5, 0.1, []), (5, 0.0, [5]), (0, 0.1, [5]), (0, 9.0, [])])
def test_an_end_that_tuning_has_moved_a_little_is_trained_enough(stops_at, noise, expected):
    model = tiny_model("llama", eos_token_id=stops_at)
    head = model.lm_head.weight.data
    head[5] = head[6] + noise * head[7]
    assert ends_to_train(model, [5], "pfeiffer") == expected
