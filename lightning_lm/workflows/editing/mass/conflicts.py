"""Edits that cannot both hold, or that compete for one key."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lightning_lm.errors import UserError
from lightning_lm.workflows.editing.locating.facts import subject_span
from lightning_lm.workflows.editing.records import Record

_MOST_NAMED = 10


def plain(text: str) -> str:
    """Return a text without the differences of case and spacing that leave it the same question or answer."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def require_no_contradiction(records: Sequence[Record]) -> None:
    first_of: dict[str, Record] = {}
    pairs = [(first_of.setdefault(plain(record.prompt), record), record) for record in records]
    if opposed := [(first, other) for first, other in pairs if plain(first.target) != plain(other.target)]:
        first, other = opposed[0]
        places = "; ".join(record.place for _, record in opposed[1:_MOST_NAMED])
        more = f" Of {len(opposed):,} such rows, the next are {places}." if places else ""
        raise UserError(
            f"{first.place} and {other.place} contradict each other: {first.prompt!r} cannot go on with both "
            f"{first.target!r} and {other.target!r}. Remove one.{more}"
        )


def overlap_notes(records: Sequence[Record]) -> Iterator[str]:
    """Yield what is odd about the edits, and yet no contradiction."""
    targets = {plain(record.prompt): plain(record.target) for record in records}
    if repeats := len(records) - len(targets):
        yield f"{repeats:,} of the edits repeat another, and count again in the scores."
    opposed = [
        record
        for record in records
        if any(targets.get(plain(text)) not in (None, plain(record.target)) for text in record.rephrasings)
    ]
    if opposed:
        yield f"{len(opposed):,} of the edits have a rephrasing that is edited otherwise, first {opposed[0].place}."


def not_replaced(earlier: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """Return the earlier edits whose prompts are not edited again."""
    prompts = {plain(record.prompt) for record in records}
    return [record for record in earlier if plain(record.prompt) not in prompts]


def sharing_keys(records: Sequence[Record]) -> int:
    """Count the edits that read as another does up to the subject's end, which gives them one key."""
    prompts = defaultdict(set)
    for record in records:
        prompts[record.prompt[: subject_span(record)[1]]].add(record.prompt)
    return sum(len(own) for own in prompts.values() if len(own) > 1)
