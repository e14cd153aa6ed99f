"""The basis of a smooth: cubic splines that are uncorrelated in the data, from the least bent."""

import dataclasses
from typing import Any

import numpy as np

from jaxhmm.host import Frozen, namespace

SAMPLED = 2**14  # rows, on which the columns are made uncorrelated


@dataclasses.dataclass(frozen=True)
class SplineBasis:
    """It goes on straight beyond its knots, or repeats with their span if it is cyclic."""

    knots: Frozen
    pieces: Frozen
    """`[intervals, 4, columns]`: the polynomials in the share of the span, highest power first."""
    is_cyclic: bool

    def at(self, x: Any) -> Any:
        """The columns along a last axis, in NumPy or JAX."""
        xp, knots = namespace(x), self.knots.array
        span = knots[-1] - knots[0]
        place, starts = (x - knots[0]) / span, (knots[:-1] - knots[0]) / span
        place = place % 1 if self.is_cyclic else place
        inside = xp.clip(place, 0, 1)
        interval = xp.searchsorted(starts, inside, "right") - 1
        t = (inside - xp.asarray(starts)[interval])[..., None]
        a, b, c, d = (xp.asarray(self.pieces.array[:, k])[interval] for k in range(4))
        slope = (3 * a * t + 2 * b) * t + c
        return ((a * t + b) * t + c) * t + d + slope * (place - inside)[..., None]


def learn_basis(x: np.ndarray, n_knots: int, period: float | None) -> tuple[SplineBasis, Any]:
    """A basis with no constant, and each column's stiffness: its integrated squared curvature.

    The knots lie at quantiles of the distinct values, or evenly around the period.
    """
    from scipy.interpolate import CubicSpline

    if period is None:
        knots, heights = np.quantile(np.unique(x), np.linspace(0, 1, n_knots)), np.eye(n_knots)
    else:
        knots, heights = np.linspace(0, period, n_knots + 1), np.eye(n_knots)[np.r_[:n_knots, 0]]
    places = (knots - knots[0]) / np.ptp(knots)

    def through(heights: np.ndarray) -> tuple[SplineBasis, np.ndarray]:
        curves = CubicSpline(places, heights, bc_type="periodic" if period else "natural")
        pieces = Frozen.of(np.moveaxis(curves.c, 0, 1))
        return SplineBasis(Frozen.of(knots), pieces, bool(period)), curves(places, 2)

    heights = heights[:, 1:]
    basis, bends = through(heights)
    # Curvature is linear between knots, so Simpson's rule integrates its square exactly.
    samples = bends[:-1], bends[:-1] + bends[1:], bends[1:]
    roughness = sum(own.T * np.diff(places) / 6 @ own for own in samples)
    rows = basis.at(np.sort(x)[:: max(1, len(x) // SAMPLED)])
    centred = np.r_[rows, heights] - rows.mean(0)  # the knots keep it regular where data lack
    mixing, stiffness = by_stiffness(roughness, centred.T @ centred / len(centred), not period)
    return through((heights - rows.mean(0)) @ mixing)[0], stiffness


def by_stiffness(roughness: Any, moments: Any, n_flat: int) -> tuple[np.ndarray, np.ndarray]:
    """The mixtures of some columns that are orthonormal and add up in their roughness.

    Beside them is each one's roughness: 0 for the first `n_flat`, and 1 for the next.
    """
    from scipy.linalg import eigh

    sizes, mixing = eigh(roughness, moments)
    sizes[:n_flat] = 0
    return mixing * np.where(mixing[-1] < 0, -1, 1), sizes / sizes[int(n_flat)]
