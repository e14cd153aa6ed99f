"""Running a job on the fastest arithmetic and schedule that give the right answer."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.arithmetic import AbstractArithmetic
from jaxhmm.idioms import as_one_kernel
from jaxhmm.kernels import sharding
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.memory import check_fits
from jaxhmm.kernels.meshes import OnOneDevice, Sharded, freely_sharded
from jaxhmm.kernels.plan import Plan, Plans, Schedule, make_plans, plans_in_time
from jaxhmm.kernels.platforms import (
    Budget,
    budget_of,
    expected_budget,
    for_platform,
    with_wide_vectors,
)
from jaxhmm.precision import is_traced


class Answer(NamedTuple):
    result: PyTree
    """Arrays with a first axis of sequences."""
    log_likelihood: Float[Array, " sequences"]
    """NaN where the arithmetic cannot vouch for the result."""
    settled: Bool[Array, ""] | bool
    gaps: PyTree = ()
    """Where chunks met, if the plan has tangents: see `Sweep`."""


class AbstractJob(eqx.Module):
    """Something to compute from a chain, written once for every arithmetic and schedule."""

    arithmetics: ClassVar[tuple[AbstractArithmetic, ...]]
    """From the fastest to the one that is always right."""
    splits_in_time: ClassVar[bool] = True

    def axes(self, chain: Chain) -> PyTree:
        """The result with the `Axes` of its arrays in their place. Only `Sharded` needs it."""
        raise TypeError(f"{type(self).__name__} cannot be spread over devices.")

    @abc.abstractmethod
    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer: ...


class Attempt(NamedTuple):
    result: PyTree
    unsettled: Bool[Array, ""]
    in_doubt: Bool[Array, ""]
    gaps: list[Array]


@with_wide_vectors(static_argnums=(0, 1, 2))
def attempt(job: AbstractJob, plan: Plan, arithmetic: AbstractArithmetic, chain: Chain) -> Attempt:
    result, log_likelihood, settled, gaps = job(chain.cast(), plan, arithmetic)
    if chain.batch is None:
        result = jax.tree.map(lambda x: x[0], result)
    in_doubt = jnp.isnan(log_likelihood).any()
    return Attempt(result, jnp.logical_not(settled), in_doubt, jax.tree.leaves(gaps))


def result_shapes(
    job: AbstractJob, plan: Plan, arithmetic: AbstractArithmetic, chain: Chain
) -> Any:
    return jax.eval_shape(functools.partial(attempt, job, plan, arithmetic), chain)


def _retry(needed: Bool[Array, ""], first: Attempt, second: Callable[[], Attempt]) -> Attempt:
    if is_traced(needed):
        return lax.cond(needed, second, lambda: first)
    return second() if needed else first  # so a direct call compiles only what it runs


def _climb(job: AbstractJob, plans: Plans, fallbacks: bool, chain: Chain) -> PyTree:
    *faster, safest = job.arithmetics
    plan = plans.first
    first_tried = safest if plan.schedule == "associative" else job.arithmetics[0]
    check_fits(chain, plan, lambda: result_shapes(job, plan, first_tried, chain))

    def exactly(arithmetic: AbstractArithmetic) -> Attempt:
        return attempt(job, plans.exact, arithmetic, chain)

    def as_planned(arithmetic: AbstractArithmetic) -> Attempt:
        first = attempt(job, plan, arithmetic, chain)
        if plan.schedule != "chunked":
            return first
        return _retry(first.unsettled, first, lambda: exactly(arithmetic))

    if not fallbacks or plan.schedule == "associative":
        return attempt(job, plan, first_tried, chain).result
    if plans.exact.schedule == "associative":  # it has only logarithms, so it ends every doubt
        first = attempt(job, plan, first_tried, chain)
        return _retry(first.unsettled | first.in_doubt, first, lambda: exactly(safest)).result
    if not faster:
        return as_planned(safest).result
    best = as_planned(faster[0])
    for arithmetic in faster[1:]:
        best = _retry(best.in_doubt, best, functools.partial(as_planned, arithmetic))
    return _retry(best.in_doubt, best, lambda: exactly(safest)).result


def _on_one_device(
    job: AbstractJob, schedule: OnOneDevice, fallbacks: bool, budget: Budget, chain: Chain
) -> PyTree:
    plans = make_plans(chain, schedule, budget)
    climb = functools.partial(_climb, job, plans, fallbacks)
    return (
        as_one_kernel(climb, chain) if plans.first.is_small and is_traced(chain) else climb(chain)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_devices(job: AbstractJob, sharded: Sharded, fallbacks: bool, chain: Chain) -> PyTree:
    mesh, budget = sharded.mesh, budget_of(sharded.mesh.devices[0].platform)
    whole = functools.partial(_on_one_device, job, sharded.schedule, fallbacks, budget)

    def in_parts(part: Chain) -> PyTree:
        return _climb(
            job, plans_in_time(part, sharded.schedule, budget, mesh.size), fallbacks, part
        )

    has_long_rows = chain.offsets is None and chain.n_steps > mesh.size
    if chain.n_sequences < mesh.size and has_long_rows and job.splits_in_time:
        return sharding.in_time(in_parts, chain, job.axes(chain), mesh)
    if chain.batch is None:
        return whole(chain)
    return sharding.by_sequences(whole, chain, job.axes(chain), sharded)


def solve(job: AbstractJob, schedule: Schedule, chain: Chain, fallbacks: bool = True) -> Any:
    """Run a job. It is not differentiable: see `derivatives`.

    Without `fallbacks` it compiles sooner, and the caller must retry where the result is NaN.
    """

    def placed(chain: Chain) -> PyTree:
        if isinstance(schedule, Sharded):
            chain = jax.tree.map(freely_sharded, chain)
            with jax.sharding.use_abstract_mesh(schedule.mesh.abstract_mesh):
                return _on_devices(job, schedule, fallbacks, chain)
        run = functools.partial(_on_one_device, job, schedule, fallbacks)
        return for_platform(run, chain) if is_traced(chain) else run(expected_budget(chain), chain)

    if not is_traced(chain):
        return placed(chain)

    # Left to itself, `vmap` would run both branches of every fallback and put its axis outermost.
    batchable = custom_vmap(placed)

    @batchable.def_vmap
    def _(size: int, is_batched: tuple[Chain], chain: Chain) -> tuple[PyTree, PyTree]:
        again = functools.partial(solve, job, schedule, fallbacks=fallbacks)
        if chain.batch is None:
            result = again(_as_batch(chain, is_batched[0], size))
        else:
            mapped, shared = eqx.partition(chain, is_batched[0])
            result = lax.map(lambda one: again(eqx.combine(one, shared)), mapped)
        return result, jax.tree.map(lambda _: True, result)

    return batchable(chain)


def _as_batch(chain: Chain, is_batched: Chain, size: int) -> Chain:
    """Turn the axis of a `vmap` over one sequence into a batch of sequences."""

    def all_or_none(arrays: PyTree, flags: PyTree) -> tuple[PyTree, bool]:
        if not any(jax.tree.leaves(flags)):
            return arrays, False
        return jax.tree.map(
            lambda x, has: x if has else lax.broadcast(x, (size,)), arrays, flags
        ), True

    def batch(node: Any, flags: Any) -> Any:
        if not isinstance(node, Term):
            return node
        params, batched_params = all_or_none(node.params, flags.params)
        rows, batched_rows = all_or_none(node.rows, flags.rows)
        return dataclasses.replace(
            node.with_arrays(params, rows), batched_params=batched_params, batched_rows=batched_rows
        )

    chain = jax.tree.map(batch, chain, is_batched, is_leaf=lambda node: isinstance(node, Term))
    return dataclasses.replace(chain, batch=size)
