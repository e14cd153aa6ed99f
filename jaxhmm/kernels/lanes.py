"""Reading blocks of rows into lanes, and writing results back to the rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxhmm.idioms import row_major, stored, sum_in_stages
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.meshes import AXIS
from jaxhmm.kernels.plan import Plan

Index = Int[Array, ""] | int


@dataclasses.dataclass
class Lanes:
    """A group of sequences cut into chunks. Lane `g * chunks + c` is chunk c of sequence g.

    Blocks of values are `[steps, ..., lanes]`.
    """

    chain: Chain
    plan: Plan
    sequences: Int[Array, " group"]
    lengths: Int[Array, " group"]
    mirrored: bool = False
    """Whether each sequence is read from its last row to its first."""

    def __post_init__(self) -> None:
        plan, blocks = self.plan, self.plan.blocks
        can_stop_early = blocks > 1 and not plan.is_transposable and plan.devices == 1
        if self.chain.lengths is not None and can_stop_early:
            blocks = jnp.maximum(1, -(-self.lengths.max() // (plan.chunks * plan.steps)))
        self.blocks: Index = blocks
        """How many blocks a lane needs for the group's longest sequence."""

    @property
    def is_whole(self) -> bool:
        """Whether one block holds all the rows in their own order, so that none need be sought."""
        plan, chain = self.plan, self.chain
        covers = plan.blocks == 1 and not plan.is_split and plan.group == chain.n_sequences
        return covers and chain.offsets is None and not self.mirrored

    def spread(self, per_sequence: Array) -> Array:
        """Repeat a last axis of sequences to one of lanes."""
        return jnp.repeat(per_sequence, self.plan.chunks, axis=-1)

    def split(self, per_lane: Array) -> Array:
        """Split a last axis of lanes in two, sequences and chunks."""
        shape = (1, 1) if per_lane.shape[-1] == 1 else (self.plan.group, self.plan.chunks)
        return per_lane.reshape(*per_lane.shape[:-1], *shape)

    def per_sequence(self, per_lane: PyTree) -> PyTree:
        """Sum each sequence's lanes, and put the axis of sequences first."""
        sums = jax.tree.map(
            lambda x: jnp.moveaxis(sum_in_stages(self.split(x), -1), -1, 0), per_lane
        )
        return self.over_devices(sums)

    def over_devices(self, sums: PyTree) -> PyTree:
        """Add up what each device has for its own rows of the sequences."""
        return sums if self.plan.devices == 1 else lax.psum(sums, AXIS)

    def on_any_device(self, flag: Bool[Array, ""] | bool) -> Bool[Array, ""] | bool:
        return flag if self.plan.devices == 1 else lax.psum(jnp.int32(flag), AXIS) > 0

    def at_first_row(self, block: Index) -> Bool[Array, " lanes"]:
        """Which lanes start their sequence in this block."""
        is_first = self.times(block)[0] == 0
        return is_first if self.plan.devices == 1 else is_first & (lax.axis_index(AXIS) == 0)

    def times(self, block: Index) -> Int[Array, "steps lanes"]:
        plan = self.plan
        chunk = jnp.arange(plan.lanes, dtype=jnp.int32) % plan.chunks
        first = (chunk * self.blocks + jnp.int32(block)) * plan.steps
        return first + jnp.arange(plan.steps, dtype=jnp.int32)[:, None]

    def remaining(self, block: Index) -> Int[Array, "steps lanes"]:
        """The rows left in the sequence: 1 at its last row, and 0 or less in the padding."""
        remaining = self.spread(self.lengths) - self.times(block)
        return remaining if self.is_whole else stored(remaining)

    def _locate(
        self, block: Index, n_rows: int, batched: bool
    ) -> tuple[Int[Array, "steps lanes"], Bool[Array, "steps lanes"]]:
        """Where a block lies in rows flattened over sequences, and which of it is not padding."""
        remaining, first = self.remaining(block), self.sequences * (n_rows if batched else 0)
        if self.chain.offsets is None:
            remaining -= self.chain.n_steps - n_rows  # transitions are one row short
        else:
            first = self.chain.offsets[self.sequences].astype(jnp.int32)
        position = remaining - 1 if self.mirrored else self.times(block)
        return self.spread(first) + position, remaining > 0

    def read(self, term: Term, block: Index) -> PyTree:
        """A block of a term's rows, with its padding replaced."""
        if not term.varies:
            return None
        position, real = self._locate(block, term.n_rows, term.batched_rows)
        is_alone = self.chain.batch is None and self.chain.lengths is None and term.n_rows > 0

        def gather(rows: Array) -> Array:
            padding = self._padding(term, rows)
            if self.is_whole:
                rows = rows if term.batched_rows else rows[None]
                missing = self.plan.steps - term.n_rows
                values = jnp.pad(rows, [(0, 0), (0, missing), *[(0, 0)] * (rows.ndim - 2)])
            else:
                rows = lax.collapse(rows, 0, 1 + term.batched_rows)
                values = _take(rows, position, real, self.mirrored)
            values = jnp.moveaxis(values, 0, -1)
            values = row_major(values) if values.shape[-1] > 1 else values
            if is_alone and not self.is_whole:  # past its end are only its own rows again
                return values if self.plan.is_wide else stored(values)
            return stored(
                jnp.where(jnp.expand_dims(real, range(1, values.ndim - 1)), values, padding)
            )

        return jax.tree.map(gather, term.rows)

    def _padding(self, term: Term, rows: Array) -> Any:
        """What stands for the padding of one of a term's arrays, in each lane."""
        if term.padding != "repeat":
            return jnp.nan if term.padding is None else term.padding
        if not term.n_rows:
            return jnp.ones((), rows.dtype)
        # A sequence's first row; if it has none, that of the longest; if that has none, ones.
        chain, lengths = self.chain, self.chain.sequence_lengths()
        fewest = 1 + (chain.n_steps - term.n_rows if chain.offsets is None else 0)
        lender = jnp.where(self.lengths >= fewest, self.sequences, jnp.argmax(lengths))
        if term.batched_rows:
            first = rows[lender, 0]
        else:
            first = rows[0 * lender if chain.offsets is None else chain.offsets[lender]]
        first = jnp.where(lengths.max() >= fewest, first, jnp.ones((), rows.dtype))
        return self.spread(jnp.moveaxis(first, 0, -1))

    def write(self, buffers: PyTree, block: Index, values: PyTree) -> PyTree:
        """Put blocks of values into the chain's row buffers, leaving their padding."""
        axes = 2 if self.chain.offsets is None else 1

        def scatter(buffer: Array, value: Array) -> Array:
            position, real = self._locate(block, buffer.shape[axes - 1], batched=True)
            if self.is_whole:
                real = jnp.expand_dims(real, range(1, value.ndim - 1))
                real, value = (jnp.moveaxis(x, -1, 0)[:, : buffer.shape[1]] for x in (real, value))
                return jnp.where(real, value, buffer)
            flat = lax.collapse(buffer, 0, axes)
            rows = flat.at[jnp.where(real, position, len(flat))]
            value = value if self.plan.is_wide else stored(value)
            flat = rows.set(
                jnp.moveaxis(value, -1, 1),
                mode="drop",
                wrap_negative_indices=False,
                unique_indices=self.plan.is_transposable,  # or each derivative copies the buffer
            )
            return flat.reshape(buffer.shape)

        return jax.tree.map(scatter, buffers, values)

    def params(self, term: Term) -> PyTree:
        one_for_all = self.plan.group == 1
        return term.params_of(self.sequences if one_for_all else self.spread(self.sequences))

    def evaluate(self, term: Term, block: Index = 0) -> Any:
        """A term on a block, or without an axis of steps if it is constant."""
        return term.function(self.params(term), self.read(term, block))


def _take(rows: Array, position: Array, needed: Array, descending: bool) -> Array:
    """`rows[position.T]` where it is needed, given that each lane's positions are consecutive."""
    steps, first = len(position), position[-1 if descending else 0]

    def one_by_one() -> Array:
        return rows.at[position.T].get(mode="clip", wrap_negative_indices=False)

    def window(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, steps, allow_negative_indices=False)

    def as_windows() -> Array:
        windows = jax.vmap(window)(first)
        return windows[:, ::-1] if descending else windows

    if not len(rows):
        return jnp.zeros((*position.T.shape, *rows.shape[1:]), rows.dtype)
    if len(rows) < steps or len(first) == 1:
        return one_by_one()
    # Windows are several times faster, but one that overhangs the array would be shifted.
    overhangs = ((first < 0) | (first + steps > len(rows))) & needed[0]
    return lax.cond(overhangs.any(), one_by_one, as_windows)


class Outcome(NamedTuple):
    """What a job gives back for one group, or for all."""

    buffers: PyTree
    per_sequence: PyTree
    settled: Bool[Array, ""] | bool
    """Whether the chunks' boundaries matched."""
    shared: PyTree = None
    """Sums over the sequences."""


def over_groups(
    chain: Chain,
    plan: Plan,
    job: Callable[[Lanes, PyTree], Outcome],
    buffers: PyTree = None,
    mirrored: bool = False,
) -> Outcome:
    """Run a job on one group of sequences after another, so that each stays in cache."""
    n_sequences, lengths = chain.n_sequences, chain.sequence_lengths()
    lanes = functools.partial(Lanes, chain, plan, mirrored=mirrored)
    order = jnp.arange(n_sequences, dtype=jnp.int32)
    if plan.group == n_sequences:
        return job(lanes(order, lengths), buffers)

    if chain.lengths is not None and plan.blocks > 1 and plan.devices == 1:
        # Sequences of like length share a group, which then stops where they end.
        order = jnp.argsort(lengths).astype(jnp.int32)

    def run(buffers: PyTree, group: tuple[Array, Array]) -> tuple[PyTree, Outcome]:
        outcome = job(lanes(*group), buffers)
        return outcome.buffers, outcome._replace(buffers=None)

    def grouped(x: Array) -> Array:
        return jnp.pad(x, (0, -n_sequences % plan.group)).reshape(-1, plan.group)

    def ungrouped(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)[:n_sequences]
        return jnp.empty_like(x).at[order].set(x, unique_indices=True)

    buffers, each = lax.scan(run, buffers, (grouped(order), grouped(lengths[order])))
    shared = jax.tree.map(lambda x: x.sum(0), each.shared)
    return Outcome(
        buffers, jax.tree.map(ungrouped, each.per_sequence), jnp.all(each.settled), shared
    )
