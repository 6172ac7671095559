"""Answers "did we write this?" before anything is replaced or deleted. Imports neither torch nor Lightning.

The answer comes from the file itself and never from its name alone, so it holds after a move or a copy. Whatever
cannot be told to be ours is the user's. `checkpoint_origin.py` gives the same answer for checkpoints.
"""

import base64
import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path

from lightning_lm.errors import UserError

# What a run writes in its folder. They are all the run's once it has written its record, which comes first.
RUN_ENTRIES = (
    "run.json",
    "config.yaml",
    "metrics.csv",
    "summary.json",
    "report.html",
    "checkpoints",
    "tokenizer",
    "manifest",
    "tables",
    "images",
    "plots",
)

_SIGNATURE = "<!-- Written by lightning_lm, which replaces it only while it is unchanged: "
# Release 0.1.0 signed nothing. Its pages open with these lines.
_UNSIGNED_PAGE_START = b"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_LONGEST_ROW = 1 << 20

IsOurs = Callable[[Path], bool]


def may_write(file: Path, is_ours: IsOurs) -> bool:
    """Return whether the name is free, or holds a regular file that `is_ours` recognises. A link is never ours."""
    if file.is_symlink():
        return False
    return not file.exists() or (file.is_file() and is_ours(file))


def require_own_output(file: Path, is_ours: IsOurs, kind: str) -> None:
    """Refuse an output file that holds anything but earlier output of this `kind`, such as "a page"."""
    if file.is_dir():
        raise UserError(f"The output {file} is a folder: expected a file. Name a new one.")
    if not may_write(file, is_ours):
        raise UserError(
            f"The output {file} exists, and is not {kind} as lightning_lm wrote it, so it is not replaced. "
            "Name a new file, or move this one away."
        )


def signed(markup: str) -> str:
    """Return HTML or SVG with a closing comment that holds its checksum."""
    return f"{markup}{_SIGNATURE}{hashlib.sha256(markup.encode()).hexdigest()[:16]} -->\n"


def is_page(file: Path) -> bool:
    """Return whether the file is a page that `write_report` wrote."""
    with file.open("rb") as stream:
        if stream.read(len(_UNSIGNED_PAGE_START)) != _UNSIGNED_PAGE_START:
            return False
    content = file.read_bytes()
    if _SIGNATURE.encode() in content:
        return _has_signature(content)
    return content.rstrip().endswith(b"</main>\n</body>\n</html>")


def is_plot_of(page: Path) -> IsOurs:
    """Return a test for the plots beside a page. An unsigned plot is ours if the page embeds the same bytes."""

    def is_plot(file: Path) -> bool:
        content = file.read_bytes()
        if _has_signature(content):
            return True
        return page.is_file() and b';base64,%b"' % base64.b64encode(content) in page.read_bytes()

    return is_plot


def has_rows_with(columns: Collection[str], exactly: bool = True) -> IsOurs:
    """Return a test for a command's JSON Lines: there are rows, and each has these columns, or also others."""
    fits = set(columns).__eq__ if exactly else set(columns).issubset

    def has_rows(file: Path) -> bool:
        with file.open("rb") as stream:
            lines = iter(lambda: stream.readline(_LONGEST_ROW), b"")
            return file.stat().st_size > 0 and all(fits(_keys(line)) for line in lines)

    return has_rows


def is_run_record(file: Path) -> bool:
    """Return whether the file is the `run.json` of a run, and not another program's of that name."""
    keys = _keys(file.read_bytes()) if file.is_file() else set()
    return {"format_version", "finished"} <= keys


def require_own_run_folder(folder: Path) -> None:
    """Refuse a folder in which a run would replace something that no run wrote."""
    if is_run_record(folder / "run.json"):
        require_own_output(folder / "report.html", is_page, "a page")
    elif taken := [name for name in RUN_ENTRIES if _holds_something(folder / name)]:
        raise UserError(
            f"default_root_dir={str(folder)!r} already holds {', '.join(taken)}, which a run would write to, and no "
            "run.json that shows them to be a run's. They are never overwritten: name another folder, or move them."
        )


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.is_symlink() or path.exists()


def _has_signature(content: bytes) -> bool:
    markup = content.rpartition(_SIGNATURE.encode())[0]
    return content == signed(markup.decode(errors="replace")).encode()


def _keys(text: bytes) -> set[str]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return set()
    return set(content) if isinstance(content, dict) else set()
