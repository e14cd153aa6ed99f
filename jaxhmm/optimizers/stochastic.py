"""Any optax optimiser, on a stream of noisy objectives."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from jaxhmm.optimizers.checkpoint import Checkpoint, resumed
from jaxhmm.optimizers.objective import AbstractObjective, Scalar, Vector


class Batch(NamedTuple):
    objective: AbstractObjective
    size: Any
    """What to divide it by, so that a learning rate does not depend on the amount of data."""


class _State(NamedTuple):
    offset: Vector
    """From the origin, in units."""
    memory: PyTree
    average: Vector


@functools.partial(jax.jit, static_argnames=("optimizer", "carefully"))
def _update(
    batch: Batch,
    frame: tuple[Vector, Vector],
    state: _State,
    share: Scalar,
    optimizer: optax.GradientTransformation,
    carefully: bool,
) -> tuple[_State, Array]:
    (origin, units), objective = frame, batch.objective.select(0)

    def cost(offset: Vector) -> tuple[Scalar, Vector]:
        at = objective.evaluate(origin + units * offset, carefully)
        value = jnp.where(at.is_finite, at.value, jnp.nan)
        return -value / batch.size, -units * at.gradient / batch.size

    # Optimisers with a line search call the function themselves.
    value_only = jax.custom_vjp(lambda offset: cost(offset)[0])
    value_only.defvjp(cost, lambda gradient, scale: (scale * gradient,))

    value, gradient = cost(state.offset)
    with jax.default_matmul_precision("highest"):
        updates, memory = optax.with_extra_args_support(optimizer).update(
            gradient, state.memory, state.offset, value=value, grad=gradient, value_fn=value_only
        )
    offset: Any = optax.apply_updates(state.offset, updates)
    new = _State(offset, memory, state.average + share * (offset - state.average))
    return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(value), a, b), new, state), -value


def fingerprint(optimizer: optax.GradientTransformation) -> str:
    """What an optimiser does in its first steps, as functions cannot be compared."""
    point: Any = jnp.array([1.0, -2.0])
    memory, update = optimizer.init(point), optax.with_extra_args_support(optimizer).update
    for _ in range(3):
        known = {"value": point @ point, "grad": 2 * point, "value_fn": lambda x: x @ x}
        updates, memory = update(2 * point, memory, point, **known)
        point = optax.apply_updates(point, updates)
    return " ".join(f"{x:.7g}" for x in point)


def ascend(
    optimizer: optax.GradientTransformation,
    start: np.ndarray,
    units: np.ndarray,
    batches: Callable[[int], Iterator[Batch]],
    steps: int,
    averaged: int,
    checkpoint: Checkpoint | None,
    report: Callable[[], Any],
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the last `averaged` points, and each batch's value, NaN where it was skipped.

    `batches(k)` gives them from the kth on. The optimiser moves coordinates that have a unit
    other than 1 from the start, and in that unit.
    """
    origin = np.where(units == 1, 0, start)
    offset = jnp.asarray((start - origin) / units)
    fresh = _State(offset, optimizer.init(offset), offset), np.zeros(0)
    frame, carefully = jax.device_put((origin, units)), False
    with resumed(checkpoint, "descending", fresh) as ((state, history), keep):
        taken, values = len(history), np.pad(history, (0, min(steps, 2**16)))
        for batch in itertools.islice(batches(taken), steps - taken):
            share = start.dtype.type(1 / max(1, taken + 1 - (steps - averaged)))
            new, value = _update(batch, frame, state, share, optimizer, carefully)
            if np.isnan(value) and not carefully:
                new, value = _update(batch, frame, state, share, optimizer, carefully := True)
            values = values if taken < len(values) else np.pad(values, (0, taken))
            state, values[taken], taken = new, value, taken + 1
            keep((state, values[:taken]))
            report()
    return origin + units * np.asarray(state.average), values[:taken]
