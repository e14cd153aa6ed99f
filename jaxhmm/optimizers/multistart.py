"""Running many starts, of one problem or of many, through a few lanes.

The host takes a few rounds at a time, so Ctrl-C is heard, and gives the lane of a finished or
hopeless start to the next, so memory does not grow with their number.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhmm.optimizers.checkpoint import Checkpoint, resumed
from jaxhmm.optimizers.lbfgs import Climb, begin
from jaxhmm.optimizers.objective import AbstractObjective, Evaluation, Status
from jaxhmm.optimizers.rounds import Placement, Step, advance

# A start is hopeless if, at the pace of its last rounds, it would need this many more to catch up.
PACE_ROUNDS = 10
PATIENCE = 300
AGREEMENT = 0.01
"""Starts whose values differ by less have found the same maximum."""


class Tasks(NamedTuple):
    points: Float[np.ndarray, "starts coefficients"]
    problems: Int[np.ndarray, " starts"]
    budgets: Int[np.ndarray, " starts"]
    """The most evaluations that each may take."""


class Optima(NamedTuple):
    """Where each start ended, and how."""

    points: Float[np.ndarray, "starts coefficients"]
    values: Float[np.ndarray, " starts"]
    statuses: Int[np.ndarray, " starts"]
    evaluations: Int[np.ndarray, " starts"]
    histories: Float[np.ndarray, "starts rounds"]
    """The value after each evaluation. Rows may be longer than the start ran."""

    def continued(self, starts: np.ndarray, later: "Optima") -> "Optima":
        """With what some of the starts did next."""
        is_taken = np.arange(later.histories.shape[1]) < later.evaluations[:, None]
        optima = _recorded(self, starts, np.where(is_taken, later.histories, np.nan))
        optima.points[starts], optima.statuses[starts] = later.points, later.statuses
        return optima


class _Running(NamedTuple):
    """The starts that have a place, on the host."""

    starts: Int[np.ndarray, " places"]
    climbs: Climb
    carefully: Bool[np.ndarray, ""]


@dataclasses.dataclass
class Pool:
    step: Step
    lanes: int
    teams: int
    """How many sets of lanes have a turn together. Each takes a thread, as far as cores allow."""
    rounds: int
    """How many make a turn, after which the host looks at the starts."""
    has_collapsed: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """Given points, their problems and their statuses."""
    quorum: int | None = None
    """If this many first starts of a problem all reach one maximum, those that wait are not run."""
    placement: Placement = dataclasses.field(default_factory=Placement)
    _compiled: set[bool] = dataclasses.field(default_factory=set)

    def maximise(
        self,
        objective: AbstractObjective,
        tasks: Tasks,
        checkpoint: Checkpoint | None,
        stage: str,
        report: Callable[[Any], Any],
    ) -> Optima:
        """Take each start to where it ends. `report` hears how many have, after each turn."""
        objective = self.placement.put(objective)
        with (
            resumed(checkpoint, stage, _fresh(tasks)) as ((optima, running), keep),
            self._threads() as threads,
        ):
            while (optima.statuses == Status.RUNNING).any():
                optima, running = self._turn(objective, tasks, optima, running, threads)
                if self.quorum:
                    _spare_the_rest(tasks, optima, self.quorum)
                keep((optima, running))
                report(np.count_nonzero(optima.statuses != Status.RUNNING))
        return optima

    def evaluate(self, objective: AbstractObjective, points: np.ndarray) -> Evaluation:
        """At points `[count, problems, coefficients]`, by the code that a search compiles.

        Where the value or the gradient is not finite, they are `-inf` and 0.
        """
        flat, objective = points.reshape(-1, points.shape[-1]), self.placement.put(objective)
        problems, size = np.arange(len(flat)) % points.shape[1], self.teams * self.lanes
        parts, carefully = [], False
        with self._threads() as threads:
            for first in range(0, len(flat), size):
                own = slice(first, first + size)
                lanes = begin(flat[own]), problems[own], np.ones(len(flat[own]), int)
                climbs, _, carefully = self._advanced(objective, lanes, carefully, threads)
                parts.append(climbs.at_point)
        return jax.tree.map(
            lambda *x: np.concatenate(x).reshape(*points.shape[:2], *x[0].shape[1:]), *parts
        )

    def _threads(self) -> Executor:
        return ThreadPoolExecutor(min(self.teams, os.cpu_count() or 1))

    def _advanced(
        self,
        objective: AbstractObjective,
        starts: tuple[Climb, np.ndarray, np.ndarray],
        carefully: bool,
        threads: Executor,
    ) -> tuple[Climb, np.ndarray, bool]:
        """From climbs, problems and budgets: the climbs a turn on, their values, and how."""
        count, has_x64 = len(starts[1]), starts[0].point.dtype == np.float64

        def run(first: int, carefully: bool) -> Any:
            # A lane that nobody needs copies another, so that it asks for no fallback.
            places = np.minimum(first + np.arange(self.lanes), count - 1)
            own = jax.tree.map(lambda x: x[places], starts)
            with jax.enable_x64(has_x64), self.placement.entered():
                result = advance(objective, *own, self.step, self.rounds, carefully, self.placement)
                return jax.tree.map(np.asarray, result)

        def run_all(carefully: bool) -> list[Any]:
            firsts = range(0, count, self.lanes)
            # Until it is compiled, threads would each compile it, and not hear Ctrl-C.
            each = threads.map if carefully in self._compiled and len(firsts) > 1 else map
            self._compiled.add(carefully)
            return list(each(run, firsts, itertools.repeat(carefully)))

        results = run_all(carefully)
        if any(failed.any() for *_, failed in results):
            results = run_all(carefully := True)
        climbs, values = jax.tree.map(
            lambda *x: np.concatenate(x)[:count], *(result[:2] for result in results)
        )
        return climbs, values, carefully

    def _turn(
        self,
        objective: AbstractObjective,
        tasks: Tasks,
        optima: Optima,
        running: _Running,
        threads: Executor,
    ) -> tuple[Optima, _Running]:
        waiting = np.flatnonzero((optima.statuses == Status.RUNNING) & (optima.evaluations == 0))
        starts = np.r_[running.starts, waiting][: self.teams * self.lanes]
        begun = begin(tasks.points[starts[len(running.starts) :]])
        climbs = jax.tree.map(lambda *x: np.concatenate(x), running.climbs, begun)
        own = climbs, tasks.problems[starts], (tasks.budgets - optima.evaluations)[starts]
        climbs, values, carefully = self._advanced(objective, own, bool(running.carefully), threads)
        optima = _recorded(optima, starts, values)
        optima.points[starts], optima.statuses[starts] = climbs.point, climbs.status
        self._judge(tasks, optima, starts)
        goes_on = optima.statuses[starts] == Status.RUNNING
        return optima, _Running(
            starts[goes_on], jax.tree.map(lambda x: x[goes_on], climbs), np.array(carefully)
        )

    def _judge(self, tasks: Tasks, optima: Optima, starts: np.ndarray) -> None:
        """Set the statuses that only the host can tell."""
        statuses, values, taken = (
            x[starts] for x in (optima.statuses, optima.values, optima.evaluations)
        )
        problems, is_running = tasks.problems[starts], statuses == Status.RUNNING
        statuses[is_running & (taken >= tasks.budgets[starts])] = Status.OUT_OF_EVALUATIONS
        is_collapsed = self.has_collapsed(optima.points[starts], problems, statuses)
        statuses[is_collapsed & (statuses != Status.IMPOSSIBLE)] = Status.COLLAPSED
        optima.statuses[starts] = statuses

        leaders = np.full(tasks.problems.max() + 1, -np.inf)
        is_done = optima.statuses == Status.CONVERGED
        np.maximum.at(leaders, tasks.problems[is_done], optima.values[is_done])
        with np.errstate(invalid="ignore"):
            gain = values - optima.histories[starts, np.maximum(taken - 1 - PACE_ROUNDS, 0)]
            is_behind = leaders[problems] - values > 1 + gain * PATIENCE / PACE_ROUNDS
        is_hopeless = (statuses == Status.RUNNING) & (taken > PACE_ROUNDS) & is_behind
        optima.statuses[starts[is_hopeless]] = Status.ABANDONED


def _spare_the_rest(tasks: Tasks, optima: Optima, quorum: int) -> None:
    """For tasks that take the problems in turn."""
    n_problems = tasks.problems.max() + 1
    maxima = np.where(optima.statuses == Status.CONVERGED, optima.values, np.nan)
    is_settled = np.ptp(maxima.reshape(-1, n_problems)[:quorum], axis=0) < AGREEMENT
    optima.statuses[is_settled[tasks.problems] & (optima.evaluations == 0)] = Status.NOT_NEEDED


def _fresh(tasks: Tasks) -> tuple[Optima, _Running]:
    count = len(tasks.points)
    values, histories = np.full(count, -np.inf), np.zeros((count, 0))
    optima = Optima(
        tasks.points.copy(), values, np.zeros(count, int), np.zeros(count, int), histories
    )
    return optima, _Running(np.zeros(0, int), begin(tasks.points[:0]), np.array(False))


def _recorded(optima: Optima, starts: np.ndarray, values: np.ndarray) -> Optima:
    """With some starts' latest values, which are NaN after each one's last."""
    before, counts = optima.evaluations[starts], (~np.isnan(values)).sum(1)
    needed = before.max() + values.shape[1]
    if needed > optima.histories.shape[1]:
        wider = np.pad(optima.histories, ((0, 0), (0, needed + 32)))
        optima = optima._replace(histories=wider)
    optima.histories[starts[:, None], before[:, None] + np.arange(values.shape[1])] = values
    optima.evaluations[starts] = before + counts
    optima.values[starts] = optima.histories[starts, before + counts - 1]
    return optima
