"""Tools and their calls, from any usual spelling, with arguments and parameters as objects."""

import json
import reprlib
from typing import Any

from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.formats.cells import unpacked_list, unpacked_object

Entry = dict[str, Any]  # A tool or a call: flat, or nested under "function" as OpenAI has it.


def function_of(entry: Any) -> Entry:
    """Return the part of a tool or a call that has its name."""
    if not isinstance(entry, dict):
        return {"name": entry}
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def with_function(entry: Entry, function: Entry) -> Entry:
    return {**entry, "function": function} if isinstance(entry.get("function"), dict) else function


def nested(entry: Entry) -> Entry:
    if isinstance(entry.get("function"), dict):
        return entry if "type" in entry else {"type": "function", **entry}
    outer = {key: value for key, value in entry.items() if key == "id"}
    inner = {key: value for key, value in entry.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}


def flat(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if key == "id"} | function_of(entry)


def parameter_names(tool: Entry) -> list[str]:
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict):
        return []
    if "properties" in parameters or parameters.get("type") == "object":
        return list(parameters.get("properties") or {})
    return list(parameters)


def read_tools(value: Any) -> list[Entry] | None:
    """Return a row's tools as a list, or None if it has none."""
    tools = []
    for tool in _entries(value, "tool"):
        function = dict(function_of(tool))
        if "parameters" in function:
            function["parameters"] = _without_absent_properties(unpacked_object(function["parameters"]))
        tools.append(with_function(tool, function))
    return tools or None


def read_calls(value: Any, tools: list[Entry] | None) -> list[Entry]:
    """Return a turn's calls as a list, each with its `arguments` as an object."""
    declared = {function_of(tool)["name"]: parameter_names(tool) for tool in tools or ()}
    calls = []
    for call in _entries(value, "tool call"):
        function = dict(function_of(call))
        name = next((name for name in ("arguments", "parameters", "args", "input") if name in function), "arguments")
        if name not in function and (others := function.keys() - {"name", "id", "type", "index"}):
            raise UnfitRowError(f"a tool call has {min(others)!r}, and no arguments", "Rename that key to 'arguments'.")
        given = function[name] if name == "arguments" and name in function else function.pop(name, None)
        arguments = unpacked_object(given or {})
        if not isinstance(arguments, dict):
            raise UnfitRowError("a tool call's arguments are no JSON object", detail=reprlib.repr(given))
        if isinstance(given, dict) and function["name"] in declared:
            # A file that was saved from an Arrow table has the other tools' arguments as nulls.
            known = declared[function["name"]]
            arguments = {key: item for key, item in arguments.items() if item is not None or key in known}
        calls.append(with_function(call, {**function, "arguments": arguments}))
    return calls


def as_before_arrow(value: Any) -> Any:
    """Undo what an Arrow column does to objects: it fills in each other's keys, and widens whole numbers."""
    if isinstance(value, dict):
        return {key: as_before_arrow(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):  # Arrow's map.
        return as_before_arrow(dict(value))
    if isinstance(value, list):
        return [as_before_arrow(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        way_out = "Store arguments, tools and results as JSON text."
        raise UnfitRowError("a value has a type that JSON lacks", way_out, str(error)) from error


def _entries(value: Any, kind: str) -> list[Entry]:
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    found = unpacked_object(unpacked_list(value))
    entries = [unpacked_object(entry) for entry in (found if isinstance(found, list) else [found])]
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(name := function_of(entry).get("name"), str) or not name:
            raise UnfitRowError(f"a {kind} is no JSON object with a name", detail=reprlib.repr(entry))
    return [_without_nulls(with_function(entry, _without_nulls(function_of(entry)))) for entry in entries]


def _without_nulls(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if value is not None}


def _without_absent_properties(schema: Any) -> Any:
    """In a JSON schema, null is a value only as a default or a constant."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: _without_absent_properties(value) for key, value in kept.items()}
