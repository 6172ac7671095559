"""Numbers and users' text as the page shows them."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable

Format = Callable[[float], str]

ABSENT = "–"
_WHITESPACE_SIGNS = {" ": "␣", "\n": "↵\n", "\t": "⇥"}


def number(value: float) -> str:
    """Whole numbers in full, and others to four significant digits."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if abs(value) < 1e15 and (value == int(value) or abs(value) >= 1000):
        return f"{round(value):,}"
    # Trailing zeros stay, so that 0.99996 does not pass for exactly 1.
    return f"{value:#.4g}".rstrip(".")


def count(value: float) -> str:
    """Steps, epochs and tokens, which are fractional only as means."""
    return f"{value:.1f}" if 0.1 <= value < 1000 and value != int(value) else number(value)


def percent(share: float, decimals: int = 0) -> str:
    """A share as a percentage that reads 0% or 100% only when it is exactly that."""
    if not math.isfinite(share):
        return number(share)
    if share in (0, 1):
        return f"{abs(share):.0%}"
    if abs(share) < 0.01 and decimals <= 1:
        return f"{100 * share:.2g}%"
    if share > 0.99:
        decimals = max(decimals, 1)
    while round(100 * share, decimals) in (0, 100) and decimals < 14:
        decimals += 1
    return f"{share:.{decimals}%}"


def fine_percent(share: float) -> str:
    return percent(share, decimals=1)


def abbreviated(value: float) -> str:
    """1.5M for 1,500,000."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def value_range(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return count(ordered[0]) if ordered[0] == ordered[-1] else f"{count(ordered[0])} to {count(ordered[-1])}"


def counted(amount: float, noun: str) -> str:
    return f"{count(amount)} {noun}{'' if amount == 1 else 's'}"


def natural_order(text: str) -> list[tuple[str, int]]:
    """A sort key that puts x2 before x10."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", text)]


def printable(text: str) -> str:
    """Escape the characters that HTML, XML or UTF-8 cannot hold."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda match: _escaped(match[0]), text)


def visible_whitespace(text: str) -> str:
    """Give a sign to each character that leaves no ink."""
    return "".join(
        _WHITESPACE_SIGNS.get(character)
        or (_escaped(character) if unicodedata.category(character)[0] in "CZ" else character)
        for character in text
    )


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode("ascii")
