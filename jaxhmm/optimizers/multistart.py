"""Running many starts through a few lanes.

The host takes one round at a time, so Ctrl-C is heard, and gives a finished start's lane to the
next start, so memory does not grow with their number.
"""

import abc
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.optimizers import lbfgs
from jaxhmm.optimizers.lbfgs import Evaluation, Search, Status, Vector

COLLAPSE_CHECKS = 5  # rounds between two checks, each of which costs about a round of a small fit


class AbstractObjective(eqx.Module):
    """A function to maximise."""

    longest_step: eqx.AbstractVar[Vector]
    tolerance: eqx.AbstractVar[Float[Array, ""]]

    @abc.abstractmethod
    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        """Unless asked to work carefully, it may take a short cut that gives NaN when it fails."""


class Ending(enum.StrEnum):
    CONVERGED = "converged"
    STALLED = "stalled"
    IMPOSSIBLE = "impossible"
    OUT_OF_EVALUATIONS = "out of evaluations"
    COLLAPSED = "collapsed"
    SCREENED_OUT = "screened out"


class Optimum(NamedTuple):
    point: np.ndarray
    value: float
    ending: Ending
    evaluations: int


@functools.partial(jax.jit, static_argnames="carefully")
def _round(
    objective: AbstractObjective,
    searches: Search,
    starts: Float[Array, "lanes coefficients"],
    is_new: Bool[Array, " lanes"],
    carefully: bool,
) -> tuple[Search, Bool[Array, " lanes"]]:
    def one(search: Search, start: Vector, is_new: Array) -> tuple[Search, Array]:
        search = jax.tree.map(lambda a, b: jnp.where(is_new, a, b), lbfgs.begin(start), search)
        at_trial = objective.evaluate(search.trial, carefully)
        advanced = lbfgs.advance(search, at_trial, objective.longest_step, objective.tolerance)
        return advanced, jnp.isnan(at_trial.value)

    return jax.vmap(one)(searches, starts, is_new)


def maximise(
    objective: AbstractObjective,
    starts: Float[np.ndarray, "starts coefficients"],
    budgets: list[int],
    lanes: int,
    has_collapsed: Callable[[np.ndarray], bool],
    report: Callable[[list[Optimum]], None],
) -> list[Optimum]:
    """Take each start to where it ends, within its budget of evaluations.

    `report` hears of the finished starts after every round.
    """
    objective, optima = jax.device_put(objective), {}
    waiting = list(reversed(range(len(starts))))
    occupants: dict[int, int] = {}
    points = np.repeat(starts[:1], lanes, axis=0)
    shapes = jax.eval_shape(jax.vmap(lbfgs.begin), points)
    searches = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    evaluations, carefully = np.zeros(lanes, int), False

    while waiting or occupants:
        # A lane that nobody needs repeats its last start, so that it asks for no fallback.
        is_new = np.array([lane not in occupants for lane in range(lanes)])
        for lane in np.flatnonzero(is_new)[: len(waiting)]:
            occupants[lane] = waiting.pop()
            points[lane], evaluations[lane] = starts[occupants[lane]], 0
        advanced, failed = _round(objective, searches, points.copy(), is_new, carefully)
        if not carefully and np.asarray(failed).any():
            carefully = True
            advanced, _ = _round(objective, searches, points.copy(), is_new, carefully)
        searches, evaluations = advanced, evaluations + 1

        statuses, reached = np.asarray(searches.status), np.asarray(searches.point)
        for lane in list(occupants):
            ending = None
            if statuses[lane] != Status.RUNNING:
                ending = Ending[Status(statuses[lane]).name]
            elif evaluations[lane] >= budgets[occupants[lane]]:
                ending = Ending.OUT_OF_EVALUATIONS
            is_due = ending or evaluations[lane] % COLLAPSE_CHECKS == 0
            if is_due and ending != Ending.IMPOSSIBLE and has_collapsed(reached[lane]):
                ending = Ending.COLLAPSED
            if not ending:
                continue
            value = float(np.asarray(searches.at_point.value)[lane])
            optima[occupants.pop(lane)] = Optimum(
                reached[lane], value, ending, int(evaluations[lane])
            )
        report(list(optima.values()))
    return [optima[start] for start in range(len(starts))]
