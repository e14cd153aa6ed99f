"""Finding out what the functions of a row read, and checking what they give."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data import VALUES, Table, covariates
from jaxhmm.host import replace
from jaxhmm.kernels.transitions import Logits, as_operator
from jaxhmm.models.row_functions import (
    DENSITY,
    Needs,
    ParameterValues,
    RowFunction,
    Values,
    operator_in_row,
    repeated,
    vector_in_row,
)
from jaxhmm.operators.weights import LARGEST_ROW_SUM
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.predictor import Evaluated
from jaxhmm.precision import float_dtype, is_traced


def find_needs(
    functions: Mapping[str, Any],
    parameters: tuple[Parameter, ...],
    table: Table,
    n_states: int,
    is_bare: bool,
    by_visit: tuple[str, ...],
) -> dict[str, Needs]:
    """Trace each function on the first row and the values given."""
    by_name = {parameter.name: parameter for parameter in parameters}

    def evaluate(name: str) -> Evaluated:
        names.check_known("parameter", name, by_name)
        own = by_name[name]
        if own.coefficients is None:
            own = replace(own, coefficients=np.zeros(own.layout.n_free))
        constant = Evaluated(replace(own, effects=()).working, own.spec)
        return repeated(constant, table.n_visits) if name in by_visit else constant

    @functools.cache
    def first_cell(name: str) -> Any:
        with jax.ensure_compile_time_eval():  # or the table might remember a tracer
            return jnp.asarray(covariates.numbers(table, name)[(0,) * len(table.shape)])

    def needs_of(part: str, function: Any) -> Needs:
        p, row = ParameterValues(evaluate), Values(first_cell)
        bare = first_cell(VALUES) if is_bare and part == DENSITY else None
        jax.eval_shape(lambda: _check_shape(part, function(p, bare if is_bare else row), n_states))
        if part != DENSITY:
            params, cells = {x: evaluate(x) for x in p._read}, {x: first_cell(x) for x in row._read}
            _check_values(part, RowFunction(function, is_bare), params, (cells, {}))
        varying = tuple(name for name in p._read if by_name[name].effects)
        return Needs(tuple(row._read), tuple(p._read), varying)

    needs = {part: needs_of(part, function) for part, function in functions.items()}
    for name, parameter in by_name.items():
        if parameter.effects and not any(name in need.varying for need in needs.values()):
            raise ValueError(f"{name} changes from row to row, but none of the functions reads it.")
    return needs


def _check_shape(part: str, value: Any, n_states: int) -> None:
    if part == "transition":
        shape = (as_operator(value, float_dtype(np.zeros(0))).n_states,)
    else:
        shape = jnp.asarray(value.values if isinstance(value, Logits) else value).shape
    if shape != (n_states,):
        raise ValueError(f"{part} gives {list(shape)} states' values, but n_states is {n_states}.")


def _check_values(part: str, function: RowFunction, params: PyTree, row: PyTree) -> None:
    in_row = operator_in_row if part == "transition" else vector_in_row
    value = in_row(function, float_dtype(np.zeros(0)), params, row)
    if is_traced(value) or isinstance(value, Logits):
        return
    value = jax.device_get(value)
    if part == "transition":
        value.check()
    elif value.min() < 0 or value.sum() > LARGEST_ROW_SUM:
        raise ValueError(f"initial must give probabilities or jh.Logits, but gives {value}.")
