"""A full transition matrix."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.operators.base import AbstractStep


class Dense(AbstractStep):
    """`matrix[i, j]` is the weight of moving from i to j."""

    matrix: Any  # Weights until the engine encodes them, then an array

    @property
    def n_states(self) -> int:
        return len(jax.tree.leaves(self.matrix)[0])

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        return arithmetic.contract(self.matrix, message)

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return type(self)(jnp.swapaxes(self.matrix, -3, -2))

    def into(self, arithmetic: AbstractArithmetic, states: Int[Array, " lanes"]) -> Message:
        columns = states[None, None, :]
        return jnp.take_along_axis(self.matrix, columns, axis=1, mode="promise_in_bounds")[:, 0]

    def count(self, arithmetic: AbstractArithmetic, before: Array, after: Array) -> Self:
        return type(self)(arithmetic.count(self.matrix, before, after))
