"""The documents of an audit, each with its id and its other columns, checked and kept on disk."""

import json
import math
import os
import reprlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from lightning_lm.data.builtin.catalog import BUILTINS
from lightning_lm.data.conversations.layouts import LEADING_COLUMNS, TURN_COLUMNS, NumberedRow, conversations_of
from lightning_lm.data.conversations.left_out import Tally
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.formats.files import DEFAULT_COLUMNS, Cell, MissingColumnError, Row, find_column, read_column
from lightning_lm.data.formats.lines import require_text
from lightning_lm.data.reader import DocumentUnit, as_document, builtin_cells, read_spelled_rows, source_notes
from lightning_lm.data.sources import Source, resolve_source
from lightning_lm.errors import UserError

Kind = Literal["text", "secret", "conversation"]
Data = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
KIND_NAMES = {"text": "texts", "secret": "prefixes and secrets", "conversation": "conversations"}

_SECRETS = ("secret", "suffix")
_PREFIXES = ("prefix", "prompt")


class Document(NamedTuple):
    """`content` is a text or token ids, a prefix and a secret, or turns and tools. It is None for a row with none."""

    id: Any
    place: str
    content: Any
    columns: dict[str, Any]
    note: str | None = None


class _Row(NamedTuple):
    number: int
    place: str
    spelled: Row
    cells: Row  # By names in lower case.


@dataclass(frozen=True)
class DocumentSet:
    """`hashes` are of each document's content, whatever its white space. They are 0 where there is none."""

    name: str
    kind: Kind
    documents: DiskList[Document]
    hashes: np.ndarray
    notes: list[str]

    def content_hash(self) -> str:
        """Return a hash of all that is audited. The files may move, and their other columns change."""
        hashed = xxhash.xxh3_64()
        for document in self.documents:
            hashed.update(json.dumps(document.content).encode())
        return hashed.hexdigest()


def read_set(
    data: Data, argument: str, column: str | None = None, unit: DocumentUnit = "lines", is_alone: bool = True
) -> DocumentSet:
    """Read a source, or a list of texts or rows, that was given as `argument`.

    Unless it `is_alone`, a `column` or `unit` that does not suit its format is taken to be for the other set.
    """
    skipped: Counter[str] = Counter()
    if isinstance(data, str | os.PathLike):
        source = resolve_source(data, argument)
        if source.builtin in BUILTINS or any(file.format == "txt" for file in source.files):
            column = column if is_alone else None
            rows = _cell_rows(source, column, unit, skipped)
        elif unit == "lines" or not is_alone:
            rows = _table_rows(source, column, skipped)
        else:
            raise UserError(f"documents={unit!r} is for plain text, and {source} has a document in each row.")
    else:
        source = Source(argument, "a list", "")
        rows = _listed_rows(data, argument)
    if (first := next(rows, None)) is None:
        raise UserError(f"{source} is empty: expected a document. Fill it, or name another.")
    kind, names = _layout(first, column)
    documents: DiskList[Document] = DiskList(restore=Document._make)
    hashes, ids = array("Q"), array("Q")
    for row in chain([first], rows):
        if source.files and all(map(_is_blank, row.cells.values())):
            skipped["empty row"] += 1
            continue
        document = _document(row, kind, names, source, has_ids="id" in first.cells)
        documents.extend([document])
        hashes.append(0 if document.content is None else _hash(_without_spacing(document.content)))
        ids.append(_hash(str(document.id)))
    if not any(hashes):
        cause = next((f" The first is {one.place}: {one.note}." for one in documents if one.note), "")
        raise UserError(f"{source} has no row with a document in it.{cause} Fill it, or name another.")
    _require_distinct_ids(documents, np.array(ids))
    return DocumentSet(str(source), kind, documents, np.array(hashes), source_notes(source, skipped))


def _table_rows(source: Source, column: str | None, skipped: Counter[str]) -> Iterator[_Row]:
    leading = [column] if column else list(dict.fromkeys([*DEFAULT_COLUMNS, *_PREFIXES, *_SECRETS, *LEADING_COLUMNS]))
    rows = read_spelled_rows(source, leading, skipped)
    try:
        first = list(islice(rows, 1))
    except MissingColumnError:  # It may have a single column of another name. If not, reading that says so.
        if not source.files:
            raise
        return _cell_rows(source, column, "lines", skipped)
    return (_Row(number, *row) for number, row in enumerate(chain(first, rows)))


def _cell_rows(source: Source, column: str | None, unit: DocumentUnit, skipped: Counter[str]) -> Iterator[_Row]:
    """Yield the rows of a source that has nothing but its documents. A whole file's id is its path."""
    cells: Iterable[Cell] = (cell for file in source.files for cell in read_column(file, column, unit, skipped))
    number, name = 0, (column or "text").strip().casefold()
    for place, _, value, blank_lines in builtin_cells(source, column) if source.builtin else cells:
        number += blank_lines
        row = {name: value, "id": place} if unit == "file" and source.files else {name: value}
        yield _Row(number, place, row, row)
        number += 1


def _listed_rows(entries: Iterable[str | Mapping[str, Any]], argument: str) -> Iterator[_Row]:
    if isinstance(entries, Mapping) or hasattr(entries, "columns"):
        raise UserError(
            f"{argument} is a {type(entries).__name__}: expected a source, or a list of texts or of rows. "
            "A table gives its rows with to_dict('records')."
        )
    for number, entry in enumerate(entries):
        given = entry if isinstance(entry, Mapping) else {"text": entry}
        spelled = {str(name): _in_json(value, f"{argument}, entry {number}") for name, value in given.items()}
        cells = {name.strip().casefold(): value for name, value in spelled.items()}
        yield _Row(number, f"{argument}, entry {number}", spelled, cells)


def _layout(row: _Row, column: str | None) -> tuple[Kind, tuple[str, ...]]:
    """Return what the rows hold, and the names of the columns that hold it."""
    groups = _PREFIXES, _SECRETS, DEFAULT_COLUMNS, LEADING_COLUMNS
    has_prefix, has_secret, has_text, has_turns = (not row.cells.keys().isdisjoint(names) for names in groups)
    is_secret = (has_prefix and has_secret) or (not has_text and (has_secret or "prefix" in row.cells))
    if column is None and is_secret:
        return "secret", (find_column(row.cells, _PREFIXES, row.place), find_column(row.cells, _SECRETS, row.place))
    if column is None and has_turns and not has_text and row.cells.keys() != {"prompt"}:
        return "conversation", TURN_COLUMNS
    name = find_column(row.cells, column, row.place)
    return ("conversation", TURN_COLUMNS) if name in ("messages", "conversations") else ("text", (name,))


def _document(row: _Row, kind: Kind, names: tuple[str, ...], source: Source, has_ids: bool) -> Document:
    identity = _in_json(row.cells.get("id"), row.place) if has_ids else row.number
    if has_ids != ("id" in row.cells) or _is_blank(identity) or not isinstance(identity, str | int | float):
        raise UserError(
            f"{row.place} has the id {reprlib.repr(row.cells.get('id'))}: expected a text or a number in every row, "
            "or in none. Fix the ids, or remove that column."
        )
    note = None
    content: Any
    if kind == "conversation":
        content, note = _conversation(row, source)
    elif kind == "secret":
        content = _prefix_and_secret(row, names)
    else:
        content = as_document(row.cells[find_column(row.cells, names[0], row.place)], names[0], row.place)
    read = {*names, "id", ""}
    columns = {name.strip(): value for name, value in row.spelled.items() if name.strip().casefold() not in read}
    columns = _in_json(columns, row.place)
    return Document(identity.strip() if isinstance(identity, str) else identity, row.place, content, columns, note)


def _prefix_and_secret(row: _Row, names: tuple[str, ...]) -> list[Any] | None:
    parts = []
    for name in names:
        value = row.cells[find_column(row.cells, name, row.place)]
        if isinstance(value, int) and not isinstance(value, bool):  # A PIN, as JSON or Parquet holds it.
            value = str(value)
        parts.append(as_document(value, name, row.place))
    if parts[1] is None:
        return None
    prefix, secret = parts[0] or type(parts[1])(), parts[1]
    if type(prefix) is not type(secret):
        raise UserError(f"{row.place} has text and token ids: expected both {' and '.join(names)} as text.")
    return [prefix, secret]


def _conversation(row: _Row, source: Source) -> tuple[list[Any] | None, str | None]:
    tally = Tally()
    for conversation in conversations_of(
        [NumberedRow(row.number, row.place, _in_json(row.cells, row.place))], source, False, tally
    ):
        # An answer is the user's text also where it is marked as not to be learned.
        turns = [{key: value for key, value in turn.items() if key != "weight"} for turn in conversation.messages]
        if any(turn["role"] == "assistant" for turn in turns):
            return [turns, conversation.tools], None
    return None, tally.first_cause() or "it has no answer"


def _require_distinct_ids(documents: Sequence[Document], ids: np.ndarray) -> None:
    order = np.argsort(ids, kind="stable")
    repeats = np.flatnonzero(ids[order][1:] == ids[order][:-1])
    if len(repeats):
        at = repeats[np.argmin(order[repeats + 1])]
        first, second = documents[order[at]], documents[order[at + 1]]
        more = f", and {len(repeats) - 1:,} more rows repeat an id" if len(repeats) > 1 else ""
        raise UserError(
            f"{second.place} has the id {reprlib.repr(second.id)}, as {first.place} has{more}. "
            "Give each document its own, or rename the column to have them numbered."
        )


def _in_json(value: Any, place: str) -> Any:
    """Return a value as JSON can hold it: a number that is not finite as null, and a date or the like as text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {_in_json(str(key), place): _in_json(item, place) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_json(item, place) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, int | float):
        return value
    require_text(str(value), place)
    return str(value)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _without_spacing(content: Any) -> str:
    if isinstance(content, Mapping):
        content = [content[key] for key in sorted(content)]
    if isinstance(content, list):
        return "\0".join(map(_without_spacing, content))
    return "".join(str(content).split())


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
