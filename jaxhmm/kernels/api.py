"""The kernels as users call them, on arrays.

They share their arguments:

- `initial`: `[N]` or `[B, N]`, the distribution of the state at the first row.
- `transition`: `[N, N]`, `[T-1, N, N]`, `[B, 1, N, N]` or `[B, T-1, N, N]`. Entry `[i, j]` is the
  probability of moving from i to j, and matrix t moves row t to row t + 1. Or an operator, such as
  `Sparse`, or a `PerRow`.
- `log_emissions`: `[T, N]` or `[B, T, N]`, or a `PerRow`.
- `lengths`: `[B]`, the rows of each sequence that are not padding.
- `schedule`: changes the time taken, never the answer.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxhmm.kernels import arrays, derivatives
from jaxhmm.kernels.arrays import LogEmissions, Probabilities, Transition
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.jobs import (
    Backward,
    BackwardResult,
    Forward,
    ForwardResult,
    Smooth,
    SmoothResult,
    Summary,
)
from jaxhmm.kernels.paths import SampleStates, Viterbi, ViterbiResult
from jaxhmm.kernels.plan import Schedule
from jaxhmm.kernels.solve import solve
from jaxhmm.precision import in_precision_of, is_traced

Lengths = ArrayLike | list[int] | None


def _on_arrays(
    kernel: Callable[..., Any],
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    lengths: Lengths,
    *others: Any,
) -> Any:
    def compute(initial: Any, transition: Any, rows: Any, lengths: Any, *others: Any) -> Any:
        densities = arrays.describe_densities(rows, data)
        first = arrays.initial_term(initial, densities)
        moves = arrays.transition_term(transition, densities)
        return kernel(arrays.make_chain(first, moves, densities, lengths), *others)

    rows, data = arrays.check_log_emissions(log_emissions)
    return in_precision_of(data, compute, initial, transition, rows, lengths, *others)


def log_likelihood(
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> Float[Array, "*batch"]:
    """The log-probability of each sequence.

    This is the kernel to differentiate: its gradient costs about as much as `smooth`.
    """
    kernel = functools.partial(derivatives.log_likelihood, schedule=schedule)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths)


def forward(
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> ForwardResult:
    """Filter: the probability of each state given the rows so far."""
    kernel = functools.partial(derivatives.run, Forward(), schedule)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths)


def backward(
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> BackwardResult:
    """The log-probability of the rows to come, given each state. For posteriors, use `smooth`."""
    kernel = functools.partial(derivatives.run, Backward(), schedule)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths)


def smooth(
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
    pairs: bool = False,
    summary: Summary | None = None,
) -> SmoothResult:
    """The probability of each state given all rows, and the expected transitions.

    With `pairs`, `.pair_probs` holds each step's transition posterior, `[..., T-1, N, N]`.
    `summary` is a function of one row's `[N]` probabilities, such as their mean position. Its
    results are returned as `.summary` in place of `.probs`, so that no `[T, N]` array is made.
    """
    kernel = functools.partial(smooth_chain, schedule=schedule, pairs=pairs, summary=summary)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths)


def viterbi(
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
) -> ViterbiResult:
    """The most probable path of states. Of paths that tie, it gives one."""
    kernel = functools.partial(derivatives.run, Viterbi(), schedule)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths)


def sample_states(
    key: PRNGKeyArray,
    initial: Probabilities,
    transition: Transition,
    log_emissions: LogEmissions,
    *,
    lengths: Lengths = None,
    schedule: Schedule = "auto",
    n_samples: int | None = None,
) -> Int[Array, "*samples_and_batch time"]:
    """A path of states drawn from the posterior, or `n_samples` of them along a new first axis."""
    kernel = functools.partial(_sample, schedule=schedule, n_samples=n_samples)
    return _on_arrays(kernel, initial, transition, log_emissions, lengths, key)


def smooth_chain(
    chain: Chain, schedule: Schedule, pairs: bool, summary: Summary | None = None
) -> SmoothResult:
    if summary is not None and not callable(summary):
        raise TypeError("summary must be a function of one row's probabilities.")
    result = derivatives.run(Smooth(pairs, summary), schedule, chain)
    values = operator.attrgetter("values" if chain.is_structured else "matrix")
    pair_probs = values(result.pair_probs) if pairs else None
    return result._replace(
        transition_counts=values(result.transition_counts), pair_probs=pair_probs
    )


def _sample(chain: Chain, key: PRNGKeyArray, schedule: Schedule, n_samples: int | None) -> Array:
    def draw(key: PRNGKeyArray) -> Array:
        batched = chain.batch is not None
        shape = (chain.n_sequences, chain.n_steps) if batched else (chain.n_steps,)
        uniform = jax.random.uniform(key, shape, chain.dtype)
        noise = Term(arrays.the_row, rows=uniform, batched_rows=batched, padding=0.0)
        return solve(SampleStates(), schedule, dataclasses.replace(chain, noise=noise))

    chain = lax.stop_gradient(chain) if is_traced(chain) else chain
    return draw(key) if n_samples is None else jax.vmap(draw)(jax.random.split(key, n_samples))
