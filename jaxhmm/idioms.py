"""Array idioms that are faster under XLA, or more accurate, than the plain ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

# Up to here a reduction over states is written out term by term, which XLA fuses into one loop.
UNROLLED_STATES = 16
SLAB = 8
# From here up, a step is bound by its passes over memory, and not by starting its operations.
MANY_STATES = 512

Binary = Callable[[Array, Array], Array]


def stored(x: PyTree) -> PyTree:
    """Compute an array once, and not inside each of its uses."""
    return lax.optimization_barrier(x)


def row_major(x: Array) -> Array:
    """Carry out a transposition now. XLA would keep the old order through all that follows."""
    return stored(x.ravel()).reshape(x.shape)


def larger(x: Array, y: Array) -> Array:
    """The maximum in one instruction. Unlike `jnp.maximum`, it may drop a NaN."""
    return jnp.where(x > y, x, y)


def as_one_kernel(function: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """Call a function inside a loop that runs once.

    On a CPU, XLA compiles a loop to one native function, where it would hand a row of small
    operations to its threads one by one. The barriers keep it from taking the loop apart.
    """
    function = jax.jit(function, inline=True)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, inputs))
    return lax.fori_loop(
        0, stored(jnp.int32(1)), lambda i, _: function(stored((inputs, i))[0]), zeros
    )


def over_lanes(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Map over a last axis of lanes. An array whose axis has length 1 is shared, and not copied."""
    if all(x.shape[-1] == 1 for x in jax.tree.leaves(arguments)):
        result = function(*jax.tree.map(lambda x: x[..., 0], arguments))
        return jax.tree.map(lambda x: x[..., None], result)
    leaves, structure = jax.tree.flatten(arguments)
    axes = [None if x.shape[-1] == 1 else -1 for x in leaves]
    leaves = [x[..., 0] if x.shape[-1] == 1 else x for x in leaves]
    return jax.vmap(lambda *xs: function(*jax.tree.unflatten(structure, xs)), axes, -1)(*leaves)


class Stacks:
    """A pytree's arrays of like shape as one, so that a loop updates them in one operation.

    On a CPU, a loop of more than eight operations is scheduled over threads at every step, which
    can take longer than the step.
    """

    def __init__(self, like: PyTree):
        leaves, self._structure = jax.tree.flatten(like)
        alike: dict[tuple[int, ...], list[int]] = {}
        for k, leaf in enumerate(leaves):
            alike.setdefault(leaf.shape, []).append(k)
        # XLA fuses no longer concatenation.
        self._groups = [
            own[k : k + SLAB] for own in alike.values() for k in range(0, len(own), SLAB)
        ]

    def pack(self, tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [jnp.stack([leaves[k] for k in group]) for group in self._groups]

    def unpack(self, stacks: list[Array]) -> PyTree:
        pairs = zip(self._groups, stacks, strict=True)
        leaves = {k: stack[i] for group, stack in pairs for i, k in enumerate(group)}
        return jax.tree.unflatten(self._structure, [leaves[k] for k in sorted(leaves)])


def reduce_states(combine: Binary, x: Array, axis: int) -> Array:
    """Reduce an axis of states by `jnp.add`, `jnp.maximum` or `larger`."""
    if x.shape[axis] > UNROLLED_STATES:
        return x.sum(axis) if combine is jnp.add else x.max(axis)
    terms = [lax.index_in_dim(x, i, axis % x.ndim, keepdims=False) for i in range(x.shape[axis])]
    return functools.reduce(combine, terms)


def semiring_product(plus: Binary, times: Binary, vector: Array, matrix: Array) -> Array:
    """`[..., i, lanes]` times `[i, j, lanes]`, a slab of rows at a time, storing no product."""

    def part(first: Array | int, size: int) -> Array:
        rows = lax.dynamic_slice_in_dim(matrix, first, size, allow_negative_indices=False)
        weights = lax.dynamic_slice_in_dim(vector, first, size, -2, allow_negative_indices=False)
        return functools.reduce(
            plus, [times(weights[..., i : i + 1, :], rows[i]) for i in range(size)]
        )

    if len(matrix) <= UNROLLED_STATES:
        return part(0, len(matrix))
    slabs, head = divmod(len(matrix) - 1, SLAB)
    return lax.fori_loop(
        0, slabs, lambda k, total: plus(total, part(head + 1 + k * SLAB, SLAB)), part(0, head + 1)
    )


def sum_in_stages(x: Array, axis: int) -> Array:
    """A sum whose error in float32 grows with the logarithm of the number of terms."""
    while x.dtype != jnp.float64 and x.shape[axis] > SLAB:
        x = jnp.pad(x, [(0, -size % SLAB * (k == axis % x.ndim)) for k, size in enumerate(x.shape)])
        x = stored(functools.reduce(jnp.add, jnp.split(x, SLAB, axis)))
    return x.sum(axis)


def add_compensated(total: PyTree, error: PyTree, term: PyTree) -> tuple[PyTree, PyTree]:
    """One step of Kahan's summation, without which float32 loses digits over thousands of terms."""

    if all(x.dtype == jnp.float64 for x in jax.tree.leaves(total)):
        return jax.tree.map(jnp.add, total, term), error

    def lost(old: Array, term: Array, new: Array) -> Array:
        return lax.stop_gradient(jnp.where(jnp.isfinite(new), (new - old) - term, 0))

    term = jax.tree.map(jnp.subtract, term, error)
    new = jax.tree.map(jnp.add, total, term)
    return new, jax.tree.map(lost, total, term, new)
