"""The list or object that a table's cell holds as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

# A list of texts, lists or objects, or of nothing. A text such as "[1]" or "[sic]" is none.
_LIST = re.compile(r"""\s*\[\s*(["'\[{].*)?\]\s*""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def unpacked_list(value: Any) -> Any:
    """A list written as JSON or, by pandas, in Python's form or NumPy's. Any other value stays as it is."""
    if not isinstance(value, str) or not (match := _LIST.fullmatch(value)):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy writes no commas, and Python would join such texts into one.
    is_flat = not _QUOTED.sub("", match[1] or "").strip(", \n")
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        found = ast.literal_eval(f"[{','.join(_QUOTED.findall(value))}]" if is_flat else value.strip())
        return found if isinstance(found, list) else value
    return value


def unpacked_object(value: Any) -> Any:
    """An object written as JSON or in Python's form. Any other value stays as it is."""
    match unpacked_list(f"[{value}]") if isinstance(value, str) else None:
        case [dict() as found]:
            return found
    return value
