"""The Hessian of a log-likelihood, by forward mode through the gradient's own scaled, blocked job.

`jax.hessian` must use a rule that is linear in the tangents, and so cannot check them. From the
host they can be checked, and a slower route is compiled only when it is needed.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Leaky, Log
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.derivatives import along, gradient_job
from jaxhmm.kernels.meshes import OnOneDevice
from jaxhmm.kernels.plan import SHORTEST_BLOCK, tangent_plan
from jaxhmm.kernels.platforms import with_wide_vectors
from jaxhmm.kernels.solve import attempt

Build = Callable[[Array, PyTree], tuple[Chain, Any]]

MOST_DIRECTIONS = 32
NUMBERS_AT_ONCE = 2**27  # in the tangents of the chain's own arrays and of the checkpoints
SHORTEST_CHUNKED = 2**14  # the chunks of a shorter sequence would not repay their compilation


class _Route(NamedTuple):
    schedule: OnOneDevice
    arithmetic: AbstractArithmetic
    directions: int


class _Columns(NamedTuple):
    values: Float[Array, "directions coefficients"]
    unsettled: Bool[Array, " directions"]
    in_doubt: Bool[Array, " directions"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(route: _Route, chain: Chain) -> tuple[Array, Array]:
    """Stands for the total log-likelihood, of which only derivatives are taken.

    Beside it are whether the chunks did not settle, whether it is in doubt, and the largest gap.
    """
    return jnp.zeros((), chain.dtype), jnp.zeros(3, chain.dtype)


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _(route: _Route, primals: tuple[Chain], tangents: tuple[Chain]) -> PyTree:
    (chain,), (tangent,) = primals, tangents
    plan, is_batch = tangent_plan(chain, route.schedule, route.directions), chain.batch is not None
    arithmetic = Log() if plan.schedule == "associative" else route.arithmetic
    tried = attempt(gradient_job(tangent, is_batch), plan, arithmetic, chain)
    each, gradient = tried.result
    gaps = jnp.concatenate([jnp.zeros(1, chain.dtype), *map(jnp.ravel, tried.gaps)])
    checks = jnp.array([tried.unsettled, tried.in_doubt, _with_largest_tangent(gaps)], chain.dtype)
    return (each.sum(), checks), (along(chain, tangent, gradient, is_batch), jnp.zeros_like(checks))


@jax.custom_jvp
def _with_largest_tangent(gaps: Array) -> Array:
    return jnp.zeros((), gaps.dtype)


_with_largest_tangent.defjvps(lambda tangents, _, __: jnp.abs(tangents).max())


@with_wide_vectors(eqx.filter_jit)
def _columns(
    build: Build, route: _Route, point: Array, arguments: PyTree, directions: Any
) -> _Columns:
    def objective(point: Array) -> tuple[Array, Array]:
        chain, outside = build(point, arguments)
        value, checks = _total(route, chain)
        return value + outside, checks

    def column(direction: Array) -> _Columns:
        (_, checks), (values, changes) = jax.jvp(
            jax.grad(objective, has_aux=True), (point,), (direction,)
        )
        # Chunks can meet in value and not in derivative, as they do at two identical states. The
        # root of the curvature is in the units of a gap's derivative, whatever the direction's are.
        allowed = jnp.sqrt(jnp.finfo(values.dtype).eps * jnp.abs((values * direction).sum()))
        unsettled = (checks[0] > 0) | (changes[2] > allowed)
        in_doubt = (checks[1] > 0) | jnp.isnan(changes[2]) | ~jnp.isfinite(values).all()
        return _Columns(values, unsettled, in_doubt)

    return jax.vmap(column)(directions)


def hessian(
    build: Build, point: Any, arguments: PyTree, moving: Callable[[Chain], PyTree]
) -> np.ndarray:
    """The second derivatives of a chain's total log-likelihood plus a term outside it.

    `build(point, arguments)` gives these two for a vector `point`. It is part of the compilation
    key, like whatever in `arguments` is not an array. `moving` flags the chain's leaves that
    depend on the point, whose tangents take memory. This cannot be called under `jit`.
    """
    chain, size = eqx.filter_eval_shape(build, point, arguments)[0], len(point)
    n_checkpoints = chain.n_sequences + chain.n_rows // SHORTEST_BLOCK
    tangents = itertools.compress(jax.tree.leaves(chain), jax.tree.leaves(moving(chain)))
    numbers = sum(x.size for x in tangents) + n_checkpoints * chain.n_states
    turns = -(-size // max(1, min(MOST_DIRECTIONS, NUMBERS_AT_ONCE // numbers)))
    width = -(-size // max(1, turns))
    route = _Route("auto" if chain.n_steps >= SHORTEST_CHUNKED else "sequential", Leaky(), width)
    axes, rows = np.eye(turns * width, size, dtype=point.dtype), []
    while len(rows) < size:
        columns = _columns(build, route, point, arguments, axes[len(rows) :][:width])
        if columns.unsettled.any() and route.schedule != "sequential":
            route = route._replace(schedule="sequential")
        elif columns.in_doubt.any() and route.arithmetic != Log():
            route = route._replace(schedule="sequential", arithmetic=Log())
        else:
            rows.extend(np.asarray(columns.values))
    return np.reshape(rows[:size], (size, size))
