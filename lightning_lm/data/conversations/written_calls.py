"""The tool calls in a model's answer, read in the form in which its template writes one."""

import json
import re
from contextlib import suppress
from typing import Any

from lightning_lm.data.conversations.template import ARGUMENTS, ASKED, CALLED, FUNCTION, Template


class CallReader:
    """It reads the templates that write a call's name and then its arguments as JSON, as most do."""

    def __init__(self, template: Template) -> None:
        before, _, after = template.trial([ASKED, CALLED]).partition(FUNCTION)
        between, arguments, _ = "".join(after.split()).partition(json.dumps(ARGUMENTS, separators=(",", ":")))
        self._call: re.Pattern[str] | None = None
        if arguments:
            # A name may have dots, so a prefix such as "functions." is told by the template.
            prefix = re.findall(r"[\w.-]*$", before)[0]
            gap = r"\s*".join(map(re.escape, between))
            self._call = re.compile(rf"(?<![\w.-]){re.escape(prefix)}([\w.-]+)\s*{gap}\s*(?={{)")

    def __call__(self, answer: str) -> list[dict[str, Any]] | None:
        """Return the name and arguments of each well-formed call, or None if the template's calls cannot be read."""
        if self._call is None:
            return None
        calls, at = [], 0
        while match := self._call.search(answer, at):
            at = match.end()
            with suppress(ValueError, RecursionError):
                arguments, at = json.JSONDecoder().raw_decode(answer, at)
                calls.append({"name": match[1], "arguments": arguments})
        return calls
