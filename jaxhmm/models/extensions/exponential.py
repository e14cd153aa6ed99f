"""A generator's transition matrices over many gaps at once, by uniformisation and squaring.

It adds only positive terms. Unlike a Padé approximant, it therefore keeps structural zeros exact
and small probabilities accurate. Matrices are `[steps or 1, N, N, lanes or 1]`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

REACH = 2.0  # expected jumps, up to which the series is summed directly
TERMS = 20  # and one for each state; at that reach the rest is below rounding
FEW_SQUARINGS, MOST_SQUARINGS = 3, 48


def product(x: Array, y: Array) -> Array:
    return functools.reduce(jnp.add, [x[:, :, k, None] * y[:, None, k] for k in range(x.shape[1])])


@functools.partial(jax.checkpoint, static_argnums=0)  # pyright: ignore[reportPrivateImportUsage]
def _squared(most: int, matrices: Array, counts: Array) -> Array:
    def square(matrices: Array, turn: Array) -> tuple[Array, None]:
        twice = product(matrices, matrices)
        twice /= lax.stop_gradient(twice.sum(2, keepdims=True))  # or rounding would double too
        return jnp.where(turn < counts, twice, matrices), None

    return lax.scan(square, matrices, jnp.arange(most))[0]


def exponentials(rates: Array, gaps: Array, counting: Array | float = 0.0) -> Array:
    """For rates with a diagonal of 0, and gaps `[steps, lanes]`.

    `counting` is zeros like the rates, whose gradient is the expected number of each jump.
    """
    n, leaving = rates.shape[1], rates.sum(2, keepdims=True)
    pace = lax.stop_gradient(leaving.max(1, keepdims=True))
    pace = jnp.where(pace > 0, pace, 1)
    eye = jnp.eye(n, dtype=rates.dtype)[None, :, :, None]
    jumps = (rates * jnp.exp(counting) + eye * (pace - leaving)) / pace

    expected = pace * gaps[:, None, None]
    counts = jnp.ceil(jnp.log2(jnp.maximum(expected / REACH, 1)))
    expected = jnp.where(counts > MOST_SQUARINGS, jnp.nan, expected * jnp.exp2(-counts))

    def add_term(sums: Any, k: Array) -> tuple[Any, None]:
        total, power, weight = sums
        power, weight = product(power, jumps), weight * expected / k
        return (total + weight * power, power, weight), None

    first = jnp.exp(-expected)
    shape = jnp.broadcast_shapes(first.shape, jumps.shape)
    start = jnp.broadcast_to(first * eye, shape), jnp.broadcast_to(eye, jumps.shape), first
    matrices = lax.scan(add_term, start, jnp.arange(1, TERMS + n, dtype=rates.dtype))[0][0]
    branches = [functools.partial(_squared, most) for most in (FEW_SQUARINGS, MOST_SQUARINGS)]
    return lax.cond(counts.max() <= FEW_SQUARINGS, *branches, matrices, counts)
