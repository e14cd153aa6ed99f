"""The moves of an animal that waits to enter, has an activity centre that wanders, and dies."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.arithmetic import AbstractArithmetic, Message, Weights, safe_log
from jaxhmm.ecology.marked.habitat import Habitat
from jaxhmm.operators import AbstractStep, Dense, Pattern
from jaxhmm.operators.products import SideBySide


class Roaming(AbstractStep):
    """State 0 is waiting, the last is death, and those between are the habitat's cells.

    A centre takes a normal step, given that it ends in the habitat. That is a product of one kernel
    for each axis, so a step costs the cells times the lattice's sides, and no kernel is cut off.
    """

    waits: Any
    enters: Any
    """`[cells]`"""
    survives: Any
    """`[cells]`, each divided by the sum of the kernel around it."""
    dies: Any
    kernels: tuple[Any, Any]
    """They are symmetric, and so serve in both directions."""
    places: Pattern = eqx.field(static=True)
    """Of the cells in the lattice."""
    backwards: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls,
        habitat: Habitat,
        waits: Array,
        enters: Float[Array, " cells"],
        survival: Array,
        sd: Array,
    ) -> Self:
        shape, places = habitat.lattice()
        axes = [habitat.spacing * np.arange(n, dtype=sd.dtype) for n in shape]
        logs = [-0.5 * ((x[:, None] - x) / sd) ** 2 for x in axes]
        is_habitat = np.isin(np.arange(np.prod(shape)), places).reshape(shape).astype(sd.dtype)
        sums = (jnp.exp(logs[0]) @ is_habitat @ jnp.exp(logs[1])).ravel()[places]
        plain = waits[None], enters, survival / sums, 1 - survival[None]
        waiting, entering, surviving, dying = (Weights(safe_log(x), is_log=True) for x in plain)
        kernels = Weights(logs[0], is_log=True), Weights(logs[1], is_log=True)
        return cls(waiting, entering, surviving, dying, kernels, Pattern(places))

    @property
    def n_states(self) -> int:
        return len(self.places.host) + 2

    def _spread(self, arithmetic: AbstractArithmetic, cells: Message) -> Message:
        along_axes, places = SideBySide(tuple(map(Dense, self.kernels))), self.places.host
        sources = np.full(along_axes.n_states, len(places), np.int32)
        sources[places] = np.arange(len(places))
        padded = jnp.concatenate([cells, jnp.full_like(cells[..., :1, :], arithmetic.zero)], -2)
        moved = along_axes.apply(arithmetic, padded[..., Pattern(sources).load(), :])
        return moved[..., self.places.load(), :]

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        waiting, alive, dead = jnp.split(message, [1, self.n_states - 1], -2)
        add, times, waited = arithmetic.add, arithmetic.times, arithmetic.times(waiting, self.waits)
        if self.backwards:
            entered = arithmetic.sum(times(alive, self.enters))[..., None, :]
            moved = times(self._spread(arithmetic, alive), self.survives)
            parts = add([waited, entered]), add([moved, times(dead, self.dies)]), dead
        else:
            died = times(arithmetic.sum(alive)[..., None, :], self.dies)
            moved = self._spread(arithmetic, times(alive, self.survives))
            parts = waited, add([moved, times(waiting, self.enters)]), add([dead, died])
        return jnp.concatenate(parts, -2)

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        return dataclasses.replace(self, backwards=not self.backwards)
