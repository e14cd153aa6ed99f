"""One stage of a search: some starts, on some data, through a pool of lanes."""

import dataclasses
import functools

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxhmm.data import Sequences
from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.expectation import Expectation, exact_streams
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.probing import measure_curvature
from jaxhmm.fitting.problem import Problem
from jaxhmm.host import replace
from jaxhmm.optimizers import em, lbfgs
from jaxhmm.optimizers.checkpoint import Checkpoint
from jaxhmm.optimizers.multistart import AGREEMENT, Optima, Pool, Tasks
from jaxhmm.optimizers.objective import AbstractObjective, Status

PROGRESS_DELAY = 3.0  # seconds; a quick fit stays quiet

LANES, MOST_TEAMS = (1, 8, 64), 8
LONGEST_UNCHUNKED = 2**12  # beside other starts; its few chunks would not repay their compilation
LONGEST_SHARING = 2**16  # rows; a longer sequence, like a batch, fills the lanes by itself
WORK_PER_ROUND = 2**21  # rows times states, in all lanes
WORK_PER_TURN, MOST_ROUNDS = 2**22, 5

QUORUM = 3
"""By default, one of many data sets gets no more starts if this many first ones all agree."""
MOST_REMEASUREMENTS = 3
OVERRATED = 100  # a curvature this many times too high can feign convergence


def progress_bar(problem: Problem, name: str, total: int, unit: str) -> tqdm:
    options = {"delay": PROGRESS_DELAY, "miniters": 0, "leave": False}
    return tqdm(desc=name, total=total, unit=unit, disable=not problem.settings.progress, **options)


def ranking(values: np.ndarray, statuses: np.ndarray) -> np.ndarray:
    """The starts along the first axis, from the best.

    A collapsed state's value means nothing, and convergence wins a tie.
    """
    merits = values + AGREEMENT * (statuses == Status.CONVERGED)
    return np.lexsort((-merits, statuses == Status.COLLAPSED, ~(values > -np.inf)), axis=0)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    problem: Problem
    data: Sequences
    ends: np.ndarray
    likelihood: Likelihood
    """On these data."""
    checkpoint: Checkpoint | None

    def maximise(self, points: np.ndarray, budgets: np.ndarray | int) -> Optima:
        """From starts `[count, datasets, coefficients]`. Start s of data set d is `s * D + d`."""
        precision, count = self.problem.settings.precision, points[..., 0].size
        flat = points.reshape(count, -1).astype(precision)
        tasks = Tasks(flat, np.arange(count) % points.shape[1], np.broadcast_to(budgets, count))
        pool = self._pool(count)
        with jax.enable_x64(precision == np.float64):
            if self.likelihood.measured_curvature is None:
                return self._run(pool, tasks, None, self.name)
            return self._with_measurements(pool, tasks)

    def _with_measurements(self, pool: Pool, tasks: Tasks) -> Optima:
        """The curvature at a poor start may be far from that at the end, so it is checked there."""
        n_datasets = len(self.ends) - 1
        curvature = self.curvature_at(tasks.points[:n_datasets], pool)
        optima = self._run(pool, tasks, curvature, self.name)
        for turn in range(MOST_REMEASUREMENTS):
            best = ranking(*(x.reshape(-1, n_datasets) for x in (optima.values, optima.statuses)))[
                0
            ]
            old = curvature
            curvature = self.curvature_at(
                optima.points[best * n_datasets + np.arange(n_datasets)], pool
            )
            is_doubted = (old > OVERRATED * curvature)[tasks.problems].any(1)
            goes_on = np.isin(optima.statuses, (Status.CONVERGED, Status.STALLED, Status.ABANDONED))
            again = np.flatnonzero(is_doubted & goes_on & (optima.evaluations < tasks.budgets))
            if not len(again):
                break
            rest = Tasks(
                *(
                    x[again]
                    for x in (optima.points, tasks.problems, tasks.budgets - optima.evaluations)
                )
            )
            optima = optima.continued(
                again,
                self._run(
                    dataclasses.replace(pool, quorum=None),
                    rest,
                    curvature,
                    f"{self.name} {turn + 2}",
                ),
            )
        return optima

    def curvature_at(self, points: np.ndarray, pool: Pool | None = None) -> np.ndarray:
        """Measured at one point for each data set, by the code that the search compiles anyway."""
        pool = pool or self._pool(len(self.problem.starts))
        values_at = functools.partial(pool.values, self._objective(pool, np.ones_like(points)))
        return measure_curvature(self.likelihood, points, values_at)

    def _run(self, pool: Pool, tasks: Tasks, curvature: np.ndarray | None, name: str) -> Optima:
        with progress_bar(self.problem, name, len(tasks.points), "start") as bar:
            objective = self._objective(pool, curvature)
            return pool.maximise(
                objective, tasks, self.checkpoint, name, lambda done: bar.update(done - bar.n)
            )

    def _objective(self, pool: Pool, curvature: np.ndarray | None) -> AbstractObjective:
        is_short = pool.lanes > 1 and self.likelihood.datasets.span <= LONGEST_UNCHUNKED
        schedule = "sequential" if is_short else "auto"
        likelihood = replace(self.likelihood, schedule=schedule, measured_curvature=curvature)
        if pool.step is em.step:
            return Expectation(likelihood, exact_streams(self.problem.model, self.data))
        return likelihood

    @property
    def _quorum(self) -> int | None:
        return QUORUM if self.problem.settings.starts is None and len(self.ends) > 2 else None

    def _pool(self, n_tasks: int) -> Pool:
        """With lanes that fill the vector registers, but are seldom idle."""
        problem, datasets = self.problem, self.likelihood.datasets
        work = datasets.span * problem.model.n_states
        wanted = 1 if n_tasks < 3 else 8 if n_tasks < 512 else 64
        if datasets.n_sequences >= 8 or datasets.span > LONGEST_SHARING or problem.model.networks:
            wanted = 1
        lanes = max(n for n in LANES if n == 1 or (n <= wanted and n * work <= WORK_PER_ROUND))
        is_large = (
            np.diff(self.data.row_bounds()[self.ends]).max() * problem.model.n_states
            > WORK_PER_ROUND
        )
        teams = 1 if is_large else MOST_TEAMS  # XLA spreads a large round over the cores itself
        rounds = int(np.clip(WORK_PER_TURN // (lanes * work), 1, MOST_ROUNDS))
        collapsed = CollapseCheck(
            problem.coordinates, self.data, self.ends, problem.settings.penalty is not None
        )
        return Pool(
            em.step if problem.settings.method == "em" else lbfgs.step,
            lanes,
            teams,
            rounds,
            collapsed,
            self._quorum,
        )
