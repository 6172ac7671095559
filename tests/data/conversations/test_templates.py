"""What small templates of each kind teach, and what they cannot carry."""

import datetime

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from lightning_lm import UserError
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.examples import Encoder
from lightning_lm.data.conversations.written_calls import CallReader
from lightning_lm.data.sources import resolve_source
from tests.data.conversations.chats import (
    CALLS,
    WEATHER,
    answer,
    byte_tokenizer,
    call,
    chat_of,
    examples,
    learned,
    result,
    save,
    shown,
    taught,
    template,
    user,
)

TWO_ANSWERS = [user("Ask one"), answer("Red"), user("Ask two"), answer("Blue")]
CUTS_REASONING = "{{ m.content.split('</think>')[-1] }}"
READS_REASONING = "{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}{{ m.content }}"


def one(source, messages, **columns):
    return taught(chat_of(source), [{"messages": messages, **columns}])[0]


def test_each_answer_is_learned_through_its_own_end():
    source = template(end="{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|end|>' }}")
    assert one(source, TWO_ANSWERS) == (
        "<|user|>Ask one<|end|><|assistant|>⟦Red<|end|>⟧<|user|>Ask two<|end|><|assistant|>⟦Blue<|done|>⟧"
    )
    chat = chat_of(source)
    assert chat.tokenizer.convert_ids_to_tokens(chat.stop_tokens) == ["<|done|>", "<|end|>", "<|endoftext|>"]


def test_a_token_that_closes_a_part_of_the_turn_is_not_its_end():
    source = template(end="{{ '<|said|>' if m.role == 'assistant' }}<|end|>")
    assert learned(one(source, TWO_ANSWERS)) == ["Red<|said|><|end|>", "Blue<|said|><|end|>"]


def test_a_header_is_not_learned_where_the_template_has_no_generation_prompt():
    assert learned(one(template(header=""), TWO_ANSWERS)) == ["Red<|end|>", "Blue<|end|>"]
    chat = chat_of(template(header=""))
    assert chat.tokenizer.decode(chat.prompt([user("Hi")])) == "<|user|>Hi<|end|><|assistant|>"


@pytest.mark.parametrize("arguments", [{"town": "Tromsø"}, '{"town":"Troms\\u00f8"}'])
@pytest.mark.parametrize(
    "written",
    [
        "{{ call.function.arguments | tojson }}",
        "{{ call.function.arguments }}",
        "{{ '' + call.function.arguments }}",
        "{{ call.arguments | tojson }}",
    ],
)
def test_arguments_are_learned_as_json_whatever_the_row_and_the_template_have(arguments, written):
    source = template(calls=CALLS.replace("{{ call.function.arguments | tojson }}", written))
    source = source if "function" in written else source.replace("call.function", "call")
    found = one(source, [user("Ask"), answer("", call(arguments=arguments))])
    assert learned(found) == ['[weather {"town": "Tromsø"}]<|end|>']


@pytest.mark.parametrize(
    "reasoned",
    [
        answer("<think>Two pairs</think>4"),
        answer("4", reasoning_content="Two pairs"),
        answer("4", thinking="Two pairs"),
        answer("4", reasoning="Two pairs"),
    ],
)
def test_reasoning_goes_where_the_template_has_it_and_is_counted_where_it_is_dropped(reasoned):
    chat, rows = chat_of(template(READS_REASONING)), [{"messages": [user("2+2?"), reasoned] * 2}]
    assert learned(taught(chat, rows)[0]) == ["4<|end|>", "(Two pairs)4<|end|>"]
    assert "1 of 1 rows of train='rows.jsonl' have reasoning in an earlier turn" in examples(chat, rows).notes[0]


@pytest.mark.parametrize("tags", [(), ("<think>", "</think>")])
def test_a_template_may_add_line_breaks_to_reasoning(tags):
    source = template("{{ m.content.replace('<think>', '<think>\\n').replace('</think>', '\\n</think>\\n\\n') }}")
    chat = ChatFormat(byte_tokenizer("<|end|>", *tags), source)
    found = taught(chat, [{"messages": [user("2+2?"), answer("<think>Two pairs</think>4")]}])[0]
    assert learned(found) == ["<think>\nTwo pairs\n</think>\n\n4<|end|>"]


def without(role):
    return template("{{ m.content if m.role != '" + role + "' }}")


CALLING = [user("Ask"), answer("Wait", call(), call("time", {"zone": 1})), result("Cold"), answer("Red")]
LOSSES = {
    "no call": (template(calls=""), CALLING, "a tool call"),
    "first call": (
        template(calls=CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
        CALLING,
        "a tool call",
    ),
    "no arguments": (
        template(calls=CALLS.replace("{{ call.function.arguments | tojson }}", "")),
        [user("Ask"), answer("", call("time", {"zone": 1}))],
        "a tool call",
    ),
    "no result": (without("tool"), CALLING, "a tool's result"),
    "no system": (without("system"), [{"role": "system", "content": "Red"}, *TWO_ANSWERS], "the system prompt"),
    "no tools": (template(tools=""), TWO_ANSWERS, "the list of tools"),
    "no parameters": (template(tools="{{ tools[0].name ~ tools[0].description if tools }}"), TWO_ANSWERS, "the list"),
    "last turns": (template().replace("in messages", "in messages[-2:]"), TWO_ANSWERS, "what the user says"),
    "shortened": (template("{{ m.content[:30] }}"), [user("Ask"), answer("Red" * 20)], "what the assistant says"),
    "cut reasoning": (template(CUTS_REASONING), [user("Ask"), answer("<think>4</think>4")], "the reasoning"),
    "unread reasoning": (template(), [user("Ask"), answer("4", reasoning_content="4")], "the reasoning"),
}


@pytest.mark.parametrize(("source", "messages", "lost"), LOSSES.values(), ids=LOSSES)
def test_what_a_template_loses_is_left_out_and_beyond_a_twentieth_refused(source, messages, lost):
    chat, bad = chat_of(source), {"messages": messages, "tools": [WEATHER]}
    good = [{"prompt": f"Ask {n}", "completion": "Red"} for n in range(19)]
    kept = examples(chat, [*good, bad])
    assert len(kept.store) == 19
    assert kept.notes[0].startswith("Left out 1 of 20 rows, the first at rows.jsonl, line 20: the chat template")
    with pytest.raises(UserError, match=f"line 19: the chat template leaves out or alters {lost}.*Set chat_template"):
        examples(chat, [*good[1:], bad])


def test_an_answer_that_no_token_ends_is_not_learned_into_the_next_header():
    source = template(end="{{ '<|end|>' if loop.last and m.role == 'assistant' }}", header="<|assistant|>")
    with pytest.raises(UserError, match="ends an answer with no special token"):
        one(source, TWO_ANSWERS)


def test_a_prompt_loses_nothing_either():
    with pytest.raises(UserError, match="leaves out or alters the list of tools"):
        chat_of(template(tools="")).prompt([user("Ask")], tools=[WEATHER])


def test_a_tokenizer_without_offsets():
    chat, rows = ChatFormat(ByT5Tokenizer()), [{"messages": [user("Å?"), answer("Ø</s>"), user("b"), answer("ü")]}]
    tokens, mask = chat.encode(rows[0]["messages"])
    assert np.array(tokens)[mask].tolist() == [*(byte + 3 for byte in "Ø</s>".encode()), 1, 198, 191, 1]
    store = Encoder(chat, 99, True).examples(resolve_source(save(rows), "train")).store
    assert shown(chat.tokenizer, store[0]) == "<|user|>\nÅ?\n<|assistant|>\n</s>⟦Ø</s></s>⟧"


def test_the_date_is_the_given_one():
    source = "{{ strftime_now('%A %-d %b %Y, %H:%M') }}\n" + template()
    chat = ChatFormat(byte_tokenizer("<|end|>"), source, datetime.date(2020, 2, 3))
    assert taught(chat, [{"messages": TWO_ANSWERS}])[0].startswith("Monday 3 Feb 2020, 00:00\n<|user|>")


def test_calls_are_read_back_from_an_answer():
    read = CallReader(chat_of(template()).writer.template)
    assert read('Hm [a.b {"x": {"y": 1}}] [broken {"x": ] [c {}]') == [
        {"name": "a.b", "arguments": {"x": {"y": 1}}},
        {"name": "c", "arguments": {}},
    ]
    assert read("No call") == [] and CallReader(chat_of(template(calls="")).writer.template)("[c {}]") is None
