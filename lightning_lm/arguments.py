"""The arguments of a class and its bases, which a run records under one set of names."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from lightning_lm.errors import UserError

Made = TypeVar("Made")

_NOT_THE_CALLERS = re.compile(r"(?:multiple values for|unexpected) (?:keyword )?argument '(\w+)'")


def constructor_arguments(kind: type) -> dict[str, Any]:
    """Return the default of each argument of the constructor, and of those of its bases that it passes on."""
    defaults: dict[str, Any] = {}
    for base in kind.__mro__[:-1]:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        defaults = {name: parameter.default for name, parameter in parameters.items()} | defaults
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return {name: value for name, value in defaults.items() if name not in ("self", "args", "kwargs")}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("lightning_lm.")


def added_arguments(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a user's class's arguments that its nearest base in this package does not have."""
    ours = constructor_arguments(next(filter(is_ours, kind.__mro__)))
    return {name: value for name, value in arguments.items() if name not in ours}


def require_passed_on_unchanged(instance: object) -> None:
    """Refuse, from a base's constructor, a name that has two values on its way there. Only one would be recorded."""
    frame = inspect.currentframe()
    seen: dict[str, Any] = {}
    while frame and (frame := frame.f_back) and frame.f_locals.get("self") is instance:
        for name in inspect.getargvalues(frame).args:
            value = frame.f_locals.get(name)
            if seen.setdefault(name, value) is not value and str(seen[name]) != str(value):
                raise UserError(
                    f"{type(instance).__name__} takes {name}={value!r} and passes on {name}={seen[name]!r}. A run "
                    "records one value under each name, so give your own argument another name."
                )


def rebuilt(kind: type[Made], recorded: Mapping[str, Any]) -> Made:
    """Return an instance with the recorded arguments, of which a subclass may work out some for its base itself."""
    given = dict(recorded)
    while True:
        try:
            return kind(**given)
        except TypeError as error:
            refused = _NOT_THE_CALLERS.search(str(error))
            if is_ours(kind) or not refused or refused[1] not in given:
                raise
            del given[refused[1]]
