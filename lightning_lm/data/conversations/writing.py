"""The rule: all of a conversation is in its text, and each answer to learn is marked from its header to its end.

A conversation for which a template cannot keep the rule raises `UnfitRowError`.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.conversations.messages import KNOWN_KEYS, Message, inline_reasoning, is_learned
from lightning_lm.data.conversations.spellings import Respell, spellings
from lightning_lm.data.conversations.template import OTHER_TEMPLATE, RefusalError, Template, whole_words
from lightning_lm.data.conversations.tools import function_of, json_text, parameter_names
from lightning_lm.data.conversations.tracing import CALL, NO_TURN, QUOTINGS, REASONING, TOOLS, Places, Trace

# A turn's key with such a name holds calls, reasoning or a mark for the loss.
_LOOKS_MEANT = re.compile("tool|function|call|thought|think|reasoning|train|loss|weight|mask")


class Written(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # The offsets of each answer to learn.
    drops_reasoning: bool  # From an earlier turn, as many templates do.
    is_respelled: bool


class _LossError(UnfitRowError):
    """The template wrote the conversation, but not `kind` whole."""

    def __init__(self, kind: str, turn: int) -> None:
        way_out = OTHER_TEMPLATE
        if kind == REASONING:
            way_out += " A template with no place for reasoning may still write it as text, within <think></think>."
        detail = "" if turn == NO_TURN else f"turn {turn + 1}"
        super().__init__(f"the chat template leaves out or alters {kind}", way_out, detail)
        self.turn = turn


class Writer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.turn_ends, self.stops = template.turn_ends()
        self._turn_end = re.compile("|".join(map(re.escape, self.turn_ends)))

    def write(self, messages: Sequence[Message], tools: Any = None, opens_answer: bool = False) -> Written:
        """Return the text of a conversation, or with `opens_answer` of a prompt, in which nothing is learned."""
        for key in sorted(self.unread_keys(messages)):
            if _LOOKS_MEANT.search(key):
                raise UnfitRowError(f"a turn has the key {key!r}, which would not be read", "Rename it, or remove it.")
        turns = [self._with_reasoning_in_place(message) for message in messages]
        trace = Trace(turns, tools)
        errors: list[UnfitRowError] = []
        for respell in spellings(turns, tools):
            try:
                written = self._write(turns, tools, trace, respell, opens_answer)
            except UnfitRowError as error:
                errors.append(error)
            else:
                return written._replace(is_respelled=bool(errors) or turns != list(messages))
        # The spelling that got furthest shows what the template really lacks.
        raise max(errors, key=_progress)

    def unread_keys(self, messages: Sequence[Message]) -> set[str]:
        """Return the turns' keys that have a value, and that neither this package nor the template knows."""
        keys = {key for message in messages for key, value in message.items() if value not in ("", [], {})}
        return {key for key in keys - KNOWN_KEYS if not self.template.reads_of_turn(key)}

    def _with_reasoning_in_place(self, message: Message) -> Message:
        if not self.template.reads_reasoning or not (parts := inline_reasoning(message)):
            return message
        _, reasoning, _, answer = (part.strip() for part in parts)
        return {**message, "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})

    def _write(self, turns: list[Message], tools: Any, trace: Trace, respell: Respell, opens_answer: bool) -> Written:
        text = self.template.render(*respell(turns, tools), opens_answer)
        marked_turns, marked_tools = respell(trace.messages, trace.tools)
        unmarked, places = trace.locate(self.template.render(marked_turns, marked_tools, opens_answer))
        missing = [piece for piece in trace.pieces if piece not in places]
        earlier = range(len(turns) if opens_answer else len(turns) - 1)
        for piece in sorted(missing, key=lambda piece: piece.turn):
            if piece.kind != REASONING or piece.turn not in earlier:
                raise _LossError(piece.kind, piece.turn)
        if unmarked != text:
            raise _LossError("a text", NO_TURN)
        for tool in tools or ():
            if not _has_all(text, [function_of(tool)["name"], *parameter_names(tool)]):
                raise _LossError(TOOLS, NO_TURN)
        answers = []
        for turn, message in enumerate(turns):
            learns = is_learned(message) and not opens_answer
            if not learns and not message.get("tool_calls"):
                continue
            earliest, first, last, latest = _surroundings(places, turn, len(text))
            _require_arguments(message, text[earliest:latest], turn)
            if learns:
                prompt = trace.locate(self.template.render(marked_turns[:turn], marked_tools, opens_answer=True))
                answers.append((self._start(text, earliest, first, *prompt), self._end(text, last, latest, turn)))
        return Written(text, answers, drops_reasoning=bool(missing), is_respelled=False)

    def _start(self, text: str, earliest: int, first: int, prompt: str, prompt_places: Places) -> int:
        """Return where the prompt for an answer ends, between the piece before the answer and its own first."""
        if text.startswith(prompt) and earliest <= len(prompt) <= first:
            return len(prompt)
        # Some templates write a turn otherwise once another follows it, or open an answer that is yet to come further.
        gap, header = text[earliest:first], self.template.header
        ending = prompt[max((end for _, end in prompt_places.values()), default=0) :]
        start = len(whole_words(os.path.commonprefix([ending, gap]), gap))  # noqa: RUF071
        for length in range(len(header), 0, -1):
            if (opening := whole_words(header[:length], header)).strip() and opening in gap:
                return earliest + max(start, gap.rindex(opening) + len(opening))
        return earliest + start

    def _end(self, text: str, last: int, latest: int, turn: int) -> int:
        if not (closing := self._turn_end.search(text, last, latest)):
            cause = "the chat template ends an answer with no special token"
            raise UnfitRowError(
                cause, "Set chat_template to one that does, or chat_format='markers'.", f"turn {turn + 1}"
            )
        return closing.end()


def _progress(error: UnfitRowError) -> float:
    if isinstance(error, RefusalError):
        return -math.inf
    return error.turn if isinstance(error, _LossError) else math.inf


def _surroundings(places: Places, turn: int, length: int) -> tuple[int, int, int, int]:
    """Return the end of the piece before a turn, the start and end of its own pieces, and the start of the next."""
    own = [place for piece, place in places.items() if piece.turn == turn]
    if not own:
        raise _LossError("what the assistant says", turn)
    first, last = min(start for start, _ in own), max(end for _, end in own)
    others = [place for piece, place in places.items() if piece.turn != turn]
    if any(first <= start < last for start, _ in others):
        raise UnfitRowError("the chat template writes another turn within an answer", OTHER_TEMPLATE)
    earliest = max((end for _, end in others if end <= first), default=0)
    return earliest, first, last, min((start for start, _ in others if start >= last), default=length)


def _require_arguments(message: Message, text: str, turn: int) -> None:
    """Check what cannot carry a mark, which is keys and numbers, and that no object is written in Python's form."""
    objects = [function_of(call).get("arguments") for call in message.get("tool_calls") or ()]
    in_python = any(
        value and isinstance(value, dict) and repr(value) in text and json_text(value) not in text for value in objects
    )
    if in_python or not _has_all(text.lower(), [literal.lower() for literal in _literals(objects)]):
        raise _LossError(CALL, turn)


def _literals(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value)
        yield from _literals(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _literals(item)
    elif isinstance(value, int | float):
        yield str(value)


def _has_all(text: str, words: list[str]) -> bool:
    counts = Counter(words)
    return all(any(text.count(quoted(word)) >= count for quoted in QUOTINGS) for word, count in counts.items())
