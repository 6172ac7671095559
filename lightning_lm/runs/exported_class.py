"""`module.json`: which of the user's own classes wrote an export, and with which arguments of its own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lm.arguments import added_arguments, is_ours
from lightning_lm.errors import require_known_format
from lightning_lm.files import write_json
from lightning_lm.runs import registry

FILE = "module.json"
FORMAT_VERSION = 1


def record_class(folder: Path, kind: type, arguments: Mapping[str, Any]) -> None:
    if not is_ours(kind):
        described = {"module": registry.class_path(kind), "arguments": added_arguments(kind, arguments)}
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, **described})


def recorded_class(folder: Path) -> tuple[Any, dict[str, Any]] | None:
    """Return the class and its own arguments, or None if the export is of one of ours."""
    if not (folder / FILE).is_file():
        return None
    described = json.loads((folder / FILE).read_bytes())
    require_known_format(folder / FILE, described["format_version"], FORMAT_VERSION)
    return registry.required_class(described["module"], folder), described["arguments"]
