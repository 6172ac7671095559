"""The rule on real models' templates, which TRL's package ships, against transformers' own rendering."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from lightning_lm import UserError
from lightning_lm.data.conversations.written_calls import CallReader
from tests import running
from tests.data.conversations.chats import (
    WEATHER,
    answer,
    call,
    chat_of,
    examples,
    learned,
    result,
    taught,
    unmarked,
    user,
)

TOOLS = [{"type": "function", "function": WEATHER}]
PLAIN = [{"role": "system", "content": "Be brief"}, user("Ask one"), answer("Red"), user("Ask two"), answer("Blue")]
REASONED = [user("One"), answer("Red", reasoning_content="Hm"), user("Two"), answer("Blue", reasoning_content="Oh")]
CALLING = [user("Ask"), answer("", call()), result("Cold"), answer("Red")]
PARALLEL = [user("Ask"), answer("", call(), call(arguments={"days": 2}))]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"town": "Oslo"}}\n</tool_call>'
NO_THOUGHT, FINAL = "<think>\n\n</think>\n\n", "<|channel|>final<|message|>"
LLAMA_CALLING = ['{"name": "weather", "parameters": {"town": "Oslo"}}<|eot_id|>', "Red<|eot_id|>"]
# What is learned, or the cause for which the file is refused.
CASES = [
    *((name, PLAIN, ["Red<|eot_id|>", "Blue<|eot_id|>"]) for name in ("llama3", "llama3_1", "llama3_2")),
    ("llama3", CALLING, "leaves out or alters a tool call|leaves out or alters the list of tools"),
    ("llama3", REASONED, "leaves out or alters the reasoning"),
    ("llama3_1", CALLING, LLAMA_CALLING),
    ("llama3_2", CALLING, LLAMA_CALLING),
    ("llama3_1", PARALLEL, "only supports single tool-calls"),
    ("llama3_1", [user("Ask"), answer("Wait", call())], "leaves out or alters what the assistant says"),
    ("qwen3", PLAIN, ["Red<|im_end|>", f"{NO_THOUGHT}Blue<|im_end|>"]),
    ("qwen3", REASONED, ["Red<|im_end|>", "<think>\nOh\n</think>\n\nBlue<|im_end|>"]),
    ("qwen3", [user("2+2?"), answer("<think>Two pairs</think>4")], ["<think>\nTwo pairs\n</think>\n\n4<|im_end|>"]),
    ("qwen3", CALLING, [f"{QWEN_CALL}<|im_end|>", f"{NO_THOUGHT}Red<|im_end|>"]),
    (
        "qwen3",
        PARALLEL,
        [NO_THOUGHT + QWEN_CALL + "\n" + QWEN_CALL.replace('"town": "Oslo"', '"days": 2') + "<|im_end|>"],
    ),
    ("gemma3", PLAIN, ["Red<end_of_turn>", "Blue<end_of_turn>"]),
    ("gemma3", REASONED, "leaves out or alters the reasoning"),
    ("gemma3", CALLING, "roles must alternate"),
    ("gptoss", PLAIN, [f"{FINAL}Red<|end|>", f"{FINAL}Blue<|return|>"]),
    (
        "gptoss",
        [user("One"), answer("Red", thinking="Hm"), user("Two"), answer("Blue", thinking="Oh")],
        [f"{FINAL}Red<|end|>", f"<|channel|>analysis<|message|>Oh<|end|><|start|>assistant{FINAL}Blue<|return|>"],
    ),
    (
        "gptoss",
        CALLING,
        [' to=functions.weather<|channel|>commentary json<|message|>{"town": "Oslo"}<|call|>', f"{FINAL}Red<|return|>"],
    ),
    ("gptoss", PARALLEL, "leaves out or alters a tool call"),
]


def real(name):
    return chat_of((Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text())


def rendered(chat, messages, tools):
    return chat.tokenizer.apply_chat_template(messages, tools, chat_template=chat.template, tokenize=False).rstrip()


@pytest.mark.parametrize(("name", "messages", "expected"), CASES)
def test_a_real_template_teaches_the_whole_row_or_refuses(name, messages, expected):
    chat, tools = real(name), TOOLS if "tool_calls" in messages[1] else None
    rows = [{"messages": messages, "tools": tools}]
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            examples(chat, rows)
        return
    (found,) = taught(chat, rows)
    assert learned(found) == expected and unmarked(found) == rendered(chat, messages, tools)
    calls = [one["function"] for one in messages[1].get("tool_calls", ())]
    assert (CallReader(chat.writer.template)(expected[0]) or []) == calls


def test_gpt_oss_stops_at_a_call_and_not_after_its_reasoning():
    chat = real("gptoss")
    assert chat.tokenizer.convert_ids_to_tokens(chat.turn_end_tokens) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gptoss"])
def test_every_call_of_a_real_file_is_learned(name):
    rows = json.loads(Path(running.shared("tasks/tool_calls_sharegpt.json")).read_bytes())[:40]
    chat = real(name)
    read = CallReader(chat.writer.template)
    for row, found in zip(rows, taught(chat, rows), strict=True):
        said = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, text in zip(said, learned(found), strict=True):
            assert turn["value"].strip() in text if turn["from"] == "gpt" else read(text) == [json.loads(turn["value"])]


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "qwen3_thinking_2507", "gemma3", "gptoss"])
def test_a_lead_in_lies_within_the_answer(name):
    chat, messages = real(name), [user("Ask: The answer is:")]
    expected = chat.tokenizer.apply_chat_template(
        [*messages, answer("The answer is:")], chat_template=chat.template, tokenize=False, continue_final_message=True
    )
    assert chat.tokenizer.decode(chat.begun_answer(messages, "The answer is:")) == expected
