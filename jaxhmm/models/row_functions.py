"""Calling a function of the parameters and one row, and finding out what it reads."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data import VALUES, Table, covariates
from jaxhmm.host import replace
from jaxhmm.kernels.transitions import Logits, as_operator
from jaxhmm.models.patterns import expanded
from jaxhmm.operators.weights import LARGEST_ROW_SUM
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.predictor import Evaluated, Predictor, with_lane
from jaxhmm.precision import is_traced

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
                return _repeated(own, self.n_visits) if is_by_visit else own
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


def _repeated(evaluated: Evaluated, count: int) -> Evaluated:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), evaluated)


def find_needs(
    functions: Mapping[str, Any],
    parameters: tuple[Parameter, ...],
    table: Table,
    n_states: int,
    is_bare: bool,
    by_visit: tuple[str, ...],
) -> dict[str, Needs]:
    """Call each function once, on the first row and the values given, and check what it gives."""
    by_name = {parameter.name: parameter for parameter in parameters}

    def evaluate(name: str) -> Evaluated:
        names.check_known("parameter", name, by_name)
        own = by_name[name]
        if own.coefficients is None:
            own = replace(own, coefficients=np.zeros(own.layout.n_free))
        constant = Evaluated(replace(own, effects=()).working, own.spec)
        return _repeated(constant, table.n_visits) if name in by_visit else constant

    def first_cell(name: str) -> Any:
        column = covariates.numbers(table, name)
        return jnp.asarray(column[(0,) * len(table.shape)])

    needs = {}
    for part, function in functions.items():
        p, row = ParameterValues(evaluate), Values(first_cell)
        bare = first_cell(VALUES) if is_bare and part == DENSITY else None
        _check(part, function(p, bare if is_bare else row), n_states)
        varying = tuple(name for name in p._read if by_name[name].effects)
        needs[part] = Needs(tuple(row._read), tuple(p._read), varying)
    for name, parameter in by_name.items():
        if parameter.effects and not any(name in need.varying for need in needs.values()):
            raise ValueError(f"{name} changes from row to row, but none of the functions reads it.")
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
