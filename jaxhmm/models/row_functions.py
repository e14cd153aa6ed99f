"""Calling a user's function of the parameters and one row, and finding out what it reads."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data import VALUES, Table, covariates
from jaxhmm.host import replace
from jaxhmm.kernels.transitions import Logits, as_operator
from jaxhmm.operators.weights import LARGEST_ROW_SUM
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.predictor import Predictor, with_lane
from jaxhmm.precision import is_traced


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

    __getattr__ = __getitem__


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """`function(p, row)` as a function of the engine's params and of one row's numbers."""

    function: Callable[..., Any]
    is_bare: bool
    """Whether the data are an array, whose row the function gets as it is."""

    def arguments(self, params: PyTree, row: PyTree) -> tuple[Values, Any]:
        columns, varying = row

        def value(name: str) -> Any:
            names.check_known("parameter that this function can read named", name, params)
            own = params[name]
            if not isinstance(own, Predictor):
                return jnp.asarray(own.value)
            working = with_lane(own).at(jax.tree.map(lambda x: x[None, ..., None], varying[name]))
            return own.spec.natural(jax.tree.map(lambda x: x[0, ..., 0], working))

        return Values(value), columns.get(VALUES) if self.is_bare else Values(columns.__getitem__)

    def __call__(self, params: PyTree, row: PyTree) -> Any:
        return self.function(*self.arguments(params, row))


def find_needs(
    functions: Mapping[str, Any],
    parameters: tuple[Parameter, ...],
    table: Table,
    n_states: int,
    is_bare: bool,
) -> dict[str, Needs]:
    """Call each function once, on the first row and the values given, and check what it gives."""
    by_name = {parameter.name: parameter for parameter in parameters}

    def value(name: str) -> Any:
        names.check_known("parameter", name, by_name)
        own = by_name[name]
        if own.coefficients is None:
            own = replace(own, coefficients=np.zeros(own.layout.n_free))
        return jnp.asarray(replace(own, effects=()).value)

    def first_cell(name: str) -> Any:
        column = covariates.numbers(table, name)
        return jnp.asarray(column[(0,) * len(table.shape)])

    needs = {}
    for part, function in functions.items():
        p, row = Values(value), Values(first_cell)
        bare = first_cell(VALUES) if is_bare and part == "log_density" else None
        _check(part, function(p, bare if is_bare else row), n_states)
        varying = tuple(name for name in p._read if by_name[name].effects)
        needs[part] = Needs(tuple(row._read), tuple(p._read), varying)
    return needs


def _check(part: str, value: Any, n_states: int) -> None:
    if part == "transition":
        value = as_operator(value, np.dtype(np.float64))
        if not is_traced(value):
            jax.device_get(value).check()
        shape = (value.n_states,)
    else:
        array = jnp.asarray(value.values if isinstance(value, Logits) else value)
        shape, is_probability = array.shape, part == "initial" and not isinstance(value, Logits)
        if (
            is_probability
            and not is_traced(array)
            and (array.min() < 0 or array.sum() > LARGEST_ROW_SUM)
        ):
            raise ValueError(f"initial must give probabilities or jh.Logits, but gives {array}.")
    if shape != (n_states,):
        raise ValueError(f"{part} gives {list(shape)} states' values, but n_states is {n_states}.")
