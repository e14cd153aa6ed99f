"""Checking the arrays that users pass to a kernel, and describing them as a chain."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.arithmetic import Weights
from jaxhmm.kernels.chain import Chain, Term, the_row
from jaxhmm.kernels.rowwise import PerRow, density_term, varying_transition_term
from jaxhmm.kernels.transitions import Logits, as_weights, operator_term, refuse_scipy
from jaxhmm.operators import AbstractOperator, Dense
from jaxhmm.operators.weights import LARGEST_ROW_SUM, real_array, without_false_zeros
from jaxhmm.precision import as_array, float_dtype, is_traced

Probabilities = ArrayLike | Logits | list[Any]
Transition = Probabilities | AbstractOperator | PerRow
LogEmissions = ArrayLike | PerRow


class Densities(NamedTuple):
    """A kernel's `log_emissions`, in either form."""

    term: Term
    shape: tuple[int, ...]
    """`[T, N]` or `[B, T, N]`."""
    dtype: np.dtype


def _constant_matrix(values: Array | Logits, _: None) -> Dense:
    return Dense(as_weights(jax.tree.map(lambda x: x.reshape(x.shape[-3:]), values)))


def _matrix_of_row(_: None, values: Array | Logits) -> Dense:
    return Dense(as_weights(values))


def _probabilities(
    name: str, given: Any, shapes: dict[str, tuple[int, ...]], dtype: np.dtype
) -> tuple[Any, int]:
    """The argument as arrays, and its number of axes, if it has one of these shapes."""
    is_wrapped = isinstance(given, Logits | Weights)
    array = real_array(name, given.values if is_wrapped else given)
    if array.shape not in shapes.values():
        expected = " or ".join(f"{symbols} = {list(shape)}" for symbols, shape in shapes.items())
        raise ValueError(f"{name} has the shape {list(array.shape)}; expected {expected}.")
    if is_wrapped:
        return dataclasses.replace(given, values=array), array.ndim
    if not isinstance(array, np.ndarray):
        return array, array.ndim
    if array.ndim <= 2 and (array < 0).any():
        raise ValueError(f"{name} has negative entries. Pass probabilities, or use jh.Logits.")
    if name == "transition" and array.ndim == 2 and (array.sum(1) > LARGEST_ROW_SUM).any():
        row = np.argmax(array.sum(1) > LARGEST_ROW_SUM)
        raise ValueError(f"Row {row} of {name} sums to {array[row].sum():.4g}. Is it transposed?")
    weights = without_false_zeros(Weights(array), dtype)
    return weights if weights.is_log else array, array.ndim


def check_lengths(lengths: Any, batch: int | None, n_steps: int) -> Any:
    """The lengths as an array. A single sequence may have one too, as it does under `vmap`."""
    if lengths is None:
        return None
    lengths, expected = as_array(lengths), () if batch is None else (batch,)
    if lengths.shape != expected:
        wanted = "one number, as there is one sequence" if batch is None else f"[B] = [{batch}]"
        raise ValueError(f"lengths has the shape {list(lengths.shape)}; expected {wanted}.")
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must hold integers, not {lengths.dtype}.")
    if not is_traced(lengths):
        values = np.ravel(lengths)
        outside = values[(values < 0) | (values > n_steps)]
        if len(outside):
            raise ValueError(
                f"lengths must lie between 0 and T = {n_steps}, but one is {outside[0]}."
            )
    return lengths.astype(np.int32)


def check_log_emissions(log_emissions: Any) -> tuple[Any, Any]:
    """The argument as arrays, and the one among them whose precision the call follows."""
    if isinstance(log_emissions, PerRow):
        if 0 in log_emissions.leading_shape("log_emissions"):
            raise ValueError("The rows of log_emissions must have no axis of length 0.")
        rows = jax.tree.leaves(log_emissions.rows)
        reals = list(filter(eqx.is_inexact_array, rows)) or rows
        return log_emissions, max(reals, key=lambda x: x.dtype.itemsize)
    array = real_array("log_emissions", log_emissions)
    if array.ndim not in (2, 3) or 0 in array.shape:
        raise ValueError(
            f"log_emissions has the shape {list(array.shape)}; "
            "expected [T, N] or [B, T, N], with no axis of length 0."
        )
    return array, array


def describe_densities(log_emissions: Any, data: Any) -> Densities:
    """From the two results of `check_log_emissions`."""
    dtype = float_dtype(data)
    if isinstance(log_emissions, PerRow):
        term, n_states = density_term(log_emissions, dtype)
        return Densities(term, (*log_emissions.leading_shape("log_emissions"), n_states), dtype)
    term = Term(the_row, rows=log_emissions, batched_rows=log_emissions.ndim == 3, padding=0.0)
    return Densities(term, log_emissions.shape, dtype)


def initial_term(initial: Any, densities: Densities) -> Term:
    *batch, _, n = densities.shape
    shapes = {"[N]": (n,)} | ({"[B, N]": (*batch, n)} if batch else {})
    initial, ndim = _probabilities("initial", initial, shapes, densities.dtype)
    return Term(as_weights, initial, batched_params=ndim == 2)


def transition_term(transition: Any, densities: Densities, leading_move: bool = False) -> Term:
    """The transition in any of its forms. A stream also moves into its first row."""
    *batch, n_steps, n = densities.shape
    moves, n_moves = ("T", n_steps) if leading_move else ("T-1", n_steps - 1)
    if isinstance(transition, PerRow):
        shape = transition.leading_shape("transition")
        if shape not in ((n_moves,), (*batch, n_moves)):
            batched = f", or with batched=True [B, {moves}] = {[*batch, n_moves]}" if batch else ""
            raise ValueError(
                f"The rows of transition have the first axes {list(shape)}; "
                f"expected [{moves}] = [{n_moves}]{batched}."
            )
        term, n_states = varying_transition_term(transition, densities.dtype)
    elif isinstance(transition, AbstractOperator):
        term, n_states = operator_term(transition, densities.dtype), transition.n_states
    else:
        return _matrix_term(transition, densities, moves, n_moves)
    if n_states != n:
        raise ValueError(f"transition has {n_states:,} states, but log_emissions has {n:,}.")
    return term


def _matrix_term(transition: Any, densities: Densities, moves: str, n_moves: int) -> Term:
    refuse_scipy(transition)
    *batch, _, n = densities.shape
    shapes = {"[N, N]": (n, n), f"[{moves}, N, N]": (n_moves, n, n)}
    if batch:
        shapes |= {
            "[B, 1, N, N]": (*batch, 1, n, n),
            f"[B, {moves}, N, N]": (*batch, n_moves, n, n),
        }
    transition, ndim = _probabilities("transition", transition, shapes, densities.dtype)
    # A stream's one matrix for its one row may be padding, which a constant must not be.
    is_constant = ndim == 4 and jax.tree.leaves(transition)[0].shape[1] == 1
    is_constant &= (moves, n_moves) != ("T", 1)
    if ndim == 2 or is_constant:
        return Term(_constant_matrix, transition, batched_params=ndim == 4)
    return Term(_matrix_of_row, rows=transition, batched_rows=ndim == 4, padding=1.0)


def make_chain(initial: Term, transition: Term, densities: Densities, lengths: Any) -> Chain:
    *batch, n_steps, n_states = densities.shape
    size = batch[0] if batch else None
    lengths, dtype = check_lengths(lengths, size, n_steps), densities.dtype
    return Chain(initial, transition, densities.term, lengths, n_steps, n_states, dtype, size)
