"""jsonargparse's nested account of a bad option, as one line."""

import re
from collections.abc import Callable, Iterable

from lightning_lm.errors import suggest

_SEE_ALL = "`--print_config` shows every option of a recipe."


def short_message(message: str, known_options: Callable[[], Iterable[str]]) -> str:
    """The option, its value and what was expected, or the nearest name. What is not recognized stays as it is."""
    keys = list(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', message)))
    unknown = re.search(r"(?:[Uu]nrecognized arguments: --|[Oo]ption '|[Kk]ey ')([\w.]+)", message)
    # A callback's bad value also comes with the complaint that the base class has no such option.
    if unknown and unknown[1] not in keys[1:]:
        if "required" in message:
            return f"{' '.join(message.split())} {_SEE_ALL}"
        name, known = unknown[1], set(known_options())
        in_full = sorted(option for option in known if option.endswith(f".{name}"))
        if in_full and not keys:
            hint = f" Did you mean {' or '.join(f'--{option}' for option in in_full)}?"
        elif keys:
            hint = suggest(
                name, {option.rpartition(".")[2] for option in known if option.startswith(f"{keys[0]}.")} - {name}
            )
        else:
            hint = suggest(name, known)
        return f"There is no option --{'.'.join([*keys, name])} in this recipe.{hint} {_SEE_ALL}"
    if not keys:
        return message

    innermost = message.partition(f'Parser key "{keys[-1]}"')[2]
    option = f"--{'.'.join(keys)}"
    if path := re.search(r"Expected a dot import path string: (.*)", innermost):
        return f"{option} {path[1]}: expected a class with its package, as in lightning_lm.callbacks.EMA."
    # The alternatives of one union end where its value is given.
    value = re.search(r"(?:Given|Got) value: (.*)", innermost)
    innermost = innermost[: value.start()] if value else innermost
    reasons = [line.strip(" -.") for line in innermost.splitlines()[1:]]
    reasons = [
        line
        for line in reasons
        if line and not line.startswith(("Does not validate", "Subtypes:", "Errors:", "Given "))
    ]
    expected = [_plain(line) for line in reasons if line.startswith("Expected ")]
    others = [line for line in reasons if not line.startswith("Expected ")]
    reason = others[0] if others else f"expected {' or '.join(dict.fromkeys(expected))}"
    hint = ' YAML keeps text such as "007" or "no" only in quotes.' if "str" in expected and not others else ""
    return f"{option}{f' {value[1]}' if value else ''}: {reason}.{hint}"


def _plain(expectation: str) -> str:
    expectation = re.sub(r"^Expected (an? (?=<class|typing))?", "", expectation)
    expectation = re.sub(r"typing\.Literal\[(.*)\]", r"one of \1", expectation)
    return re.sub(r"<class '([\w.]+)'>", r"\1", expectation).replace("NoneType", "null")
