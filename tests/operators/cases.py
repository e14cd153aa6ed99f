"""An example of each operator, with its matrix written out by loops that share no code with it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxhmm.operators import AbstractStep, Banded, Kronecker, SeparableStencil, Sparse, Stencil


class Case(NamedTuple):
    operator: Any
    matrix: Callable[[Any], np.ndarray]
    """From anything shaped as the operator's values."""


def grid_matrix(kernels, shape, edges, forbidden=None):
    forbidden = np.zeros(shape, bool) if forbidden is None else forbidden
    kernel_shape = kernels.shape[-len(shape) :]
    kernels, matrix = np.broadcast_to(kernels, shape + kernel_shape), np.zeros(shape + shape)
    edges = np.array(edges)
    for cell in map(tuple, np.argwhere(~forbidden)):
        for entry in np.ndindex(kernel_shape):
            to = np.add(cell, entry) - np.array(kernel_shape) // 2
            to = np.where(edges == "wrap", to % shape, to)
            outside = (to < 0) | (to >= shape)
            if not (outside & (edges == "absorb")).any():
                is_refused = outside.any() or forbidden[tuple(to)]
                matrix[cell + (cell if is_refused else tuple(to))] += kernels[cell + entry]
    return matrix.reshape(forbidden.size, -1)


def kernels(rng, cells, shape):
    return rng.dirichlet(np.ones(np.prod(shape)), cells).reshape(*cells, *shape)


def sparse(rng, n=60):
    """A ring with some shortcuts, a state that all lead to, and one that leads to all."""
    allowed = np.roll(np.eye(n, dtype=bool), 1, 1) | (rng.random((n, n)) < 1 / n)
    allowed[:, 0] = allowed[1] = True
    sources, targets = rng.permutation(np.argwhere(allowed)).T
    values = rng.random(len(sources)) * (np.arange(len(sources)) != np.argmax(sources == 1))

    def matrix(values):
        full = np.zeros((n, n))
        full[sources, targets] = values
        return full

    return Case(Sparse(values / np.bincount(sources, values)[sources], sources, targets, n), matrix)


def banded(rng, n=7, edge="reflect"):
    def matrix(values):
        return grid_matrix(np.insert(values, [1, 1], 0, -1), (n,), [edge])

    return Case(Banded(kernels(rng, (n,), (3,)), [-2, 1, 2], edges=edge), matrix)


def stencil(rng, shape=(4, 5), edges=("reflect", "wrap"), per_cell=False, kernel=(3, 3)):
    forbidden = np.isin(np.arange(np.prod(shape)), [0, 7]).reshape(shape)
    values = kernels(rng, shape if per_cell else (), kernel)
    return Case(
        Stencil(values, shape, edges=edges, forbidden=forbidden),
        functools.partial(grid_matrix, shape=shape, edges=edges, forbidden=forbidden),
    )


def stencil_per_cell(rng):
    return stencil(rng, (3, 2, 3), ("absorb", "reflect", "wrap"), True, (3, 3, 1))


def separable(rng, shape=(4, 3), edges=("reflect", "wrap")):
    forbidden = np.arange(12).reshape(shape) == 4

    def matrix(values):
        down = grid_matrix(values[0][:, None], shape, edges, forbidden)
        return down @ grid_matrix(values[1][..., None, :], shape, edges, forbidden)

    values = kernels(rng, (), (5,)), kernels(rng, shape, (3,))
    return Case(SeparableStencil(values, shape, edges=edges, forbidden=forbidden), matrix)


def kronecker(rng):
    inner = banded(rng, 5, "wrap")
    return Case(
        Kronecker(kernels(rng, (3,), (3,)), inner.operator),
        lambda values: np.kron(values[0], inner.matrix(values[1])),
    )


class Ring(AbstractStep):
    """A user's own operator: stay, or step on."""

    probs: Any
    n_states: int = eqx.field(static=True)
    direction: int = eqx.field(static=True, default=1)

    def apply(self, arithmetic, message):
        moved = jnp.roll(message, self.direction, axis=-2)
        return arithmetic.add(list(map(arithmetic.times, [message, moved], self.probs)))

    def transpose(self, arithmetic):
        return Ring(self.probs, self.n_states, -self.direction)


def custom(rng):
    return Case(
        Ring(kernels(rng, (), (2,)), 6),
        lambda values: values[0] * np.eye(6) + values[1] * np.roll(np.eye(6), 1, 1),
    )


CASES = {
    make.__name__: make
    for make in (sparse, banded, stencil, stencil_per_cell, separable, kronecker, custom)
}
