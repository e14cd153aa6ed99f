"""What a family of distributions defines, and what it gets in return."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.data import Sequences
from jaxhmm.parameters import Link, PerState


@dataclasses.dataclass(frozen=True)
class Support:
    """The values that a family can give. All contain 1, which stands in for the missing."""

    description: str
    contains: Callable[[Any], Any]


REALS = Support("finite numbers", lambda x: abs(x) < np.inf)
POSITIVE_REALS = Support("positive numbers", lambda x: (x > 0) & (x < np.inf))
COUNTS = Support("whole numbers from 0 up", lambda x: (x >= 0) & (x < np.inf) & (x == x.round()))


class Natural:
    """Declares a family's parameter, and reads it on the natural scale."""

    def __init__(self, link: Link):
        self.link = link

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, family: "AbstractDistribution | None", _: type | None = None) -> Any:
        return self if family is None else family.parameters[self.name].value


class AbstractDistribution(eqx.Module):
    """A family of distributions, with its parameters in every state."""

    parameters: dict[str, PerState]
    support: eqx.AbstractClassVar[Support]
    spread: ClassVar[str | None] = None
    """The parameter by which a state can shrink onto a point of infinite density, if any."""

    @property
    def names(self) -> list[str]:
        return [name for name, field in vars(type(self)).items() if isinstance(field, Natural)]

    @abc.abstractmethod
    def constants(self) -> PyTree:
        """All that the log-density needs of the parameters, computed once and not in every row."""

    @staticmethod
    @abc.abstractmethod
    def log_density(constants: PyTree, x: Array) -> Array:
        """At values inside the support, which broadcast against the constants."""

    @abc.abstractmethod
    def means(self) -> Any:
        """The mean in each state."""

    @abc.abstractmethod
    def sds(self) -> Any:
        """The standard deviation in each state."""

    @staticmethod
    @abc.abstractmethod
    def from_moments(mean: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
        """Start values for states whose observations have these moments."""

    @abc.abstractmethod
    def information(self) -> dict[str, Any]:
        """Roughly, one observation's Fisher information on each link-scale parameter."""

    @classmethod
    def _describe(cls, **descriptions: Any) -> dict[str, PerState]:
        return {
            name: PerState.from_description(
                f"{cls.__name__}'s {name}", getattr(cls, name).link, given
            )
            for name, given in descriptions.items()
        }

    @classmethod
    def log_densities(
        cls, constants: PyTree, rows: Float[Array, "steps lanes"]
    ) -> Float[Array, "steps states lanes"]:
        """At any values: 0 for a missing one, and `-inf` outside the support."""
        x = rows[:, None]
        inside = cls.support.contains(x)
        log_density = cls.log_density(constants, jnp.where(inside, x, 1))
        return jnp.where(inside, log_density, jnp.where(jnp.isnan(x), 0, -jnp.inf))

    @classmethod
    def check_support(cls, data: Sequences) -> None:
        values = np.asarray(data.values)
        valid = cls.support.contains(values)
        if valid.all():
            return
        outside = np.flatnonzero(~valid & ~np.isnan(values) & data.is_real())
        if len(outside):
            value, place = values.flat[outside[0]], data.place(int(outside[0]))
            others = f" and {len(outside) - 1} more such values" if len(outside) > 1 else ""
            zeros = " Exact zeros need a zero-inflated family." if value == 0 else ""
            raise ValueError(
                f"{cls.__name__} takes {cls.support.description}, but the data have {value} at "
                f"{place}{others}. Mark a missing value as NaN.{zeros}"
            )
