"""Running NumPyro's NUTS: one compilation, a thread for each chain, a block of draws a call."""

import concurrent.futures
import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.bayes.target import Target, potential_and_gradient

LONGEST_BLOCK = 250
BLOCK_SECONDS = 0.5  # between two looks at the progress bar and at Ctrl-C
DISPERSION = 2.0  # of the chains' starts, in standard errors
START_TRIES = 20


class Tuning(NamedTuple):
    warmup: int
    target_accept: float
    max_tree_depth: int


def _kernel(target: Target, tuning: Tuning, start: Any, key: Array) -> tuple[Any, Callable]:
    """NumPyro's first state, and its step, which works only once that state has been made."""
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    initialize, step = hmc(target.potential, algo="NUTS")
    state = initialize(
        ParamInfo(*start),
        tuning.warmup,
        step_size=0.5,
        target_accept_prob=tuning.target_accept,
        trajectory_length=None,  # pyright: ignore[reportArgumentType]
        max_tree_depth=tuning.max_tree_depth,
        rng_key=key,
    )
    return state, step


@functools.partial(jax.jit, static_argnums=1)
def _first_state(target: Target, tuning: Tuning, start: Any, key: Array) -> Any:
    return jax.tree.map(_strongly_typed, _kernel(target, tuning, start, key)[0])


def _strongly_typed(x: Any) -> Array:
    """Or the second block, whose state has lost its weak types, would be compiled anew."""
    x = jnp.asarray(x)
    return x.astype(x.dtype) if x.weak_type else x


def _record(state: Any) -> dict[str, Array]:
    """Under ArviZ's names."""
    return {
        "position": state.z,
        "lp": -state.potential_energy,
        "energy": state.energy,
        "diverging": state.diverging,
        "n_steps": state.num_steps,
        "acceptance_rate": state.accept_prob,
        "step_size": state.adapt_state.step_size,
    }


@functools.partial(jax.jit, static_argnums=1)
def _advance(
    target: Target, tuning: Tuning, state: Any, count: int
) -> tuple[Any, dict[str, Array]]:
    """Only the first `count` records are filled in."""
    start = state.z, state.potential_energy, state.z_grad
    _, step = _kernel(target, tuning, start, state.rng_key)

    def draw(k: Array, carried: Any) -> Any:
        state = step(carried[0])
        return state, jax.tree.map(lambda xs, x: xs.at[k].set(x), carried[1], _record(state))

    records = jax.tree.map(lambda x: jnp.zeros((LONGEST_BLOCK, *x.shape), x.dtype), _record(state))
    return lax.fori_loop(0, count, draw, (state, records))


def _start(target: Target, rng: np.random.Generator) -> tuple[Any, ...]:
    """Away from the fit, so that R-hat can tell whether the chains mix."""
    position = rng.uniform(-DISPERSION, DISPERSION, len(target.root))
    for _ in range(START_TRIES):
        potential, gradient = potential_and_gradient(target, position)
        if np.isfinite(potential) and np.isfinite(gradient).all():
            return position, potential, gradient
        position = position / 2
    raise ValueError("The log-posterior or its gradient is not finite near the fit.")


def run(
    target: Target, tuning: Tuning, chains: int, draws: int, seed: int, bar: Any
) -> dict[str, np.ndarray]:
    """The records `[chains, draws, ...]` after the warm-up. It is called with float64 enabled."""
    rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed), chains)
    target = jax.device_put(target)
    states = [_first_state(target, tuning, _start(target, rng), key) for key in keys]
    advance = _advance.lower(target, tuning, states[0], 0).compile()

    def block(count: int, state: Any) -> tuple[Any, dict[str, np.ndarray]]:
        with jax.enable_x64(True):  # which holds for one thread only
            state, records = advance(target, state, count)
        return state, {name: np.asarray(x)[:count] for name, x in records.items()}

    blocks, count, left = [], 1, tuning.warmup + draws
    with concurrent.futures.ThreadPoolExecutor(min(chains, os.cpu_count() or 1)) as pool:
        while left:
            began = time.perf_counter()
            states, records = zip(*pool.map(functools.partial(block, count), states), strict=True)
            blocks.append(jax.tree.map(lambda *each: np.stack(each), *records))
            bar.update(count)
            left -= count
            affordable = int(count * BLOCK_SECONDS / (time.perf_counter() - began))
            count = min(left, LONGEST_BLOCK, 4 * count, max(1, affordable))
    return jax.tree.map(lambda *each: np.concatenate(each, 1)[:, tuning.warmup :], *blocks)
