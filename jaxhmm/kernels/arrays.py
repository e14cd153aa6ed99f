"""Checking the arrays that users pass to a kernel, and describing them as a chain."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.arithmetic import Weights, log_softmax
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.operators import Dense
from jaxhmm.precision import as_array, float_dtype, is_traced

LARGEST_ROW_SUM = 1.01  # leaves room for rounding and for finite differences


class Logits(eqx.Module):
    """Probabilities given by their logits: the softmax over the last axis. `-inf` forbids an entry.

    Use it for a network's output. Taking the softmax yourself would round a very negative logit to
    a probability of 0, which the kernels would take for a forbidden move.
    """

    values: Any = eqx.field(converter=as_array)


Probabilities = ArrayLike | Logits | list[Any]


def as_weights(values: Array | Logits | Weights, _: None = None) -> Weights:
    if isinstance(values, Logits):
        return Weights(log_softmax(values.values), is_log=True)
    return values if isinstance(values, Weights) else Weights(values)


def _constant_matrix(values: Array | Logits, _: None) -> Dense:
    return Dense(as_weights(jax.tree.map(lambda x: x.reshape(x.shape[-3:]), values)))


def _matrix_of_row(_: None, values: Array | Logits) -> Dense:
    return Dense(as_weights(values))


def the_row(_: None, row: Array) -> Array:
    return row


def _real(name: str, values: Any) -> Any:
    array = as_array(values)
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(float)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _probabilities(
    name: str, given: Any, shapes: dict[str, tuple[int, ...]], dtype: np.dtype
) -> tuple[Any, int]:
    """The argument as arrays, and its number of axes, if it has one of these shapes."""
    is_wrapped = isinstance(given, Logits | Weights)
    array = _real(name, given.values if is_wrapped else given)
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
    if array.dtype != dtype and ((array > 0) & (array < np.finfo(dtype).tiny)).any():
        with np.errstate(divide="ignore"):  # as probabilities, they would round to false zeros
            return Weights(np.log(array), is_log=True), array.ndim
    return array, array.ndim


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


def check_log_emissions(log_emissions: Any) -> Any:
    array = _real("log_emissions", log_emissions)
    if array.ndim not in (2, 3) or 0 in array.shape:
        raise ValueError(
            f"log_emissions has the shape {list(array.shape)}; "
            "expected [T, N] or [B, T, N], with no axis of length 0."
        )
    return array


def check_transition(
    transition: Any, log_emissions: Any, leading_move: bool = False
) -> tuple[Any, int]:
    """The transition as arrays, and its number of axes. A stream also moves into its first row."""
    *batch, n_steps, n = log_emissions.shape
    moves, n_moves = ("T", n_steps) if leading_move else ("T-1", n_steps - 1)
    shapes = {"[N, N]": (n, n), f"[{moves}, N, N]": (n_moves, n, n)}
    if batch:
        shapes |= {
            "[B, 1, N, N]": (*batch, 1, n, n),
            f"[B, {moves}, N, N]": (*batch, n_moves, n, n),
        }
    return _probabilities("transition", transition, shapes, float_dtype(log_emissions))


def initial_term(initial: Any, log_emissions: Any) -> Term:
    *batch, _, n = log_emissions.shape
    shapes = {"[N]": (n,)} | ({"[B, N]": (*batch, n)} if batch else {})
    initial, ndim = _probabilities("initial", initial, shapes, float_dtype(log_emissions))
    return Term(as_weights, initial, batched_params=ndim == 2)


def transition_term(transition: Any, log_emissions: Any) -> Term:
    transition, ndim = check_transition(transition, log_emissions)
    if ndim == 2 or (ndim == 4 and jax.tree.leaves(transition)[0].shape[1] == 1):
        return Term(_constant_matrix, transition, batched_params=ndim == 4)
    return Term(_matrix_of_row, rows=transition, batched_rows=ndim == 4, padding=1.0)


def make_chain(initial: Term, transition: Term, log_emissions: Any, lengths: Any) -> Chain:
    *batch, n_steps, n_states = log_emissions.shape
    size = batch[0] if batch else None
    emissions = Term(the_row, rows=log_emissions, batched_rows=bool(batch), padding=0.0)
    lengths, dtype = check_lengths(lengths, size, n_steps), float_dtype(log_emissions)
    return Chain(initial, transition, emissions, lengths, n_steps, n_states, dtype, size)
