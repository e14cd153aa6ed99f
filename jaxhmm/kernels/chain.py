"""What a model hands the engine.

These are plain dataclasses, as every call builds them and an Equinox module is slow to build.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxhmm.host import STATIC
from jaxhmm.precision import cast_to


def the_row(_: None, row: Array) -> Array:
    return row


@dataclasses.dataclass(frozen=True)
class Axes:
    """The first axes of an array, along which it can be cut for several devices."""

    sequences: bool = False
    rows: int | None = None
    """The length of its axis of rows, which comes after any of sequences."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One of δ, Γ and P as `function(params, rows)`, which the engine evaluates a block at a time.

    The function sees and gives arrays with a last axis of lanes, of length 1 where all lanes share
    a value. Rows, and what is computed from them, also have a first axis of steps. It must be
    hashable and close over no arrays: it is part of the compilation key.
    """

    function: Callable[[PyTree, PyTree], Any] = dataclasses.field(metadata=STATIC)
    params: PyTree = None
    rows: PyTree = None
    """Arrays with an axis of time, or None if the term is the same at every step."""
    batched_params: bool = dataclasses.field(metadata=STATIC, default=False)
    """Whether the params have a first axis of sequences."""
    batched_rows: bool = dataclasses.field(metadata=STATIC, default=False)
    """Whether the rows have a first axis of sequences, before that of time."""
    padding: float | Literal["repeat"] | None = dataclasses.field(metadata=STATIC, default=None)
    """What the function sees in place of padding.

    None is NaN, for functions that skip gaps; "repeat" is a real row, for those that know of none.
    """
    n_values: int | None = dataclasses.field(metadata=STATIC, default=None)
    """How many numbers describe one step of a structured operator. None for anything else."""

    @property
    def varies(self) -> bool:
        return self.rows is not None

    @property
    def n_rows(self) -> int:
        return jax.tree.leaves(self.rows)[0].shape[int(self.batched_rows)]

    def with_arrays(self, params: PyTree, rows: PyTree) -> "Term":
        return dataclasses.replace(self, params=params, rows=rows)

    def axes(self) -> "Term":
        """The term with the `Axes` of each array in its place."""
        params = jax.tree.map(lambda _: Axes(self.batched_params), self.params)
        rows = jax.tree.map(lambda _: Axes(self.batched_rows, self.n_rows), self.rows)
        return self.with_arrays(params, rows)

    def params_of(self, sequences: Int[Array, " lanes"]) -> PyTree:
        """The params with a last axis of these sequences, or of length 1 if they are shared."""
        if self.batched_params:
            return jax.tree.map(lambda x: jnp.moveaxis(x[sequences], 0, -1), self.params)
        return jax.tree.map(lambda x: x[..., None], self.params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """A hidden Markov model together with its data: one sequence or a batch."""

    initial: Term
    """Gives the `Weights` of the states at the first row."""
    transition: Term
    """Gives an operator. Its row t moves the chain from t to t + 1."""
    emissions: Term
    """Gives a row's log-density in each state."""
    lengths: Int[Array, " sequences"] | None
    n_steps: int = dataclasses.field(metadata=STATIC)
    n_states: int = dataclasses.field(metadata=STATIC)
    dtype: Any = dataclasses.field(metadata=STATIC)
    batch: int | None = dataclasses.field(metadata=STATIC, default=None)
    """The number of sequences, or None for one sequence without an axis for it."""
    offsets: Int[Array, " sequences"] | None = None
    """Where each sequence starts, if the rows are packed end to end and not padded.

    The rows and the results then have no axis of sequences.
    """
    noise: Term | None = None
    """A uniform number per row, for drawing paths."""
    weights: Float[Array, " sequences"] | None = None
    """What each sequence's log-likelihood is multiplied by. They may be negative."""

    @property
    def n_sequences(self) -> int:
        return 1 if self.batch is None else self.batch

    @property
    def n_rows(self) -> int:
        """Of all sequences, padding included."""
        return self.n_steps * self.n_sequences if self.offsets is None else self.emissions.n_rows

    @property
    def is_structured(self) -> bool:
        return self.transition.n_values is not None

    def sequence_lengths(self) -> Int[Array, " sequences"]:
        lengths = self.n_steps if self.lengths is None else self.lengths
        lengths = jnp.clip(jnp.asarray(lengths), 0, self.n_steps).astype(jnp.int32)
        return jnp.broadcast_to(lengths, (self.n_sequences,))

    def weighted(self, values: Array, sequences: Array | slice = slice(None)) -> Array:
        """Values with a first axis of these sequences, times their weights; 0 for one of 0."""
        if self.weights is None:
            return values
        weights = jnp.broadcast_to(jnp.ravel(self.weights), (self.n_sequences,))[sequences]
        weights = jnp.expand_dims(weights.astype(values.dtype), range(1, values.ndim))
        return jnp.where(weights == 0, 0, weights * values)

    def row_buffer(self, *shape: int, n_rows: int | None = None, fill: float = 0.0) -> Array:
        """Room for a result of this shape at every row. An integer `fill` makes it integer."""
        n_rows = self.emissions.n_rows if n_rows is None else n_rows
        rows = (self.n_sequences, n_rows) if self.offsets is None else (n_rows,)
        return jnp.full((*rows, *shape), fill, jnp.int32 if isinstance(fill, int) else self.dtype)

    def axes(self) -> "Chain":
        """The chain with the `Axes` of each array in its place."""

        def describe(node: Any) -> Any:
            if isinstance(node, Term):
                return node.axes()
            return Axes(jnp.shape(node) == (self.batch,))

        return jax.tree.map(describe, self, is_leaf=lambda node: isinstance(node, Term))

    @property
    def per_sequence(self) -> Axes:
        """Those of a result that each sequence has."""
        return Axes(self.batch is not None)

    def per_row(self, n_rows: int | None = None) -> Axes:
        """Those of a result from `row_buffer`."""
        n_rows = self.emissions.n_rows if n_rows is None else n_rows
        return Axes(self.batch is not None and self.offsets is None, n_rows)

    def cast(self) -> "Chain":
        """The chain with all its real numbers in its own dtype."""
        return cast_to(self.dtype, self)
