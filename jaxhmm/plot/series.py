"""Observations and the states' probabilities, row by row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 20_000
COLUMNS, LEVELS = 1000, 120  # of the grid on which more points are thinned
MOST_BREAKS = 100


def decoded_series(
    values: ArrayLike,
    states: ArrayLike,
    ax: "Axes | None" = None,
    *,
    n_states: int | None = None,
    state_names: Sequence[str] | None = None,
    first_row: int = 0,
    log: bool = False,
) -> "Axes":
    """Draw observations against their row, each in its state's colour.

    Of very many, it leaves out those that another of the same state would cover.
    """
    ax, values, states = style.axes_or_new(ax, 9), np.asarray(values, float), np.asarray(states)
    if values.ndim != 1 or values.shape != states.shape:
        raise ValueError("values and states need one number for each row.")
    with np.errstate(all="ignore"):
        heights = np.log(values) if log else values
    rows = _uncovered(heights, states)
    n_states = n_states or len(state_names or ()) or int(states.max(initial=0)) + 1
    colours, labels = style.state_colours(n_states), style.state_labels(n_states, state_names)
    entries = []
    for state in np.unique(states[rows]):
        own = rows[states[rows] == state]
        (points,) = ax.plot(first_row + own, values[own], ".", color=colours[state], markersize=3)
        # A rare state lies on top.
        points.set(zorder=3 - len(own) / len(rows), rasterized=len(rows) > MOST_POINTS)
        entries.append((points, labels[state]))
    if log:
        ax.set_yscale("log")
    ax.set_xlabel("row")
    style.add_legend(ax, entries, markerscale=3)
    return ax


def _uncovered(heights: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The rows of the extremes, and one of each state in each cell of a grid."""
    rows = np.flatnonzero(np.isfinite(heights) & (states >= 0))
    if len(rows) <= MOST_POINTS:
        return rows
    own = heights[rows]
    levels = ((own - own.min()) / (np.ptp(own) or 1) * (LEVELS - 1)).astype(np.int64)
    cells = (states[rows].astype(np.int64) * COLUMNS + rows * COLUMNS // len(heights)) * LEVELS
    firsts = np.unique(cells + levels, return_index=True)[1]
    return rows[np.union1d(firsts, [own.argmin(), own.argmax()])]


def state_probabilities(
    probs: ArrayLike,
    ax: "Axes | None" = None,
    *,
    state_names: Sequence[str] | None = None,
    first_row: int = 0,
) -> "Axes":
    """Draw `[rows, states]` as a lane for each state, or for many states as a heat map.

    Where rows share a pixel, a lane is solid up to their mean and pale up to their highest, and
    the map shows the highest. So no short stay is lost.
    """
    ax, probs = style.axes_or_new(ax, 9), np.asarray(probs)
    if probs.ndim != 2 or not probs.size:
        raise ValueError(f"probs must be [rows, states], not {list(probs.shape)}.")
    n_rows, n_states = probs.shape
    bounds = np.linspace(0, n_rows, min(n_rows, COLUMNS) + 1).round().astype(int)
    highest, edges = np.maximum.reduceat(probs, bounds[:-1]), first_row + bounds - 0.5
    if n_states > len(style.STATE_COLOURS):
        extent = edges[0], edges[-1], -0.5, n_states - 0.5
        ax.imshow(highest.T, "Greys", vmin=0, origin="lower", aspect="auto", extent=extent)
        return style.label_axes(ax, "row", "state")
    means = np.add.reduceat(probs, bounds[:-1]) / np.diff(bounds)[:, None]
    for state, colour in enumerate(style.state_colours(n_states)):
        floor = state - 0.45
        ax.axhspan(floor, floor + 0.9, color=style.PALE, alpha=0.3, linewidth=0)
        # The outline keeps a stay visible that is narrower than a pixel.
        solid: dict[str, Any] = {"snap": False}
        pale: dict[str, Any] = {
            "alpha": 0.4,
            "edgecolor": colour,
            "linewidth": 0.7 * (n_rows > COLUMNS),
        }
        for heights, look in ((highest, pale), (means, solid)):
            tops = floor + 0.9 * heights[:, state]
            ax.stairs(tops, edges, baseline=floor, fill=True, facecolor=colour, **look)
    ax.set_yticks(range(n_states), style.state_labels(n_states, state_names), **style.PLAIN)
    ax.tick_params(axis="y", length=0)
    ax.set(xlabel="row", xlim=(edges[0], edges[-1]), ylim=(-0.5, n_states - 0.5))
    return ax


def mark_breaks(ax: "Axes", first_rows: np.ndarray) -> None:
    """A line before each of these rows, unless so many lines would hide the picture."""
    if 0 < len(first_rows) <= MOST_BREAKS:
        whole_height = ax.get_xaxis_transform()
        ax.vlines(first_rows - 0.5, 0, 1, style.GREY, linewidths=0.6, transform=whole_height)
