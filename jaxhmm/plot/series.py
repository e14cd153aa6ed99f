"""Observations over time, coloured by state."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
STATE_COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#F0E442",
    "#000000",
)


def decoded_series(values: ArrayLike, states: ArrayLike, ax: "Axes") -> "Axes":
    """Draw one sequence's observations against their row, each in its state's colour."""
    values, states = np.asarray(values), np.asarray(states)
    for state in np.unique(states[states >= 0]):
        rows, colour = np.flatnonzero(states == state), STATE_COLOURS[state % len(STATE_COLOURS)]
        ax.plot(rows, values[rows], ".", color=colour, markersize=3, label=f"state {state}")
    ax.set_xlabel("row")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=3)
    return ax
