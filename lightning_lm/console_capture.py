"""Keeps what this package prints out of W&B's copy of the console, since it may quote the user's data.

This is the one file that uses W&B's private names. W&B has a setting for its capture, but no public way to change it
in a run that has begun, and a script's own `WandbLogger` begins before any hook of ours is called.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def end_capture() -> bool:
    """Stop the capture of the current W&B run, and return whether there was one."""
    run = _current_run()
    if getattr(run, "_out_redir", None) is None:
        return False
    run._restore()
    run._out_redir = run._err_redir = None
    return True


@contextmanager
def uncaptured() -> Iterator[None]:
    """Pause the capture, so that the user's own output is still logged before and after.

    A `UserError` that is caught within does not end the capture. An error that gets out does, as it may be printed.
    """
    was_capturing = end_capture()
    yield
    if was_capturing:
        _current_run()._redirect(stdout_slave_fd=None, stderr_slave_fd=None)


def _current_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)
