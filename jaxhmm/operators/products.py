"""Steps that are made of several others."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.idioms import over_lanes, row_major
from jaxhmm.operators.base import AbstractStep, Moves


class InTurn(AbstractStep):
    """One stage after another. Only one way through them may lead from a state to another."""

    stages: tuple[AbstractStep, ...]

    @property
    def n_states(self) -> int:
        return self.stages[0].n_states

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        for stage in self.stages:
            message = stage.apply(arithmetic, message)
        return message

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return type(self)(tuple(stage.transpose(arithmetic) for stage in self.stages[::-1]))

    def per_state(self) -> Self:
        return type(self)(tuple(stage.per_state() for stage in self.stages))

    def moves(self) -> Moves:
        """Those of a chain with a copy of the states for each stage, as their product is large."""
        n, each = self.n_states, [stage.moves() for stage in self.stages]
        return Moves(
            np.concatenate([m.sources + n * k for k, m in enumerate(each)]),
            np.concatenate([m.targets + n * ((k + 1) % len(each)) for k, m in enumerate(each)]),
            jnp.concatenate([m.weights for m in each]),
        )


class SideBySide(AbstractStep):
    """Each factor moves its own digit of the state. The last factor's digit changes fastest."""

    factors: tuple[AbstractStep, ...]

    @property
    def n_states(self) -> int:
        return int(np.prod([factor.n_states for factor in self.factors]))

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        def with_shared_values(factors: tuple[AbstractStep, ...], message: Message) -> Message:
            # The other digits serve as lanes. Then the first digit becomes the last.
            *layers, _, lanes = shape = message.shape
            for factor in factors:
                moved = factor.apply(arithmetic, message.reshape(*layers, factor.n_states, -1))
                digits = moved.reshape(*layers, factor.n_states, -1, lanes)
                message = row_major(jnp.swapaxes(digits, -3, -2))
            return message.reshape(shape)

        def in_one_lane(*arguments: Array) -> Array:
            return with_shared_values(*jax.tree.map(lambda x: x[..., None], arguments))[..., 0]

        if all(x.shape[-1] == 1 for x in jax.tree.leaves(self)):
            return with_shared_values(self.factors, message)
        return over_lanes(in_one_lane, self.factors, message)

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return type(self)(tuple(factor.transpose(arithmetic) for factor in self.factors))

    def into(self, arithmetic: AbstractArithmetic, states: Int[Array, " lanes"]) -> Message:
        digits = jnp.unravel_index(states, [factor.n_states for factor in self.factors])
        first, *others = (f.into(arithmetic, d) for f, d in zip(self.factors, digits, strict=True))
        for column in others:
            first = arithmetic.times(first[:, None], column).reshape(-1, len(states))
        return first
