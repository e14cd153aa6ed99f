"""Standard errors from the exact Hessian, and what to say where there are none."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.information import longest_steps
from jaxhmm.fitting.objective import Penalty, log_prior
from jaxhmm.host import special
from jaxhmm.models import AbstractModel
from jaxhmm.parameters import Parameter, map_parameters, names
from jaxhmm.parameters.layout import Kind
from jaxhmm.parameters.links import ANGLE, POSITIVE, PROBABILITY, REAL, SIMPLEX, Link, log

if TYPE_CHECKING:
    import pandas as pd

MOST_COEFFICIENTS = 2000
NUMBERS_AT_ONCE = 2**23
FLAT = 1e-3  # information on a bounded link, where it means a standard error above 30
RIDGE = 1e-6  # an eigenvalue of the information with a unit diagonal
DEPENDENCE = 0.01  # how far a quantity may lie along those before it has no standard error
NEAR_LIMIT = 5.0  # on a bounded link


class Quantities(NamedTuple):
    labels: list[str]
    link: Link
    """The scale on which their intervals are symmetric."""
    values: Any
    """On that scale."""


def _of_parameter(parameter: Parameter, states: tuple[str, ...] | None) -> Iterator[Quantities]:
    def entries(chosen: np.ndarray, link: Link, values: Any) -> Quantities:
        labels = [
            names.entry_name(parameter, tuple(i), states) for i in np.argwhere(chosen).tolist()
        ]
        return Quantities(labels, link, jnp.ravel(values)[np.flatnonzero(chosen)])

    if parameter.slope_effects:
        own = names.coefficients(parameter, states)
        yield Quantities(list(own), REAL, jnp.array(list(own.values())))
    if parameter.effects or not parameter.layout.n_free:
        return
    is_free, link = np.isin(parameter.layout.kinds, (Kind.FREE, Kind.REFERENCE)), parameter.link
    if link == SIMPLEX:
        logs, size = parameter.working, is_free.shape[-1]
        others = jnp.where(np.eye(size, dtype=bool), 0, jnp.exp(logs)[..., None, :]).sum(-1)
        yield entries(
            is_free & (is_free.sum(-1, keepdims=True) > 1), PROBABILITY, logs - log(others)
        )
    elif link.event_ndim:
        is_variance = np.eye(is_free.shape[-1], dtype=bool)
        yield entries(is_free & is_variance, POSITIVE, log(jnp.abs(parameter.value)))
        yield entries(is_free & ~is_variance, REAL, parameter.value)
    else:
        yield entries(
            is_free,
            REAL if link == ANGLE else link,
            parameter.value if link == ANGLE else parameter.eta,
        )


def _of_function(result: Any) -> Iterator[Quantities]:
    for name, values in (result if isinstance(result, Mapping) else {"value": result}).items():
        labels = [f"{name}{list(index) or ''}" for index in np.ndindex(jnp.shape(values))]
        yield Quantities(labels, REAL, jnp.ravel(jnp.asarray(values, float)))


@functools.partial(jax.jit, static_argnames="penalty")
def _information(
    coordinates: Coordinates, data: Sequences, point: Array, penalty: Penalty | None
) -> Array:
    def objective(point: Array) -> Array:
        model = coordinates.model(point)
        return model.log_likelihood(data) + log_prior(model, penalty)

    def column(direction: Array) -> Array:
        return -jax.jvp(jax.grad(objective), (point,), (direction,))[1]

    per_column = data.n_steps * len(data.lengths) * coordinates.template.n_states**2
    return lax.map(
        column,
        jnp.eye(len(point)),
        batch_size=min(len(point), max(1, NUMBERS_AT_ONCE // per_column)),
    )


class Uncertainty:
    """The inverse of the information, but for the directions in which the likelihood is flat."""

    def __init__(self, model: AbstractModel, data: Sequences, penalty: Penalty | None):
        coordinates = self._coordinates = Coordinates(model, data)
        if coordinates.size > MOST_COEFFICIENTS:
            raise ValueError(
                f"Standard errors take up to {MOST_COEFFICIENTS:,} coefficients, "
                f"not {coordinates.size:,}."
            )
        self._point = coordinates.vector(model)
        data = model.distinct(data, np.array([0, len(data.lengths)]))[0]
        with jax.enable_x64(True):
            information = np.asarray(
                _information(coordinates.anonymous(), data, self._point, penalty)
            )
        if not np.isfinite(information).all():
            raise ValueError("The Hessian is not finite at the estimates.")
        is_bounded = np.isfinite(longest_steps(coordinates))
        self._is_flat = information.diagonal() <= np.where(is_bounded, FLAT, 0)
        self._scales = np.sqrt(information.diagonal()[~self._is_flat])
        kept = (
            information[np.ix_(~self._is_flat, ~self._is_flat)]
            / self._scales
            / self._scales[:, None]
        )
        sizes, axes = np.linalg.eigh((kept + kept.T) / 2)
        is_ridge = sizes < RIDGE
        self._ridges, self._root = axes[:, is_ridge], axes[:, ~is_ridge] / np.sqrt(sizes[~is_ridge])

    def table(self, of: Callable[[Any], Any] | None, level: float) -> "pd.DataFrame":
        import pandas as pd

        groups: list[Quantities] = []

        def quantities(point: Array) -> Array:
            model = map_parameters(lambda p: p.anchored(True), self._coordinates.model(point))
            each = (
                [_of_function(of(model))]
                if of
                else [_of_parameter(p, model.state_names) for p in model.parameters.values()]
            )
            groups[:] = [group for own in each for group in own]
            return jnp.concatenate([jnp.zeros(0), *(group.values for group in groups)])

        with jax.enable_x64(True):
            twice = jax.jacfwd(lambda point: (quantities(point),) * 2, has_aux=True)
            jacobian, values = jax.device_get(jax.jit(twice)(self._point))
        errors = self._errors(jacobian, is_on_link=of is None)
        reach, ends = special().ndtri((1 + level) / 2), np.cumsum([len(g.labels) for g in groups])
        parts = zip(groups, np.split(values, ends), np.split(errors, ends), strict=False)
        return pd.concat(
            [pd.DataFrame(_columns(g.link, z, se, reach), pd.Index(g.labels)) for g, z, se in parts]
        )

    def _errors(self, jacobian: np.ndarray, is_on_link: bool) -> np.ndarray:
        """NaN for a quantity that moves where the likelihood does not."""
        scaled = jacobian[:, ~self._is_flat] / self._scales
        errors = np.linalg.norm(scaled @ self._root, axis=1)
        along_flat = np.abs(jacobian[:, self._is_flat]).max(1, initial=0)
        is_unknown = along_flat > (DEPENDENCE if is_on_link else errors)
        is_unknown |= np.linalg.norm(scaled @ self._ridges, axis=1) > DEPENDENCE * np.linalg.norm(
            scaled, axis=1
        )
        return np.where(is_unknown, np.nan, errors)


def _columns(link: Link, values: np.ndarray, errors: np.ndarray, reach: float) -> dict[str, Any]:
    with jax.enable_x64(True), np.errstate(all="ignore"):
        slopes = np.asarray(
            jax.jvp(link.from_real, (jnp.asarray(values),), (jnp.ones(len(values)),))[1]
        )
        lower = link.from_real(values - reach * errors)
        upper = link.from_real(values + reach * errors)
    is_at_limit = link.has_boundary & (np.abs(values) > NEAR_LIMIT)
    notes = np.where(np.isnan(errors), np.where(is_at_limit, "boundary", "not identifiable"), "")
    return {
        "estimate": link.from_real(values),
        "se": np.abs(slopes) * errors,
        "lower": lower,
        "upper": upper,
        "note": notes,
    }
