"""Edits that cannot both hold, or that compete for one key."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from lightning_lm.errors import UserError
from lightning_lm.workflows.editing.locating.facts import subject_span
from lightning_lm.workflows.editing.records import Record


def plain(text: str) -> str:
    """Return a text without the differences of case and spacing that leave it the same question or answer."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def require_no_contradiction(records: Sequence[Record]) -> None:
    first_of: dict[str, Record] = {}
    pairs = [(first_of.setdefault(plain(record.prompt), record), record) for record in records]
    if opposed := [(first, other) for first, other in pairs if plain(first.target) != plain(other.target)]:
        first, other = opposed[0]
        more = f" There are {len(opposed):,} such rows in all." if len(opposed) > 1 else ""
        raise UserError(
            f"{first.place} and {other.place} contradict each other: {first.prompt!r} cannot go on with both "
            f"{first.target!r} and {other.target!r}. Remove one.{more}"
        )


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
