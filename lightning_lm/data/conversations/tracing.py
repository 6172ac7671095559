"""Where a template puts each piece of a conversation, found by writing it again with a numbered mark in every piece."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_lm.data.conversations.messages import REASONING_KEYS, Message, inline_reasoning, reasoning_of
from lightning_lm.data.conversations.tools import Entry, function_of, with_function

NO_TURN = -1
REASONING, CALL, TOOLS = "the reasoning", "a tool call", "the list of tools"
_TEXTS = {"system": "the system prompt", "assistant": "what the assistant says", "tool": "a tool's result"}
# A mark goes after these, since templates look at how a text begins.
_OPENING_TAGS = re.compile(r"(<[^<>\s]*>\s*)*(?=[^<]|$)")
# The forms in which a template may write a text.
Quoting = Callable[[str], str]
ESCAPING_QUOTINGS: tuple[Quoting, ...] = (lambda text: json.dumps(text)[1:-1], lambda text: repr(text)[1:-1])
QUOTINGS: tuple[Quoting, ...] = (str, lambda text: json.dumps(text, ensure_ascii=False)[1:-1], *ESCAPING_QUOTINGS)


class Piece(NamedTuple):
    number: int
    turn: int
    kind: str
    head: str  # The text before its mark.
    tail: str


Places = dict[Piece, tuple[int, int]]


class Trace:
    """`messages` and `tools` are the marked copy, and `pieces` all that the template has to write."""

    def __init__(self, messages: Sequence[Message], tools: list[Entry] | None) -> None:
        self._stem, used = "qzxj", repr([messages, tools])
        while self._stem in used:
            self._stem += "j"
        self.pieces: list[Piece] = []
        self.messages = [self._marked_message(message, turn) for turn, message in enumerate(messages)]
        self.tools = [self._marked_tool(tool) for tool in tools] if tools else None

    def locate(self, marked: str) -> tuple[str, Places]:
        """Return what a template made of the copy without the marks, and where each piece first is whole in it."""
        parts = re.split(rf"{self._stem}(\d+)w", marked)
        text, at = "".join(parts[::2]), 0
        places: Places = {}
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            piece = self.pieces[int(number)]
            if piece not in places and (place := _place(piece, text, at)):
                places[piece] = place
        return text, places

    def _marked_message(self, message: Message, turn: int) -> Message:
        marked, kind = dict(message), _TEXTS.get(message["role"], "what the user says")
        if reasoning := reasoning_of(message):
            marked |= dict.fromkeys(REASONING_KEYS, self._marked(reasoning, turn, REASONING))
        if parts := inline_reasoning(message):
            opening, reasoning, closing, rest = parts
            thought = self._marked(reasoning, turn, REASONING)
            marked["content"] = opening + thought + closing + self._marked(rest, turn, kind)
        elif message.get("content"):
            marked["content"] = self._marked(message["content"], turn, kind)
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._marked_call(call, turn) for call in message["tool_calls"]]
        return marked

    def _marked_call(self, call: Any, turn: int) -> Any:
        if not isinstance(call, dict):
            return self._marked(call, turn, CALL)
        function = function_of(call)
        marked = {key: self._marked(function[key], turn, CALL) for key in ("name", "arguments") if key in function}
        return with_function(call, function | marked)

    def _marked_tool(self, tool: Entry) -> Entry:
        function = function_of(tool)
        key = "description" if function.get("description") else "name"
        return with_function(tool, {**function, key: self._marked(function[key], NO_TURN, TOOLS)})

    def _marked(self, value: Any, turn: int, kind: str) -> Any:
        if isinstance(value, dict):
            return {key: self._marked(item, turn, kind) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, turn, kind) for item in value]
        if not isinstance(value, str) or not (text := value.strip()):
            return value
        tags = _OPENING_TAGS.match(text)
        cut = tags.end() if tags and tags.end() < len(text) else 0
        self.pieces.append(Piece(len(self.pieces), turn, kind, text[:cut], text[cut:]))
        cut += len(value) - len(value.lstrip())
        return f"{value[:cut]}{self._stem}{len(self.pieces) - 1}w{value[cut:]}"


def _place(piece: Piece, text: str, at: int) -> tuple[int, int] | None:
    """Return the offsets of the piece whose mark was at `at`, if it differs by no more than quoting."""
    for quoted in QUOTINGS:
        head, tail = quoted(piece.head), quoted(piece.tail)
        if text.endswith(head, 0, at) and text.startswith(tail, at):
            return at - len(head), at + len(tail)
    return None
