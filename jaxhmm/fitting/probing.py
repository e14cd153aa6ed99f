"""Measuring the curvature of a model that does not know its own information."""

from collections.abc import Callable

import numpy as np

from jaxhmm.fitting.information import fading
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.optimizers.lbfgs import rounding

MOST_PROBED = 256  # coefficients; the others, and a network's weights, get the probed ones' median
PROBE = 0.1  # on a bounded link, or as a share of the value
RESCALINGS = 8


def measure_curvature(
    likelihood: Likelihood, points: np.ndarray, values_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """By second differences around a point for each data set. It has only to get the units right.

    `values_at` takes points `[count, datasets, coefficients]`.
    """
    coordinates = likelihood.coordinates
    is_own = coordinates.per_coefficient(coordinates.template, lambda _: 1, lambda *_: 1, 0)
    probed = np.flatnonzero(is_own)[:MOST_PROBED]
    axes = (probed[:, None] == np.arange(points.shape[1]))[:, None]
    is_unbounded, own = np.isinf(likelihood.longest_step[probed, None]), points.T[probed]
    steps = PROBE * np.where(is_unbounded & (own != 0), np.abs(own), 1)
    measured = np.ones(steps.shape)
    for _ in range(RESCALINGS):
        nudges = axes * steps[..., None]
        trials = np.concatenate([points[None], points + nudges, points - nudges])
        values = values_at(trials.astype(points.dtype)).astype(points.dtype)
        with np.errstate(invalid="ignore"):
            bends = np.abs(values[1:].reshape(2, *steps.shape).sum(0) - 2 * values[0])
        bends, noise = np.where(np.isnan(bends), np.inf, bends), rounding(values[0])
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
    return (curvature / fading(points, likelihood.boundary_kinds.is_probability)).astype(
        points.dtype
    )
