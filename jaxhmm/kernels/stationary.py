"""The stationary distribution of a transition matrix."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxhmm.arithmetic import Log, log_softmax


def recurrent_state(allowed: Bool[np.ndarray, "states states"]) -> int | None:
    """A state that every state leads to. There is one if the stationary distribution is unique."""
    reaches = (allowed | np.eye(len(allowed), dtype=bool)).astype(np.float32)
    for _ in range(len(allowed).bit_length()):
        reaches = np.minimum(reaches @ reaches, 1)
    candidates = np.flatnonzero(reaches.all(axis=0))
    return int(candidates[0]) if len(candidates) else None


def log_stationary(
    log_transition: Float[Array, "states states"], recurrent: int
) -> Float[Array, " states"]:
    """The logarithm of the stationary distribution, by the elimination of Grassmann et al.

    It never subtracts, so rare states and nearly closed groups of states keep their relative
    accuracy, which a linear solve would lose. Each step stops watching one state. Its column then
    holds the expected visits to it, and at the end those between two visits to `recurrent`.
    """
    states, log = jnp.arange(len(log_transition)), Log()

    def eliminate(matrix: Array, state: Array) -> tuple[Array, None]:
        watched = (states > state) | (states == recurrent)
        leaving = log.sum(jnp.where(watched, matrix[state], -jnp.inf), axis=0)
        onwards = jnp.where(states == state, 0, matrix[state]) - leaving
        direct = jnp.where(states == state, -jnp.inf, matrix)
        updated = log.sum(jnp.stack([direct, matrix[:, state, None] + onwards]), axis=0)
        return jnp.where(watched[:, None], updated, matrix), None

    others = jnp.asarray(np.delete(np.arange(len(states)), recurrent))
    matrix, _ = lax.scan(eliminate, log_transition, others)
    return log_softmax(matrix[recurrent].at[recurrent].set(0)[:, None])[:, 0]
