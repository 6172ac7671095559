"""Turns in any usual spelling as checked messages, in the form that chat templates read."""

import re
import reprlib
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.conversations.loss_marks import MARK_NAMES, is_marked_unlearned
from lightning_lm.data.conversations.tools import Entry, function_of, json_text, nested, read_calls
from lightning_lm.errors import UserError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KNOWN_KEYS = {"role", "content", "name", "id", "tool_name", "tool_call_id", "tool_calls", *REASONING_KEYS, *MARK_NAMES}
_INLINE_REASONING = re.compile(r"(\s*<think>)(.*?)(</think>)(.*)", re.DOTALL)
_CALL = "function_call"  # A turn whose text is its calls.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_learned(message: Message) -> bool:
    """Return whether a message is an answer to learn. A `weight` of 0 marks one that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message has under a key of its own."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def inline_reasoning(message: Message) -> tuple[str, ...] | None:
    """Return the opening tag, reasoning, closing tag and remainder of an answer that begins with `<think>`."""
    if message["role"] != "assistant" or reasoning_of(message):
        return None
    match = _INLINE_REASONING.fullmatch(message.get("content") or "")
    return match.groups() if match else None


def as_written(turns: Any) -> list[Message]:
    """Return the turns with known roles and stripped text, and with their other keys as they are."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f"{reprlib.repr(turns)} is no conversation: expected a list of objects with role and content")
    return [_as_written(turn) for turn in turns]


def normalized(written: list[Message], tools: list[Entry] | None) -> list[Message]:
    """Return the messages with calls in `tool_calls`, and a `weight` of 0 on each answer that is not to be learned."""
    messages: list[Message] = []
    for turn in written:
        message = _normalized(turn, tools)
        follows_answer = bool(messages) and messages[-1]["role"] == "assistant"
        follows_call = follows_answer and "tool_calls" in messages[-1] and "tool_calls" in message
        if (follows_call or (follows_answer and turn["role"] == _CALL)) and _can_join(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    messages = _with_results_in_order(messages)
    json_text([messages, tools])
    if not any(map(says_something, messages)):
        raise UnfitRowError("the conversation is empty")
    return messages


def split_last_answer(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Return what is to be answered, and the conversation's own answer if it ends with one."""
    asked, answer = (messages[:-1], messages[-1]) if messages[-1]["role"] == "assistant" else (messages, None)
    if not any(map(says_something, asked)):
        raise UnfitRowError("there is nothing to answer")
    return asked, answer


def says_something(message: Message) -> bool:
    return bool(message["content"] or message.get("tool_calls"))


def clean_text(value: Any) -> str:
    """Return a text, or a list of parts that are text, stripped."""
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if others := [part["type"] for part in value if part["type"] != "text"]:
            raise UnfitRowError("a turn has a part that is no text", detail=f"its type is {reprlib.repr(others[0])}")
        value = "".join(str(part.get("text") or "") for part in value)
    if type(value) is int:  # As a table would give it.
        value = str(value)
    if value is not None and not isinstance(value, str):
        raise UserError(f"{reprlib.repr(value)} is no text (in JSON, text is within quotes)")
    stripped = (value or "").strip()
    if _SURROGATE.search(stripped):
        raise UserError("the text has half of a surrogate pair")
    return stripped


def _as_written(turn: Mapping[str, Any]) -> Message:
    turn = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    name = turn.pop("role", turn.pop("from", None))
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise UserError(f"the role {name!r} is unknown: expected system, user, assistant, function_call or tool")
    texts = [turn.pop(key) for key in ("content", "value") if key in turn] or [turn.pop("text", "")]
    texts = [_as_text(text) if role in ("tool", _CALL) else text for text in texts]
    return {**turn, "role": role, "content": _only(texts, "texts")}


def _as_text(result: Any) -> Any:
    """A tool's result, or a call, may be any JSON value."""
    are_parts = isinstance(result, list) and result and all(_is_text_part(part) for part in result)
    return result if isinstance(result, str) or are_parts else json_text(result)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _only(values: list[Any], kind: str) -> str:
    """Return the text that a turn has under any of several keys."""
    texts = set(map(clean_text, values)) - {""}
    if len(texts) > 1:
        raise UnfitRowError(f"a turn has two different {kind}", "Keep one of them in each turn.")
    return texts.pop() if texts else ""


def _normalized(turn: Message, tools: list[Entry] | None) -> Message:
    message = dict(turn)
    calls = read_calls(message.pop("tool_calls", None), tools)
    calls += map(nested, read_calls(message.pop("function_call", None), tools))
    if turn["role"] == _CALL:
        message.update(role="assistant", content="")
        said = turn["content"]
        if parts := _INLINE_REASONING.fullmatch(said):
            message["content"], said = "".join(parts.groups()[:3]), parts[4]
        calls += map(nested, read_calls(said, tools))
    if calls or turn["role"] == _CALL:
        message["tool_calls"] = calls
    if turn["role"] == _CALL and not calls:
        raise UnfitRowError("a function_call turn is empty")
    keys = [key for key in REASONING_KEYS if key in message]
    reasoning = _only([message.pop(key) for key in keys], "reasonings")
    if reasoning:
        message |= dict.fromkeys(keys, reasoning)
    if message["role"] != "assistant":
        if calls or reasoning:
            raise UnfitRowError("a turn that is not the assistant's has tool calls or reasoning")
    elif is_marked_unlearned(message) and message.get("weight") != 0:
        message["weight"] = 0
    return message


def _can_join(answer: Message, call: Message) -> bool:
    """Calls that follow each other, or that follow the assistant's text, are one turn."""
    return is_learned(answer) == is_learned(call) and not call["content"] and not reasoning_of(call)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Put results in the order of their calls. Most templates write no id, and so pair the two by their order."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        calls = ordered[-1].get("tool_calls", []) if are_results and ordered else []
        ids, names = [call.get("id") for call in calls], [function_of(call)["name"] for call in calls]
        for key, called in (("tool_call_id", ids), ("name", names)):
            if calls and all(turn.get(key) is not None and called.count(turn[key]) == 1 for turn in turns):
                places = [called.index(turn[key]) for turn in turns]
                turns = [turns[at] for at in sorted(range(len(turns)), key=places.__getitem__)]
                break
        ordered += turns
    return ordered
