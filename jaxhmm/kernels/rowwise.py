"""Transitions and densities that are computed from each row, and never stored for all rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.idioms import over_lanes
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.transitions import as_operator, n_values
from jaxhmm.precision import as_array, is_traced


def _as_rows(rows: Any) -> PyTree:
    return jax.tree.map(as_array, rows, is_leaf=lambda node: isinstance(node, list))


class PerRow(eqx.Module):
    """A kernel's `transition` or `log_emissions` as `function(params, row)`.

    The function sees one row. As `log_emissions` it gives `[N]` log-densities, and as `transition`
    an operator, or `[N, N]` probabilities or `Logits`. It is part of the compilation key, so define
    it once, and pass whatever is traced in `params` or `rows`.

    Args:
        params: Any pytree, the same for all rows.
        rows: An array, or a tuple or dict of them, with a first axis of time.
        batched: Whether the rows have an axis of sequences before that of time.
    """

    function: Callable[[PyTree, PyTree], Any] = eqx.field(static=True)
    params: PyTree
    rows: PyTree = eqx.field(converter=_as_rows)
    batched: bool = eqx.field(static=True, default=False, kw_only=True)

    def leading_shape(self, name: str) -> tuple[int, ...]:
        """`[T]` or `[B, T]`."""
        n_axes = 1 + self.batched
        shapes = {x.shape[:n_axes] for x in jax.tree.leaves(self.rows)}
        if len(shapes) != 1 or len(min(shapes)) < n_axes:
            raise ValueError(
                f"The rows of {name} must be arrays that share their first axes, "
                f"{'[B, T]' if self.batched else '[T]'}, but those are {sorted(map(list, shapes))}."
            )
        return min(shapes)


@dataclasses.dataclass(frozen=True)
class _OverBlock:
    """A function of one row as a `Term`'s function. Equal ones share their compilations."""

    function: Callable[[PyTree, PyTree], Any]
    other_params: tuple[tuple[Any, ...], Any]
    """The flattened params that are not arrays, such as a network's activation."""
    dtype: np.dtype
    is_transition: bool

    def of_row(self, params: PyTree, row: PyTree) -> Any:
        leaves, structure = self.other_params
        value = self.function(eqx.combine(params, jax.tree.unflatten(structure, leaves)), row)
        value = as_operator(value, self.dtype) if self.is_transition else jnp.asarray(value)
        return jax.tree.map(lambda x: jnp.asarray(x, self.dtype), value)

    def __call__(self, params: PyTree, rows: PyTree) -> Any:
        return jax.vmap(lambda row: over_lanes(self.of_row, params, row))(rows)


def _term(given: PerRow, dtype: np.dtype, is_transition: bool) -> tuple[Term, Any]:
    """The term, and the shape of its value in one row."""
    if not callable(given.function):
        raise TypeError("PerRow takes a function of the params and one row, then these two.")
    params, others = eqx.partition(given.params, lambda x: eqx.is_array(x) or type(x) is float)
    params = jax.tree.map(as_array, params)
    leaves, structure = jax.tree.flatten(others)
    function = _OverBlock(
        given.function, (tuple(leaves), structure), np.dtype(dtype), is_transition
    )
    row = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1 + given.batched :], jnp.result_type(x)), given.rows
    )
    term = Term(function, params, given.rows, batched_rows=given.batched, padding="repeat")
    trace, shape = jax.make_jaxpr(_of_row, 0, return_shape=True)(function, params, row)
    if is_traced(trace.consts):
        raise TypeError("The function of a PerRow closes over a traced array. Pass it in params.")
    return term, shape


_of_row = jax.jit(_OverBlock.of_row, static_argnums=0)  # for its cache of traces


def density_term(given: PerRow, dtype: np.dtype) -> tuple[Term, int]:
    """A chain's `emissions`, and the number of states. Packed rows are not `batched`."""
    term, logs = _term(given, dtype, is_transition=False)
    if logs.ndim != 1 or not logs.size:
        raise ValueError(
            f"The function of log_emissions gives the shape {list(logs.shape)}; expected [N]."
        )
    return term, logs.size


def varying_transition_term(given: PerRow, dtype: np.dtype) -> tuple[Term, int]:
    """A chain's `transition`, whose row t moves it from t to t + 1, and the number of states."""
    term, operator = _term(given, dtype, is_transition=True)
    return dataclasses.replace(term, n_values=n_values(operator)), operator.n_states
