"""Preconditioned L-BFGS that takes one evaluation a round.

The line search is part of the state and not an inner loop, so that starts side by side in a `vmap`
never wait for each other.
"""

import enum
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

Vector = Float[Array, " coefficients"]
Scalar = Float[Array, ""]

SUFFICIENT_RISE = 1e-4
SHORTEST_STEP = 1e-8  # as a share of the step first tried
SHORTEST_ESCAPE = 0.2
_DIRECTIONS = optax.scale_by_lbfgs(memory_size=16)


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    IMPOSSIBLE = 3


class Evaluation(NamedTuple):
    """What a maximisation needs to know of a point."""

    value: Scalar
    gradient: Vector
    curvature: Vector
    """A positive estimate of the negative Hessian's diagonal."""
    escape: Vector
    """A jump out of a flat region that the gradient, small as it is, says to leave; or zeros."""


class Search(NamedTuple):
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


def begin(point: Vector) -> Search:
    zeros, zero = jnp.zeros_like(point), jnp.zeros((), point.dtype)
    unknown = Evaluation(zero - jnp.inf, zeros, zeros + 1, zeros)
    running = jnp.int32(Status.RUNNING)
    return Search(point, unknown, zeros, zero, jnp.bool(False), _forgotten(point), running)


def advance(search: Search, at_trial: Evaluation, longest: Vector, tolerance: Scalar) -> Search:
    """Take the evaluation at `search.trial`, and choose the next trial.

    A search has converged when the rise that a quadratic model still promises is under `tolerance`.
    """
    is_finite = jnp.isfinite(at_trial.value) & jnp.isfinite(at_trial.gradient).all()
    rise = at_trial.value - search.at_point.value
    slope = search.at_point.gradient @ search.direction
    # Near the maximum of a large sum the rise drowns in rounding, but the slope does not.
    rounding = 32 * jnp.finfo(rise.dtype).eps * jnp.abs(at_trial.value)
    levelled = (rise >= -rounding) & (jnp.abs(at_trial.gradient @ search.direction) <= 0.9 * slope)
    rose = (rise > SUFFICIENT_RISE * search.step * slope) | levelled
    accepted = is_finite & jnp.where(search.escaping, rise > tolerance + rounding, rose)
    new = _select(
        accepted,
        _move(search, at_trial, longest, tolerance),
        _backtrack(search, jnp.where(is_finite, rise, -jnp.inf), slope, longest, tolerance),
    )
    return _select(search.status == Status.RUNNING, new, search)


def _select(condition: Array, x: Search, y: Search) -> Search:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), x, y)


def _forgotten(point: Vector) -> optax.ScaleByLBFGSState:
    # From a count of 0, optax would shorten the first step, which here is already well scaled.
    return cast(optax.ScaleByLBFGSState, _DIRECTIONS.init(point))._replace(count=jnp.int32(1))


def _within(direction: Vector, gradient: Vector, longest: Vector) -> Vector:
    """Shorten only the coordinates that go too far, unless the direction would then not rise."""
    clipped = jnp.clip(direction, -longest, longest)
    scaled = direction / jnp.maximum(1, jnp.max(jnp.abs(direction) / longest))
    return jnp.where(clipped @ gradient > scaled @ gradient, clipped, scaled)


def _move(search: Search, new: Evaluation, longest: Vector, tolerance: Scalar) -> Search:
    old, scale = search.at_point, jnp.sqrt(new.curvature)
    between = jnp.sqrt(scale * jnp.sqrt(old.curvature))
    moved = search.step * search.direction
    # optax descends. A pair that shows no curvature is entered as a pair of zeros, which it skips.
    is_curved = (moved @ (old.gradient - new.gradient) > 0) & ~search.escaping
    before = jnp.where(is_curved, (new.gradient - old.gradient) / between, 0) - new.gradient / scale
    memory = search.memory._replace(
        params=jnp.where(is_curved, -moved * between, 0), updates=before
    )
    descent, memory = _DIRECTIONS.update(-new.gradient / scale, memory, jnp.zeros_like(scale))
    direction = -cast(Array, descent) / scale

    plain = new.gradient / new.curvature
    promised = jnp.maximum(new.gradient @ direction, new.gradient @ plain) / 2
    is_level = promised < tolerance
    escaping = is_level & jnp.any(new.escape != 0)
    direction = jnp.where(escaping, new.escape, _within(direction, new.gradient, longest))
    status = jnp.where(is_level & ~escaping, Status.CONVERGED, Status.RUNNING)
    return Search(search.trial, new, direction, jnp.ones_like(promised), escaping, memory, status)


def _backtrack(
    search: Search, rise: Scalar, slope: Scalar, longest: Vector, tolerance: Scalar
) -> Search:
    at_point, step = search.at_point, search.step
    peak_of_parabola = slope * step / (2 * (slope * step - rise))
    shrink = jnp.where(search.escaping, 0.5, jnp.clip(jnp.nan_to_num(peak_of_parabola), 0.1, 0.5))
    shorter = search._replace(step=step * shrink)

    plain = at_point.gradient / at_point.curvature
    restarted = search._replace(
        direction=_within(plain, at_point.gradient, longest),
        step=jnp.ones_like(step),
        memory=_forgotten(search.point),
    )
    has_memory = search.memory.count > 2
    is_level = search.escaping | (at_point.gradient @ plain / 2 < tolerance)
    ended = jnp.where(is_level, Status.CONVERGED, Status.STALLED)
    stopped = search._replace(
        status=jnp.where(jnp.isfinite(at_point.value), ended, Status.IMPOSSIBLE)
    )
    shortest = jnp.where(
        search.escaping, SHORTEST_ESCAPE, jnp.where(has_memory, 1e-3, SHORTEST_STEP)
    )
    gave_up = _select(has_memory & ~search.escaping, restarted, stopped)
    return _select(shorter.step < shortest, gave_up, shorter)
