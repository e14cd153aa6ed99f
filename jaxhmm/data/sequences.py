"""Data as the engine takes them: nothing but numbers."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.data.table import end_to_end
from jaxhmm.host import STATIC, namespace
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.precision import float_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sequences:
    """One sequence, a padded batch or a packed one, read for a model. It is a pytree."""

    observations: tuple[Any, ...]
    """One array for each stream, with NaN for the missing."""
    covariates: dict[str, PyTree]
    """What else the model reads in each row."""
    heads: dict[str, PyTree]
    """What it reads once for each sequence, with a first axis of sequences."""
    n_steps: int = dataclasses.field(metadata=STATIC)
    """No sequence is longer."""
    lengths: Any = None
    offsets: Any = None
    """Where each sequence starts, if they are end to end."""
    weights: Any = None

    @property
    def batch(self) -> int | None:
        return None if np.ndim(self.lengths) == 0 else len(self.lengths)

    @property
    def is_padded(self) -> bool:
        return self.batch is not None and self.offsets is None

    @property
    def widest(self) -> Any:
        """The stream whose precision a call computes in."""
        return max(jax.tree.leaves(self.observations), key=lambda x: x.dtype.itemsize)

    @property
    def dtype(self) -> np.dtype:
        return float_dtype(self.widest)

    def chain(self, initial: Term, transition: Term, emissions: Term, n_states: int) -> Chain:
        shape = self.lengths, self.n_steps, n_states, self.dtype, self.batch, self.offsets
        return Chain(initial, transition, emissions, *shape, weights=self.weights)

    @property
    def n_rows(self) -> int:
        """Padding included."""
        return len(jax.tree.leaves(self.observations)[0]) * (self.n_steps if self.is_padded else 1)

    def sequence_lengths(self) -> np.ndarray:
        return np.atleast_1d(self.n_steps if self.lengths is None else self.lengths)

    def observed(self, stream: int) -> Any:
        """Which rows have a value of this stream."""
        x = jax.tree.leaves(self.observations[stream])[0]
        return (~namespace(x).isnan(x)).any(tuple(range(1 + self.is_padded, x.ndim)))

    def any_observed(self) -> Any:
        flags = self.observed(0)
        for stream in range(1, len(self.observations)):
            flags = flags | self.observed(stream)
        return flags

    def continues(self) -> np.ndarray:
        """Which packed rows are not the last of their sequence."""
        flags = np.ones(self.n_rows, bool)
        flags[self.offsets + self.lengths - 1] = False
        return flags

    def row_bounds(self) -> np.ndarray:
        """The first packed row of each sequence, and then the number of rows."""
        return np.r_[self.offsets, self.n_rows]

    def count(self, flags: np.ndarray) -> np.ndarray:
        """How many rows are flagged in each packed sequence, times its weight."""
        if self.batch == 1:
            counts = np.array([np.count_nonzero(flags)])
        else:
            counts = np.diff(np.r_[0, np.cumsum(flags)][self.row_bounds()])
        return counts if self.weights is None else counts * self.weights

    @functools.cached_property
    def n_observations(self) -> float:
        return self.count(self.any_observed()).sum().item()

    def map_rows(self, function: Any) -> "Sequences":
        observations, covariates = jax.tree.map(function, (self.observations, self.covariates))
        return dataclasses.replace(self, observations=observations, covariates=covariates)

    def take(self, sequences: np.ndarray, begins: Any, lengths: np.ndarray) -> "Sequences":
        """Runs of rows of some sequences, as new sequences end to end on the host."""
        shape = end_to_end(lengths)
        within = np.arange(lengths.sum()) + np.repeat(begins - shape["offsets"], lengths)
        if self.is_padded:
            rows = np.repeat(sequences, lengths), within
        else:
            rows = within + (
                0 if self.offsets is None else np.repeat(self.offsets[sequences], lengths)
            )
        heads, weights = jax.tree.map(
            lambda x: np.asarray(x)[sequences], (self.heads, self.weights)
        )
        taken = self.map_rows(lambda x: np.asarray(x)[rows])
        return dataclasses.replace(taken, heads=heads, weights=weights, **shape)

    def run_of_sequences(self, first: int, end: int) -> "Sequences":
        """Some consecutive packed sequences, without copying them."""
        start, shape = self.offsets[first], end_to_end(self.lengths[first:end])
        heads, weights = jax.tree.map(lambda x: x[first:end], (self.heads, self.weights))
        rows = self.map_rows(lambda x: x[start : start + shape["lengths"].sum()])
        return dataclasses.replace(rows, heads=heads, weights=weights, **shape)

    def in_float64(self) -> "Sequences":
        return self.map_rows(lambda x: np.asarray(x, np.float64))

    def select(self, sequences: np.ndarray) -> "Sequences":
        return self.take(sequences, 0, self.sequence_lengths()[sequences])
