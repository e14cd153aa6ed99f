"""Calling a user's function of the parameters and one row, and giving it what it reads."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data import VALUES, Table, covariates
from jaxhmm.host import namespace, replace, to_rank
from jaxhmm.kernels.transitions import Logits, as_operator
from jaxhmm.operators.weights import LARGEST_ROW_SUM
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.predictor import Predictor, with_lane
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
        bare = first_cell(VALUES) if is_bare and part == DENSITY else None
        _check(part, function(p, bare if is_bare else row), n_states)
        varying = tuple(name for name in p._read if by_name[name].effects)
        needs[part] = Needs(tuple(row._read), tuple(p._read), varying)
    for name, parameter in by_name.items():
        if parameter.effects and not any(name in need.varying for need in needs.values()):
            raise ValueError(f"{name} changes from row to row, but none of the functions reads it.")
    return needs


class Encoded(NamedTuple):
    parameters: tuple[Parameter, ...]
    """Once their formulas have seen the data."""
    marks: Any
    """0 in the rows that are observed, and NaN in the others."""
    by_function: dict[str, tuple[dict[str, Any], dict[str, Any]]]
    """The columns that each reads, and the covariates of its parameters."""


def encode_rows(
    needs: dict[str, Needs],
    parameters: dict[str, Parameter],
    table: Table,
    observations: tuple[str, ...],
) -> Encoded:
    observed = {name: table.numbers(name) for name in observations}
    reads = {name: p.read(table) for name, p in parameters.items() if p.effects}
    columns = {
        part: {name: covariates.numbers(table, name) for name in need.columns}
        for part, need in needs.items()
    }
    columns[DENSITY] = {name: x for name, x in columns[DENSITY].items() if name not in observed}

    inputs = [
        columns[DENSITY],
        *(read.values for name in needs[DENSITY].varying for read in reads[name]),
    ]
    skipped = covariates.skipped_rows(table, functools.reduce(operator.or_, inputs), observations)
    is_seen = functools.reduce(operator.or_, [table.any_in_row(x == x) for x in observed.values()])
    used = {
        DENSITY: table.is_real & is_seen & ~skipped,
        "transition": table.is_real & ((table.position > 0) | ("initial" not in needs)),
        "initial": table.is_real & (table.position == 0),
    }

    encoded = {}
    for name, own in reads.items():
        anywhere = functools.reduce(
            operator.or_, [used[part] for part in needs if name in needs[part].varying]
        )
        parameters[name], encoded[name] = parameters[name].encode(table, own, anywhere)
    rows = {}
    for part, need in needs.items():
        for name, column in columns[part].items():
            covariates.check_present(table, name, column, used[part])
        own = columns[part] | (observed if part == DENSITY else {})
        filled = {name: _with_stand_in(column, used[part]) for name, column in own.items()}
        rows[part] = filled, {name: encoded[name] for name in need.varying}

    dtype = jnp.promote_types(np.result_type(*(x.dtype for x in observed.values())), np.float32)
    marks = namespace(used[DENSITY]).where(used[DENSITY], 0, np.nan).astype(dtype)
    return Encoded(tuple(parameters.values()), marks, rows)


def _with_stand_in(column: Any, used: Any) -> Any:
    """With a row that is used in the place of each that is not, so that no gradient meets a NaN."""
    xp = namespace(column, used)
    used = xp.broadcast_to(used, column.shape[: used.ndim])
    first = column.reshape(-1, *column.shape[used.ndim :])[xp.argmax(used)]
    return xp.where(to_rank(used, column.ndim), column, xp.where(used.any(), first, 1))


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
