"""Densities that come from elsewhere: a NumPyro distribution, or a neural network."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.arithmetic import safe_log
from jaxhmm.data import Table
from jaxhmm.data.ordering import as_list
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape
from jaxhmm.distributions.supports import COUNTS, REALS, Support
from jaxhmm.host import namespace, replace
from jaxhmm.parameters import Param
from jaxhmm.parameters.effects import Network
from jaxhmm.parameters.links import REAL, Link
from jaxhmm.precision import is_traced


def _range(constraint: Any) -> tuple[float, float]:
    lower = getattr(constraint, "lower_bound", -np.inf)
    return float(lower), float(getattr(constraint, "upper_bound", np.inf))


class NumPyro(AbstractDistribution):
    """A NumPyro distribution of single numbers, such as `jh.NumPyro(dist.Laplace, scale=1.0)`.

    Each of its arguments is a parameter like any other; those that are whole numbers must be given.
    """

    family: Any = eqx.field(static=True)

    def __init__(self, family: Any, **parameters: Any):
        constraints = getattr(family, "arg_constraints", None)
        if not isinstance(family, type) or not isinstance(constraints, dict):
            raise TypeError(f"NumPyro takes a class such as dist.Laplace, not {family!r}.")
        if any(c.event_dim not in (0, NotImplemented) for c in constraints.values()):
            raise TypeError(f"{family.__name__} is no distribution of single numbers.")
        self.family = family
        super().__init__(**parameters)

    @property
    def declared(self) -> dict[str, Natural]:
        return {
            name: Natural(known=True)
            if c.is_discrete is True
            else Natural(Link.between(*_range(c)))
            for name, c in self.family.arg_constraints.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("parameters", ()):
            raise AttributeError(f"NumPyro has no attribute {name!r}.")
        return self.parameters[name].value

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        own = self.family.support
        plain = COUNTS if own.is_discrete is True else REALS
        if isinstance(own, property):  # it depends on the parameters
            return plain
        lower, upper = _range(own)
        return dataclasses.replace(
            plain,
            description=f"values in {own}",
            contains=lambda x: plain.contains(x) & own(x),
            lower=lower,
            upper=upper,
            stand_in=plain.stand_in if own(plain.stand_in) else min(lower + 1, (lower + upper) / 2),
        )

    def _built(self) -> Any:
        values = {name: parameter.value for name, parameter in self.parameters.items()}
        return self.family(**values, validate_args=False)

    def log_density(self, x: Array, *_: Any) -> Array:
        built = self._built()
        if not isinstance(self.family.support, property):
            return built.log_prob(x)
        is_inside = built.support(x)
        feasible = built.support.feasible_like(jnp.zeros(is_inside.shape, x.dtype))
        return jnp.where(is_inside, built.log_prob(jnp.where(is_inside, x, feasible)), -jnp.inf)

    def log_tails(self, x: Array) -> Tails:
        lower = self._built().cdf(x)
        return safe_log(lower), safe_log(1 - lower)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self._built().expand(shape).sample(key).astype(float)

    def means(self) -> Any:
        return self.in_own_precision(lambda own: own._built().mean)


class LogDensity(AbstractDistribution):
    """An Equinox module that gives one row's log-density in each state.

    The module gets the row, of any shape, or the table's `columns` as one vector. It must give a
    normalised density, or a fit can raise the likelihood without bound.
    """

    scores = Natural(REAL)
    columns: tuple[str, ...] | None = eqx.field(static=True)
    event_ndim = None

    def __init__(self, module: Any, columns: Sequence[str] | None = None):
        self.columns = None if columns is None else tuple(as_list(columns))
        super().__init__(Param(source=Network(module, ())))

    @property
    def module(self) -> Any:
        return self.parameters["scores"].network.module

    def columns_read(self, name: str) -> tuple[str, ...]:
        return self.columns or (name,)

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        """The row becomes the network's input. All that the engine sees is whether there is one."""
        scores, rows = self.parameters["scores"], table.stacked(columns)
        scores = replace(scores, effects=(replace(scores.network, names=columns),))
        xp = namespace(rows)
        is_seen = table.any_in_row(~xp.isnan(rows))
        if not is_traced((rows, table.lengths)) and not table.options.get("missing_covariates"):
            is_partial = is_seen & table.any_in_row(xp.isnan(rows)) & table.is_real
            if is_partial.any():
                raise ValueError(
                    f"LogDensity takes whole rows, but {table.first_place(is_partial)} is partly "
                    'missing. Fill it in, or pass missing_covariates="skip_observation".'
                )
        marks = xp.where(is_seen, 0, np.nan).astype(rows.dtype)
        return replace(self, parameters={"scores": scores}), marks

    def log_density(self, x: Array, *_: Any) -> Array:
        return self.scores

    def estimates(self, x: Any, weights: Any) -> dict[str, Any]:
        return {}

    def means(self) -> Any:
        raise NotImplementedError("LogDensity has no means.")
