"""The backward pass over a group of sequences, which turns a filter into posteriors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.idioms import Stacks
from jaxhmm.kernels.filtering import Filter, Filtered, Inputs, Rows
from jaxhmm.kernels.lanes import Index
from jaxhmm.kernels.messages import Vectors
from jaxhmm.kernels.plan import COSTLY_STATES
from jaxhmm.kernels.recursions import run_backward
from jaxhmm.kernels.schedules import Recursion, Visit, sweep
from jaxhmm.operators import AbstractStep


@dataclasses.dataclass(frozen=True)
class Posterior:
    """The posterior of some consecutive rows, zero in the padding."""

    arithmetic: AbstractArithmetic
    parts: int
    """Sums keep this many equal runs of lanes apart, along their last axis."""
    rows: dict[str, PyTree]
    transition: AbstractStep
    """With a first axis of steps, of length 1 if it is constant."""
    filtered: Rows
    beta: Rows
    after: Rows
    """A transition's posterior is `filtered[i] * transition[i, j] * after[j]`."""

    @property
    def probs(self) -> Rows:
        return self.arithmetic.to_linear(self.arithmetic.times(self.filtered, self.beta))

    def split(self, per_lane: Array) -> Array:
        """Split the lanes in two axes, the second of which sums run over."""
        parts = self.parts if per_lane.shape[-1] > 1 else 1
        return per_lane.reshape(*per_lane.shape[:-1], parts, -1)

    def counts(self) -> AbstractStep:
        """The expected transitions out of these rows."""
        transition, *messages = jax.tree.map(
            self.split, (self.transition, self.filtered, self.after)
        )
        return transition.count(self.arithmetic, *messages)

    def pairs(self) -> AbstractStep:
        """The posterior of the transition out of each row."""

        def at_one_step(*step: PyTree) -> AbstractStep:
            transition, *messages = jax.tree.map(lambda x: x[None, ..., None], step)
            return transition.count(self.arithmetic, *messages)

        steps = len(self.beta)
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, *x.shape[1:])), self.transition)
        return jax.vmap(at_one_step)(each, self.filtered, self.after)


class Smoothed(NamedTuple):
    log_likelihood: Float[Array, " group"]
    """NaN if the arithmetic's leak mattered, or the chunks did not settle."""
    buffers: PyTree
    sums: PyTree
    """With a first axis of sequences, or of length 1 if they were pooled."""
    first_probs: Float[Array, "group states"]
    settled: Bool[Array, ""] | bool
    gaps: PyTree
    """Those of both sweeps, with a first axis of sequences."""


def smooth_group(
    forward: Filter,
    statistics: Callable[[Posterior], tuple[PyTree, PyTree]],
    buffers: dict[str, PyTree],
    pooled: bool = False,
    room: str | None = None,
) -> Smoothed:
    """Run `statistics` on the posterior of all rows. It gives values for the buffers, and sums.

    `room` is the key of a buffer with a number for each state, if there is one.
    """
    lanes, plan, arithmetic = forward.lanes, forward.lanes.plan, forward.arithmetic
    forward_pass, buffers, recall = _filter(forward, buffers, room)
    first, groups = forward.first_message(), 1 if pooled else plan.group
    parts = plan.lanes if plan.stepwise else groups
    # In the short blocks of a wide plan, a correction by mere roundings is not worth a step.
    may_drift = not (plan.is_wide and not plan.is_split and first.dtype == jnp.float64)
    constant_backwards = forward.constant and forward.constant.transpose(arithmetic)

    def visit(index: Index, ahead: Message, buffers: PyTree) -> Visit:
        inputs = forward.load(index)
        transitions, remaining = inputs.transitions, inputs.remaining
        densities, filtered, scales = recall(inputs, buffers)

        def summarise(beta: Rows, after: Rows, extras: PyTree) -> tuple[PyTree, PyTree]:
            rows, varying, filtered, scales = extras
            operator = varying or jax.tree.map(lambda x: x[None], transitions.operator)
            posterior = Posterior(arithmetic, parts, rows, operator, filtered, beta, after)
            values, sums = statistics(posterior)
            return values, (arithmetic.leaked(beta, scales).sum(0), sums)

        # Scale the incoming message so that the last row's probabilities sum to 1.
        total = jnp.full_like(scales[-1], arithmetic.one)
        if may_drift:
            joint = arithmetic.times(transitions.last().apply(arithmetic, filtered[-1]), ahead)
            total = jnp.where(remaining[-1] > 1, arithmetic.sum(joint), total)
        ahead = jnp.where(remaining[-1] > 1, arithmetic.divide(ahead, total), arithmetic.zero)

        rows = densities, filtered, scales, remaining == 1
        extras = inputs.rows, transitions.operator if transitions.varies else None, filtered, scales
        through_block = _step_by_step if plan.stepwise else _all_at_once
        backwards = constant_backwards or transitions.transpose(arithmetic)
        backward = functools.partial(run_backward, arithmetic, backwards, rows, ahead)
        behind, values, sums = through_block(backward, summarise, extras, ahead)

        # Times the initial distribution, the message at the first row is the posterior there.
        at_start = arithmetic.to_linear(arithmetic.times(first, behind))
        sums = jnp.where(lanes.at_first_row(index), at_start, 0), *sums
        # A transfer through the padding must not be zero, or it would erase those composed with it.
        behind = jnp.where(remaining[0] > 0, behind, arithmetic.one)
        return Visit(behind, lanes.write(buffers, index, values), sums, arithmetic.to_log(total))

    def by_group(parted: Array) -> Array:
        return jnp.moveaxis(parted.reshape(*parted.shape[:-1], groups, -1).sum(-1), -1, 0)

    messages = Vectors(arithmetic, up_to_a_factor=True)
    recursion = Recursion(visit, messages, messages.guess(first), True, forward_pass.is_wasted)
    buffers, (first_probs, leaked, sums), settled, gaps = sweep(lanes, recursion, buffers)
    first_probs, leaked = lanes.per_sequence((first_probs, leaked))

    settled &= forward_pass.settled
    exact = settled & (leaked <= arithmetic.most_leaked(first))
    log_likelihood = jnp.where(exact, forward_pass.log_likelihood, jnp.nan)
    sums = lanes.over_devices(jax.tree.map(by_group, sums))
    gaps = jax.tree.map(lambda x: jnp.moveaxis(lanes.split(x), -2, 0), (forward_pass.gaps, gaps))
    return Smoothed(log_likelihood, buffers, sums, first_probs, settled, gaps)


def _filter(
    forward: Filter, buffers: dict[str, PyTree], room: str | None
) -> tuple[Filtered, dict[str, PyTree], Callable[[Inputs, PyTree], PyTree]]:
    """The forward pass, and a way to get any block's densities, filtered messages and scales."""
    plan = forward.lanes.plan
    if room and plan.is_wide and not plan.is_split:  # a chunk's repair would need the rows again
        filtered, messages, read = forward.run_into(buffers[room])
        return filtered, buffers | {room: messages}, lambda inputs, now: read(inputs, now[room])
    filtered, recall = forward.run_and_recall(
        lambda block: (block.densities, block.filtered, block.scales),
        plan.keeps(plan.is_in_cache or forward.lanes.chain.n_states > COSTLY_STATES),
    )
    return filtered, buffers, lambda inputs, _: recall(inputs)


def _all_at_once(backward: Callable, summarise: Callable, extras: PyTree, _: Message) -> PyTree:
    """Stack a block's messages and then summarise them, so that sums are matrix products."""
    carry, messages = backward(lambda beta, after, _: ((beta, after), None), None, None)
    return carry[0], *summarise(*messages, extras)


def _step_by_step(backward: Callable, summarise: Callable, extras: PyTree, like: Message) -> PyTree:
    """Summarise each row inside the loop, which with few states saves storing any message."""

    def tally(*row: PyTree) -> tuple[PyTree, PyTree]:
        values, sums = summarise(*jax.tree.map(lambda x: x[None], row))
        return jax.tree.map(lambda x: x[0], values), sums

    traced_once = jax.jit(tally)
    shapes = jax.eval_shape(traced_once, like, like, jax.tree.map(lambda x: x[0], extras))[1]
    stacks = Stacks(shapes)

    def stacked(*row: PyTree) -> tuple[PyTree, PyTree]:
        values, sums = traced_once(*row)
        return values, stacks.pack(sums)

    (behind, sums), values = backward(
        stacked, extras, stacks.pack(jax.tree.map(jnp.zeros_like, shapes))
    )
    return behind, values, stacks.unpack(sums)
