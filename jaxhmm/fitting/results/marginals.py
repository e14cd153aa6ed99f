"""The distribution of one column of observations under a fitted HMM, state by state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.data.table import entry_name
from jaxhmm.distributions import AbstractDistribution, supports
from jaxhmm.distributions.streams import at_rows, entry_names
from jaxhmm.models import HMM
from jaxhmm.parameters import parameters_of
from jaxhmm.parameters.links import wrap
from jaxhmm.precision import in_precision_of

SAMPLED_ROWS = 256  # of each state, over which a density that changes from row to row is averaged


class Column(NamedTuple):
    """A stream, or one entry of a stream of vectors."""

    stream: int
    entry: int | None
    family: AbstractDistribution

    @property
    def is_angle(self) -> bool:
        return self.family.support == supports.ANGLES

    def values(self, data: Sequences) -> np.ndarray:
        x = np.asarray(data.observations[self.stream])
        x = x if self.entry is None else x[:, self.entry]
        return wrap(x) if self.is_angle else x

    def is_atom(self, data: Sequences) -> np.ndarray:
        """Which rows of a continuous stream have a value with a probability of its own."""
        if not self.family.atoms:
            return np.zeros(data.n_rows, bool)
        return in_precision_of(
            np.zeros(0), _is_atom, self.family, data, data.observations[self.stream]
        )

    def densities(self, data: Sequences, weights: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """`[grid, states]`, summed over the rows with these weights `[rows, states]`."""
        varies = any(parameter.effects for parameter in parameters_of(self.family))
        count, totals = SAMPLED_ROWS if varies else 1, weights.sum(0)
        # Evenly by weight, so that the rows of a rare state are not missed.
        shares = (np.arange(count) + 0.5) / count
        rows = [np.searchsorted(np.cumsum(own), shares * own.sum()) for own in weights.T]
        rows = np.minimum(np.concatenate(rows), len(weights) - 1)
        states = np.arange(len(totals)).repeat(count)
        some = data.map_rows(lambda x: x[rows])
        each = in_precision_of(np.zeros(0), _densities, self, some, states, grid)
        return each.reshape(len(grid), -1, count).mean(-1) * totals


def columns_of(model: HMM, data: Sequences) -> dict[str, Column]:
    """By the names that they have in the residuals."""
    columns = {}
    for stream, (name, family) in enumerate(model.streams.items()):
        if family.event_ndim == 0:
            columns[entry_name(name)] = Column(stream, None, family)
        elif family.event_ndim == 1:
            names = entry_names(name, family, data.observations[stream].shape[1])
            columns |= {own: Column(stream, k, family) for k, own in enumerate(names)}
    return columns


@jax.jit
def _is_atom(family: AbstractDistribution, data: Sequences, x: Array) -> Array:
    own = at_rows(family, data)
    return (own.tails(x[:, None], before=True)[0] < own.tails(x[:, None])[0]).any(1)


def _densities(column: Column, data: Sequences, states: Any, grid: Any) -> Array:
    """`[grid, rows]`, each row in its state."""
    if column.entry is None:
        return _of_numbers(column.family, data, states, grid)
    # Of one entry of a vector, a family knows only the CDF.
    step = 1.0 if column.family.support.is_discrete else grid[1] - grid[0]
    rows = data.observations[column.stream]
    lower, upper = (
        _entries_cdfs(column.family, data, states, grid + side * step / 2, rows)[..., column.entry]
        for side in (-1, 1)
    )
    return (upper - lower) / step


@jax.jit
def _of_numbers(family: AbstractDistribution, data: Sequences, states: Array, grid: Array) -> Array:
    return jnp.exp(at_rows(family, data, states).score(grid[:, None] + jnp.zeros(len(states))))


@jax.jit
def _entries_cdfs(
    family: AbstractDistribution, data: Sequences, states: Array, grid: Array, like: Array
) -> Array:
    x = jnp.broadcast_to(grid[:, None, None], (len(grid), *like.shape))
    return jnp.exp(at_rows(family, data, states).tails(x)[0])
