"""What was observed, against the envelope of what the model would give."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm.host import special
from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WHOLE_TAIL = 300  # this many of the lowest and the highest values are always drawn
BETWEEN_TAILS = 1500


def normal_quantiles(values: ArrayLike, ax: "Axes | None" = None, *, level: float = 0.95) -> "Axes":
    """Draw sorted values against normal quantiles, in a pointwise envelope for independent ones."""
    ax, values, functions = style.axes_or_new(ax, 4.8), np.asarray(values, float), special()
    values = np.sort(values[~np.isnan(values)])
    if not (n := len(values)):
        raise ValueError("There are no values to draw.")
    ranks = _thinned_ranks(n)
    expected = functions.ndtri((ranks + 0.5) / n)
    lower, upper = (
        functions.ndtri(functions.betaincinv(ranks + 1, n - ranks, tail))
        for tail in ((1 - level) / 2, (1 + level) / 2)
    )
    ax.fill_between(expected, lower, upper, color=style.PALE, linewidth=0)
    ax.plot(expected, expected, color=style.GREY, linewidth=1)
    ax.plot(expected, values[ranks], ".", color=style.INK, markersize=3)
    return style.label_axes(ax, "normal quantile", "observed quantile")


def _thinned_ranks(n: int) -> np.ndarray:
    if n <= 2 * WHOLE_TAIL + BETWEEN_TAILS:
        return np.arange(n)
    reach, tail = special().ndtri(WHOLE_TAIL / n), np.arange(WHOLE_TAIL)
    between = n * special().ndtr(np.linspace(reach, -reach, BETWEEN_TAILS))
    return np.unique(np.r_[tail, between.astype(int), n - 1 - tail])


def envelope(
    places: Sequence[Any] | np.ndarray,
    observed: ArrayLike,
    lower: ArrayLike,
    centre: ArrayLike,
    upper: ArrayLike,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw observed values in their intervals, and mark those outside. Places may be names."""
    ax, x = style.axes_or_new(ax), np.asarray(places)
    observed, lower, upper = (np.asarray(own, float) for own in (observed, lower, upper))
    if x.dtype.kind in "iuf":
        band = ax.fill_between(x, lower, upper, color=style.PALE, linewidth=0)
        (middle,) = ax.plot(x, centre, color=style.GREY, linewidth=1)
    else:
        x = np.arange(len(x))
        band = ax.vlines(x, lower, upper, style.PALE, linewidths=12)
        (middle,) = ax.plot(x, centre, "_", color=style.GREY, markersize=12)
        style.name_ticks(ax, list(places))
        ax.set_xlim(-0.5, len(x) - 0.5)
    is_outside = (observed < lower) | (observed > upper)
    (inside,) = ax.plot(x[~is_outside], observed[~is_outside], "o", color=style.INK, markersize=3)
    (outside,) = ax.plot(x[is_outside], observed[is_outside], "D", color=style.ALARM, markersize=4)
    entries = [((band, middle), "model"), (inside, "observed")]
    style.add_legend(ax, [*entries, (outside, "outside")] if is_outside.any() else entries)
    return ax
