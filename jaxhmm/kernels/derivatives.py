"""The derivative rules that make the engine's loops and fallbacks differentiable to any order.

The log-likelihood has its own rule, the `Gradient` job. Everything else, the Hessian included, is
differentiated through the same job run in logarithms on the sequential schedule, where no chunk's
guess can reach a derivative. `hessian.py` has a faster way for a caller on the host.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from jaxhmm.idioms import sum_in_stages
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.gradient import Gradient
from jaxhmm.kernels.jobs import LogLikelihood
from jaxhmm.kernels.memory import check_fits
from jaxhmm.kernels.plan import Schedule, differentiable_plan
from jaxhmm.kernels.solve import AbstractJob, attempt, result_shapes, solve
from jaxhmm.precision import is_traced


def _perturbed(tangent: Chain) -> Chain:
    return jax.tree.map(
        lambda x: not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0, tangent
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(job: AbstractJob, schedule: Schedule, chain: Chain) -> Any:
    return solve(job, schedule, chain)


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _(job: AbstractJob, _: Schedule, primals: tuple[Chain], tangents: tuple[Chain]) -> PyTree:
    (chain,), perturbed = primals, _perturbed(tangents[0])
    free, fixed = eqx.partition(chain, perturbed)
    plan, safest = differentiable_plan(chain), job.arithmetics[-1]
    check_fits(chain, plan, lambda: result_shapes(job, plan, safest, chain))
    return jax.jvp(
        lambda free: attempt(job, plan, safest, eqx.combine(free, fixed)).result,
        (free,),
        (eqx.filter(tangents[0], perturbed),),
    )


def run(job: AbstractJob, schedule: Schedule, chain: Chain) -> Any:
    """Run a job, differentiably."""
    return (_run if is_traced(chain) else solve)(job, schedule, chain)


def _value(total: bool, schedule: Schedule, chain: Chain) -> Array:
    each = solve(LogLikelihood(), schedule, chain)
    return sum_in_stages(each, 0) if total else each


_log_likelihood = jax.custom_jvp(_value, nondiff_argnums=(0, 1))


@functools.partial(_log_likelihood.defjvp, symbolic_zeros=True)
def _(total: bool, schedule: Schedule, primals: tuple[Chain], tangents: tuple[Chain]) -> PyTree:
    (chain,), (tangent,) = primals, tangents
    each, gradient = run(gradient_job(tangent, total), schedule, chain)
    return sum_in_stages(each, 0) if total else each, along(chain, tangent, gradient, total)


def gradient_job(tangent: Chain, total: bool) -> Gradient:
    """For the leaves that a tangent perturbs."""
    perturbed = _perturbed(tangent)
    if perturbed.weights:
        raise TypeError(
            "weights cannot be differentiated. Multiply each sequence's result instead."
        )
    return Gradient(tuple(jax.tree.leaves(perturbed)), total)


def along(chain: Chain, tangent: Chain, gradient: list[Array], total: bool) -> Array:
    """The derivative along a tangent, for each sequence or for their total."""
    padded_lengths = chain.lengths if chain.offsets is None else None
    return _along(total, padded_lengths, gradient, eqx.filter(tangent, _perturbed(tangent)))


@functools.partial(jax.jit, static_argnums=0)
def _along(total: bool, lengths: Array | None, gradient: list[Array], tangent: Chain) -> Array:
    first_axis = int(tangent.batch is not None and not total)

    def without_padding(term: Term) -> Term:
        """A tangent in the padding may be NaN, which a gradient of 0 would not cancel."""
        if lengths is None or not jax.tree.leaves(term.rows):
            return term
        ends = lengths[..., None] if term.batched_rows else lengths.max()
        real = jnp.arange(term.n_rows) < ends - (tangent.n_steps - term.n_rows)
        rows = jax.tree.map(
            lambda x: jnp.where(jnp.expand_dims(real, range(real.ndim, x.ndim)), x, 0), term.rows
        )
        return term.with_arrays(term.params, rows)

    terms = jax.tree.map(without_padding, tangent, is_leaf=lambda node: isinstance(node, Term))
    products = [
        g * t.astype(g.dtype) for g, t in zip(gradient, jax.tree.leaves(terms), strict=True)
    ]
    return functools.reduce(jnp.add, [x.sum(range(first_axis, x.ndim)) for x in products])


def log_likelihood(chain: Chain, schedule: Schedule, total: bool = False) -> Float[Array, "*batch"]:
    """The log-likelihood of each sequence, or the total of a batch."""
    total = total and chain.batch is not None
    value = (_log_likelihood if is_traced(chain) else _value)(total, schedule, chain)
    if chain.lengths is None or not is_traced(chain.lengths):  # then they have been checked
        return value
    is_valid = (chain.lengths >= 0) & (chain.lengths <= chain.n_steps)
    return jnp.where(is_valid.all() if total else is_valid, value, jnp.nan)
