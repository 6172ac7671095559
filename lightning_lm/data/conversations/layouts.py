"""A row in any of the common layouts as a checked list of messages."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_lm.data.cells import unpacked_list
from lightning_lm.data.conversations.chat_format import Message, is_learned
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError

_LEADING_COLUMNS = ("messages", "conversations", "instruction", "prompt")
_ANSWERS = ("output", "response", "completion")
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's.


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: Any


def read_conversations(source: Source, skipped: Counter[str], answered: bool = True) -> Iterator[Conversation]:
    is_table = any(file.format in ("csv", "tsv") for file in source.files)
    for place, row in read_rows(source, _LEADING_COLUMNS, skipped):
        if is_table and (turns := _turns_in(row.get("prompt"))):
            row.update(prompt=turns, **{name: _turns_in(row[name]) or row[name] for name in _ANSWERS if name in row})
        try:
            yield Conversation(place, checked(_messages(row), answered), _parsed(row.get("tools")) or None)
        except UserError as error:
            raise UserError(f"{place}: {error}. Mend the row, or delete it.") from error


def checked(turns: Any, answered: bool) -> list[Message]:
    """Messages with known roles and text. With `answered`, they end with the last thing that the assistant says."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f"{reprlib.repr(turns)} is no conversation: expected a list of objects with role and content")
    messages = [_message(turn) for turn in turns]
    if not any(message["content"] or message.get("tool_calls") for message in messages):
        raise UserError("the conversation is empty")
    answers = [at for at, message in enumerate(messages) if is_learned(message)]
    if answered and not (answers and all(messages[at]["content"] or messages[at].get("tool_calls") for at in answers)):
        raise UserError("there is no answer: expected text in the assistant's turn")
    if answers and not any(message["content"] for message in messages[: answers[0]]):
        raise UserError("the assistant speaks first: expected an instruction before the answer")
    return messages[: answers[-1] + 1] if answered else messages


def _messages(row: Mapping[str, Any]) -> Any:
    lead = next((name for name in _LEADING_COLUMNS if row.get(name) not in (None, "")), None)
    system = [{"role": "system", "content": row["system"]}] if _text(row.get("system")) else []
    if lead is None:
        return []
    if lead in ("messages", "conversations"):
        turns = _parsed(row[lead])
        return system + turns if isinstance(turns, list) else turns
    answer = next((row[name] for name in _ANSWERS if row.get(name) is not None), "")
    if isinstance(row[lead], list):  # A prompt and a completion that are both lists of messages.
        return system + row[lead] + (answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}])
    asked = [_text(row.get(name)) for name in (lead, "input", "context")]
    user = "\n\n".join(filter(None, asked))
    history = _parsed(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"the history is {reprlib.repr(history)}: expected a list of [question, answer] pairs")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in [*history, [user, answer]])
    return system + [{"role": role, "content": text} for pair in pairs for role, text in pair]


def _message(turn: Mapping[str, Any]) -> Message:
    turn = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    role = turn.pop("role", turn.pop("from", None))
    if str(role).strip().lower() not in _ROLES:
        raise UserError(f"the role {role!r} is unknown: expected system, user, assistant or tool")
    if turn.get("weight", 1) not in (0, 1):
        raise UserError(f"the weight is {reprlib.repr(turn['weight'])}: expected the number 0 or 1")
    content = _text(turn.pop("content", turn.pop("value", None)))
    return {**turn, "role": _ROLES[role.strip().lower()], "content": content}


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        value = "".join(str(part.get("text", "")) for part in value)
    if value is not None and not isinstance(value, str):
        raise UserError(f"{reprlib.repr(value)} is no text (in JSON, text is within quotes)")
    text = (value or "").strip()
    if any("\ud800" <= character <= "\udfff" for character in set(text)):
        raise UserError("the text has half of a surrogate pair")
    return text


def _turns_in(cell: Any) -> list[Any]:
    """The messages that a table's cell spells out. Any other list in it is the cell's text."""
    turns = unpacked_list(cell)
    return turns if isinstance(turns, list) and all(isinstance(one, dict) and "role" in one for one in turns) else []


def _parsed(value: Any) -> Any:
    """A table holds a list as text."""
    value = unpacked_list(value)
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{reprlib.repr(value)} is not valid JSON ({error})") from error
