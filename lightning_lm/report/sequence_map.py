"""The map of sequences against evaluations: not yet learned, recited or forgotten."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_lm.report.blocks import Plot
from lightning_lm.report.groups import in_display_order, is_held_out
from lightning_lm.report.style import BLUE, ORANGE, PALE, add_legend
from lightning_lm.report.wording import counted, printable

_MOST_ROWS = 300
_MOST_COLUMNS = 400
_PANELS_ACROSS = 3


class State(IntEnum):
    NOT_YET_LEARNED = 0
    RECITED = 1
    FORGOTTEN = 2
    NOT_EVALUATED = 3


_COLOURS = (PALE, BLUE, ORANGE, "#ffffff")


def sequence_states(ledger: Sequence[Mapping[str, Any]]) -> tuple[list[int], dict[str, np.ndarray]]:
    """The evaluations' steps, and each trained group's states as [sequence, evaluation], earliest learned first."""
    steps = sorted({row["step"] for row in ledger})
    columns = {step: column for column, step in enumerate(steps)}
    matches: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for row in ledger:
        for group in row["groups"]:
            if row["id"] not in matches[group]:
                matches[group][row["id"]] = [-1] * len(steps)
            matches[group][row["id"]][columns[row["step"]]] = int(row["exact_match"])
    groups = [group for group in in_display_order(matches) if not is_held_out(group)]
    return steps, {group: _states(np.array(list(matches[group].values()))) for group in groups}


def sequence_map(ledger: Sequence[Mapping[str, Any]]) -> Plot | None:
    steps, states = sequence_states(ledger)
    if len(steps) < 2 or not states:
        return None
    rows = -(-len(states) // _PANELS_ACROSS)
    across = -(-len(states) // rows)

    def draw(figure: Figure) -> None:
        for index, (group, grid) in enumerate(states.items()):
            axes = figure.add_subplot(rows, across, index + 1)
            _draw_panel(axes, group, grid, steps, ticks=8 if across == 1 else 5)
            if index % across == 0:
                axes.set_ylabel("Sequences")
            if index >= len(states) - across:
                axes.set_xlabel("Evaluations, by optimizer step")
        has_gaps = any((grid == State.NOT_EVALUATED).any() for grid in states.values())
        shown = [state for state in State if has_gaps or state != State.NOT_EVALUATED]
        add_legend(
            figure,
            [Patch(facecolor=_COLOURS[state], edgecolor=PALE) for state in shown],
            [state.name.lower().replace("_", " ") for state in shown],
        )

    caption = (
        "A row is a sequence, in the order in which they were first recited. "
        "A forgotten one was recited at an earlier evaluation and is not at this one."
    )
    if any(len(grid) > _MOST_ROWS for grid in states.values()):
        caption += f" Larger groups show {_MOST_ROWS} evenly spaced rows."
    if len(steps) > _MOST_COLUMNS:
        caption += f" {_MOST_COLUMNS} of the {len(steps):,} evaluations are shown, evenly spaced."
    return Plot("sequence_map", caption, draw, size=(8.0, 3.2 if len(states) == 1 else 2.3 * rows))


def _states(matches: np.ndarray) -> np.ndarray:
    recited = matches == 1
    ever_recited = np.logical_or.accumulate(recited, axis=1)
    states = np.select(
        [matches < 0, recited, ever_recited],
        [State.NOT_EVALUATED, State.RECITED, State.FORGOTTEN],
        State.NOT_YET_LEARNED,
    )
    return states[np.lexsort((-recited.sum(axis=1), -ever_recited.sum(axis=1)))]


def _evenly_spaced(length: int, most: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def _draw_panel(axes: Axes, group: str, grid: np.ndarray, steps: Sequence[int], ticks: int) -> None:
    shown = grid[np.ix_(_evenly_spaced(len(grid), _MOST_ROWS), _evenly_spaced(len(steps), _MOST_COLUMNS))]
    # Without interpolation the SVG holds one pixel for each cell.
    axes.imshow(
        shown,
        cmap=ListedColormap(_COLOURS),
        vmin=0,
        vmax=len(State) - 1,
        aspect="auto",
        interpolation="none",
        extent=(-0.5, len(steps) - 0.5, len(grid), 0),
    )
    axes.set_title(f"{printable(group)} ({counted(len(grid), 'sequence')})")
    axes.set_yticks([])
    axes.spines[:].set_visible(False)
    columns, labels = _step_ticks(steps, ticks)
    axes.set_xticks(columns, [f"{step:,.0f}" for step in labels])


def _step_ticks(steps: Sequence[int], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns and their steps: round steps where evaluations are evenly spaced, and otherwise their own."""
    if np.abs(np.linspace(steps[0], steps[-1], len(steps)) - steps).max() < 0.03 * (steps[-1] - steps[0]):
        round_steps = np.array(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]).tick_values(steps[0], steps[-1]))
        round_steps = round_steps[(round_steps >= steps[0]) & (round_steps <= steps[-1])]
        if len(steps) > 2 * most:
            return np.interp(round_steps, steps, range(len(steps))), round_steps
    columns = _evenly_spaced(len(steps), most)
    return columns, np.array(steps)[columns]
