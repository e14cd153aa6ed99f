"""Filtering a stream that arrives in pieces."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxhmm.arithmetic import Log, Weights
from jaxhmm.idioms import add_compensated
from jaxhmm.kernels import arrays, derivatives
from jaxhmm.kernels.api import Lengths
from jaxhmm.kernels.arrays import Probabilities
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.jobs import ResumableForward
from jaxhmm.kernels.plan import Schedule
from jaxhmm.precision import float_dtype, in_precision_of


class FilterState(eqx.Module):
    """All that a filter must remember of a stream. It is a pytree, so `lax.scan` can carry it."""

    log_probs: Float[Array, "*batch states"]
    """Of the states at the last row. As logarithms they keep a state that matters only later."""
    started: Bool[Array, "*batch"]
    """False until the first row; `log_probs` is the initial distribution till then."""
    log_likelihood: Float[Array, "*batch"]
    rounding_error: Float[Array, "*batch"]


class OnlineResult(NamedTuple):
    log_likelihood: Float[Array, "*batch"]
    """Of the whole stream so far."""
    probs: Float[Array, "*batch time states"]
    """Filtered, for this piece's rows."""
    state: FilterState


def forward_online(
    state: FilterState | Probabilities,
    transition: Probabilities,
    log_emissions: ArrayLike,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> OnlineResult:
    """Filter the next piece of a stream, with the results that `forward` gives on the whole.

    `state` is the initial distribution for the first piece, and then the last result's `.state`.
    A time-varying `transition` has a matrix for each row of the piece, `[T, N, N]`, which moves
    the chain **into** that row; the one for the stream's very first row is not used.
    """
    rows = arrays.check_log_emissions(log_emissions)
    *batch, n_steps, n_states = rows.shape

    def compute(state: Any, transition: Any, rows: Any, lengths: Any) -> OnlineResult:
        moves, _ = arrays.check_transition(transition, rows, leading_move=True)
        checked = arrays.check_lengths(lengths, batch[0] if batch else None, n_steps)
        if not isinstance(state, FilterState):
            start = _start(arrays.initial_term(state, rows).params, rows)
        elif state.log_probs.shape == (*batch, n_states):
            start = state
        else:
            raise ValueError(
                f"state is for streams of the shape {list(state.log_probs.shape)}, but "
                f"log_emissions needs {[*batch, n_states]}."
            )
        return _continue(start, moves, rows, checked, schedule)

    return in_precision_of(rows, compute, state, transition, rows, lengths)


def _logs(probabilities: Any, dtype: Any) -> Array:
    with_lane = jax.tree.map(lambda x: x[..., None].astype(dtype), probabilities)
    return Log().encode(arrays.as_weights(with_lane))[..., 0]


@jax.jit
def _start(initial: Any, log_emissions: Array) -> FilterState:
    *batch, _, n_states = log_emissions.shape
    zeros = jnp.zeros(batch, float_dtype(log_emissions))
    log_probs = jnp.broadcast_to(_logs(initial, zeros.dtype), (*batch, n_states))
    return FilterState(log_probs, zeros.astype(bool), zeros, zeros)


@functools.partial(jax.jit, static_argnames="schedule")
def _continue(
    state: FilterState, moves: Any, log_emissions: Array, lengths: Array | None, schedule: Schedule
) -> OnlineResult:
    dtype = float_dtype(log_emissions)
    state = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, state)
    entering = jax.tree.map(lambda x: x if x.ndim == 2 else x[..., 0, :, :], moves)
    within = jax.tree.map(
        lambda x: x if x.ndim == 2 or (x.ndim == 4 and x.shape[1] == 1) else x[..., 1:, :, :], moves
    )
    has_rows = jnp.ones_like(state.started) if lengths is None else lengths > 0
    enters = state.started & has_rows
    entering = jax.tree.map(lambda x: jnp.where(enters[..., None, None], x, 1), entering)
    moved = Log().sum(state.log_probs[..., None] + _logs(entering, dtype))
    predicted = jnp.where(enters[..., None], moved, state.log_probs)

    initial = Term(
        arrays.as_weights, Weights(predicted, is_log=True), batched_params=predicted.ndim == 2
    )
    chain = arrays.make_chain(
        initial, arrays.transition_term(within, log_emissions), log_emissions, lengths
    )
    piece, last_row = derivatives.run(ResumableForward(), schedule, chain)
    total, error = add_compensated(state.log_likelihood, state.rounding_error, piece.log_likelihood)
    log_probs = jnp.where(has_rows[..., None], last_row, state.log_probs)
    return OnlineResult(
        total, piece.probs, FilterState(log_probs, state.started | has_rows, total, error)
    )
