"""The error for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names the argument or file, the value, what was expected and the way out. Commands print it with no traceback."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence (with a leading space) that offers the known name nearest to a mistyped one, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_at_least(minimum: float, **arguments: float | None) -> None:
    """Refuse any of the named arguments that is set and below `minimum`."""
    for name, value in arguments.items():
        if value is not None and not value >= minimum:
            raise UserError(f"{name}={value}: expected a number of at least {minimum}.")


def require_share(**arguments: float | None) -> None:
    """Refuse any of the named arguments that is set and outside [0, 1]."""
    for name, value in arguments.items():
        if value is not None and not 0 <= value <= 1:
            raise UserError(f"{name}={value}: expected a share between 0 and 1, such as 0.1 for 10%.")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value that is none of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{name}={value!r}: expected one of {', '.join(map(repr, choices))}.")


def require_known_format(what: object, version: int, newest: int) -> None:
    """Refuse what a later version of this package has written."""
    if version > newest:
        raise UserError(f"{what} has format {version}, and this version reads up to {newest}. Upgrade lightning_lm.")
