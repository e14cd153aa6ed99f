"""The kernels that give a path: the best one, or one drawn from the posterior.

Both filter forwards and then choose states backwards. They differ in the arithmetic and the choice.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, MaxPlus, Message
from jaxhmm.idioms import UNROLLED_STATES, larger
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.filtering import Block, Filter
from jaxhmm.kernels.jobs import FORWARD_ONLY
from jaxhmm.kernels.lanes import Index, Lanes, Outcome, over_groups
from jaxhmm.kernels.messages import States
from jaxhmm.kernels.plan import COSTLY_STATES, Plan
from jaxhmm.kernels.schedules import Recursion, Visit, sweep
from jaxhmm.kernels.solve import AbstractJob, Answer
from jaxhmm.operators import AbstractStep, Dense

NO_STATE = -1
PACKED_STATES = 8  # up to here, all of a row's back-pointers fit in 32 bits


class ViterbiResult(NamedTuple):
    states: Int[Array, "*batch time"]
    """The most probable path; -1 in the padding, and throughout if there is no path."""
    log_prob: Float[Array, "*batch"]
    """The joint log-probability of that path and the data."""


def _trace(
    chain: Chain,
    plan: Plan,
    arithmetic: AbstractArithmetic,
    select: Callable[[Block], Array],
    choose: Callable[[Array, AbstractStep, Array, PyTree], Int[Array, " lanes"]],
    keep: bool,
) -> Answer:
    """Follow a path backwards.

    `choose` picks a row's state from what `select` took of the forward pass there, the move out of
    it, the next state (or `NO_STATE` if there is none) and the row's noise.
    """

    def group(lanes: Lanes, paths: Array) -> Outcome:
        forward = Filter(lanes, arithmetic)
        filtered, recall = forward.run_and_recall(select, keep)
        has_path = lanes.spread(jnp.isfinite(filtered.log_likelihood))

        def step(state: Array, operator: AbstractStep, row: PyTree) -> tuple[Array, Array]:
            selected, continues, noise = row
            state = choose(selected, operator, jnp.where(continues, state, NO_STATE), noise)
            return state, state

        def visit(index: Index, state: Array, paths: Array) -> Visit:
            inputs = forward.load(index)
            noise = None if chain.noise is None else lanes.evaluate(chain.noise, index)
            rows = recall(inputs), inputs.remaining > 1, noise
            state, states = inputs.transitions.scan(step, state, rows, reverse=True)
            return Visit(state, lanes.write(paths, index, jnp.where(has_path, states, NO_STATE)))

        first = jnp.zeros(plan.lanes, jnp.int32)
        traced = sweep(
            lanes, Recursion(visit, States(chain.n_states), first, True, filtered.is_wasted), paths
        )
        return Outcome(traced.buffers, filtered.log_likelihood, filtered.settled & traced.settled)

    paths, total, settled, _ = over_groups(chain, plan, group, chain.row_buffer(fill=NO_STATE))
    return Answer(paths, total, settled)


def _given_next(
    arithmetic: AbstractArithmetic, filtered: Message, operator: AbstractStep, following: Array
) -> Message:
    """The weight of each state, given the state after it."""
    onwards = operator.into(arithmetic, jnp.maximum(following, 0))
    return arithmetic.times(filtered, jnp.where(following == NO_STATE, arithmetic.one, onwards))


def _best(scores: Message) -> Int[Array, "*layers lanes"]:
    """The first state with the highest score."""
    if scores.shape[-2] > UNROLLED_STATES:
        return jnp.argmax(scores, axis=-2).astype(jnp.int32)
    best, *others = jnp.unstack(scores, axis=-2)
    state = jnp.zeros(best.shape, jnp.int32)
    for i, score in enumerate(others, start=1):
        best, state = larger(score, best), jnp.where(score > best, i, state)
    return state


class Viterbi(AbstractJob):
    arithmetics = (MaxPlus(),)

    def axes(self, chain: Chain) -> PyTree:
        return ViterbiResult(chain.per_row(), chain.per_sequence)  # pyright: ignore[reportArgumentType]

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def choose(filtered: Message, operator: AbstractStep, following: Array, _: None) -> Array:
            return _best(_given_next(arithmetic, filtered, operator, following))

        def pointers(block: Block) -> Array:
            """The choice for every next state, in four bits each of one number."""
            dense, packed = cast(Dense, block.inputs.transitions.operator), jnp.int32(0)
            ends = block.inputs.remaining <= 1
            for state in range(chain.n_states):
                onwards = dense.matrix[..., state, :]
                scores = block.filtered + jnp.where(ends[:, None], 0, onwards)
                packed |= _best(scores) << 4 * state
            return packed

        def look_up(pointers: Array, _: AbstractStep, following: Array, __: None) -> Array:
            return (pointers >> 4 * jnp.maximum(following, 0)) & 15

        if chain.n_states <= PACKED_STATES and not chain.is_structured:
            answer = _trace(chain, plan, arithmetic, pointers, look_up, keep=True)
        else:
            answer = _trace(
                chain,
                plan,
                arithmetic,
                lambda block: block.filtered,
                choose,
                plan.keeps(chain.n_states > UNROLLED_STATES),
            )
        log_prob = jnp.where(answer.log_likelihood == jnp.inf, jnp.nan, answer.log_likelihood)
        return answer._replace(result=ViterbiResult(answer.result, log_prob))


class SampleStates(AbstractJob):
    """Each row has its own uniform number, so a chunk's rerun soon joins its first run's path."""

    arithmetics = FORWARD_ONLY

    def axes(self, chain: Chain) -> PyTree:
        return chain.per_row()

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def draw(
            filtered: Message, operator: AbstractStep, following: Array, uniform: Array
        ) -> Array:
            weights = _given_next(arithmetic, filtered, operator, following)
            weights = arithmetic.to_linear(arithmetic.divide(weights, arithmetic.sum(weights)))
            cumulative = jnp.where(weights > 0, jnp.cumsum(weights, axis=0), 0)
            return _best(cumulative >= (1 - uniform) * MaxPlus().sum(cumulative))

        return _trace(
            chain,
            plan,
            arithmetic,
            lambda block: block.filtered,
            draw,
            plan.keeps(chain.n_states > COSTLY_STATES),
        )
