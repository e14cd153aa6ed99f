"""The forward, backward and tracing recursions over one block of rows.

Only what depends on the previous step need be in these loops. Densities and logarithms are computed
for the whole block, before or after.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.idioms import stored
from jaxhmm.operators import AbstractStep
from jaxhmm.operators.base import transpose


class Transitions(eqx.Module):
    """The moves out of a block's rows."""

    operator: AbstractStep
    varies: bool = eqx.field(static=True)
    """Whether the operator's values have a first axis of steps."""
    unroll: int = eqx.field(static=True, default=1)

    def last(self) -> AbstractStep:
        return jax.tree.map(lambda x: x[-1], self.operator) if self.varies else self.operator

    def transpose(self, arithmetic: AbstractArithmetic) -> "Transitions":
        return Transitions(
            transpose(arithmetic, self.operator, self.varies), self.varies, self.unroll
        )

    def scan(
        self,
        step: Callable[[PyTree, AbstractStep, PyTree], tuple[PyTree, PyTree]],
        carry: PyTree,
        rows: PyTree,
        reverse: bool = False,
    ) -> tuple[Any, Any]:
        """`lax.scan`, with each step's operator as a second argument."""

        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            return step(carry, inputs[0] if self.varies else self.operator, inputs[1])

        inputs = self.operator if self.varies else None, rows
        return lax.scan(body, carry, inputs, reverse=reverse, unroll=self.unroll)


def run_forward(
    arithmetic: AbstractArithmetic, transitions: Transitions, densities: Array, predicted: Message
) -> tuple[Message, tuple[Array, Array, Array]]:
    """The prediction for the next block, and each row's prediction, filtered message and scale."""

    def step(predicted: Message, operator: AbstractStep, density: Array) -> tuple[Array, PyTree]:
        weighed = arithmetic.weigh(predicted, density)
        scale = stored(arithmetic.sum(weighed))
        filtered = stored(arithmetic.divide(weighed, scale))
        moved = arithmetic.guard(operator.apply(arithmetic, filtered), scale)
        return moved, (predicted, filtered, scale)

    return transitions.scan(step, predicted, densities)


def run_backward(
    arithmetic: AbstractArithmetic,
    backwards: Transitions,
    rows: tuple[Array, Array, Array, Bool[Array, "steps lanes"]],
    ahead: Message,
    tally: Callable[[Message, Message, PyTree], tuple[PyTree, PyTree]],
    extras: PyTree,
    sums: PyTree,
) -> tuple[tuple[Message, PyTree], PyTree]:
    """Carry β through rows of densities, filtered messages, scales and flags for a last row.

    `ahead` is the next row's density times its β, and zero in the padding. It is divided by the
    forward pass's scales: with a scale of its own, β could flush a state that the filter needs.
    `tally` makes of a row's β, `ahead` and extras an output and a term of the sums.
    """

    def step(carry: PyTree, operator: AbstractStep, row: PyTree) -> tuple[PyTree, PyTree]:
        (ahead, sums), (density, filtered, scale, is_last, extras) = carry, row
        beta = stored(jnp.where(is_last, arithmetic.one, operator.apply(arithmetic, ahead)))
        beta, ahead = arithmetic.rebalance(filtered, beta, ahead)
        output, terms = tally(beta, ahead, extras)
        behind = arithmetic.divide(arithmetic.times(beta, density), scale)
        return (behind, jax.tree.map(jnp.add, sums, terms)), output

    return backwards.scan(step, (ahead, sums), (*rows, extras), reverse=True)
