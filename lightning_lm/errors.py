"""The error for mistakes that a user can fix."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

from lightning_lm.console_capture import end_capture

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How numpy and torch report a write that the system cut short. Neither passes its error number on.
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+")


class UserError(ValueError):
    """The error for a mistake that the user can fix. Commands print it with no traceback.

    Its message names the argument or file, the value, what was expected and the way out.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        end_capture()  # The message or its cause may quote a row, and Python is about to print both.


class DiskFullError(UserError, OSError):
    """A write that found no room."""

    def __init__(self, target: object, reason: str) -> None:
        super().__init__(f"Could not write {target}: {reason}. Free some disk space or quota, then repeat the command.")
        self._arguments = (target, reason)

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        """A worker process sends its error to its parent as a pickle."""
        return type(self), self._arguments


def lack_of_room(error: BaseException | None) -> str | None:
    """Return the system's words if the error or a cause of it is a full disk, a quota or a limit on a file's size.

    Libraries in Rust and C++ raise types of their own, with the reason only in the message.
    """
    if error is None:
        return None
    for number in _NO_ROOM:
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            return os.strerror(number)
    reason = lack_of_room(error.__cause__ or error.__context__)
    if reason is None and _SHORT_WRITE.search(str(error)):
        return "the disk took only a part of the file"
    return reason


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


def require_known_settings(settings: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a keyword argument that is none of `known`."""
    known = list(known)
    for name in settings:
        if name not in known:
            raise UserError(f"There is no setting {name!r}: expected one of {', '.join(known)}.{suggest(name, known)}")


def require_known_format(what: object, version: int, newest: int) -> None:
    """Refuse what a later version of this package has written."""
    if version > newest:
        raise UserError(f"{what} has format {version}, and this version reads up to {newest}. Upgrade lightning_lm.")
