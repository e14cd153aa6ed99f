"""Estimates along a covariate, with their bands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxhmm.data.cells import as_labels, as_numbers, holds_labels
from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 2000
DASHES, MARKERS = ("-", "--", ":", "-."), "os^D"
DODGE = 0.4  # of the distance between two levels of a factor


class Curve(NamedTuple):
    label: str
    colour: Any
    kind: int
    """Tells apart curves of one colour."""
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def bands(covariate: Any, curves: Sequence[Curve], ax: "Axes | None" = None) -> "Axes":
    """Draw lines along an array of numbers, or points at the levels of a factor."""
    ax = style.axes_or_new(ax)
    draw = _at_levels if holds_labels(covariate) else _along_numbers
    artists = draw(covariate, curves, ax)
    if len(curves) > 1:
        style.add_legend(ax, [(x, own.label) for x, own in zip(artists, curves, strict=True)])
    return ax


def _along_numbers(covariate: Any, curves: Sequence[Curve], ax: "Axes") -> list[Any]:
    x, artists = as_numbers(covariate, "The covariate"), []
    rows = np.argsort(x)[: np.isfinite(x).sum()]
    if len(rows) > MOST_POINTS:
        evenly = np.linspace(x[rows[0]], x[rows[-1]], MOST_POINTS)
        rows = rows[np.unique(np.searchsorted(x[rows], evenly))]
    for _, colour, kind, estimate, lower, upper in curves:
        ax.fill_between(x[rows], lower[rows], upper[rows], color=colour, alpha=0.2, linewidth=0)
        artists += ax.plot(x[rows], estimate[rows], DASHES[kind % len(DASHES)], color=colour)
    return artists


def _at_levels(covariate: Any, curves: Sequence[Curve], ax: "Axes") -> list[Any]:
    (codes, levels), artists = as_labels(covariate), []
    found, rows = np.unique(codes, return_index=True)
    rows = rows[found >= 0]
    for k, (_, colour, kind, estimate, lower, upper) in enumerate(curves):
        x = codes[rows] + DODGE * ((k + 0.5) / len(curves) - 0.5)
        ax.vlines(x, lower[rows], upper[rows], colors=[colour])
        artists += ax.plot(x, estimate[rows], MARKERS[kind % len(MARKERS)], color=colour)
    style.name_ticks(ax, levels)
    ax.set_xlim(-0.5, len(levels) - 0.5)
    return artists
