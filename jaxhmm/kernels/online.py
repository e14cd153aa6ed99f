"""Filtering a stream that arrives in pieces."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.arithmetic import Log, Weights
from jaxhmm.idioms import add_compensated
from jaxhmm.kernels import arrays, derivatives
from jaxhmm.kernels.api import Lengths
from jaxhmm.kernels.arrays import LogEmissions, Probabilities, Transition
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.jobs import ResumableForward
from jaxhmm.kernels.lanes import Lanes
from jaxhmm.kernels.plan import Plan, Schedule
from jaxhmm.operators.base import encode
from jaxhmm.precision import cast_to, in_precision_of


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
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> OnlineResult:
    """Filter the next piece of a stream, with the results that `forward` gives on the whole.

    `state` is the initial distribution for the first piece, and then the last result's `.state`.
    A time-varying `transition` has a matrix for each row of the piece, `[T, N, N]`, which moves
    the chain **into** that row; the one for the stream's very first row is not used.
    """
    rows, data = arrays.check_log_emissions(log_emissions)

    def compute(state: Any, transition: Any, rows: Any, lengths: Any) -> OnlineResult:
        densities = arrays.describe_densities(rows, data)
        *batch, _, n_states = densities.shape
        moves = arrays.transition_term(transition, densities, leading_move=True)
        if not isinstance(state, FilterState):
            initial = arrays.initial_term(state, densities).params
            start = _start(initial, (*batch, n_states), densities.dtype)
        elif state.log_probs.shape == (*batch, n_states):
            start = state
        else:
            raise ValueError(
                f"state is for streams of the shape {list(state.log_probs.shape)}, but "
                f"log_emissions needs {[*batch, n_states]}."
            )
        unknown = Term(arrays.as_weights)
        return _continue(start, arrays.make_chain(unknown, moves, densities, lengths), schedule)

    return in_precision_of(data, compute, state, transition, rows, lengths)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(initial: Any, shape: tuple[int, ...], dtype: Any) -> FilterState:
    with_lane = jax.tree.map(lambda x: x[..., None].astype(dtype), initial)
    log_probs = Log().encode(arrays.as_weights(with_lane))[..., 0]
    zeros = jnp.zeros(shape[:-1], dtype)
    return FilterState(jnp.broadcast_to(log_probs, shape), zeros.astype(bool), zeros, zeros)


def _with_moves(chain: Chain, which: slice) -> Chain:
    term = chain.transition
    rows = jax.tree.map(lambda x: x[:, which] if term.batched_rows else x[which], term.rows)
    return dataclasses.replace(chain, transition=term.with_arrays(term.params, rows))


def _enter(chain: Chain, log_probs: Array, enters: Bool[Array, "*batch"]) -> Array:
    """Make the first move of the streams that have one. To the others it is padding."""
    first = _with_moves(chain, slice(1))
    first = dataclasses.replace(first, n_steps=1, lengths=enters.astype(jnp.int32))
    sequences, term = jnp.arange(chain.n_sequences), first.transition
    lanes = Lanes(first, Plan("sequential", len(sequences), 1, 1, 1), sequences, enters.ravel() * 1)
    operator = lanes.evaluate(term)
    operator = jax.tree.map(lambda x: x[0], operator) if term.varies else operator
    moved = encode(Log(), operator, varies=False).apply(Log(), jnp.atleast_2d(log_probs).T)
    return jnp.where(enters[..., None], moved.T.reshape(log_probs.shape), log_probs)


@functools.partial(jax.jit, static_argnames="schedule")
def _continue(state: FilterState, chain: Chain, schedule: Schedule) -> OnlineResult:
    """Here the chain has a move into every row, and no initial distribution yet."""
    chain, lengths = chain.cast(), chain.lengths
    state = cast_to(chain.dtype, state)
    has_rows = jnp.ones_like(state.started) if lengths is None else lengths > 0
    predicted = _enter(chain, state.log_probs, state.started & has_rows)
    weights = Weights(predicted, is_log=True)
    initial = Term(arrays.as_weights, weights, batched_params=chain.batch is not None)
    chain = dataclasses.replace(_with_moves(chain, slice(1, None)), initial=initial)
    piece, last_row = derivatives.run(ResumableForward(), schedule, chain)
    total, error = add_compensated(state.log_likelihood, state.rounding_error, piece.log_likelihood)
    log_probs = jnp.where(has_rows[..., None], last_row, state.log_probs)
    return OnlineResult(
        total, piece.probs, FilterState(log_probs, state.started | has_rows, total, error)
    )
