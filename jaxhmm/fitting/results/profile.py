"""The profile likelihood of any reported or derived quantity.

A spring pulls the quantity towards a target. Wherever the search then ends is exactly on the
profile, so no parameter has to be solved for, and the target need not be met.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.results.intervals import Estimated, normal_reach
from jaxhmm.fitting.results.uncertainty import Measure, model_at
from jaxhmm.fitting.stage import Stage
from jaxhmm.host import replace
from jaxhmm.optimizers.multistart import AGREEMENT
from jaxhmm.optimizers.objective import Evaluation, Scalar, Status, Vector
from jaxhmm.parameters import names
from jaxhmm.parameters.links import ANGLE, wrap

if TYPE_CHECKING:
    import pandas as pd

STIFFNESS = 25.0  # times the information, so that the spring wins wherever the profile bends
FAR = 12.0  # on the link of a probability, which is then as good as 0 or 1
MOST_STEPS = 24  # that double where the profile is flat, so the last is millions of errors long
SMALL_RISE, PRECISION = 0.3, 1e-3  # of the root of the deviance


class Profile(NamedTuple):
    """An interval that is open ends at the limit of the quantity's range."""

    estimate: float
    lower: float
    upper: float
    curve: "pd.DataFrame"
    """The points that were found, with the columns `value` and `log_likelihood`."""


class _Spring(eqx.Module):
    coordinates: Coordinates
    data: Sequences
    index: Any
    target: Any
    stiffness: Any
    is_angle: bool = eqx.field(static=True)
    measure: Measure = eqx.field(static=True)

    @jax.jit
    def stretch(self, point: Vector) -> Scalar:
        groups = self.measure(model_at(self.coordinates, point), self.data)
        stretch = jnp.concatenate([own.values for own in groups])[self.index] - self.target
        return wrap(stretch) if self.is_angle else stretch


class _Pulled(Likelihood):
    spring: _Spring

    def __init__(self, likelihood: Likelihood, spring: _Spring):
        for field in dataclasses.fields(likelihood):
            setattr(self, field.name, getattr(likelihood, field.name))
        self.spring = spring

    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        free, stiffness = super().evaluate(point, carefully), self.spring.stiffness
        stretch, slope = jax.value_and_grad(self.spring.stretch)(point)
        return free._replace(
            value=free.value - stiffness * stretch**2 / 2,
            gradient=free.gradient - stiffness * stretch * slope,
            curvature=free.curvature + stiffness * slope**2,
        )


class _Point(NamedTuple):
    value: float
    """Of the quantity, on its link scale."""
    drop: float
    """How far the log-likelihood is below its maximum."""
    point: np.ndarray

    @property
    def root(self) -> float:
        return np.sqrt(2 * max(self.drop, 0))


@dataclasses.dataclass
class _Walk:
    """Away from the maximum, each search starting where the nearest one ended."""

    problem: Problem
    spring: _Spring
    maximum: float
    unit: float
    found: dict[float, _Point]
    """By target."""

    def at(self, target: float) -> _Point:
        if target in self.found:
            return self.found[target]
        problem, nearest = self.problem, min(self.found, key=lambda other: abs(other - target))
        spring = replace(self.spring, target=np.float64(target))
        objective = _Pulled(problem.objective, spring)
        stage = Stage("Profiling", problem, problem.data, problem.ends, objective, None)
        ended = stage.maximise(
            self.found[nearest].point[None, None], problem.settings.max_evaluations
        )
        with jax.enable_x64(True):
            stretch = float(spring.stretch(ended.points[0]))
        drop = self.maximum - ended.values[0] - spring.stiffness * stretch**2 / 2
        if drop < -AGREEMENT or ended.statuses[0] == Status.COLLAPSED:
            raise ValueError(
                "Along this profile the likelihood rises above the fit's, so the fit is only a "
                "local maximum. Fit with more starts, or bound a spread that collapses."
            )
        self.found[target] = _Point(target + stretch, drop, ended.points[0])
        return self.found[target]

    def limit(self, start: float, side: int, reach: float, far: float) -> float:
        """Where the root of the deviance is `reach`, or infinity if it stays lower."""
        from scipy.optimize import brentq

        inner, step = start, self.unit / 2
        for _ in range(MOST_STEPS):
            if side * inner >= far:
                break
            outer = float(np.clip(inner + side * step, -far, far))
            if self.at(outer).root > reach:
                misfit = functools.partial(self._misfit, reach)
                target: Any = brentq(misfit, inner, outer, xtol=PRECISION * min(step, self.unit))
                return self._checked(self.at(target)).value
            is_flat = self.at(outer).root - self.at(inner).root < SMALL_RISE
            inner, step = outer, step * (2 if is_flat else 1)
        return side * np.inf

    def _checked(self, found: _Point) -> _Point:
        """A bound on the model's states would bend the profile, and so close the interval."""
        doubt = self.problem.coordinates.finished(found.point).doubt(self.problem.data)
        if doubt is not None:
            raise ValueError(f"An end of this interval is in doubt. {doubt}")
        return found

    def _misfit(self, reach: float, target: float) -> float:
        return self.at(target).root - reach


def profile(
    problem: Problem,
    maximum: float,
    measure: Measure,
    estimated: list[Estimated],
    name: str,
    level: float,
) -> Profile:
    """For a problem whose model is the fitted one."""
    import pandas as pd

    rows = [(own, k) for own in estimated for k in range(len(own.errors))]
    labels = [own.quantities.labels[k] for own, k in rows]
    names.check_known("estimate", name, labels)
    own, k = rows[labels.index(name)]
    group, start, error = own.quantities, float(own.quantities.values[k]), own.errors[k]
    link, reach = group.link, normal_reach(level)
    unit = error if error > 0 else max(1, abs(start) / 10)
    unit = min(unit, link.longest_step(()), 1 if link.has_boundary else np.inf)
    far = FAR if np.isfinite(link.upper - link.lower) else np.inf

    numbers = np.int32(labels.index(name)), np.float64(start), np.float64(STIFFNESS / unit**2)
    spring = _Spring(problem.coordinates, problem.data, *numbers, link == ANGLE, measure)
    best = _Point(start, 0.0, problem.coordinates.vector(problem.model))
    walk = _Walk(problem, spring, maximum, unit, {start: best})
    limits = np.array([walk.limit(start, side, reach, far) for side in (-1, 1)])

    values, drops = np.array(sorted(point[:2] for point in walk.found.values())).T
    curve = pd.DataFrame({"value": group.natural(values), "log_likelihood": maximum - drops})
    estimate, lower, upper = group.natural(np.r_[start, limits]).tolist()
    return Profile(estimate, lower, upper, curve)
