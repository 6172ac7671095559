"""A row in any of the common layouts as a checked conversation."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.conversations.loss_marks import MARK_NAMES, is_marked_unlearned
from lightning_lm.data.conversations.messages import (
    REASONING_KEYS,
    Message,
    as_written,
    clean_text,
    is_learned,
    normalized,
    reasoning_of,
    says_something,
)
from lightning_lm.data.conversations.tools import Entry, as_before_arrow, read_tools
from lightning_lm.data.formats.cells import unpacked_list
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError
from lightning_lm.metrics.words import is_unspaced

_LISTS = ("messages", "conversations")
_QUESTIONS = ("instruction", "prompt", "input", "context")
_ANSWERS = ("output", "response", "completion")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
LEADING_COLUMNS = (*_LISTS, "instruction", "prompt")
_TEXT_COLUMNS = (*_LISTS, *_QUESTIONS, *_ANSWERS, *_SYSTEMS, *REASONING_KEYS, "history")
TURN_COLUMNS = (*_TEXT_COLUMNS, *_TOOLS, "tool_calls")
_KNOWN_COLUMNS = {*TURN_COLUMNS, *MARK_NAMES, ""}
_ANSWER_HEADER = re.compile(r"(response|answer|output|assistant|/INST)\W*$", re.IGNORECASE)
_NOT_TO_LEARN = "are marked as not to be learned, and were left out"


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[Entry] | None
    number: int = 0  # The row's place in its source, from 0.
    is_as_written: bool = True  # Whether the row needed no joining, parsing or dropping of nulls.


class NumberedRow(NamedTuple):
    number: int
    place: str
    cells: Mapping[str, Any]


def read_conversations(
    source: Source, skipped: Counter[str], answered: bool = True, tally: Tally | None = None
) -> Iterator[Conversation]:
    """Yield each row that is whole. With `answered`, it ends with its last answer to learn.

    The other rows go into `tally`, which the caller judges. With no tally, too many of them are refused at the end.
    """
    counts = tally or Tally()
    yield from conversations_of(numbered_rows(source, skipped), source, answered, counts)
    if tally is None:
        counts.require_few_left_out()


def numbered_rows(source: Source, skipped: Counter[str]) -> Iterator[NumberedRow]:
    for number, (place, cells) in enumerate(read_rows(source, LEADING_COLUMNS, skipped)):
        yield NumberedRow(number, place, cells)


def conversations_of(
    rows: Iterable[NumberedRow], source: Source, answered: bool, counts: Tally
) -> Iterator[Conversation]:
    """Yield those of a source's `rows` that are whole, and count all of them."""
    tables = tuple(f"{file}, " for file in source.files if file.format in ("csv", "tsv"))
    parquet_files = tuple(f"{file}, " for file in source.files if file.format == "parquet")
    for number, place, cells in rows:
        counts.count_row(place)
        # A spreadsheet may have "Loss weight" for loss_weight.
        given = {re.sub("[ -]", "_", name): value for name, value in cells.items() if value not in (None, "")}
        counts.unread_columns |= given.keys() - _KNOWN_COLUMNS
        row = as_before_arrow(given) if source.hub or place.startswith(parquet_files) else given
        is_unchanged = _same_objects(row, given)
        if place.startswith(tables):
            row = row | {name: turns for name in ("prompt", *_ANSWERS) if (turns := _turns_in(row.get(name)))}
        try:
            if answered and is_marked_unlearned(row, is_row=True):
                counts.remarks[_NOT_TO_LEARN] += 1
                continue
            messages, tools, is_as_written = _conversation(row)
            if answered:
                messages = _through_last_answer(messages, counts)
        except UnfitRowError as error:
            counts.leave_out(place, error)
            continue
        except UserError as error:
            raise UserError(f"{place}: {error}. Fix this row, or remove it.") from error
        if messages:
            yield Conversation(place, messages, tools, number, is_as_written and is_unchanged)


def checked(turns: Any, tools: Any = None) -> tuple[list[Message], list[Entry] | None]:
    """Return a caller's turns and tools as those of a row would be read."""
    if isinstance(tools, list | tuple):
        from transformers.utils import get_json_schema

        tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    tools = read_tools(tools)
    return normalized(as_written(turns), tools), tools


def _conversation(row: Mapping[str, Any]) -> tuple[list[Message], list[Entry] | None, bool]:
    tools = [tool for name in _TOOLS for tool in read_tools(row.get(name)) or ()] or None
    written = as_written(_turns(row))
    messages = normalized(written, tools)
    _require_no_column_lost(row, messages)
    same_tools = not tools or tools == unpacked_list(row.get("tools"))
    return messages, tools, _has_plain_columns(row) and same_tools and messages == written


def _has_plain_columns(row: Mapping[str, Any]) -> bool:
    """Return whether the row has one layout's columns, and none that had to be joined to them."""
    used = row.keys() & set(TURN_COLUMNS) - {"system", "tools"}
    if used & set(_LISTS):
        return used <= {*_LISTS, *_QUESTIONS}  # The others can only repeat a turn.
    if "history" in used and not isinstance(row.get("instruction", row.get("prompt")), str):
        return False
    return used <= {*_QUESTIONS, *_ANSWERS, "history"} and not {"instruction", "prompt"} <= used


def _same_objects(row: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Return whether undoing Arrow's changes has left the tools, and the values in each turn, as they were."""

    def objects(cells: Mapping[str, Any]) -> str:
        lists = [cells[name] for name in _TEXT_COLUMNS if isinstance(cells.get(name), list)]
        turns = [turn for listed in lists for turn in listed if isinstance(turn, dict)]
        return repr([cells.get("tools"), [value for turn in turns for value in turn.values() if value is not None]])

    return row is given or objects(row) == objects(given)


def _through_last_answer(messages: list[Message], tally: Tally) -> list[Message]:
    answers = [at for at, message in enumerate(messages) if is_learned(message)]
    if not answers and any(message["role"] == "assistant" for message in messages):
        tally.remarks[_NOT_TO_LEARN] += 1
        return []
    if not answers or not all(says_something(messages[at]) for at in answers):
        raise UnfitRowError("there is no answer", detail="the assistant's turn is missing or empty")
    if not any(message["content"] for message in messages[: answers[0]]):
        raise UnfitRowError("the assistant speaks first", detail="the instruction is missing or empty")
    if answers[-1] + 1 < len(messages):
        tally.remarks["go on after their last answer to learn, and were cut there"] += 1
    return messages[: answers[-1] + 1]


def _turns(row: Mapping[str, Any]) -> Any:
    if not any(name in row for name in LEADING_COLUMNS):
        return []
    systems = dict.fromkeys(clean_text(row.get(name)) for name in _SYSTEMS)
    opening = [{"role": "system", "content": text} for text in ["\n\n".join(filter(None, systems))] if text]
    answer = next((row[name] for name in _ANSWERS if name in row), "")
    closing: Any = answer
    if not isinstance(answer, list):
        extras = {name: row[name] for name in (*REASONING_KEYS, "tool_calls") if name in row}
        closing = [{"role": "assistant", "content": answer, **extras}]
    if listed := next((name for name in _LISTS if name in row), None):
        turns = _parsed(row[listed])
        if not isinstance(turns, list):
            return turns
        is_open = bool(turns) and as_written(turns[-1:])[0]["role"] in ("user", "tool")
        return opening + turns + (closing if is_open and (answer or "tool_calls" in row) else [])
    asked = next((row[name] for name in ("instruction", "prompt") if isinstance(row.get(name), list)), None)
    if asked is None:
        asked = [{"role": "user", "content": _question(row, answer)}]
    return opening + _history(row) + asked + closing


def _question(row: Mapping[str, Any], answer: Any) -> str:
    parts = {name: clean_text(row.get(name)) for name in _QUESTIONS}
    if parts["instruction"] and _stands_in(parts["instruction"], parts["prompt"]):
        if _is_written_out(row, answer):
            del parts["prompt"]
        else:  # The prompt was made from the other columns.
            repeated = {name for name, text in parts.items() if name != "prompt" and _stands_in(text, parts["prompt"])}
            parts = {name: text for name, text in parts.items() if name not in repeated}
    return "\n\n".join(filter(None, parts.values()))


def _is_written_out(row: Mapping[str, Any], answer: Any) -> bool:
    """Return whether `prompt` is the whole row in one text, from the instruction to the answer."""
    if not all(isinstance(text, str) and text.strip() for text in (row.get("prompt"), row.get("instruction"), answer)):
        return False
    _, instruction, rest = row["prompt"].partition(row["instruction"].strip())
    before, found, after = rest.rstrip().rpartition(f"\n{answer.strip()}")
    return bool(instruction and found and not after and _ANSWER_HEADER.search(before[-40:]))


def _stands_in(text: str, whole: str) -> bool:
    """Return whether `whole` repeats the text, and not merely its letters within a longer word or number."""
    at = whole.find(text)
    while at >= 0:
        end = at + len(text)
        if not _are_joined(whole[at - 1 : at], text[:1]) and not _are_joined(text[-1:], whole[end : end + 1]):
            return True
        at = whole.find(text, at + 1)
    return False


def _are_joined(left: str, right: str) -> bool:
    return left.isalnum() and right.isalnum() and not is_unspaced(left + right)


def _history(row: Mapping[str, Any]) -> list[Message]:
    history = _parsed(row.get("history")) or []
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return history
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"the history is {reprlib.repr(history)}: expected a list of [question, answer] pairs")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


def _require_no_column_lost(row: Mapping[str, Any], messages: list[Message]) -> None:
    """A column that the row's layout has no place for may only repeat what the conversation says."""
    said = [text for message in messages for text in (message["content"], reasoning_of(message))]
    lead = next((name for name in _LISTS if name in row), None)
    answer = next((row[name] for name in _ANSWERS if name in row), None)
    for name in _TEXT_COLUMNS:
        if name not in row or name == lead or (name == "prompt" and _is_written_out(row, answer)):
            continue
        texts = _texts_of(row, name)
        if name in _ANSWERS:  # An answer that is only a part of a turn is another answer.
            is_said = set(texts) <= set(said)
        else:
            is_said = all(any(_stands_in(text, whole) for whole in said) for text in texts)
        if not is_said:
            raise UnfitRowError(
                f"the column {name!r} has text that is no part of the conversation",
                "Put it into the conversation, or rename the column.",
            )
    if read_tools(row.get("tool_calls")) and not messages[-1].get("tool_calls"):
        raise UnfitRowError("the column 'tool_calls' belongs to no turn", "Put the calls into their turn.")


def _texts_of(row: Mapping[str, Any], name: str) -> list[str]:
    """Return a column's text, or that of each of its turns."""
    value = row[name]
    try:
        if name == "history":
            value = _history(row)
        elif name in _LISTS:
            value = _parsed(value)
        if isinstance(value, list) and not any(isinstance(part, dict) and part.get("type") == "text" for part in value):
            return [turn["content"] for turn in as_written(value) if turn["role"] != "function_call"]
        return [clean_text(value)]
    except UserError:  # It is neither, such as a list of documents.
        return [str(value)]


def _turns_in(cell: Any) -> list[Any]:
    """Return the messages that a table's cell spells out. Any other list in it is the cell's text."""
    turns = unpacked_list(cell)
    if isinstance(turns, list) and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in turns):
        return turns
    return []


def _parsed(value: Any) -> Any:
    """A table holds a list as text."""
    value = unpacked_list(value)
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{reprlib.repr(value)} is not valid JSON ({error})") from error
