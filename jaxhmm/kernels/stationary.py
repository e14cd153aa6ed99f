"""The stationary distribution of a transition matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxhmm.arithmetic import Log, log_softmax


def reached_from_all(allowed: Bool[Any, "states states"]) -> Bool[Any, " states"]:
    """The states that every state leads to. The stationary distribution is unique if any do."""
    reaches = (allowed | np.eye(len(allowed), dtype=bool)).astype(np.float32)
    for _ in range(len(allowed).bit_length()):
        reaches = (reaches @ reaches).clip(max=1)
    return reaches.all(axis=0)


def log_stationary(log_transition: Float[Array, "states states"]) -> Float[Array, " states"]:
    """The logarithm of the stationary distribution, by the elimination of Grassmann et al.

    It never subtracts, so rare states and nearly closed groups of states keep their relative
    accuracy, which a linear solve would lose. Each step stops watching one state. Its column then
    holds the expected visits to it, and at the end those between two visits to `recurrent`.
    A chain without a unique one gives NaN.
    """
    states, log = jnp.arange(len(log_transition)), Log()
    candidates = reached_from_all(log_transition > -jnp.inf)
    recurrent = jnp.argmax(candidates)

    def eliminate(matrix: Array, state: Array) -> tuple[Array, None]:
        watched = (states > state) | (states == recurrent)
        leaving = log.sum(jnp.where(watched, matrix[state], -jnp.inf), axis=0)
        onwards = jnp.where(states == state, 0, matrix[state]) - leaving
        direct = jnp.where(states == state, -jnp.inf, matrix)
        updated = log.sum(jnp.stack([direct, matrix[:, state, None] + onwards]), axis=0)
        return jnp.where(watched[:, None], updated, matrix), None

    matrix, _ = lax.scan(eliminate, log_transition, states[:-1] + (states[:-1] >= recurrent))
    visits = jnp.where(states == recurrent, 0, matrix[recurrent])
    return jnp.where(candidates.any(), log_softmax(visits[:, None])[:, 0], jnp.nan)
