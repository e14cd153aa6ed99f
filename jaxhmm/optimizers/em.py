"""Expectation-maximisation, one iteration a round."""

import jax.numpy as jnp
from jax import lax

from jaxhmm.optimizers import lbfgs
from jaxhmm.optimizers.lbfgs import Climb, begin, select
from jaxhmm.optimizers.objective import AbstractObjective, Scalar, Status, Vector

__all__ = ["begin", "step"]

M_STEP_EVALUATIONS = 8  # any rise will do, and the next E-step is a better use of the time
SLOWEST_RATE = 0.999


def _m_step(surrogate: AbstractObjective, point: Vector) -> Vector:
    def unfinished(state: tuple[int, Climb]) -> Scalar:
        return (state[0] < M_STEP_EVALUATIONS) & (state[1].status == Status.RUNNING)

    def advance(state: tuple[int, Climb]) -> tuple[int, Climb]:
        return state[0] + 1, lbfgs.step(surrogate, state[1], carefully=True)[0]

    return lax.while_loop(unfinished, advance, (0, begin(point)))[1].point


def step(objective: AbstractObjective, climb: Climb, carefully: bool) -> tuple[Climb, Scalar]:
    """One iteration, and the value that it found at its trial."""
    trial, old, tolerance = climb.trial, climb.at_point, objective.tolerance
    new, following, surrogate = objective.expect(trial, carefully)
    following = following if surrogate is None else _m_step(surrogate, following)

    # EM's steps shrink by a steady factor, so the rise still to come is a geometric series.
    rate = jnp.sqrt(new.promise / old.promise)
    left = new.promise / (1 - jnp.where(rate < SLOWEST_RATE, rate, SLOWEST_RATE))
    is_level = (left < tolerance) | (jnp.all(following == trial) & (new.promise < tolerance))
    escaping = is_level & jnp.any(new.escape != 0)
    status = jnp.where(is_level & ~escaping, Status.CONVERGED, Status.RUNNING)
    direction = jnp.where(escaping, new.escape, following - trial)
    moved = Climb(trial, new, direction, jnp.ones_like(climb.step), escaping, climb.memory, status)

    # Only rounding or a failed escape can lower the value.
    rounding = lbfgs.rounding(new.value)
    rose = new.value - old.value > jnp.where(climb.escaping, tolerance + rounding, -rounding)
    ending = jnp.where(climb.escaping | (old.promise < tolerance), Status.CONVERGED, Status.STALLED)
    stopped = climb._replace(status=jnp.where(jnp.isfinite(old.value), ending, Status.IMPOSSIBLE))
    shorter = climb._replace(step=climb.step / 2)
    refused = select(climb.escaping & (shorter.step >= lbfgs.SHORTEST_ESCAPE), shorter, stopped)
    return select(rose & new.is_finite, moved, refused), new.value
