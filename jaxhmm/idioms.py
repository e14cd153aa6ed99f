"""Array idioms that are faster under XLA, or more accurate, than the plain ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

# Up to here a reduction over states is written out term by term, which XLA fuses into one loop.
UNROLLED_STATES = 16


def stored(x: Array) -> Array:
    """Compute an array once, and not inside each of its uses."""
    return lax.optimization_barrier(x)


def row_major(x: Array) -> Array:
    """Carry out a transposition now. XLA would rather keep the old order through all that follows."""
    return stored(x.ravel()).reshape(x.shape)


def larger(x: Array, y: Array) -> Array:
    """The maximum in one instruction. Unlike `jnp.maximum`, it may drop a NaN."""
    return jnp.where(x > y, x, y)


def reduce_states(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """Reduce an axis of states by `jnp.add`, `jnp.maximum` or `larger`."""
    if x.shape[axis] > UNROLLED_STATES:
        return x.sum(axis) if combine is jnp.add else x.max(axis)
    terms = [lax.index_in_dim(x, i, axis % x.ndim, keepdims=False) for i in range(x.shape[axis])]
    return functools.reduce(combine, terms)


def add_compensated(total: PyTree, error: PyTree, term: PyTree) -> tuple[PyTree, PyTree]:
    """One step of Kahan's summation, without which float32 loses digits over thousands of terms."""

    def lost(old: Array, term: Array, new: Array) -> Array:
        return lax.stop_gradient(jnp.where(jnp.isfinite(new), (new - old) - term, 0))

    term = jax.tree.map(jnp.subtract, term, error)
    new = jax.tree.map(jnp.add, total, term)
    return new, jax.tree.map(lost, total, term, new)
