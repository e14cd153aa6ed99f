"""The stationary distribution of a transition matrix or operator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float

from jaxhmm.arithmetic import Log, log_softmax, safe_log
from jaxhmm.kernels.mixing import Mixing
from jaxhmm.kernels.platforms import Budget, for_platform
from jaxhmm.kernels.transitions import as_operator, refuse_scipy
from jaxhmm.operators import AbstractStep, Dense, Pattern
from jaxhmm.operators.base import Moves, encode
from jaxhmm.operators.products import SideBySide
from jaxhmm.precision import as_array, float_dtype, in_precision_of, is_traced

FEW_STATES = 6
MOST_LOST = 1e-5  # a row that falls short of 1 by more than this loses mass


def stationary(transition: Any) -> Float[Array, " states"]:
    """The distribution that a matrix or an operator leaves unchanged. It is differentiable.

    If there is not exactly one, this raises an error, or gives NaN where it is traced.
    """

    def compute(transition: Any) -> Array:
        return jnp.exp(log_stationary_of(_as_operator(transition)))

    transition = as_array(transition) if isinstance(transition, list) else transition
    probs = in_precision_of(_first_array(transition), compute, transition)
    if not is_traced(probs) and np.isnan(probs).any():
        raise ValueError(
            "transition has no single stationary distribution that can be computed. Either it has "
            "several groups of states that are never left, or every group loses mass, or its "
            "groups are linked so weakly that rounding hides their shares."
        )
    return probs


def _first_array(transition: Any) -> Any:
    refuse_scipy(transition)
    return as_array(jax.tree.leaves(transition)[0])


def _as_operator(transition: Any) -> Any:
    return as_operator(transition, float_dtype(_first_array(transition)))


@jax.jit
def log_stationary_of(transition: Any) -> Float[Array, " states"]:
    """The logarithm of an operator's stationary distribution, or NaN."""
    operator = _as_operator(transition)
    dtype = float_dtype(_first_array(operator))
    with_lane = jax.tree.map(lambda x: x[..., None].astype(dtype), operator)
    return _of_step(encode(Log(), with_lane, varies=False))


def _of_step(step: AbstractStep) -> Float[Array, " states"]:
    if isinstance(step, SideBySide):
        return functools.reduce(jnp.add.outer, map(_of_step, step.factors)).ravel()
    if isinstance(step, Dense):
        logs = log_stationary(step.matrix[..., 0])
        loses_mass = (logs > -jnp.inf) & (Log().sum(step.matrix)[:, 0] < -MOST_LOST)
        return jnp.where(loses_mass.any(), jnp.nan, logs)
    probs = _of_moves(step.moves(), step.n_states)[: step.n_states]
    return safe_log(probs / probs.sum())


def _on_host(function: Callable[..., np.ndarray], *arrays: Array) -> Array:
    """Call NumPy code whose result is like its last argument.

    Arrays travel as bits, since the callback's thread may not have float64 enabled.
    """
    dtype, size = arrays[-1].dtype, len(arrays[-1])

    def on_bits(*bits: Any) -> np.ndarray:
        numbers = (np.ravel(x).view(dtype).astype(float) for x in map(np.asarray, bits))
        return function(*numbers).astype(dtype).view(np.uint16).reshape(size, -1)

    shape = jax.ShapeDtypeStruct((size, dtype.itemsize // 2), np.uint16)
    bits = (lax.bitcast_convert_type(x, np.uint16) for x in arrays)
    result = jax.pure_callback(on_bits, shape, *bits)
    return lax.bitcast_convert_type(result, dtype)


def _of_moves(moves: Moves, n_states: int) -> Array:
    """π as the solution of `(πA, π·1) = (0, 1)`, a linear system that JAX can differentiate."""
    from jaxhmm.kernels.balance import Balance, NoAnswerError  # scipy.sparse is slow to import

    n, probs = max(n_states, int(moves.targets.max()) + 1), jnp.exp(moves.weights)
    fixed = lax.stop_gradient(probs)

    @functools.lru_cache(maxsize=1)  # the derivatives reuse the value's factorisation
    def balance(values: bytes) -> Balance | None:
        try:
            return Balance(np.frombuffer(values), moves.sources, moves.targets, n, MOST_LOST)
        except NoAnswerError:
            return None

    def load_moves() -> tuple[Array, Array]:
        return Pattern(moves.sources).load(), Pattern(moves.targets).load()

    def solve(transposed: bool, _: Any, b: Array) -> Array:
        def on_host(values: np.ndarray, b: np.ndarray) -> np.ndarray:
            solver = balance(values.tobytes())
            return np.full_like(b, np.nan) if solver is None else solver.solve(b, transposed)

        def in_place(budget: Budget, arrays: tuple[Array, Array]) -> Array:
            if budget.is_cpu:  # only here is the host no detour
                return _on_host(on_host, *arrays)
            return Mixing(arrays[0], *load_moves(), n, MOST_LOST).solve(arrays[1], transposed)

        return sequential_vmap(functools.partial(for_platform, in_place))((fixed, b))

    # One equation is redundant, so a spare last unknown makes the system square.
    def product(x: Array) -> Array:
        sources, targets = load_moves()
        flows = jnp.where(sources == targets, 0, x[sources] * probs)
        balances = jnp.full(n, x[-1]).at[sources].add(flows).at[targets].add(-flows)
        return jnp.append(balances, x[:-1].sum())

    b = jnp.zeros(n + 1, probs.dtype).at[-1].set(1)
    forwards, backwards = functools.partial(solve, False), functools.partial(solve, True)
    return lax.custom_linear_solve(product, b, forwards, backwards)[:-1]


def reached_from_all(allowed: Bool[Any, "states states"]) -> Bool[Any, " states"]:
    """The states that every state leads to. The stationary distribution is unique if any do."""
    reaches = (allowed | np.eye(len(allowed), dtype=bool)).astype(np.float32)
    for _ in range(len(allowed).bit_length()):
        with jax.default_matmul_precision("highest"):
            reaches = (reaches @ reaches).clip(max=1)
    return reaches.all(axis=0)


def log_stationary(log_transition: Float[Array, "states states"]) -> Float[Array, " states"]:
    """The logarithm of the stationary distribution, or NaN if there is not exactly one."""
    return (_of_few_states if len(log_transition) <= FEW_STATES else _eliminate)(log_transition)


@jax.custom_jvp
def _of_few_states(log_transition: Array) -> Array:
    return _eliminate(log_transition)


@_of_few_states.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """By the whole Jacobian, as a loop that runs backwards takes much longer to compile."""
    jacobian, value = jax.jacfwd(lambda logs: (_eliminate(logs),) * 2, has_aux=True)(*primals)
    return value, jnp.where(primals[0] > -jnp.inf, jacobian * tangents[0], 0).sum((1, 2))


def _eliminate(log_transition: Array) -> Array:
    """The elimination of Grassmann et al.

    It never subtracts, so rare states and nearly closed groups of states keep their relative
    accuracy, which a linear solve would lose. Each step stops watching one state. Its column then
    holds the expected visits to it, and at the end those between two visits to `recurrent`.
    """
    states, log = jnp.arange(len(log_transition)), Log()
    candidates = reached_from_all(log_transition > -jnp.inf)
    recurrent = jnp.argmax(candidates)

    def eliminate(matrix: Array, state: Array) -> tuple[Array, None]:
        watched = (states > state) | (states == recurrent)
        leaving = log.sum(jnp.where(watched, matrix[state], -jnp.inf), axis=0)
        onwards = jnp.where(states == state, 0, matrix[state]) - leaving
        direct = jnp.where(states == state, -jnp.inf, matrix)
        updated = log.sum(jnp.stack([direct, matrix[:, state, None] + onwards]), axis=0)
        return jnp.where(watched[:, None], updated, matrix), None

    matrix, _ = lax.scan(eliminate, log_transition, states[:-1] + (states[:-1] >= recurrent))
    visits = jnp.where(states == recurrent, 0, matrix[recurrent])
    return jnp.where(candidates.any(), log_softmax(visits[:, None])[:, 0], jnp.nan)
