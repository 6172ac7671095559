"""The rows that an audit has so far, in a file that a kill cannot spoil."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_lm.files import naming_full_disk


class Progress:
    """Each line holds the rows of one batch of documents, so a resumed audit makes the same batches."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def resume(self) -> int:
        """Drop a line that a kill left half written, and return how many rows there are."""
        rows = size = 0
        with self.file.open("ab+") as stream:
            stream.seek(0)
            for line in stream:
                try:
                    batch = json.loads(line) if line.endswith(b"\n") else None
                except ValueError:
                    batch = None
                if batch is None:
                    break
                rows, size = rows + len(batch), size + len(line)
            stream.truncate(size)
        return rows

    def add(self, rows: Sequence[dict[str, Any]]) -> None:
        with naming_full_disk(self.file), self.file.open("ab") as stream:
            stream.write(json.dumps(rows).encode() + b"\n")
            stream.flush()
            os.fsync(stream.fileno())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.file.open("rb") as stream:
            for line in stream:
                yield from json.loads(line)
