"""The three ways to carry a recursion through a sequence.

All of them walk the blocks of every lane side by side. They differ in how a chunk learns the
message that it starts from: there is only one chunk, it is guessed and checked, or it is computed.
A neighbouring chunk may be on another device, and then only that message travels.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxhmm.idioms import add_compensated
from jaxhmm.kernels.lanes import Index, Lanes
from jaxhmm.kernels.meshes import AXIS
from jaxhmm.kernels.messages import AbstractMessages


class Visit(NamedTuple):
    """What a recursion makes of one block."""

    message: Array
    buffers: PyTree
    sums: PyTree = None
    """To be added up over the blocks."""
    log_scale: Array | float = 0.0
    """What the message was divided by, in each lane."""


class Sweep(NamedTuple):
    buffers: PyTree
    sums: PyTree
    settled: Bool[Array, ""] | bool
    gaps: Array | None = None
    """By how much two runs differed where they met. Its derivative tells if theirs met too."""


@dataclasses.dataclass(frozen=True)
class Recursion:
    """A message to carry through the blocks, and what to do at each."""

    visit: Callable[[Index, Array, PyTree], Visit]
    messages: AbstractMessages
    first: Array
    """The message at which each lane's sequence starts."""
    reverse: bool = False
    hopeless: Callable[[PyTree], Bool[Array, ""] | bool] = lambda sums: False
    """Whether the sums so far show that the run may as well stop."""


def sweep(lanes: Lanes, recursion: Recursion, buffers: PyTree) -> Sweep:
    """Carry a recursion through a group of sequences on its plan's schedule."""
    plan, entry = lanes.plan, recursion.first
    if plan.is_split and plan.schedule == "associative":
        entry = _exact_entries(lanes, recursion, buffers)
    elif plan.is_split and plan.schedule == "sequential":
        entry = _relayed_entries(lanes, recursion, buffers)
    if plan.blocks == 1 and plan.schedule != "chunked":
        done = recursion.visit(0, entry, buffers)
        return Sweep(done.buffers, done.sums, True)

    # The shapes of the sums and the loop's body both need a trace; under `jit` they share one.
    recursion = dataclasses.replace(recursion, visit=jax.jit(recursion.visit, inline=True))
    shapes = jax.eval_shape(recursion.visit, jnp.int32(0), entry, buffers).sums
    start = Visit(entry, buffers, jax.tree.map(jnp.zeros_like, shapes))
    if plan.schedule == "chunked":
        return _guess_and_repair(lanes, recursion, start)
    done = _walk(lanes, recursion, start, 0, lanes.blocks)
    return Sweep(done.buffers, done.sums, True)


def _block(lanes: Lanes, recursion: Recursion, position: Index) -> Index:
    return lanes.blocks - 1 - position if recursion.reverse else position


def _walk(lanes: Lanes, recursion: Recursion, start: Visit, begin: Index, end: Index) -> Visit:
    """Visit a range of blocks in the recursion's direction."""

    def unfinished(state: tuple[Array, Visit, PyTree]) -> Array:
        position, so_far, _ = state
        return (position < end) & ~jnp.asarray(recursion.hopeless(so_far.sums))

    def visit(state: tuple[Array, Visit, PyTree]) -> tuple[Array, Visit, PyTree]:
        position, so_far, errors = state
        new = recursion.visit(_block(lanes, recursion, position), so_far.message, so_far.buffers)
        sums, errors = add_compensated(so_far.sums, errors, new.sums)
        return position + 1, Visit(new.message, new.buffers, sums), errors

    state = jnp.int32(begin), start, start.sums
    if lanes.plan.is_transposable:
        return lax.fori_loop(begin, end, lambda _, x: jax.checkpoint(visit)(x), state)[1]
    return lax.while_loop(unfinished, visit, state)[1]


def _hand_over(lanes: Lanes, recursion: Recursion, exits: Array) -> Array:
    """Start each chunk where its neighbour ended."""
    chunk = jnp.arange(lanes.plan.lanes) % lanes.plan.chunks
    leads = chunk == (lanes.plan.chunks - 1 if recursion.reverse else 0)
    first = _from_device_before(lanes, recursion, exits)
    return jnp.where(leads, first, jnp.roll(exits, -1 if recursion.reverse else 1, -1))


def _from_device_before(lanes: Lanes, recursion: Recursion, exits: Array) -> Array:
    """The message at which this device's rows of each lane's sequence start."""
    if lanes.plan.devices == 1:
        return recursion.first
    order = range(lanes.plan.devices)[:: -1 if recursion.reverse else 1]
    last = lanes.split(exits)[..., 0 if recursion.reverse else -1]
    received = lax.ppermute(last, AXIS, list(itertools.pairwise(order)))
    return jnp.where(lax.axis_index(AXIS) == order[0], recursion.first, lanes.spread(received))


def _relay(lanes: Lanes, recursion: Recursion, exits_from: Callable[[Array], Array]) -> Array:
    """Each device's first message. Every round makes it right on one more."""
    if lanes.plan.devices == 1:
        return recursion.first

    def pass_on(_: Array, first: Array) -> Array:
        return _from_device_before(lanes, recursion, exits_from(first))

    return lax.fori_loop(1, lanes.plan.devices, pass_on, recursion.first)


def _relayed_entries(lanes: Lanes, recursion: Recursion, buffers: PyTree) -> Array:
    def advance(position: Array, message: Array) -> Array:
        return recursion.visit(_block(lanes, recursion, position), message, buffers).message

    return _relay(lanes, recursion, functools.partial(lax.fori_loop, 0, lanes.blocks, advance))


def _guess_and_repair(lanes: Lanes, recursion: Recursion, start: Visit) -> Sweep:
    """Run every chunk from a guess, then again from its neighbour's end until the two runs meet.

    A filter forgets where it started, so they usually meet within a block or two. They are
    compared after 1, 2, 4, ... blocks, and each such stretch keeps its own sums for a rerun to
    replace: the repair costs at most twice the chain's real memory.
    """
    n_stretches = (lanes.plan.blocks - 1).bit_length() + 1
    edges = jnp.minimum(
        jnp.array([0, *(2**i for i in range(n_stretches))], jnp.int32), lanes.blocks
    )

    def has_blocks_left(turn: Array) -> Array:
        """The rows may end long before the plan's blocks do, and then there are more rounds."""
        visited = turn // n_stretches * lanes.blocks + edges[turn % n_stretches]
        return visited < lanes.blocks + lanes.plan.repaired_blocks

    def in_padding(stretch: Array) -> Bool[Array, " lanes"]:
        boundary = lanes.blocks - edges[stretch] if recursion.reverse else edges[stretch]
        return lanes.remaining(boundary)[0] <= 0

    class State(NamedTuple):
        turn: Array
        message: Array
        buffers: PyTree
        entries: Array  # of each stretch, in its latest run
        sums: PyTree  # likewise
        settled: Array

    def run_stretch(state: State) -> State:
        this, following = state.turn % n_stretches, (state.turn + 1) % n_stretches
        entries = state.entries.at[this].set(state.message)
        resumed = Visit(state.message, state.buffers, start.sums)
        done = _walk(lanes, recursion, resumed, edges[this], edges[this + 1])
        sums = jax.tree.map(lambda kept, new: kept.at[this].set(new), state.sums, done.sums)
        message = jnp.where(following, done.message, _hand_over(lanes, recursion, done.message))

        met = jnp.all(recursion.messages.agree(message, entries[following]) | in_padding(following))
        met = ~lanes.on_any_device(~met)
        hopeless = lanes.on_any_device(recursion.hopeless(done.sums))
        settled = (met & (state.turn + 1 >= n_stretches)) | hopeless
        return State(state.turn + 1, message, done.buffers, entries, sums, settled)

    def per_stretch(x: Array) -> Array:
        return jnp.zeros((n_stretches, *x.shape), x.dtype)

    guess = _hand_over(lanes, recursion, recursion.messages.guess(start.message))
    entries, sums = jax.tree.map(per_stretch, (guess, start.sums))
    end = lax.while_loop(
        lambda state: ~state.settled & has_blocks_left(state.turn),
        run_stretch,
        State(jnp.int32(0), guess, start.buffers, entries, sums, jnp.bool(False)),
    )
    gaps = None
    if lanes.plan.has_tangents:
        last = end.turn % n_stretches
        gaps = jnp.where(
            in_padding(last), 0, recursion.messages.gap(end.message, end.entries[last])
        )
    return Sweep(end.buffers, jax.tree.map(lambda x: x.sum(0), end.sums), end.settled, gaps)


def _exact_entries(lanes: Lanes, recursion: Recursion, buffers: PyTree) -> Array:
    """Find what each chunk does to every possible entry, and compose these maps in parallel."""
    messages = recursion.messages

    def extend(position: Array, transfer: tuple[Array, Array]) -> tuple[Array, Array]:
        block = _block(lanes, recursion, position)

        def visit(message: Array) -> tuple[Array, Array | float]:
            new = recursion.visit(block, message, buffers)
            return new.message, new.log_scale

        exits, log_scales = jax.vmap(visit)(transfer[0])
        return exits, messages.rescale(transfer[1], jnp.asarray(log_scales))

    basis = messages.basis(recursion.first)
    log_scales = jnp.zeros((len(basis), lanes.plan.lanes), lanes.chain.dtype)
    transfer = messages.transfer(*lax.fori_loop(0, lanes.blocks, extend, (basis, log_scales)))

    def compose(earlier: Array, later: Array) -> Array:
        lanes_last = (jnp.moveaxis(x, 0, -1) for x in (earlier, later))
        composed = jax.vmap(messages.compose, -1, -1)(*lanes_last)
        return jnp.moveaxis(composed, -1, 0)

    by_chunk = jnp.moveaxis(lanes.split(transfer), -1, 0)
    prefixes = lax.associative_scan(compose, by_chunk, reverse=recursion.reverse)
    prefixes = jnp.moveaxis(prefixes, 0, -1).reshape(transfer.shape)
    exits_from = functools.partial(messages.through, prefixes)
    return _hand_over(lanes, recursion, exits_from(_relay(lanes, recursion, exits_from)))
