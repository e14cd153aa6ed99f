"""A semi-Markov chain as a Markov chain that also counts how long each stay has lasted."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.host import replace
from jaxhmm.operators.base import AbstractStep


class Ageing(AbstractStep):
    """State `i * ages + d` has been in state i for d rows before this one; the last age stands for
    all higher ones too. A step takes `N * ages + N²` products.
    """

    stay: Any
    leave: Any
    """Both are `[N, ages]`."""
    jump: Any
    """`[N, N]`: where a stay that ends leads."""
    shape: tuple[int, int] = eqx.field(static=True)
    is_backwards: bool = eqx.field(static=True, default=False)

    @property
    def n_states(self) -> int:
        return self.shape[0] * self.shape[1]

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        by_age = message.reshape(*message.shape[:-2], *self.shape, -1)
        moved = (self._backwards if self.is_backwards else self._forwards)(arithmetic, by_age)
        return moved.reshape(*message.shape[:-1], -1)

    def _forwards(self, arithmetic: AbstractArithmetic, by_age: Message) -> Message:
        leaving = arithmetic.sum(arithmetic.times(by_age, self.leave))
        entering = arithmetic.contract(self.jump, leaving)[..., None, :]
        staying = arithmetic.times(by_age, self.stay)
        older = jnp.concatenate([entering, staying[..., :-1, :]], -2)
        oldest = arithmetic.add([older[..., -1:, :], staying[..., -1:, :]])
        return jnp.concatenate([older[..., :-1, :], oldest], -2)

    def _backwards(self, arithmetic: AbstractArithmetic, by_age: Message) -> Message:
        entering = arithmetic.contract(jnp.swapaxes(self.jump, 0, 1), by_age[..., 0, :])
        older = jnp.concatenate([by_age[..., 1:, :], by_age[..., -1:, :]], -2)
        leaving = arithmetic.times(entering[..., None, :], self.leave)
        return arithmetic.add([arithmetic.times(older, self.stay), leaving])

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return replace(self, is_backwards=not self.is_backwards)
