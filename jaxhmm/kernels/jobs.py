"""The sum-product kernels: likelihood, filtering, backward messages and smoothing."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxhmm.arithmetic import (
    AbstractArithmetic,
    Bracketed,
    Leaky,
    Log,
    Message,
    Strict,
    log_softmax,
)
from jaxhmm.idioms import over_lanes
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.filtering import Block, Filter, Rows
from jaxhmm.kernels.lanes import Lanes, Outcome, over_groups
from jaxhmm.kernels.plan import Plan
from jaxhmm.kernels.smoothing import Posterior, smooth_group
from jaxhmm.kernels.solve import AbstractJob, Answer
from jaxhmm.operators import AbstractOperator, AbstractStep, Dense
from jaxhmm.operators.base import counts_of_values

# With only a forward pass, where what is negligible in the result may be lost.
FORWARD_ONLY = (Strict(), Bracketed(), Log())
# Where the result is a logarithm, so that no state is negligible.
EVERY_STATE = (Strict(), Log())
WITH_BACKWARD = (Leaky(), Log())

Summary = Callable[[Float[Array, " states"]], PyTree]


class ForwardResult(NamedTuple):
    log_likelihood: Float[Array, "*batch"]
    probs: Float[Array, "*batch time states"]
    """Pr(state at t | rows up to t)."""


class BackwardResult(NamedTuple):
    log_likelihood: Float[Array, "*batch"]
    log_beta: Float[Array, "*batch time states"]
    """log Pr(rows after t | state at t)."""


class SmoothResult(NamedTuple):
    log_likelihood: Float[Array, "*batch"]
    probs: Float[Array, "*batch time states"]
    """Pr(state at t | all rows), or None if a summary was asked for in their place."""
    transition_counts: Any
    """The expected number of moves from i to j in each sequence, shaped as an operator's values."""
    pair_probs: Any = None
    """Pr(state i at t, state j at t + 1 | all rows), if asked for."""
    summary: Any = None
    """What the function `summary` made of each row's probabilities."""


class LogLikelihood(AbstractJob):
    arithmetics = FORWARD_ONLY

    def axes(self, chain: Chain) -> PyTree:
        return chain.per_sequence

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, _: None) -> Outcome:
            filtered = Filter(lanes, arithmetic).run()
            return Outcome(None, filtered.log_likelihood, filtered.settled)

        _, log_likelihood, settled, _ = over_groups(chain, plan, group)
        return Answer(chain.weighted(log_likelihood), log_likelihood, settled)


class Forward(AbstractJob):
    arithmetics = FORWARD_ONLY
    resumable: ClassVar[bool] = False

    def axes(self, chain: Chain) -> PyTree:
        axes = ForwardResult(chain.per_sequence, chain.per_row())  # pyright: ignore[reportArgumentType]
        return (axes, chain.per_sequence) if self.resumable else axes

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, probs: Array) -> Outcome:
            forward = Filter(lanes, arithmetic)

            def record(_: Message, block: Block, probs: Array) -> tuple[Array, PyTree]:
                last = forward.at_last_row(block) if self.resumable else None
                return lanes.write(
                    probs, block.inputs.block, arithmetic.to_linear(block.filtered)
                ), last

            log_likelihood, probs, last, settled, _ = forward.run(record, probs)
            return Outcome(probs, (log_likelihood, last), settled)

        buffer = chain.row_buffer(chain.n_states)
        probs, (log_likelihood, last), settled, _ = over_groups(chain, plan, group, buffer)
        result = ForwardResult(log_likelihood, probs)
        if self.resumable:
            return Answer((result, last), log_likelihood + last.max(-1), settled)
        return Answer(result, log_likelihood, settled)


class ResumableForward(Forward):
    """Gives the last row's log-probabilities beside the result."""

    arithmetics = EVERY_STATE
    resumable = True


class Backward(AbstractJob):
    """β is the prediction of a filter that reads the rows in reverse through the transposed Γ."""

    arithmetics = EVERY_STATE
    splits_in_time = False

    def axes(self, chain: Chain) -> PyTree:
        return BackwardResult(chain.per_sequence, chain.per_row())  # pyright: ignore[reportArgumentType]

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, buffers: PyTree) -> Outcome:
            mirror = Filter(lanes, arithmetic)

            def record(_: Message, block: Block, buffers: PyTree) -> PyTree:
                log_scales = arithmetic.to_log(block.scales) + block.shifts
                rows = (arithmetic.to_log(block.predicted), log_scales)
                return lanes.write(buffers, block.inputs.block, rows), mirror.at_last_row(block)

            total, buffers, first_row, settled, _ = mirror.run(record, buffers)
            initial = lanes.split(Log().encode(lanes.evaluate(chain.initial)))[..., 0]
            total += jnp.where(lanes.lengths > 0, Log().sum(initial + first_row.T), 0)
            return Outcome(buffers, total, settled)

        buffers = chain.row_buffer(chain.n_states, fill=-jnp.inf), chain.row_buffer()
        outcome = over_groups(chain, plan, group, buffers, mirrored=True)
        (log_beta, log_scales), log_likelihood = outcome.buffers, outcome.per_sequence
        later = lax.cumsum(jnp.pad(log_scales[:, 1:], ((0, 0), (0, 1))), axis=1, reverse=True)
        result = BackwardResult(log_likelihood, log_beta + later[..., None])
        return Answer(result, log_likelihood, outcome.settled)


class Smooth(AbstractJob):
    pairs: bool = eqx.field(static=True, default=False)
    summary: Summary | None = eqx.field(static=True, default=None)
    arithmetics = WITH_BACKWARD

    def axes(self, chain: Chain) -> PyTree:
        each, rows, moves = chain.per_sequence, chain.per_row(), chain.per_row(chain.n_steps - 1)
        return SmoothResult(each, rows, each, moves, rows)  # pyright: ignore[reportArgumentType]

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        term, denoise = chain.transition, functools.partial(jax.tree.map, arithmetic.denoise)
        one_step = _one_step(chain)
        # How a laid-out move is shared among an operator's values may change from row to row.
        by_row = term.varies and not isinstance(one_step, AbstractStep)

        def group(lanes: Lanes, buffers: PyTree) -> Outcome:
            def pairs_of(posterior: Posterior) -> AbstractOperator:
                if isinstance(one_step, AbstractStep):
                    return posterior.pairs()
                operator = term.function(lanes.params(term), posterior.rows["transition"])
                steps = operator if term.varies else jax.tree.map(lambda x: x[None], operator)
                return counts_of_values(steps, posterior.pairs(), varies=True)

            def statistics(posterior: Posterior) -> tuple[PyTree, PyTree]:
                pairs = pairs_of(posterior) if self.pairs or by_row else None
                probs = self._summarise(denoise(posterior.probs))
                rows = {"rows": probs, "pairs": denoise(pairs) if self.pairs else None}
                if by_row:
                    return rows, jax.tree.map(lambda x: posterior.split(x).sum((0, -1)), pairs)
                return rows, posterior.counts()

            room = None if self.summary else "rows"
            smoothed = smooth_group(Filter(lanes, arithmetic), statistics, buffers, room=room)
            counts = smoothed.sums
            if not term.varies and not isinstance(one_step, AbstractStep):
                operator = term.function(term.params_of(lanes.sequences), None)
                counts = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), counts)
                counts = counts_of_values(operator, counts, varies=False)
                counts = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), counts)
            per_sequence = smoothed.log_likelihood, denoise(counts)
            return Outcome(smoothed.buffers, per_sequence, smoothed.settled)

        buffers, (log_likelihood, counts), settled, _ = over_groups(
            chain, plan, group, self._buffers(chain, one_step)
        )
        rows, pairs = buffers["rows"], buffers["pairs"]
        probs: Any = None if self.summary else rows
        result = SmoothResult(log_likelihood, probs, counts, pairs, rows if self.summary else None)
        return Answer(result, log_likelihood, settled)

    def _summarise(self, probs: Rows) -> PyTree:
        if self.summary is None:
            return probs
        return jax.vmap(functools.partial(over_lanes, self.summary))(probs)

    def _buffers(self, chain: Chain, one_step: AbstractOperator) -> PyTree:
        row = jax.ShapeDtypeStruct((chain.n_states,), chain.dtype)
        row = row if self.summary is None else jax.eval_shape(self.summary, row)
        rows = jax.tree.map(lambda x: chain.row_buffer(*x.shape).astype(x.dtype), row)
        pairs = jax.tree.map(
            lambda x: chain.row_buffer(*x.shape, n_rows=chain.n_steps - 1),
            one_step if self.pairs else None,
        )
        return {"rows": rows, "pairs": pairs}


def _one_step(chain: Chain) -> AbstractOperator:
    """The chain's operator with the shapes of one step's values as its leaves."""
    if not chain.is_structured:
        return Dense(jax.ShapeDtypeStruct((chain.n_states, chain.n_states), chain.dtype))

    def evaluate(chain: Chain) -> AbstractOperator:
        lanes = Lanes(chain, Plan("sequential", 1, 1, 2, 1), *jnp.zeros((2, 1), jnp.int32))
        operator = Log().encode(lanes.evaluate(chain.transition))
        return jax.tree.map(lambda x: (x[0] if chain.transition.varies else x)[..., 0], operator)

    return jax.eval_shape(evaluate, chain)


class OwnRowLeftOut(AbstractJob):
    """Gives the log-probability of each state given the other rows: all, or the earlier ones."""

    only_earlier: bool = eqx.field(static=True)
    arithmetics = (Log(),)  # an outlier's own row may be all that makes a state negligible

    def axes(self, chain: Chain) -> PyTree:
        return chain.per_sequence, chain.per_row()

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, buffers: dict[str, Array]) -> Outcome:
            def record(_: Message, block: Block, predicted: Array) -> tuple[Array, None]:
                return lanes.write(predicted, block.inputs.block, block.predicted), None

            forward = Filter(lanes, arithmetic)
            log_likelihood, predicted, _, settled, _ = forward.run(record, buffers["predicted"])
            if not self.only_earlier:
                later = {"beta": buffers["beta"]}
                smoothed = smooth_group(forward, lambda own: ({"beta": own.beta}, None), later)
                buffers, settled = smoothed.buffers, settled & smoothed.settled
            return Outcome(buffers | {"predicted": predicted}, log_likelihood, settled)

        buffers = {name: chain.row_buffer(chain.n_states) for name in ("predicted", "beta")}
        buffers, log_likelihood, settled, _ = over_groups(chain, plan, group, buffers)
        logs = log_softmax((buffers["predicted"] + buffers["beta"])[..., None])[..., 0]
        return Answer((log_likelihood, logs), log_likelihood, settled)
