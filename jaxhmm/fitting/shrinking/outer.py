"""The marginal likelihood as an objective of the coefficients that are not shrunk, and the sds."""

import numpy as np

from jaxhmm.fitting.shrinking.laplace import Laplace, Mode
from jaxhmm.optimizers.hosted import on_host
from jaxhmm.optimizers.objective import Evaluation

WELL_KNOWN = 0.5  # information on a bounded link; with less, a coefficient may be at its boundary
REDUNDANT = 1e-8  # an eigenvalue of the information with a unit diagonal
LONGEST_STEP = 30.0  # standard errors
LOWEST_SD = 1e-5  # of the sd at which a term begins to matter
IDLE = 1e-2  # of that sd; below it a term is as good as absent
LEAST_CURVATURE = 1e-9


class Outer:
    """Its coordinates are steps from a first mode along `axes`, and then one for each sd.

    An sd is a unit times the sinh of its coordinate. That is like a logarithm for a large sd, but
    makes 0, where many end, a maximum like any other.
    """

    def __init__(self, laplace: Laplace, first: Mode):
        self._laplace, self._first, self._best = laplace, first, (-np.inf, first)
        places, scales = laplace.places, laplace.scales
        steps = scales * (places.outer[:, None] == np.arange(len(scales)))
        columns = laplace.times(first.point, steps).T / scales[places.outer]
        self._follows = -first.root.solve(columns[places.inner])  # the mode, as the others move

        own, longest = columns[places.outer], laplace.longest_steps[places.outer]
        self._is_whitened = own.diagonal() > np.where(np.isfinite(longest), WELL_KNOWN, 0)
        profiled = own + columns[places.inner].T @ self._follows
        self._axes, is_redundant = _whitening(profiled, own.diagonal(), self._is_whitened)

        sizes = places.by_group(np.abs(first.information.diagonal()) / places.stiffness)
        sizes /= places.by_group(1 / places.stiffness)
        self._units = np.where(sizes > 0, sizes, np.exp(-2 * first.log_sds)) ** -0.5
        widths, no_sds = np.arcsinh(np.exp(first.log_sds) / self._units), np.zeros(len(sizes), bool)
        self.start = np.r_[np.zeros(len(own)), widths]
        self.is_idle = np.r_[np.zeros(len(own), bool), widths < IDLE]
        self.is_redundant = np.r_[is_redundant, no_sds]
        self.is_bounded = np.r_[~self._is_whitened & np.isfinite(longest), no_sds]
        self.longest_steps = np.r_[
            np.where(self._is_whitened, LONGEST_STEP, longest), np.ones(len(sizes))
        ]

    def evaluate(self, z: np.ndarray) -> tuple[Evaluation, Mode | None]:
        laplace, places, near = self._laplace, self._laplace.places, self._best[1]
        steps, widths = np.split(z, [len(self._axes)])
        start, sds = near.point.copy(), np.hypot(np.sinh(widths), LOWEST_SD)
        start[places.outer] = self._first.point[places.outer] + self._axes @ steps
        start[places.inner] += self._follows @ (start - near.point)[places.outer]
        mode = laplace.mode(start, np.log(self._units * sds), near)
        if mode is None:
            return on_host(-np.inf, 0 * z), None
        value, by_outer, by_log_sds = laplace.marginal(mode)
        self._best = max(self._best, (value, mode), key=lambda pair: pair[0])

        # For normal data, twice the sum of these shares' squares is the information on a log-sd.
        shares = 1 - places.precision(mode.log_sds) * mode.root.variances()
        slopes = np.sinh(widths) * np.cosh(widths) / sds**2
        on_sds = 2 * places.by_group(shares**2) * slopes**2 + np.abs(by_log_sds) / sds**2
        jumps = 1.0 * ((sds < 0.1) & (by_log_sds > 0))  # from 0, where no gradient shows

        curvature, escape = (
            mode.at_point.curvature[places.outer],
            mode.at_point.escape[places.outer],
        )
        gradient = np.r_[self._axes.T @ by_outer, by_log_sds * slopes]
        curvature = np.r_[np.where(self._is_whitened, 1, curvature), on_sds]
        curvature = np.maximum(curvature, np.abs(gradient) / self.longest_steps) + LEAST_CURVATURE
        escape = np.r_[np.where(self._is_whitened, 0, escape), jumps]
        return on_host(value, gradient, curvature, escape), mode

    def degrees_of_freedom(self) -> np.ndarray:
        """Of each sd's coefficients at the first mode, beyond what the outer ones could do."""
        places, first = self._laplace.places, self._first
        shared = (self._follows @ self._axes[:, self._is_whitened]) ** 2
        variances = first.root.variances() + shared.sum(1)
        return np.maximum(places.by_group(1 - places.precision(first.log_sds) * variances), 0)


def _whitening(
    information: np.ndarray, sizes: np.ndarray, is_whitened: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Axes along which the information is 1, and which have none. Other coordinates stay."""
    chosen, scales = np.ix_(is_whitened, is_whitened), sizes[is_whitened] ** -0.5
    scaled = information[chosen] * scales * scales[:, None]
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    axes, is_redundant = np.eye(len(information)), np.zeros(len(information), bool)
    is_redundant[is_whitened] = np.abs(values) < REDUNDANT
    lengths = np.where(is_redundant[is_whitened], 1, np.abs(values)) ** -0.5
    axes[chosen] = scales[:, None] * vectors * lengths
    return axes, is_redundant
