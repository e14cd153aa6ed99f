"""Measuring the curvature of a model that does not know its own information."""

from collections.abc import Callable

import jax
import numpy as np

from jaxhmm.fitting.information import fading
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.optimizers.lbfgs import rounding
from jaxhmm.optimizers.objective import Evaluation

MOST_PROBED = 256  # coefficients; the others, and a network's weights, get the probed ones' median
PROBE = 0.1  # on a bounded link, or as a share of the value
RESCALINGS = 8


def measure_curvature(
    likelihood: Likelihood, points: np.ndarray, evaluate: Callable[[np.ndarray], Evaluation]
) -> np.ndarray:
    """By differences of the gradient at a point for each data set. Only the units must be right.

    `evaluate` takes points `[count, datasets, coefficients]`.
    """
    coordinates = likelihood.coordinates
    is_own = coordinates.per_coefficient(coordinates.template, lambda _: 1, lambda *_: 1, 0)
    probed = np.flatnonzero(is_own)[:MOST_PROBED]
    axes = (probed[:, None] == np.arange(points.shape[1]))[:, None]
    is_unbounded, own = np.isinf(likelihood.longest_step[probed, None]), points.T[probed]
    steps = PROBE * np.where(is_unbounded & (own != 0), np.abs(own), 1)
    measured = np.ones(steps.shape)
    centre, bends = jax.tree.map(lambda x: x[0], evaluate(points[None])), np.zeros(steps.shape)
    noise, is_off = rounding(centre.value), np.ones(steps.shape, bool)
    for _ in range(RESCALINGS if len(probed) else 0):
        due = np.flatnonzero(is_off.any(1))
        nudged = evaluate((points + (axes * steps[..., None])[due]).astype(points.dtype))
        bends[due] = _bends(centre, nudged, probed[due], steps[due])
        is_clear = (bends > 100 * noise) & (bends < np.inf)
        measured = np.where(is_clear, bends / steps**2, measured)
        # Only an unbounded coordinate can be in any units, so that a step may be far off.
        is_off = (
            is_unbounded & (~is_clear | (bends > np.maximum(1, 1e6 * noise))) & (noise < np.inf)
        )
        if not is_off.any():
            break
        # A step so long that it takes a state out of use bends no more for being longer.
        factors = np.where(bends > 1, np.clip(bends, 1e4, 1e8) ** -0.5, 1e3)
        steps = np.where(is_off, steps * factors, steps)
    curvature = np.ones(points.shape) * (np.median(measured) if len(probed) else 1)
    curvature[:, probed] = measured.T
    curvature /= fading(points, likelihood.boundary_kinds.is_probability)
    return curvature.astype(points.dtype)


def _bends(
    centre: Evaluation, nudged: Evaluation, coordinates: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The curvature times each step's square. A step onto a plateau shows only in the value."""
    before = centre.gradient.T[coordinates] * steps
    after = nudged.gradient[np.arange(len(steps)), :, coordinates] * steps
    with np.errstate(invalid="ignore"):
        bends = np.maximum(np.abs(after - before), 2 * np.abs(nudged.value - centre.value - before))
    return np.where(np.isnan(bends), np.inf, bends)
