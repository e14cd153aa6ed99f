"""Tracks on a map, coloured by state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm.data.cells import as_labels
from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def decoded_track(
    x: ArrayLike,
    y: ArrayLike,
    states: ArrayLike,
    ax: "Axes",
    *,
    animals: ArrayLike | None = None,
    degrees: bool = False,
    state_names: Sequence[str] | None = None,
) -> "Axes":
    """Draw each fix, and the step that leaves it, in its state's colour.

    Each animal's fixes must be in the order of time. No line crosses a missed fix.

    Args:
        animals: Whose each fix is, if there are several.
        degrees: Whether x and y are longitude and latitude.
    """
    from matplotlib.collections import LineCollection

    codes = np.zeros(np.shape(x), int) if animals is None else as_labels(animals, sort=False)[0]
    if not np.shape(x) == np.shape(y) == np.shape(states) == codes.shape:
        raise ValueError("x, y, states and animals need one value for each fix.")
    order = np.argsort(codes, kind="stable")
    places = np.stack([np.asarray(x, float), np.asarray(y, float)], -1)[order]
    states, codes = np.asarray(states)[order], codes[order]
    if degrees:  # so that a track across the date line stays in one piece
        is_given = np.isfinite(places[:, 0])
        places[is_given, 0] = np.unwrap(places[is_given, 0], period=360)
    steps = np.stack([places[:-1], places[1:]], 1)
    is_step = (codes[:-1] == codes[1:]) & np.isfinite(steps).all((1, 2))

    n_states = len(state_names or ()) or int(states.max(initial=0)) + 1
    colours, labels = style.state_colours(n_states), style.state_labels(n_states, state_names)
    entries = []
    for state in np.unique(states[states >= 0]):
        colour = colours[state]
        own = steps[is_step & (states[:-1] == state)]
        ax.add_collection(LineCollection(list(own), colors=[colour], linewidths=0.8))
        # The first states have the shortest steps, so that the others would hide them.
        look = {"color": colour, "markersize": 3, "zorder": 2 + 1 / (1 + state)}
        entries.append((*ax.plot(*places[states == state].T, ".", **look), labels[state]))
    stretch = 1 / np.cos(np.radians(np.nanmean(places[:, 1]))) if degrees else 1
    ax.set_aspect(stretch, adjustable="datalim")
    ax.locator_params(nbins=5)
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.set(xlabel="longitude" if degrees else "x", ylabel="latitude" if degrees else "y")
    style.add_legend(ax, entries, markerscale=3)
    return ax
