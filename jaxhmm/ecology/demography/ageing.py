"""A year of a stage-structured population: its animals age or die, and then the survivors breed."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxhmm.arithmetic import AbstractArithmetic, Message, Weights, safe_log
from jaxhmm.distributions.special import times_log
from jaxhmm.operators import AbstractStep

Logs = tuple[Array, Array]
"""Of a probability and of its complement."""


def log_poisson(count: Any, mean: Any) -> Array:
    return times_log(count, safe_log(mean)) - mean - gammaln(count + 1.0)


def log_binomial(count: Any, size: Any, logs: Logs) -> Array:
    rest = jnp.maximum(size - count, 0)
    ways = gammaln(size + 1.0) - gammaln(count + 1.0) - gammaln(rest + 1.0)
    return jnp.where(
        count > size, -jnp.inf, ways + times_log(count, logs[0]) + times_log(rest, logs[1])
    )


class Ageing(AbstractStep):
    """A state is the number in each stage, in row-major order. The last stage also keeps its own.

    Each stage is moved by itself, so no matrix of all the states is made.
    """

    growing: tuple[Any, ...]
    """From each stage but the last two, `[its number, the next stage's]`."""
    merging: Any
    """From the last two stages together, `[their states, the last stage's number]`."""
    births: Any
    """`[states of the later stages, the first stage's number]`"""
    shape: tuple[int, ...] = eqx.field(static=True)
    backwards: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, shape: tuple[int, ...], survivals: Sequence[Logs], fecundities: Array) -> Self:
        """`fecundities` are those of all stages but the first."""
        numbers = [np.arange(size, dtype=fecundities.dtype) for size in shape]
        *growing, arriving, staying = (
            log_binomial(numbers[min(k + 1, len(shape) - 1)], numbers[k][:, None], logs)
            for k, logs in enumerate(survivals)
        )
        stayers = np.arange(shape[-1]) - np.arange(shape[-1])[:, None]  # by arrivals and total
        shifted = jnp.where(stayers >= 0, jnp.exp(staying)[:, np.maximum(stayers, 0)], 0)
        merging = jnp.einsum("ak,bkt->abt", jnp.exp(arriving), shifted, precision="highest")
        parents = np.indices(shape[1:]).reshape(len(shape) - 1, -1).astype(fecundities.dtype)
        births = log_poisson(numbers[0], (fecundities[:, None] * parents).sum(0)[:, None])
        return cls(
            tuple(Weights(x, is_log=True) for x in growing),
            Weights(merging.reshape(-1, shape[-1])),
            Weights(births, is_log=True),
            shape,
        )

    @property
    def n_states(self) -> int:
        return math.prod(self.shape)

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        layers, tables = message.shape[:-2], (*self.growing, self.merging)
        births = jnp.swapaxes(self.births, 0, 1)
        if not self.backwards:
            aged = _each_in_turn(arithmetic, tables, message)
            return arithmetic.times(aged[..., None, :, :], births).reshape(
                *layers, self.n_states, -1
            )
        by_young = message.reshape(*layers, *births.shape[:2], -1)
        parents = arithmetic.sum(arithmetic.times(by_young, births), -3)
        return _each_in_turn(arithmetic, [jnp.swapaxes(x, 0, 1) for x in tables], parents)

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return dataclasses.replace(self, backwards=not self.backwards)


def _each_in_turn(
    arithmetic: AbstractArithmetic, tables: Sequence[Float[Array, "i j lanes"]], message: Message
) -> Message:
    """Each table moves the state's first digit, which then becomes the last."""
    layers = message.shape[:-2]
    for table in tables:
        digits = message.reshape(*layers, len(table), -1, 1, message.shape[-1])
        moved = arithmetic.sum(arithmetic.times(digits, table[:, None]), -4)
        message = moved.reshape(*layers, -1, moved.shape[-1])
    return message
