"""Keeps a logger from costing a run its last save.

A scheduler signals every process of a job. W&B's service process ends on that, and each later call to it fails.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_lm.console import say
from lightning_lm.lightning_internals import replaced
from lightning_lm.training.metrics_log import MetricsLog

_SENDING_METHODS = ("log_metrics", "log_table", "log_image")


class HeldLogs:
    """Holds back what the loggers get while `holding()` is true. `metrics.csv` is part of the run, and never waits."""

    def __init__(self, loggers: Iterable[Logger], holding: Callable[[], bool]) -> None:
        self._holding = holding
        self._held: list[tuple[Logger, Callable[[], Any]]] = []
        self._replacements = ExitStack()
        for logger in loggers:
            for name in _SENDING_METHODS:
                if hasattr(logger, name) and not isinstance(logger, MetricsLog):
                    send_or_hold = partial(self._send_or_hold, logger, getattr(logger, name))
                    self._replacements.enter_context(replaced(logger, name, send_or_hold))

    def release(self) -> None:
        """Send what was held, and leave the loggers as they were. A logger that fails is named, and not raised."""
        self._replacements.close()
        held, self._held = self._held, []
        failed: list[Logger] = []
        for logger, send in held:
            if logger in failed:
                continue
            try:
                send()
            except Exception as error:
                failed.append(logger)
                say(f"Warning: {type(logger).__name__} lacks what was logged after the signal: {error!r}")

    def _send_or_hold(self, logger: Logger, method: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        send = partial(method, *arguments, **options)
        if not self._holding():
            try:
                send()
                return
            except Exception:
                if not self._holding():  # Otherwise the signal came during the call.
                    raise
        self._held.append((logger, send))
