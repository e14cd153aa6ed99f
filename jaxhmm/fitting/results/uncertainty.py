"""Standard errors by the delta method, and what to say where there are none."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.information import longest_steps
from jaxhmm.fitting.objective import Penalty
from jaxhmm.fitting.problem import Problem, Settings
from jaxhmm.fitting.results.hessian import observed_information
from jaxhmm.fitting.results.intervals import Estimated
from jaxhmm.fitting.shrinking.marginal_errors import marginal_axes
from jaxhmm.limits import check_size
from jaxhmm.models import AbstractModel
from jaxhmm.models.relabelling import Relabelling
from jaxhmm.parameters import map_parameters
from jaxhmm.parameters.blocks import log_sds_of, with_shrinkage
from jaxhmm.parameters.links import REAL
from jaxhmm.parameters.quantities import Quantities, of_parameter, of_result

MOST_COEFFICIENTS, MOST_MARGINAL = 2000, 5000
FLAT = 1e-3  # information on a bounded link, where it means a standard error above 30
RIDGE = 1e-6  # an eigenvalue of the information with a unit diagonal
DEPENDENCE = 0.01  # how far a quantity may lie along those before it has no standard error

Measure = Callable[[Any, Any], Sequence[Quantities]]
"""A hashable function of a model and of a pytree of arrays."""


def reported(model: AbstractModel, data: Any) -> list[Quantities]:
    """The rows of a fit's table."""
    each = [of_parameter(p, model.state_names) for p in model.parameters.values()]
    nothing = Quantities([], REAL, jnp.zeros(0))  # a network has no rows
    return [group for own in each for group in own] + model.derived(data) or [nothing]


@dataclasses.dataclass(frozen=True)
class Asked:
    """A user's function of the model as a `Measure`."""

    function: Callable[[Any], Any]

    def __call__(self, model: AbstractModel, _: Any) -> list[Quantities]:
        return list(of_result(self.function(model)))


def measure_of(function: Callable[[Any], Any] | None) -> Measure:
    if function is not None and not callable(function):
        raise TypeError(f"of must be a function of the model, not {function!r:.60}.")
    return reported if function is None else Asked(function)


def model_at(coordinates: Coordinates, point: Array) -> AbstractModel:
    """As users see it, for a point that may be traced. Any log-sds follow its coefficients."""
    model = with_shrinkage(coordinates.model(point), log_sd=point[coordinates.size :])
    return map_parameters(lambda p: p.anchored(True), model)


@functools.partial(jax.jit, static_argnums=0)
def _at_each(measure: Measure, coordinates: Coordinates, points: Array, data: Any) -> Any:
    return lax.map(lambda point: measure(model_at(coordinates, point), data), points)


def measured(
    measure: Measure, coordinates: Coordinates, points: np.ndarray, data: Any
) -> Sequence[Quantities]:
    """With a first axis of these points."""
    with jax.enable_x64(True):
        return jax.device_get(_at_each(measure, coordinates, points, data))


def _principal_axes(information: np.ndarray, is_bounded: np.ndarray) -> tuple[np.ndarray, ...]:
    is_kept = information.diagonal() > np.where(is_bounded, FLAT, 0)
    kept, scales = np.ix_(is_kept, is_kept), np.sqrt(information.diagonal()[is_kept])
    axes, sizes = np.eye(len(information)), np.full(len(information), np.nan)
    sizes[is_kept], vectors = np.linalg.eigh(information[kept] / scales / scales[:, None])
    axes[kept] = vectors.T / scales
    # A curved ridge keeps as much information as the search has left of the gradient.
    sizes[sizes < FLAT * (axes[:, is_bounded] ** 2).sum(1)] = 0
    return axes, sizes


@dataclasses.dataclass(frozen=True, eq=False)
class Uncertainty:
    """The information at the estimates, by its principal axes."""

    coordinates: Coordinates
    point: np.ndarray
    axes: np.ndarray
    """A direction in each row."""
    sizes: np.ndarray
    """The information along each. NaN marks a coordinate in which the likelihood is flat."""
    relabellings: tuple[Relabelling, ...] = ()
    """What has been done to the model since."""

    @classmethod
    def of(cls, model: AbstractModel, data: Sequences, penalty: Penalty | None) -> Self:
        ends, log_sds = np.array([0, len(data.lengths)]), log_sds_of(model)
        problem = Problem(model, data, ends, Settings(penalty=penalty, dtype="float64"), True)
        coordinates = problem.coordinates
        limit = MOST_MARGINAL if len(log_sds) else MOST_COEFFICIENTS
        check_size("coefficients with standard errors", coordinates.size, limit)
        point = coordinates.vector(model)
        if len(log_sds):
            axes, sizes = marginal_axes(problem, point, _principal_axes)
        else:
            information = observed_information(coordinates, data, point, penalty)
            axes, sizes = _principal_axes(information, np.isfinite(longest_steps(coordinates)))
        return cls(coordinates, np.r_[point, log_sds], axes, sizes)

    def after(self, relabelling: Relabelling) -> Self:
        return dataclasses.replace(self, relabellings=(*self.relabellings, relabelling))

    def estimate(self, measure: Measure, arrays: Any = None) -> list[Estimated]:
        """Quantities with their errors. One that moves where the likelihood does not has none."""
        is_flat, is_ridge = np.isnan(self.sizes), self.sizes < RIDGE
        variances = 1 / np.where(is_flat | is_ridge, np.inf, self.sizes)
        weights = np.stack([variances, is_flat, is_ridge, ~is_flat], 1)
        with jax.enable_x64(True):
            groups, lengths = jax.device_get(
                _lengths(
                    measure,
                    self.relabellings,
                    self.coordinates,
                    self.point,
                    self.axes,
                    weights,
                    arrays,
                )
            )
        estimated = []
        for group, (errors, along_flat, along_ridges, along_all) in zip(
            groups, lengths, strict=True
        ):
            is_unknown = along_flat > (errors if isinstance(measure, Asked) else DEPENDENCE)
            is_unknown |= along_ridges > DEPENDENCE * along_all
            estimated.append(Estimated(group, np.where(is_unknown, np.nan, errors)))
        return estimated


@functools.partial(jax.jit, static_argnums=(0, 1))
def _lengths(
    measure: Measure,
    relabellings: tuple[Relabelling, ...],
    coordinates: Coordinates,
    point: Array,
    axes: Array,
    weights: Array,
    arrays: Any,
) -> tuple[Sequence[Quantities], list[Array]]:
    """The quantities, and their gradients' lengths under each column of weights on the axes.

    The axes are taken in turn, as the Jacobian of a million predictions would be too large.
    """

    def at(point: Array) -> Sequence[Quantities]:
        model = model_at(coordinates, point)
        for relabelling in relabellings:
            model = relabelling(model)
        return measure(model, arrays)

    def add(sums: list[Array], row: tuple[Array, Array]) -> tuple[list[Array], None]:
        axis, weight = row
        squares = [group.values**2 for group in jax.jvp(at, (point,), (axis,))[1]]
        return [x + jnp.multiply.outer(weight, y) for x, y in zip(sums, squares, strict=True)], None

    groups = at(point)
    zeros = [jnp.zeros((weights.shape[1], *jnp.shape(group.values))) for group in groups]
    return groups, list(map(jnp.sqrt, lax.scan(add, zeros, (axes, weights))[0]))
