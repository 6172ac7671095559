"""A row of CounterFact (flat or original), zsRE (MEND's or KILT's), KnowEdit or QAEdit as one kind of record."""

import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from lightning_lm.console import say
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.formats.cells import unpacked_list, unpacked_object
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError, suggest

_LEADING_COLUMNS = ("prompt", "requested_rewrite", "src", "input")
# One text each, whatever it looks like. Other columns may hold lists.
_TEXT_COLUMNS = ("prompt", "src", "input", "subject", "target_new", "target", "alt")
_REPHRASINGS = tuple(
    f"{word}{kind}{plural}" for word in ("rephrase", "paraphrase") for kind in ("_prompt", "") for plural in ("", "s")
)
# Each column of locality prompts, with the names that their answers may have: first its own, then the others'.
_LOCALITY = {
    "locality_prompt": ("locality_ground_truth", "locality_ans", "locality_ground_truths", "loc_ans"),
    "locality_prompts": ("locality_ground_truths", "locality_ground_truth", "locality_ans", "loc_ans"),
    "loc": ("loc_ans", "locality_ground_truth", "locality_ans", "locality_ground_truths"),
}
_HELD_OUT_LOCALITY = {"held_out_locality_prompt": ("held_out_locality_ground_truth",)}
_NESTED_LOCALITY = {**_LOCALITY, "prompt": ("ground_truth", "target", "answer", "answers")}
_JUDGING_COLUMNS = {*_REPHRASINGS, "filtered_rephrases", "rephrases", "neighborhood_prompts", "locality"}
_JUDGING_COLUMNS |= {name for one, answers in (_LOCALITY | _HELD_OUT_LOCALITY).items() for name in (one, *answers)}
_LOOKS_JUDGING = re.compile(r"rephras|paraphras|locality|neighbou?r|^loc_")


@dataclass(frozen=True)
class Record:
    place: str
    prompt: str
    target: str
    truth: str = ""  # What the prompt's answer was, if the data says.
    subject: str = ""
    rephrasings: tuple[str, ...] = ()
    neighbours: tuple[tuple[str, str], ...] = ()  # Prompts that must not change, each with its answer or "".
    held_out_neighbours: tuple[tuple[str, str], ...] = ()  # Further ones, which training never draws.

    @property
    def topic(self) -> str:
        """Return the record's topic. Records with one topic are not unrelated, and stay on one side of a split."""
        return unicodedata.normalize("NFC", self.subject or self.prompt).casefold()


def read_records(source: Source, skipped: Counter[str], needs_target: bool = True) -> DiskList[Record]:
    records, empty = DiskList(restore=restored), []
    has_portability = False
    for place, cells in read_rows(source, _LEADING_COLUMNS, skipped):
        row = _fields(cells, place)
        _require_known_columns(row, place)
        has_portability |= bool(row.get("portability"))
        if row.get("alt") == "" or row.get("alternatives") == []:  # Both zsRE files are published with such rows.
            empty.append(place)
        else:
            records.extend([vars(_record(place, row, needs_target))])
    if empty:
        say(f"Left out {len(empty):,} records with an empty alt or alternatives, first {empty[0]}.")
    if has_portability:
        say(f"The portability prompts of {source} are not measured.")
    if not records:
        raise UserError(f"{source} has no records: expected rows with a prompt and a target.")
    return records


def given_records(edits: Iterable[Any]) -> list[Record]:
    """Return the records of rows in memory. A tuple is (prompt, target) or (prompt, target, subject)."""
    records = []
    for number, given in enumerate(edits, start=1):
        place = f"Edit {number}"
        if isinstance(given, tuple | list) and len(given) in (2, 3):
            given = dict(zip(("prompt", "target", "subject"), given, strict=False))
        if not isinstance(given, Mapping):
            raise UserError(f"{place} is {reprlib.repr(given)}: expected a dict, or (prompt, target, subject).")
        _require_known_columns(row := _fields(given, place), place)
        records.append(_record(place, row))
    if not records:
        raise UserError("edits is empty: expected rows with a prompt and a target.")
    return records


def stored(records: Iterable[Record]) -> DiskList[Record]:
    return DiskList(map(vars, records), restored)


def restored(fields: dict[str, Any]) -> Record:
    """Return the record of its fields, as JSON holds them."""
    fields["rephrasings"] = tuple(fields["rephrasings"])
    for name in ("neighbours", "held_out_neighbours"):
        fields[name] = tuple(map(tuple, fields[name]))
    return Record(**fields)


def _fields(cells: Mapping[Any, Any], place: str) -> dict[str, Any]:
    """Return a row's cells by their normalized names.

    Most columns are optional, so a header typed as "Ground truth" must not pass for an unknown one.
    """
    named = {re.sub(r"[\s-]+", "_", str(name).strip().casefold()): value for name, value in cells.items()}
    if len(named) < len(cells):
        raise UserError(f"{place} has two columns of one name, in {list(cells)}. Rename one.")
    return {name: value if name in _TEXT_COLUMNS else unpacked_list(value) for name, value in named.items()}


def _require_known_columns(row: Mapping[str, Any], place: str) -> None:
    for name, value in row.items():
        if value and name not in _JUDGING_COLUMNS and _LOOKS_JUDGING.search(name):
            raise UserError(
                f"{place} has the column {name!r}, which would not be read.{suggest(name, sorted(_JUDGING_COLUMNS))} "
                "Rename it, or remove it."
            )


def _record(place: str, row: Mapping[str, Any], needs_target: bool = True) -> Record:
    def texts(*names: str, within: Mapping[str, Any] = row) -> list[str]:
        return next((found for name in names if any(found := list(_texts(within.get(name), name, place)))), [])

    def first(*names: str, within: Mapping[str, Any] = row) -> str:
        return next(filter(None, texts(*names, within=within)), "")

    own = unpacked_object(row.get("requested_rewrite", row))
    if not isinstance(own, Mapping):
        raise UserError(
            f"{place} has {reprlib.repr(own)} as requested_rewrite: expected one object. Fix this row, or remove it."
        )
    own = own if own is row else _fields(own, place)
    prompt, subject = first("prompt", "src", "input", within=own), first("subject", within=own)
    target = first("target_new", "target", "alt", "alternatives", within=own)
    truth = first("ground_truth", "target_true", "answers", "output", "attribute", within=own)
    for what, value, names in (
        ("prompt", prompt, "prompt, src or input"),
        ("target", target or not needs_target, "target_new, target, alt or alternatives"),
    ):
        if not value:
            raise UserError(f"{place} has no {what}: expected text in {names}. Fix this row, or remove it.")
    neighbours = [*_paired(row, _LOCALITY, place), *_nested_locality(row.get("locality"), place)]
    # The original CounterFact's neighbours are subjects with the same true answer.
    neighbours += [(text, truth) for text in texts("neighborhood_prompts") if text]
    rephrasings = [text for name in _REPHRASINGS for text in texts(name) if text]
    # KILT lists a prompt among its own rephrasings.
    rephrasings = rephrasings or [text for text in texts("filtered_rephrases") if text not in ("", prompt)]
    prompt = prompt.replace("{}", subject) if subject else prompt
    held_out = tuple(_paired(row, _HELD_OUT_LOCALITY, place))
    return Record(place, prompt, target, truth, subject, tuple(rephrasings), tuple(neighbours), held_out)


def _paired(row: Mapping[str, Any], columns: Mapping[str, tuple[str, ...]], place: str) -> Iterator[tuple[str, str]]:
    """Yield each prompt with its answer, or with "". Of several right answers, the first is taken."""
    is_only_column = sum(bool(row.get(name)) for name in columns) == 1
    for name, possible in columns.items():
        answer_names = possible if is_only_column else possible[:1]
        prompts = list(_texts(row.get(name), name, place))
        answer_name = next((one for one in answer_names if row.get(one)), answer_names[0])
        given = row.get(answer_name)
        by_prompt = given if isinstance(given, list) else [given]
        answers = [next(_texts(own, answer_name, place), "") for own in by_prompt]
        if len(prompts) > 1 and any(answers) and len(answers) != len(prompts):
            raise UserError(
                f"{place} has {len(prompts)} prompts in {name} and {len(answers)} answers in {answer_name}: expected "
                "one for each. Write null for an answer that is not known."
            )
        yield from (pair for pair in zip_longest(prompts, answers, fillvalue="") if pair[0])


def _nested_locality(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Yield locality prompts with their answers. KnowEdit keeps a list for each kind, and QAEdit one list."""
    value = unpacked_object(value)
    if isinstance(value, Mapping) and (row := _fields(value, place)).keys() & _NESTED_LOCALITY.keys():
        yield from _paired(row, _NESTED_LOCALITY, place)
    elif isinstance(value, Mapping):
        for own in value.values():
            if own and not isinstance(own, list | Mapping):
                raise UserError(f"{place} has {reprlib.repr(value)} as locality: expected objects with a prompt.")
            yield from _nested_locality(own, place)
    elif isinstance(value, list):
        for own in value:
            yield from _nested_locality(own, place)
    else:
        yield from ((text, "") for text in _texts(value, "locality", place) if text)


def _texts(value: Any, name: str, place: str) -> Iterator[str]:
    if isinstance(value, list):
        yield from (text for one in value for text in _texts(one, name, place))
    elif isinstance(value, Mapping):  # CounterFact's {"str": …}, or KILT's {"answer": …}.
        yield from _texts(value.get("str", value.get("answer")), name, place)
    elif name.startswith("target_") and isinstance(found := unpacked_object(value), dict) and "str" in found:
        yield from _texts(found, name, place)
    elif isinstance(value, str) and name not in _TEXT_COLUMNS and value.startswith(("[{'", '[{"')):
        raise UserError(f"{place} has {reprlib.repr(value)} as {name}, which is not valid JSON. Save it as JSON Lines.")
    elif isinstance(value, str) and not any("\ud800" <= character <= "\udfff" for character in value):
        yield value.strip()
    elif value is None:  # It keeps its place, so that prompts and answers stay paired.
        yield ""
    else:
        raise UserError(f"{place} has {reprlib.repr(value)} as {name}: expected text (in JSON, within quotes).")
