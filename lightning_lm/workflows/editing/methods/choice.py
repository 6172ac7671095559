"""From a method's name and settings to the method."""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from lightning_lm.capabilities import Edits
from lightning_lm.errors import UserError, require_choice, require_known_settings
from lightning_lm.workflows.editing.methods.alphaedit import AlphaEdit
from lightning_lm.workflows.editing.methods.finetune import FineTune
from lightning_lm.workflows.editing.methods.interface import Method
from lightning_lm.workflows.editing.methods.memit import Memit
from lightning_lm.workflows.editing.methods.rome import Rome

UNTRAINED: dict[str, Any] = {"memit": Memit, "alphaedit": AlphaEdit, "rome": Rome, "finetune": FineTune}


def require_method(method: str | Method | None, settings: Mapping[str, float]) -> None:
    """Refuse an unknown method or setting, before any model is loaded."""
    if isinstance(method, str):
        require_choice("method", method, [*UNTRAINED, "mend"])
        if method in UNTRAINED:
            _untrained(method, settings)


def method_for(holder: Any, name: str, method: str | Method | None, settings: Mapping[str, float]) -> Method:
    """Return the method for a module or model. By default it is a trained editor's own, and otherwise MEMIT."""
    method = method or ("mend" if isinstance(holder, Edits) else "memit")
    if isinstance(method, str) and method in UNTRAINED:
        return _untrained(method, settings)
    if settings:
        raise UserError(f"settings={dict(settings)} need a method that takes them: one of {', '.join(UNTRAINED)}.")
    if not isinstance(method, str):
        return method
    if not isinstance(holder, Edits):
        raise UserError(
            f"The method mend needs a trained editor, and {name} is none. Name a run of `fit -c editing/…`, or a "
            f"method that needs no training: {', '.join(UNTRAINED)}."
        )
    return holder.edit_method()


def described(method: Method) -> dict[str, Any]:
    """Return the method's name and settings, for `config.yaml`."""
    settings: dict[str, Any] = asdict(method) if is_dataclass(method) and not isinstance(method, type) else {}
    plain = {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
    return {"method": type(method).__name__.casefold(), "settings": plain}


def _untrained(name: str, settings: Mapping[str, float]) -> Method:
    types: dict[str, Any] = {field.name: field.type for field in fields(UNTRAINED[name])}
    require_known_settings(settings, types)
    for setting, value in settings.items():
        if not isinstance(value, int | float) or not math.isfinite(value) or (types[setting] is int and value % 1):
            raise UserError(f"{setting}={value!r}: expected a {'whole ' * (types[setting] is int)}number.")
    return UNTRAINED[name](**{setting: types[setting](value) for setting, value in settings.items()})
