"""A function of each of a source's conversations, worked out a chunk of rows at a time, in several processes."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from lightning_lm.data.conversations.layouts import Conversation, NumberedRow, conversations_of, numbered_rows
from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.processes import map_in_processes
from lightning_lm.data.sources import Source

Result = TypeVar("Result")

ROWS_PER_CHUNK = 256
_CHARACTERS_PER_CHUNK = 1_000_000


def map_conversations(
    function: Callable[[Conversation, Tally], Result],
    source: Source,
    skipped: Counter[str],
    tally: Tally,
    answered: bool = True,
) -> Iterator[Result]:
    """Yield a result for each conversation in order. One for which `function` raises `UnfitRowError` is left out.

    `function` may run in another process, so it changes nothing but the tally that it is given.
    """
    chunks = _chunks(numbered_rows(source, skipped))
    for results, counts in map_in_processes(partial(_map_chunk, function, source, answered), chunks):
        tally.add(counts)
        yield from results


def _map_chunk(
    function: Callable[[Conversation, Tally], Result], source: Source, answered: bool, rows: list[NumberedRow]
) -> tuple[list[Result], Tally]:
    results, tally = [], Tally()
    for conversation in conversations_of(rows, source, answered, tally):
        try:
            results.append(function(conversation, tally))
        except UnfitRowError as error:
            tally.leave_out(conversation.place, error)
    return results, tally


def _chunks(rows: Iterator[NumberedRow]) -> Iterator[list[NumberedRow]]:
    chunk: list[NumberedRow] = []
    characters = 0
    try:
        for row in rows:
            chunk.append(row)
            characters += len(repr(row))
            if len(chunk) == ROWS_PER_CHUNK or characters >= _CHARACTERS_PER_CHUNK:
                yield chunk
                chunk, characters = [], 0
    except Exception:
        yield chunk  # An error in one of these rows comes first.
        raise
    yield chunk
