"""Which held-out tokens lie in a window that overlaps the training text."""

import numpy as np

from lightning_lm.data.overlap import Passages, overlapping
from lightning_lm.workflows.distance_head.store import UNKNOWN_TOKEN, TokenTable


def overlapping_tokens(table: TokenTable, rows: np.ndarray, train: TokenTable, trained: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, whether its window overlaps the rows `trained`.

    Shards that were imported without their prompts hold no tokens, and cannot be compared.
    """
    windows = _windows(table, rows)
    if (windows.tokens == UNKNOWN_TOKEN).any():
        return np.zeros(len(rows), bool)
    return np.repeat(overlapping(windows, _windows(train, trained)), windows.lengths - 1)


def _windows(table: TokenTable, rows: np.ndarray) -> Passages:
    """Return each window's tokens: the one that its first row has read, and those that its rows predict."""
    columns = table.take(rows, "token", "next_token", "document", "context")
    opens = np.flatnonzero((columns["context"] == 1) | np.r_[True, np.diff(columns["document"]) != 0])
    tokens = np.insert(columns["next_token"], opens, columns["token"][opens])
    starts = opens + np.arange(len(opens))
    return Passages(tokens, starts, np.diff(np.r_[starts, len(tokens)]))
