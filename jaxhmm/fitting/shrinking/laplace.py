"""The likelihood with its shrunk coefficients integrated out by the Laplace approximation.

Its gradient needs third derivatives. Those and the second come from central differences of the
search's exact gradient, a small share of a standard error apart, so that no more is compiled.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxhmm.fitting.probing import measure_curvature
from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.shrinking.arrow import Arrow, Root
from jaxhmm.fitting.shrinking.places import find_places
from jaxhmm.host import on_threads, replace
from jaxhmm.optimizers.hosted import climb_from_host, on_host
from jaxhmm.optimizers.objective import Evaluation, evaluate
from jaxhmm.parameters.blocks import log_sds_of, with_shrinkage

SECOND_STEP, THIRD_STEP = 2e-4, 5e-3  # standard errors, for derivatives of these orders
MODE_TOLERANCE, MODE_EVALUATIONS = 1e-10, 300
WIDEST = 2.0  # a coefficient's sd given the data, in its sds without them
NODES = np.linspace(-6, 6, 25)  # standard errors
NEAR_MODE = 1e-6  # the rise that may be left where rounding stops a climb


class Mode(NamedTuple):
    """The most probable inner coefficients, given the outer ones and the sds."""

    point: np.ndarray
    log_sds: np.ndarray
    at_point: Evaluation
    """Of the likelihood and any priors, without the shrinkage."""
    information: Arrow
    """Likewise, on the inner coefficients."""
    root: Root
    """Of their covariance."""


class Marginal(NamedTuple):
    value: float
    by_outer: np.ndarray
    by_log_sds: np.ndarray


class Laplace:
    def __init__(self, problem: Problem, point: np.ndarray):
        """Near a point where the joint density is highest, under the sds of the problem's model."""
        self._log_sds = log_sds_of(problem.model)
        self._likelihood = with_shrinkage(problem.objective, log_sd=np.inf + 0 * self._log_sds)
        self.longest_steps = np.asarray(self._likelihood.longest_step)
        if self._likelihood.measured_curvature is not None:
            curvature = measure_curvature(self._likelihood, point[None], self._evaluate_each)
            self._likelihood = replace(self._likelihood, measured_curvature=curvature)
        with jax.enable_x64(True):
            self._likelihood = jax.device_put(self._likelihood)
            curvature = evaluate(
                with_shrinkage(self._likelihood, log_sd=self._log_sds), point
            ).curvature
        self.scales = np.minimum(curvature**-0.5, self.longest_steps)
        self.places = find_places(problem.coordinates, lambda x: self.times(point, x), self.scales)

    def _evaluate(self, point: np.ndarray) -> Evaluation:
        with jax.enable_x64(True):
            return evaluate(self._likelihood, point)

    def _evaluate_each(self, points: np.ndarray) -> Evaluation:
        """At points along any first axes."""
        each = on_threads(self._evaluate, points.reshape(-1, points.shape[-1]))
        return jax.tree.map(lambda *x: np.reshape(x, points.shape[:-1] + x[0].shape), *each)

    def _either_side(self, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if not steps.size:
            return np.stack([steps, steps])
        return np.asarray(self._evaluate_each(np.stack([point + steps, point - steps])).gradient)

    def times(self, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The information times a direction, or rows of them, about a standard error long."""
        ahead, behind = self._either_side(point, SECOND_STEP * directions)
        return (behind - ahead) / (2 * SECOND_STEP)

    def embedded(self, inner: np.ndarray) -> np.ndarray:
        whole = np.zeros((*inner.shape[:-1], len(self.scales)))
        whole[..., self.places.inner] = inner
        return whole

    def first_mode(self, point: np.ndarray) -> Mode | None:
        scales = self.scales[self.places.inner]
        guess = Arrow.of_products(lambda x: x / scales**2, scales, self.places.shape).root()
        return guess and self._climb(point, self._log_sds, guess)

    def mode(self, point: np.ndarray, log_sds: np.ndarray, near: Mode) -> Mode | None:
        """From a start in `point`. None if there is no proper maximum."""
        guess = near.information.plus(self.places.precision(log_sds)).root()
        return self._climb(point, log_sds, guess or near.root)

    def _climb(self, start: np.ndarray, log_sds: np.ndarray, guess: Root) -> Mode | None:
        """In the coordinates where the guessed covariance is 1, so the first step is Newton's."""
        inner, precision = self.places.inner, self.places.precision(log_sds)
        zeros = np.zeros(len(inner))

        def joint(z: np.ndarray) -> tuple[Evaluation, tuple[np.ndarray, Evaluation]]:
            point = start + self.embedded(guess.times(z))
            own, pull = self._evaluate(point), precision * point[inner]
            gradient = guess.transposed_times(np.asarray(own.gradient)[inner] - pull)
            value = own.value - pull @ point[inner] / 2
            return on_host(value, gradient), (point, own)

        summit = climb_from_host(joint, zeros, zeros + np.inf, MODE_TOLERANCE, MODE_EVALUATIONS)
        if summit.found is None or summit.at_point.promise > NEAR_MODE:
            return None
        point, at_point = summit.found
        information = Arrow.of_products(
            lambda x: self.times(point, self.embedded(x))[:, inner],
            np.minimum(np.sqrt(guess.variances()), self.scales[inner]),
            self.places.shape,
        )
        root = information.plus(precision).root()
        return root and Mode(point, log_sds, at_point, information, root)

    def is_degenerate(self, mode: Mode) -> bool:
        """Whether a peak is about to split in two, where the approximation grows without bound."""
        widening = self.places.precision(mode.log_sds) * mode.root.variances()
        return bool(widening.max() > WIDEST**2)

    def log_integral(self, mode: Mode, is_integrated: np.ndarray) -> float:
        """Over the coefficients of the flagged sds, with the others held."""
        places = self.places
        precision, is_kept = places.precision(mode.log_sds), is_integrated[places.groups]
        root = mode.information.plus(precision).only(is_kept).root()
        assert root is not None
        densities = (np.log(precision) - precision * mode.point[places.inner] ** 2) / 2
        return float(mode.at_point.value + densities[is_kept].sum() + root.log_determinant())

    def error(self, mode: Mode) -> float:
        """About how far the log-integral is too high, by quadrature along each individual's axes.

        The gradient gives every individual's slope at once, and its log-density follows from that.
        """
        from scipy.integrate import cumulative_simpson

        places, total = self.places, 0.0
        precision, n_own = places.precision(mode.log_sds), math.prod(places.shape)

        def slopes(axis: np.ndarray, place: float) -> np.ndarray:
            point = mode.point + place * self.embedded(axis)
            gradient = np.asarray(self._evaluate(point).gradient)[places.inner]
            along = (gradient - precision * point[places.inner]) * axis
            return along[:n_own].reshape(places.shape).sum(1)

        for axis in mode.root.axes()[: places.shape[1]]:
            logs = cumulative_simpson([slopes(axis, x) for x in NODES], x=NODES, axis=0, initial=0)
            areas = np.exp(logs - logs[len(NODES) // 2]).sum(0) / np.exp(-(NODES**2) / 2).sum()
            total -= np.log(areas).sum()
        return float(total)

    def marginal(self, mode: Mode) -> Marginal:
        """The log-integral over all inner coefficients, and its gradient as the mode follows."""
        places, point, root = self.places, mode.point, mode.root
        gradient, precision = np.asarray(mode.at_point.gradient), places.precision(mode.log_sds)
        ahead, behind = self._either_side(point, THIRD_STEP * self.embedded(root.axes()))
        # The gradient of the root's log-determinant.
        tilt = (ahead + behind - 2 * gradient).sum(0) / (2 * THIRD_STEP**2)

        # What the climb left undone enters to first order, and the tilt acts through the mode.
        left = gradient[places.inner] - precision * point[places.inner]
        shift = root.solve(tilt[places.inner] + left)
        value = self.log_integral(mode, np.ones(len(mode.log_sds), bool))
        value += tilt[places.inner] @ root.solve(left)
        length = np.abs(shift / self.scales[places.inner]).max() or 1.0
        coupling = length * self.times(point, self.embedded(shift / length))
        squares = point[places.inner] * (point[places.inner] + 2 * shift) + root.variances()
        by_outer = (gradient + tilt - coupling)[places.outer]
        return Marginal(float(value), by_outer, places.by_group(precision * squares - 1))
