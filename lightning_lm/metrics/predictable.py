"""Continuations that any model would write, whatever it was trained on: runs, loops, counting and copies."""

import re
from typing import Literal

Reason = Literal["repetition", "counting", "copy"]

# So many characters in a row, once seen, make a repeat of them predictable.
_SHORTEST_REPEAT = 8
# A predictable continuation has at most this share of other characters, and at most one other digit.
_MOST_NEW = 0.1
# Counters may take turns, as a line's number and its date do.
_MOST_COUNTERS = 4
_COUNTED = re.compile(r"[0-9]{1,18}|(?<![^\W\d])[A-Za-z](?![^\W\d])")


def why_predictable(prefix: str, suffix: str) -> Reason | None:
    """Return why `suffix` follows from `prefix` and its own beginning alone, or None if it does not."""
    if not suffix.strip() or _is_repeated("", suffix):
        return "repetition"
    if _is_repeated(prefix, suffix):
        return "copy"
    if _is_repeated(*_without_counters(prefix, suffix)):
        return "counting"
    return None


def _is_repeated(prefix: str, suffix: str) -> bool:
    # White space is dropped, since indentation would make any code look repeated.
    prefix, suffix = "".join(prefix.split()), "".join(suffix.split())
    text, width = prefix + suffix, min(_SHORTEST_REPEAT, len(suffix))
    is_new = [True] * len(text)
    seen = set()
    for at in range(len(text) - width + 1):
        piece = text[at : at + width]
        if piece in seen:
            is_new[at : at + width] = [False] * width
        seen.add(piece)
    new = [character for character, flag in zip(suffix, is_new[len(prefix) :], strict=True) if flag]
    return len(new) <= _MOST_NEW * len(suffix) and sum(map(str.isdigit, new)) <= 1


def _without_counters(prefix: str, suffix: str) -> tuple[str, str]:
    """Return both texts with # for each number or lone letter that is one of three in even steps."""
    text = prefix + suffix
    found = list(_COUNTED.finditer(text))
    values = [int(one[0]) if one[0].isdigit() else ord(one[0]) for one in found]
    counters = set()
    for lag in range(1, _MOST_COUNTERS + 1):
        for at in range(2 * lag, len(found)):
            if values[at] - values[at - lag] == values[at - lag] - values[at - 2 * lag] != 0:
                counters |= {at, at - lag, at - 2 * lag}
        # The suffix may end in the middle of a number.
        is_last_open = len(found) - 1 - lag in counters and len(found) > 2 * lag and found[-1].end() == len(text)
        if is_last_open and str(2 * values[-1 - lag] - values[-1 - 2 * lag]).startswith(found[-1][0]):
            counters.add(len(found) - 1)
    characters = list(text)
    for at in counters:
        characters[slice(*found[at].span())] = ["#"] + [""] * (len(found[at][0]) - 1)
    return "".join(characters[: len(prefix)]), "".join(characters[len(prefix) :])
