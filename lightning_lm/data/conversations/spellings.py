"""The spellings of tools and calls that templates differ on. The first that a template writes whole is used."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from lightning_lm.data.conversations.messages import Message
from lightning_lm.data.conversations.tools import Entry, flat, function_of, json_text, nested, with_function

Shape = Callable[[Entry], Entry]
Respell = Callable[[Sequence[Message], Any], tuple[list[Message], Any]]


def spellings(messages: Sequence[Message], tools: Any) -> Iterator[Respell]:
    """Yield a function for each different spelling of this conversation, first for the one that it has."""
    seen = []
    argument_forms: list[Shape] = [dict, _with_text_arguments]
    shapes: list[Shape] = [dict, nested, flat]
    for arguments, call_shape, tool_shape in product(argument_forms, shapes, shapes):
        respell = partial(_respelled, arguments, call_shape, tool_shape)
        if (spelled := respell(messages, tools)) not in seen:
            seen.append(spelled)
            yield respell


def _respelled(
    arguments: Shape, call_shape: Shape, tool_shape: Shape, messages: Sequence[Message], tools: Any
) -> tuple[list[Message], Any]:
    def spelled(call: Any) -> Any:
        return call_shape(arguments(call)) if isinstance(call, dict) else call

    turns = [
        {**message, "tool_calls": list(map(spelled, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]
    return turns, list(map(tool_shape, tools)) if tools else None


def _with_text_arguments(call: Entry) -> Entry:
    function = function_of(call)
    return with_function(call, {**function, "arguments": json_text(function.get("arguments", {}))})
