"""A parameter with one number for each state."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np

from jaxhmm.parameters.base import AbstractParameter, as_numbers, as_param
from jaxhmm.precision import is_traced


@dataclasses.dataclass(frozen=True)
class Link:
    """A map between a parameter's range and the real line."""

    range: str
    to_real: Callable[[Any], Any] = dataclasses.field(repr=False)
    from_real: Callable[[Any], Any] = dataclasses.field(repr=False)
    longest_step: float = dataclasses.field(repr=False)
    """How far on the real line a search may move at once."""


def _same(x: Any) -> Any:
    return x


def _log(x: Any) -> Any:
    return x.__array_namespace__().log(x)


def _exp(x: Any) -> Any:
    return x.__array_namespace__().exp(x)


REAL = Link("finite", _same, _same, longest_step=np.inf)
POSITIVE = Link("positive and finite", _log, _exp, longest_step=1.0)


class PerState(AbstractParameter):
    coefficients: Any
    name: str = eqx.field(static=True)
    link: Link = eqx.field(static=True)
    is_fixed: bool = eqx.field(static=True)

    @classmethod
    def from_description(cls, name: str, link: Link, description: Any) -> Self:
        description = as_param(description)
        empty = cls(coefficients=None, name=name, link=link, is_fixed=description.fixed)
        return empty if description.value is None else empty.with_value(description.value)

    @property
    def value(self) -> Any:
        return self.link.from_real(self._coefficients())

    def with_value(self, value: Any) -> Self:
        value = as_numbers(self.name, value)
        with np.errstate(all="ignore"):
            coefficients = self.link.to_real(value)
        if not is_traced(value) and not np.isfinite(coefficients).all():
            raise ValueError(f"{self.name} must be {self.link.range}, but is {value.tolist()}.")
        return dataclasses.replace(self, coefficients=coefficients)

    def for_states(self, n_states: int) -> Self:
        """Check the number of values. A single number stands for every state."""
        if self.coefficients is None or self.coefficients.shape == (n_states,):
            return self
        if self.coefficients.ndim:
            raise ValueError(
                f"{self.name} has the shape {list(self.coefficients.shape)}; "
                f"expected one number, or one for each of the {n_states} states."
            )
        each = self.coefficients.__array_namespace__().repeat(self.coefficients[None], n_states)
        return dataclasses.replace(self, coefficients=each)

    def reordered(self, order: np.ndarray) -> Self:
        return dataclasses.replace(self, coefficients=self._coefficients()[order])

    def allows(self, order: np.ndarray) -> bool:
        return not self.is_fixed or np.array_equal(self.coefficients[order], self.coefficients)
