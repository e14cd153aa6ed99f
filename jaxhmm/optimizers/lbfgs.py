"""Preconditioned L-BFGS that takes one evaluation a round.

The line search is part of the state and not an inner loop, so that starts side by side in a `vmap`
never wait for each other.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from jaxhmm.host import namespace
from jaxhmm.optimizers.objective import AbstractObjective, Evaluation, Scalar, Status, Vector, dot

SUFFICIENT_RISE = 1e-4
SHORTEST_STEP = 1e-16  # as a share of the step first tried
SHORTEST_ESCAPE = 0.2
_DIRECTIONS = optax.scale_by_lbfgs(memory_size=16)
_empty_memory = jax.jit(_DIRECTIONS.init)


class Climb(NamedTuple):
    """One start's progress."""

    point: Vector
    at_point: Evaluation
    direction: Vector
    step: Scalar
    escaping: Array
    memory: Any  # optax's ScaleByLBFGSState
    """Each past step is in the coordinates where the curvature then was 1.

    As a probability falls its curvature falls with it, and in these coordinates nothing changes.
    """
    status: Int[Array, ""]

    @property
    def trial(self) -> Vector:
        return self.point + self.step * self.direction


def begin(point: Any) -> Climb:
    """In NumPy or JAX. Points along a first axis give as many climbs."""
    xp, first_axes = namespace(point), point.shape[:-1]
    zeros, zero = xp.zeros_like(point), xp.zeros(first_axes, point.dtype)
    unknown = Evaluation(zero - xp.inf, zeros, zeros + 1, zeros)
    running = xp.full(first_axes, Status.RUNNING, xp.int32)
    return Climb(
        point, unknown, zeros, zero, xp.zeros(first_axes, bool), _forgotten(point), running
    )


def step(objective: AbstractObjective, climb: Climb, carefully: bool) -> tuple[Climb, Scalar]:
    """One round, and the value that it found at its trial."""
    at_trial = objective.evaluate(climb.trial, carefully)
    return advance(climb, at_trial, objective.longest_step, objective.tolerance), at_trial.value


def advance(climb: Climb, at_trial: Evaluation, longest: Vector, tolerance: Scalar) -> Climb:
    """Take the evaluation at `climb.trial`, and choose the next trial.

    A climb has converged when the rise that a quadratic model still promises is under `tolerance`.
    """
    is_finite, noise = at_trial.is_finite, rounding(at_trial.value)
    rise = at_trial.value - climb.at_point.value
    slope = dot(climb.at_point.gradient, climb.direction)
    # Near the maximum of a large sum the rise drowns in rounding, but the slope does not.
    levelled = (rise >= -noise) & (jnp.abs(dot(at_trial.gradient, climb.direction)) <= 0.9 * slope)
    rose = (rise > SUFFICIENT_RISE * climb.step * slope) | levelled
    accepted = is_finite & jnp.where(climb.escaping, rise > tolerance + noise, rose)
    return select(
        accepted,
        _move(climb, at_trial, longest, tolerance),
        _backtrack(climb, jnp.where(is_finite, rise, -jnp.inf), slope, longest, tolerance),
    )


def rounding(value: Scalar) -> Scalar:
    return 32 * jnp.finfo(value.dtype).eps * abs(value)


def select(condition: Array, x: Climb, y: Climb) -> Climb:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), x, y)


def _forgotten(point: Any) -> optax.ScaleByLBFGSState:
    xp, one = namespace(point), jax.ShapeDtypeStruct(point.shape[-1:], point.dtype)
    shapes = _empty_memory.eval_shape(one)
    memory = jax.tree.map(lambda x: xp.zeros(point.shape[:-1] + x.shape, x.dtype), shapes)
    # From a count of 0, optax would shorten the first step, which here is already well scaled.
    return memory._replace(count=memory.count + 1)


def _within(direction: Vector, gradient: Vector, longest: Vector) -> Vector:
    """Shorten only the coordinates that go too far, unless the direction would then not rise."""
    clipped = jnp.clip(direction, -longest, longest)
    scaled = direction / jnp.maximum(1, jnp.max(jnp.abs(direction) / longest))
    return jnp.where(dot(clipped - scaled, gradient) > 0, clipped, scaled)


def _move(climb: Climb, new: Evaluation, longest: Vector, tolerance: Scalar) -> Climb:
    old, scale = climb.at_point, jnp.sqrt(new.curvature)
    between = jnp.sqrt(scale * jnp.sqrt(old.curvature))
    moved = climb.step * climb.direction
    # optax descends. A pair that shows no curvature is entered as a pair of zeros, which it skips.
    is_curved = (dot(moved, old.gradient - new.gradient) > 0) & ~climb.escaping
    before = jnp.where(is_curved, (new.gradient - old.gradient) / between, 0) - new.gradient / scale
    memory = climb.memory._replace(params=jnp.where(is_curved, -moved * between, 0), updates=before)
    with jax.default_matmul_precision("highest"):
        descent, memory = _DIRECTIONS.update(-new.gradient / scale, memory, jnp.zeros_like(scale))
    direction = -cast(Array, descent) / scale

    promised = jnp.maximum(dot(new.gradient, direction) / 2, new.promise)
    is_level = promised < tolerance
    escaping = is_level & jnp.any(new.escape != 0)
    direction = jnp.where(escaping, new.escape, _within(direction, new.gradient, longest))
    status = jnp.where(is_level & ~escaping, Status.CONVERGED, Status.RUNNING)
    return Climb(climb.trial, new, direction, jnp.ones_like(promised), escaping, memory, status)


def _backtrack(
    climb: Climb, rise: Scalar, slope: Scalar, longest: Vector, tolerance: Scalar
) -> Climb:
    at_point, step = climb.at_point, climb.step
    peak_of_parabola = slope * step / (2 * (slope * step - rise))
    shrink = jnp.where(climb.escaping, 0.5, jnp.clip(jnp.nan_to_num(peak_of_parabola), 0.1, 0.5))
    shorter = climb._replace(step=step * shrink)

    restarted = climb._replace(
        direction=_within(at_point.newton_step, at_point.gradient, longest),
        step=jnp.ones_like(step),
        memory=_forgotten(climb.point),
    )
    has_memory = climb.memory.count > 2
    is_level = climb.escaping | (at_point.promise < tolerance)
    ended = jnp.where(is_level, Status.CONVERGED, Status.STALLED)
    stopped = climb._replace(
        status=jnp.where(jnp.isfinite(at_point.value), ended, Status.IMPOSSIBLE)
    )
    shortest = jnp.where(
        climb.escaping, SHORTEST_ESCAPE, jnp.where(has_memory, 1e-3, SHORTEST_STEP)
    )
    gave_up = select(has_memory & ~climb.escaping, restarted, stopped)
    return select(shorter.step < shortest, gave_up, shorter)
