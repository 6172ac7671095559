"""What a row teaches, in every layout and file format."""

import json

import pytest

from lightning_lm import UserError
from tests.data.conversations.chats import (
    FORMATS,
    WEATHER,
    answer,
    call,
    chat_of,
    examples,
    learned,
    result,
    taught,
    template,
    user,
)

NO = [(name, value) for name in ("weight", "loss_weight", "loss_mask", "train", "loss") for value in (0, False, "0.0")]
NO += [("label", False), ("label", "FALSE"), ("train", "no"), ("mask", True), ("mask", 0), ("masked", True)]
GOOD = [{"prompt": f"Ask {n}", "completion": "Red"} for n in range(19)]


@pytest.fixture
def chat():
    return chat_of(template())


@pytest.mark.parametrize("extension", FORMATS)
def test_what_is_marked_is_not_learned(extension, chat):
    for name, value in NO:
        turns = [user("One"), answer("Red", **{name: value}), user("Two"), answer("Blue")]
        rows = [{"messages": turns}, {"messages": [user("Three"), answer("Green")], name: value}]
        assert list(map(learned, taught(chat, rows, extension))) == [["Blue<|end|>"]], (name, value)
        assert "1 of 2 rows of" in (note := examples(chat, rows, extension).notes[0]) and "not to be learned" in note


def test_a_spreadsheet_may_name_a_mark_in_words(chat):
    rows = [{"Prompt": "One", "Completion": text, "Loss Weight": weight} for text, weight in (("Red", 0), ("Blue", 1))]
    assert list(map(learned, taught(chat, rows, "csv"))) == [["Blue<|end|>"]]


def test_a_mark_that_says_yes_or_is_no_mark_changes_nothing(chat):
    rows = [{"messages": [user("One", weight=0), answer("Red", train=True, weight=1.0, mask=False)], "label": True}]
    rows += [{"prompt": "One", "completion": "Red", "label": "qa", "loss": 0.7, "mask": "User"}]
    assert taught(chat, rows) == ["<|user|>One<|end|><|assistant|>⟦Red<|end|>⟧"] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("One"), answer(" "), user("Two"), answer("Red")]}, "there is no answer"),
        ({"messages": [user(""), answer("Red")]}, "the assistant speaks first"),
        ({"messages": []}, "the conversation is empty"),
        ({"messages": [user("One"), answer("Red", loss_weight=0.5)]}, "the loss_weight is neither yes nor no"),
        ({"prompt": "One", "completion": "Red", "label": 0}, "the label 0 could be a class"),
        ({"messages": [user("One"), answer("", call(arguments='{"a": '))]}, "a tool call's arguments are no JSON"),
        ({"messages": [user([{"type": "image"}]), answer("Red")]}, "a turn has a part that is no text"),
        ({"messages": [user("One"), answer("Red")], "instruction": "Other"}, "the column 'instruction' has text"),
        ({"messages": [user("One"), answer("Red")], "context": ["A", "B"]}, "the column 'context' has text"),
        ({"messages": [user("A or B?"), answer("A")], "output": "B"}, "the column 'output' has text"),
        ({"prompt": "One", "completion": "Red", "label": -1}, "the label -1 could be a class"),
        ({"messages": [user("One"), answer("On it", toolCalls=[call()])]}, "a turn has the key 'toolcalls'"),
        ({"messages": [user("One"), answer("Red", thought="Hm")]}, "a turn has the key 'thought'"),
        ({"messages": [user("One"), answer("", {"name": "f", "kwargs": {"a": 1}})]}, "a tool call has 'kwargs'"),
        ({"prompt": "One", "output": "Red", "response": "Blue"}, "the column 'response' has text"),
    ],
)
def test_a_damaged_row_is_left_out_and_many_are_refused(row, cause, chat):
    kept = examples(chat, [row, *GOOD])
    assert len(kept.store) == 19 and f"Left out 1 of 20 rows, the first at rows.jsonl, line 1: {cause}" in kept.notes[0]
    with pytest.raises(UserError, match=f"rows.jsonl, line 20: {cause}.* in 2 of 21 rows"):
        examples(chat, [*GOOD, row, row])


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "Do", "prompt": "this", "input": "now", "output": "Red"}, "Do\n\nthis\n\nnow"),
        ({"instruction": "Do", "prompt": "Task: Do this", "input": "this", "output": "Red"}, "Task: Do this"),
        ({"instruction": "Do", "prompt": "Task: Do\nAnswer:\nRed", "output": "Red"}, "Do"),
        ({"instruction": "Do", "prompt": "Dogs", "output": "Red"}, "Do\n\nDogs"),
        ({"instruction": "Do", "prompt": "Do 17", "input": "7", "output": "Red"}, "Do 17\n\n7"),
        ({"instruction": "Do", "prompt": "Do\nOptions:\nBlue\nRed", "output": "Red"}, "Do\nOptions:\nBlue\nRed"),
        ({"prompt": 4, "completion": "Red"}, "4"),
        ({"prompt": "Do", "messages": [user("Do"), answer("Red")]}, "Do"),
        ({"messages": [user("Do")], "completion": "Red"}, "Do"),
        ({"prompt": "Do", "output": "", "response": "Red"}, "Do"),
    ],
)
def test_no_column_is_lost(row, asked, chat):
    for extension in FORMATS:
        assert taught(chat, [row], extension) == [f"<|user|>{asked}<|end|><|assistant|>⟦Red<|end|>⟧"]


def test_what_is_not_read_or_is_cut_is_said(chat):
    rows = [{"messages": [user("One"), answer("Red", mood="calm"), user("Thanks")], "topic": "colours"}]
    cut, unread = examples(chat, rows).notes
    assert "go on after their last answer" in cut and unread.endswith("are not read: a turn's mood, topic.")


def test_a_row_gives_the_same_example_in_every_format(chat):
    clock = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "integer"}}}}
    calls = call(arguments={"town": "Oslo", "days": 2}), call("clock", {"zone": 1})
    rows = [
        {"messages": [user("One"), answer("", *calls), result("Cold"), answer("Red")], "tools": [WEATHER, clock]},
        {"messages": [user("Two"), answer("Hm", call(arguments={"days": 0.5}), weight=0), result(""), answer("Blue")]},
        {"system": "Be brief", "instruction": "Three", "output": "Green"},
    ]
    expected = taught(chat, rows)
    assert learned(expected[0]) == ['[weather {"town": "Oslo", "days": 2}][clock {"zone": 1}]<|end|>', "Red<|end|>"]
    assert expected[0].startswith(json.dumps(WEATHER) + json.dumps(clock))
    for extension in FORMATS:
        assert taught(chat, rows, extension) == expected
        assert examples(chat, rows, extension).conversation.tolist() == examples(chat, rows).conversation.tolist()


def test_a_null_is_kept_only_where_it_can_be_meant(chat):
    asked = [user("One"), answer("", call(arguments={"town": None, "zone": None}))]
    assert learned(taught(chat, [{"messages": asked, "tools": [WEATHER]}])[0]) == ['[weather {"town": null}]<|end|>']


def test_every_spelling_of_parallel_calls_gives_the_same_example(chat):
    calls = [call(), call("clock", {})]
    texts = [json.dumps(one["function"]) for one in calls]

    def sharegpt(*values):
        turns = [("human", "Ask"), *(("function_call", value) for value in values)]
        turns += [("observation", {"sky": "clear"}), ("gpt", "Red")]
        return {"conversations": [{"from": role, "value": value} for role, value in turns]}

    rows = [{"messages": [user("Ask"), answer("", *calls), result('{"sky": "clear"}'), answer("Red")]}]
    rows += [sharegpt(*texts), sharegpt(f"[{', '.join(texts)}]")]
    expected = '<|user|>Ask<|end|><|assistant|>⟦[weather {"town": "Oslo"}][clock {}]<|end|>⟧'
    expected += '<|tool|>{"sky": "clear"}<|end|><|assistant|>⟦Red<|end|>⟧'
    assert taught(chat, rows) == [expected] * 3
    older = [user("Ask"), answer(None, function_call=json.loads(texts[0])), {"role": "function", "content": "Cold"}]
    found = taught(chat, [{"messages": [*older, answer("Red")], "functions": [WEATHER]}])[0]
    assert learned(found) == ['[weather {"town": "Oslo"}]<|end|>', "Red<|end|>"] and "Tell the weather" in found


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_results_follow_the_order_of_their_calls(key, chat):
    calls = [answer("", {**call(name, {}), "id": name}) for name in ("weather", "clock")]
    results = [{**result(text), key: name} for name, text in (("clock", "Noon"), ("weather", "Cold"))]
    (found,) = taught(chat, [{"messages": [user("Ask"), *calls, *results, answer("Red")]}])
    assert "⟦[weather {}][clock {}]<|end|>⟧<|tool|>Cold<|end|><|tool|>Noon<|end|>" in found


def test_a_template_may_not_change_the_white_space_within_a_text():
    rows = [{"prompt": "Code", "completion": "def f():\n    return 1"}]
    with pytest.raises(UserError, match="alters what the assistant says"):
        examples(chat_of(template(text="{{ m.content.split() | join(' ') }}")), rows)
