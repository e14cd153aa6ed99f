"""Calling a function of the parameters and one row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data import VALUES
from jaxhmm.kernels.transitions import Logits, as_operator
from jaxhmm.models.patterns import expanded
from jaxhmm.parameters import names
from jaxhmm.parameters.predictor import Evaluated, Predictor, with_lane

DENSITY = "log_density"


class Needs(NamedTuple):
    columns: tuple[str, ...]
    parameters: tuple[str, ...]
    varying: tuple[str, ...]
    """Those of the parameters that change from row to row."""


class Values:
    """Values by name, as items or attributes. It remembers which were read."""

    def __init__(self, look_up: Callable[[str], Any]):
        self._look_up, self._read = look_up, {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            self._read[name] = self._look_up(name)
        return self._read[name]

    def __getattr__(self, name: str) -> Any:
        return self[name]


class ParameterValues(Values):
    """On the natural scale."""

    def __getitem__(self, name: str) -> Any:
        return jnp.asarray(super().__getitem__(name).value)

    def log_of(self, name: str) -> Any:
        """For a probability the pair log p, log(1 - p); for ones that sum to 1, their logarithms.

        They are exact even where p rounds to 0 or 1.
        """
        return jax.tree.map(jnp.asarray, super().__getitem__(name).working)


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """`function(p, row)` as a function of the engine's params and of one row's numbers."""

    function: Callable[..., Any]
    is_bare: bool
    """Whether the data are an array, whose row the function gets as it is."""
    by_visit: tuple[str, ...] = ()
    """The parameters that it gets with a first axis of visits."""
    n_visits: int = 0

    def arguments(self, params: PyTree, row: PyTree) -> tuple[Values, Any]:
        columns, varying = row

        def evaluate(name: str) -> Evaluated:
            names.check_known("parameter that this function can read named", name, params)
            own, is_by_visit = params[name], name in self.by_visit
            if not isinstance(own, Predictor):
                return repeated(own, self.n_visits) if is_by_visit else own
            at = functools.partial(_evaluated_at, own)
            return (jax.vmap(at) if is_by_visit else at)(varying[name])

        cells = columns.get(VALUES) if self.is_bare else Values(columns.__getitem__)
        return ParameterValues(evaluate), cells

    def __call__(self, params: PyTree, row: PyTree) -> Any:
        return self.function(*self.arguments(params, row))


def _evaluated_at(predictor: Predictor, covariates: PyTree) -> Evaluated:
    rows = jax.tree.map(lambda x: x[None, ..., None], expanded(covariates))
    working = with_lane(predictor).at(rows)
    return Evaluated(jax.tree.map(lambda x: x[0, ..., 0], working), predictor.spec)


def repeated(evaluated: Evaluated, count: int) -> Evaluated:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), evaluated)


@functools.partial(jax.jit, static_argnums=(0, 1))
def operator_in_row(function: RowFunction, dtype: np.dtype, params: PyTree, row: PyTree) -> Any:
    return as_operator(function(params, row), dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def vector_in_row(function: RowFunction, dtype: np.dtype, params: PyTree, row: PyTree) -> Any:
    """An array, or `Logits`."""
    value = function(params, row)
    return value if isinstance(value, Logits) else jnp.asarray(value, dtype)
