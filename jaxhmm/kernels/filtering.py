"""The forward pass over a group of sequences, which every kernel begins with."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Message, log_softmax, zero_if_impossible
from jaxhmm.idioms import reduce_states, stored, sum_in_stages
from jaxhmm.kernels.chain import Term, the_row
from jaxhmm.kernels.lanes import Index, Lanes
from jaxhmm.kernels.messages import Vectors
from jaxhmm.kernels.recursions import Transitions, run_forward
from jaxhmm.kernels.schedules import Recursion, Visit, sweep
from jaxhmm.operators.base import encode

Rows = Float[Array, "steps states lanes"]


class Inputs(NamedTuple):
    """One block of the data."""

    block: Index
    remaining: Int[Array, "steps lanes"]
    rows: dict[str, PyTree]
    """Those of the transition and of the emissions."""
    transitions: Transitions


class Block(NamedTuple):
    """The forward pass through one block. Messages are in the arithmetic's encoding."""

    inputs: Inputs
    log_densities: Rows
    densities: Rows
    """Relative to each row's largest."""
    predicted: Rows
    filtered: Rows
    scales: Float[Array, "steps lanes"]
    """The sum of `predicted * densities`."""
    shifts: Float[Array, "steps lanes"]
    """Each row's largest log-density."""


class Filtered(NamedTuple):
    log_likelihood: Float[Array, " group"]
    buffers: PyTree
    sums: PyTree
    settled: Bool[Array, ""] | bool
    gaps: Array | None

    def is_wasted(self, _: PyTree) -> Bool[Array, ""]:
        """Whether a second pass over these results is hopeless, whatever its own sums."""
        return jnp.logical_not(self.settled)


class Filter:
    """A group of sequences under one arithmetic."""

    def __init__(self, lanes: Lanes, arithmetic: AbstractArithmetic):
        self.lanes, self.arithmetic = lanes, arithmetic
        self.constant = None if lanes.chain.transition.varies else self._transitions(None)

    def _transitions(self, rows: PyTree) -> Transitions:
        term = self.lanes.chain.transition
        operator = encode(
            self.arithmetic, term.function(self.lanes.params(term), rows), term.varies
        )
        transitions = Transitions(operator, term.varies, self.lanes.plan.unroll)
        return transitions.transpose(self.arithmetic) if self.lanes.mirrored else transitions

    def load(self, index: Index) -> Inputs:
        lanes, chain = self.lanes, self.lanes.chain
        rows = {
            name: lanes.read(getattr(chain, name), index) for name in ("transition", "emissions")
        }
        transitions = self.constant or self._transitions(rows["transition"])
        return Inputs(index, lanes.remaining(index), rows, transitions)

    def first_message(self) -> Message:
        chain, arithmetic = self.lanes.chain, self.arithmetic
        shape = (chain.n_states, self.lanes.plan.lanes)
        if self.lanes.mirrored:
            return jnp.full(shape, arithmetic.one, chain.dtype)
        initial = arithmetic.encode(self.lanes.evaluate(chain.initial))
        return arithmetic.start(jnp.broadcast_to(initial, shape))

    def _log_densities(self, inputs: Inputs) -> Rows:
        term = self.lanes.chain.emissions
        return term.function(self.lanes.params(term), inputs.rows["emissions"])

    def advance(self, inputs: Inputs, predicted: Message) -> tuple[Message, Block]:
        """Filter one block from the prediction for its first row."""
        arithmetic, logs = self.arithmetic, self._log_densities(inputs)
        shifts = stored(zero_if_impossible(reduce_states(jnp.maximum, lax.stop_gradient(logs), -2)))
        densities = arithmetic.from_log(logs - shifts[:, None])
        following, rows = run_forward(arithmetic, inputs.transitions, densities, predicted)
        filtered, scales = arithmetic.certify(*rows[1:])
        return following, Block(inputs, logs, densities, rows[0], filtered, scales, shifts)

    def at_last_row(self, block: Block) -> Message:
        """The logarithm of the filtered message where a sequence ends, and 0 in other blocks.

        It is rebuilt from the prediction, so that it holds even the states that were flushed.
        """
        arithmetic, remaining = self.arithmetic, block.inputs.remaining
        row = jnp.clip(remaining[0] - 1, 0, len(remaining) - 1)

        def pick(rows: Array) -> Array:
            return jnp.take_along_axis(rows, jnp.expand_dims(row, range(rows.ndim - 1)), 0)[0]

        predicted = arithmetic.guard(pick(block.predicted), jnp.ones_like(block.shifts[0]))
        logs = arithmetic.to_log(predicted) + (pick(block.log_densities) - pick(block.shifts))
        return jnp.where(remaining[0] - 1 == row, log_softmax(logs), 0)

    def run(
        self,
        record: Callable[[Message, Block, PyTree], tuple[PyTree, PyTree]] | None = None,
        buffers: PyTree = None,
    ) -> Filtered:
        """Filter every block. Given its entry, `record` may update the buffers and give sums."""
        lanes, arithmetic = self.lanes, self.arithmetic

        def visit(index: Index, entry: Message, buffers: PyTree) -> Visit:
            following, block = self.advance(self.load(index), entry)
            buffers, sums = record(entry, block, buffers) if record else (buffers, None)
            real = block.inputs.remaining > 0
            log_scale = arithmetic.log_product(
                stored(jnp.where(real, block.scales, arithmetic.one))
            )
            shift = sum_in_stages(stored(jnp.where(real, block.shifts, 0)), 0)
            return Visit(following, buffers, (log_scale + shift, sums), log_scale)

        def hopeless(sums: PyTree) -> Array | bool:
            return arithmetic.gives_up and jnp.isnan(sums[0]).any()

        recursion = Recursion(visit, Vectors(arithmetic), self.first_message(), hopeless=hopeless)
        buffers, sums, settled, gaps = sweep(lanes, recursion, buffers)
        total, sums = lanes.per_sequence(sums)
        return Filtered(total, buffers, sums, settled, gaps)

    def run_and_recall(
        self, select: Callable[[Block], PyTree], keep: bool
    ) -> tuple[Filtered, Callable[[Inputs], PyTree]]:
        """Filter, and give a function that returns what `select` took from any block.

        Unless told to keep that, it refilters the block from its first message. With few states
        this is faster than a trip to main memory, and it takes a fraction of the space.
        """

        def save(entry: Message, block: Block) -> PyTree:
            return select(block) if keep else entry

        def record(entry: Message, block: Block, saved: PyTree) -> tuple[PyTree, None]:
            index = block.inputs.block
            return jax.tree.map(
                lambda old, x: old.at[index].set(x), saved, save(entry, block)
            ), None

        def recall(inputs: Inputs) -> PyTree:
            saved = jax.tree.map(lambda x: x[inputs.block], filtered.buffers)
            return saved if keep else select(self.advance(inputs, saved)[1])

        shapes = first = self.first_message()
        if keep:
            shapes = jax.eval_shape(lambda: select(self.advance(self.load(0), first)[1]))
        n_blocks = self.lanes.plan.blocks
        buffers = jax.tree.map(lambda x: jnp.empty((n_blocks, *x.shape), x.dtype), shapes)
        filtered = self.run(record, buffers)
        return filtered, recall

    def run_into(
        self, room: Array
    ) -> tuple[Filtered, Array, Callable[[Inputs, Array], tuple[Rows, Rows, Array]]]:
        """Filter into a result's row buffer, which costs no memory and saves refiltering.

        The function gives a block's densities, messages and scales until the result replaces them.
        """
        lanes, plan = self.lanes, self.lanes.plan

        def record(_: Message, block: Block, buffers: PyTree) -> tuple[PyTree, None]:
            index, (room, factors) = block.inputs.block, buffers
            factors = factors.at[index].set(jnp.stack([block.scales, block.shifts]))
            return (lanes.write(room, index, block.filtered), factors), None

        def recall(inputs: Inputs, room: Array) -> tuple[Rows, Rows, Array]:
            scales, shifts = filtered.buffers[1][inputs.block]
            densities = self.arithmetic.from_log(self._log_densities(inputs) - shifts[:, None])
            messages = Term(the_row, None, room, batched_rows=room.ndim == 3, padding=0.0)
            return densities, lanes.read(messages, inputs.block), scales

        factors = jnp.empty((plan.blocks, 2, plan.steps, plan.lanes), room.dtype)
        filtered = self.run(record, (room, factors))
        return filtered, filtered.buffers[0], recall
