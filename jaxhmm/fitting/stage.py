"""One stage of a search: some starts, on some data, through a pool of lanes."""

import contextlib
import dataclasses
import functools
import types
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.datasets import bucket
from jaxhmm.fitting.expectation import Expectation, exact_streams
from jaxhmm.fitting.hosts import from_each_host, spans_hosts
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.probing import measure_curvature
from jaxhmm.fitting.problem import Problem
from jaxhmm.host import MOST_THREADS, replace
from jaxhmm.kernels.meshes import Aligned
from jaxhmm.kernels.plan import Schedule
from jaxhmm.kernels.platforms import budget_of, expected_budget
from jaxhmm.optimizers import em, lbfgs
from jaxhmm.optimizers.checkpoint import Checkpoint
from jaxhmm.optimizers.multistart import AGREEMENT, Optima, Pool, Tasks
from jaxhmm.optimizers.objective import AbstractObjective, Status
from jaxhmm.optimizers.rounds import Placement

PROGRESS_DELAY = 3.0  # seconds; a quick fit stays quiet

LANES = 1, 8, 64
LONGEST_UNCHUNKED = 2**12  # beside other starts; its few chunks would not repay their compilation
LONGEST_SHARING = 2**16  # rows; a longer sequence, like a batch, fills the lanes by itself
WORK_PER_ROUND = 2**21  # rows times states, in all lanes
MOST_ACCELERATED_LANES, ACCELERATED_WORK = 2**12, 2**26
WORK_PER_TURN, MOST_ROUNDS = 2**22, 5

QUORUM = 3
"""By default, one of many data sets gets no more starts if this many first ones all agree."""
MOST_REMEASUREMENTS = 3
OVERRATED = 100  # a curvature this many times too high can feign convergence


def progress_bar(problem: Problem, name: str, total: int, unit: str) -> Any:
    if not problem.settings.progress:
        return contextlib.nullcontext(types.SimpleNamespace(n=0, update=lambda count=1: None))
    from tqdm.auto import tqdm  # the kernels' users need not load it

    return tqdm(desc=name, total=total, unit=unit, delay=PROGRESS_DELAY, miniters=0, leave=False)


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
        evaluate = functools.partial(pool.evaluate, self._objective(pool, np.ones_like(points)))
        return measure_curvature(self.likelihood, points, evaluate)

    def _run(self, pool: Pool, tasks: Tasks, curvature: np.ndarray | None, name: str) -> Optima:
        with progress_bar(self.problem, name, len(tasks.points), "start") as bar:
            objective = self._objective(pool, curvature)
            return pool.maximise(
                objective, tasks, self.checkpoint, name, lambda done: bar.update(done - bar.n)
            )

    def _objective(self, pool: Pool, curvature: np.ndarray | None) -> AbstractObjective:
        likelihood = replace(
            self.likelihood, schedule=self._schedule(pool), measured_curvature=curvature
        )
        if pool.step is em.step:
            return Expectation(likelihood, exact_streams(self.problem.model, self.data))
        return likelihood

    @property
    def _quorum(self) -> int | None:
        return QUORUM if self.problem.settings.starts is None and len(self.ends) > 2 else None

    @property
    def _placement(self) -> Placement:
        if (mesh := self.likelihood.datasets.mesh) is not None:
            return Placement(mesh, shares_data=True)
        devices = self.problem.settings.devices
        return Placement(None if spans_hosts(devices) else devices)

    @property
    def _is_on_cpu(self) -> bool:
        mesh = self._placement.mesh
        return (expected_budget() if mesh is None else budget_of(mesh.devices[0].platform)).is_cpu

    def _schedule(self, pool: Pool) -> Schedule:
        datasets = self.likelihood.datasets
        if datasets.mesh is not None:
            return Aligned(datasets.mesh)
        is_short = pool.lanes > pool.placement.width and datasets.span <= LONGEST_UNCHUNKED
        return "sequential" if is_short and self._is_on_cpu else "auto"

    def _lanes(self, n_tasks: int, work: int) -> int:
        """On each device: enough to fill its vector registers, but so few that they seldom idle."""
        datasets = self.likelihood.datasets
        if datasets.mesh is not None or self.problem.model.has_networks:
            return 1
        if not self._is_on_cpu:  # lanes of several sequences each would run one after another
            most = min(MOST_ACCELERATED_LANES, ACCELERATED_WORK // bucket(work))
            return max(1, min(bucket(n_tasks), most)) if datasets.n_sequences == 1 else 1
        if n_tasks < 3 or datasets.n_sequences >= 8 or datasets.span > LONGEST_SHARING:
            return 1
        wanted = 8 if n_tasks < 512 else 64
        return max(n for n in LANES if n == 1 or (n <= wanted and n * work <= WORK_PER_ROUND))

    def _pool(self, n_tasks: int) -> Pool:
        problem, placement = self.problem, self._placement
        work = self.likelihood.datasets.span * problem.model.n_states
        lanes = self._lanes(-(-n_tasks // placement.width), work)
        # XLA spreads a large round over the cores itself, and other devices need no threads.
        longest = np.diff(self.data.row_bounds()[self.ends]).max()
        is_small = longest * problem.model.n_states <= WORK_PER_ROUND
        teams = MOST_THREADS if is_small and self._is_on_cpu and placement.mesh is None else 1
        rounds = int(np.clip(WORK_PER_TURN // (lanes * work), 1, MOST_ROUNDS))
        check = CollapseCheck(problem.coordinates, self.data, self.ends, problem.settings.penalty)

        def has_collapsed(*starts: np.ndarray) -> np.ndarray:
            return from_each_host(placement.mesh, check(*starts)).any(0)

        return Pool(
            em.step if problem.settings.method == "em" else lbfgs.step,
            lanes * placement.width,
            teams,
            rounds if self._is_on_cpu else MOST_ROUNDS,
            has_collapsed,
            self._quorum,
            placement,
        )
