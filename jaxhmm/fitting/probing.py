"""Measuring the curvature of a model that does not know its own information."""

from collections.abc import Callable

import numpy as np

from jaxhmm.fitting.information import fading
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.host import replace
from jaxhmm.optimizers.lbfgs import rounding

MOST_PROBED = 256  # coefficients; the others, and a network's weights, get the probed ones' median
PROBE = 0.1  # on a bounded link, or as a share of the value
RESCALINGS = 8


def with_measured_curvature(
    likelihood: Likelihood, point: np.ndarray, values_at: Callable[[np.ndarray], np.ndarray]
) -> Likelihood:
    """By second differences around one point. It only has to get each coordinate's units right."""
    coordinates = likelihood.coordinates
    is_own = coordinates.per_coefficient(coordinates.template, lambda _: 1, lambda *_: 1, 0)
    probed = np.flatnonzero(is_own)[:MOST_PROBED]
    is_unbounded = np.isinf(likelihood.longest_step[probed])
    steps = PROBE * np.where(is_unbounded & (point[probed] != 0), np.abs(point[probed]), 1)
    measured = np.ones(len(probed))
    for _ in range(RESCALINGS):
        nudges = (probed[:, None] == np.arange(len(point))) * steps[:, None]
        points = point + np.concatenate([np.zeros((1, len(point))), nudges, -nudges])
        centre, *values = values_at(points.astype(point.dtype)).astype(point.dtype)
        with np.errstate(invalid="ignore"):
            bends = np.nan_to_num(
                np.abs(np.reshape(values, (2, -1)).sum(0) - 2 * centre), nan=np.inf, posinf=np.inf
            )
        is_clear = (bends > 100 * rounding(centre)) & (bends < np.inf)
        measured = np.where(is_clear, bends / steps**2, measured)
        # Only an unbounded coordinate can be in any units, so that a step may be far off.
        is_off = is_unbounded & (~is_clear | (bends > max(1, 1e6 * rounding(centre))))
        if not is_off.any() or not np.isfinite(centre):
            break
        # A step so long that it takes a state out of use bends no more for being longer.
        factors = np.where(bends > 1, np.clip(bends, 1e4, 1e8) ** -0.5, 1e3)
        steps = np.where(is_off, steps * factors, steps)
    curvature = np.full(len(point), np.median(measured) if len(probed) else 1.0)
    curvature[probed] = measured
    curvature /= fading(point, likelihood.boundary_kinds.is_probability)
    return replace(likelihood, measured_curvature=curvature.astype(point.dtype))
