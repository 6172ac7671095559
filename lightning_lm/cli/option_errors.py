"""jsonargparse's own reason for refusing an option, out of its account of every type that it tried, with a hint."""

import re
from collections.abc import Callable, Iterable

from lightning_lm.errors import suggest

_KEY = 'Parser key "'
_VALUE = "Given value: "
# Each level of a nested option adds these lines, since a class may also be null.
_UNION_LINES = ("Does not validate", "Subtypes:", "Errors:", "Given value type:", "Expected a <class 'NoneType'>")
_UNKNOWN_NAME = re.compile(r"(?:unrecognized arguments: --|option '|key ')([\w.]+)", re.IGNORECASE)


def short_message(message: str, known_options: Callable[[], Iterable[str]]) -> str:
    """Return the option's full name, the innermost reason in jsonargparse's words, and a way out if there is one."""
    lines = [line.strip(" -") for line in message.splitlines()]
    keys = [line.split('"')[1] for line in lines if line.startswith(_KEY)]
    option = ".".join(dict.fromkeys(keys))
    if not option:
        return message + _hint(message, option, known_options)
    reason = _innermost_reason(message)
    return f"--{option}: {reason}{_hint(reason, option, known_options)}"


def _innermost_reason(message: str) -> str:
    reasons: list[str] = []
    for line in message.rpartition(_KEY)[2].splitlines()[1:]:
        line = line.strip(" -")
        if line.startswith(_VALUE):
            if reasons and reasons[-1].startswith("Expected a <class"):  # Other reasons name what they refuse.
                reasons.append(line)
            break
        if line and not line.startswith(_UNION_LINES) and line not in reasons:
            reasons.append(line)
        if "Got value: " in line:
            break
    return " ".join(reason if reason.endswith((".", ":")) else f"{reason}." for reason in reasons)


def _hint(reason: str, parent: str, known_options: Callable[[], Iterable[str]]) -> str:
    if "Expected a <class 'str'>" in reason:
        return ' YAML keeps text such as "007" or "no" only in quotes.'
    if "Expected a dot import path" in reason:
        return " Name a class with its package, as in lightning_lm.callbacks.EMA."
    unknown = _UNKNOWN_NAME.search(reason)
    if not unknown:
        return ""
    nearest = "" if "required" in reason else _nearest(unknown[1], parent, set(known_options()))
    separator = "" if reason.endswith(".") else "."
    return f"{separator}{nearest} `--print_config` shows every option of a recipe."


def _nearest(name: str, parent: str, known: set[str]) -> str:
    if parent:
        siblings = {option.rpartition(".")[2] for option in known if option.startswith(f"{parent}.")}
        return suggest(name, siblings - {name})
    in_full = sorted(f"--{option}" for option in known if option.endswith(f".{name}"))
    if in_full:
        return f" Did you mean {' or '.join(in_full)}?"
    return suggest(name, known)
