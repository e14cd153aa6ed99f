"""The sds of smooths and random effects, which are sampled with the coefficients that they shrink.

A point has the coefficients and then the log-sds. The less the data say of a coefficient, the more
the sampler measures it in its own sd, or a small sd would squeeze it into a funnel.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxhmm.bayes.space import Space
from jaxhmm.fitting.shrinking.places import placed_blocks
from jaxhmm.host import namespace
from jaxhmm.parameters.links import softplus

LOG_SD_WIDTH = 0.5  # a first guess at the posterior sd of a log-sd
LEAST_SD = 0.5  # to start from, in standard errors of the best known coefficient
MOST_SD = 30.0  # to start from, in scales of its prior


class Hierarchy(NamedTuple):
    """Without smooths or random effects, its arrays are empty."""

    shrunk: np.ndarray
    """The places of the shrunk coefficients in a point."""
    sds: np.ndarray
    """For each of them, the place of its log-sd."""
    stiffness: np.ndarray
    dependence: np.ndarray
    """For each, the share of its precision that comes from its sd and not from the data."""
    log_scales: np.ndarray
    """Of each sd's half-Cauchy prior."""
    centre: np.ndarray
    """The fitted point, with its sds moved off their limits."""

    @classmethod
    def of(
        cls, space: Space, point: np.ndarray, information: np.ndarray, widths: np.ndarray
    ) -> Self:
        """From each coefficient's information, and the width of its default prior."""
        sds, stiffness = np.zeros(space.size, int), np.zeros(space.size)
        centre, known, log_scales = point.copy(), np.abs(information) + widths**-2.0, []
        for block in placed_blocks(space):
            own = block.shrinkage.stiffness
            mean_square = block.effect.mean_square if block.effect else 1.0
            spread = np.sqrt(mean_square * np.sum(1 / own[own > 0]))  # of the term, at an sd of 1
            for places in block.coefficients.T:
                sd = space.size + len(log_scales)
                sds[places], stiffness[places] = sd, own
                log_scales.append(np.log(np.median(widths[places]) / spread))
                least = np.log(LEAST_SD * np.sqrt(own / known[places])[own > 0].min())
                centre[sd] = np.clip(centre[sd], least, log_scales[-1] + np.log(MOST_SD))
        shrunk = np.flatnonzero(stiffness)
        precision = stiffness[shrunk] * np.exp(-2 * centre[sds[shrunk]])
        dependence = precision / (precision + known[shrunk])
        return cls(shrunk, sds[shrunk], stiffness[shrunk], dependence, np.array(log_scales), centre)

    def widths(self, of_defaults: np.ndarray) -> np.ndarray:
        """About the prior's sd in each coordinate of a point."""
        widths = np.r_[of_defaults, np.full(len(self.log_scales), LOG_SD_WIDTH)]
        widths[self.shrunk] = np.exp(self.centre[self.sds]) / np.sqrt(self.stiffness)
        return widths

    def log_stretches(self, point: Any) -> Any:
        """Of each shrunk coefficient, against the sampler's own measure of it."""
        return self.dependence * (point[..., self.sds] - self.centre[self.sds])

    def stretched(self, point: Any, power: int = 1) -> Any:
        factors = namespace(point, self.dependence).exp(power * self.log_stretches(point))
        return self.with_shrunk(point, point[..., self.shrunk] * factors)

    def with_shrunk(self, point: Any, values: Any) -> Any:
        if not isinstance(point, np.ndarray):
            return point.at[..., self.shrunk].set(values)
        point = point.copy()
        point[..., self.shrunk] = values
        return point

    def log_density(self, point: Any) -> Any:
        """Of the shrunk coefficients and the log-sds."""
        xp, own = namespace(point), point[self.sds]
        normals = -own - self.stiffness * (point[self.shrunk] * xp.exp(-own)) ** 2 / 2
        log_sds = point[len(point) - len(self.log_scales) :]
        return normals.sum() + (log_sds - softplus(2 * (log_sds - self.log_scales))).sum()
