"""The sum-product kernels: likelihood, filtering, backward messages and smoothing."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Bracketed, Leaky, Log, Message, Strict
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.filtering import Block, Filter
from jaxhmm.kernels.lanes import Lanes, Outcome, over_groups
from jaxhmm.kernels.plan import Plan
from jaxhmm.kernels.smoothing import Posterior, smooth_group
from jaxhmm.kernels.solve import AbstractJob, Answer
from jaxhmm.operators import Dense

# With only a forward pass, where what is negligible in the result may be lost.
FORWARD_ONLY = (Strict(), Bracketed(), Log())
# Where the result is a logarithm, so that no state is negligible.
EVERY_STATE = (Strict(), Log())
WITH_BACKWARD = (Leaky(), Log())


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
    """Pr(state at t | all rows)."""
    transition_counts: Any
    """The expected number of moves from i to j in each sequence."""
    pair_probs: Any = None
    """Pr(state i at t, state j at t + 1 | all rows), if asked for."""


class LogLikelihood(AbstractJob):
    arithmetics = FORWARD_ONLY

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, _: None) -> Outcome:
            filtered = Filter(lanes, arithmetic).run()
            return Outcome(None, filtered.log_likelihood, filtered.settled)

        _, log_likelihood, settled, _ = over_groups(chain, plan, group)
        return Answer(log_likelihood, log_likelihood, settled)


class Forward(AbstractJob):
    arithmetics = FORWARD_ONLY
    resumable: ClassVar[bool] = False

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, probs: Array) -> Outcome:
            forward = Filter(lanes, arithmetic)

            def record(_: Message, block: Block, probs: Array) -> tuple[Array, PyTree]:
                last = forward.at_last_row(block) if self.resumable else None
                return lanes.write(
                    probs, block.inputs.block, arithmetic.to_linear(block.filtered)
                ), last

            log_likelihood, probs, last, settled = forward.run(record, probs)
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

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def group(lanes: Lanes, buffers: PyTree) -> Outcome:
            mirror = Filter(lanes, arithmetic)

            def record(_: Message, block: Block, buffers: PyTree) -> PyTree:
                log_scales = arithmetic.to_log(block.scales) + block.shifts
                rows = (arithmetic.to_log(block.predicted), log_scales)
                return lanes.write(buffers, block.inputs.block, rows), mirror.at_last_row(block)

            total, buffers, first_row, settled = mirror.run(record, buffers)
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
    arithmetics = WITH_BACKWARD

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        def statistics(posterior: Posterior) -> tuple[PyTree, PyTree]:
            rows = posterior.probs, posterior.pairs() if self.pairs else None
            return jax.tree.map(arithmetic.denoise, rows), posterior.counts()

        def group(lanes: Lanes, buffers: PyTree) -> Outcome:
            smoothed = smooth_group(Filter(lanes, arithmetic), statistics, buffers)
            counts = jax.tree.map(arithmetic.denoise, smoothed.sums)
            return Outcome(smoothed.buffers, (smoothed.log_likelihood, counts), smoothed.settled)

        pairs = None
        if self.pairs:
            pairs = Dense(
                chain.row_buffer(chain.n_states, chain.n_states, n_rows=chain.n_steps - 1)
            )
        buffers = chain.row_buffer(chain.n_states), pairs
        (probs, pairs), (log_likelihood, counts), settled, _ = over_groups(
            chain, plan, group, buffers
        )
        return Answer(SmoothResult(log_likelihood, probs, counts, pairs), log_likelihood, settled)
