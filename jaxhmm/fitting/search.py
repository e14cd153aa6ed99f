"""Taking starts to their maxima: directly, or on long data by way of a subsample."""

import functools

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxhmm.data import Sequences
from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.datasets import Datasets
from jaxhmm.fitting.expectation import Expectation, exact_streams
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.probing import with_measured_curvature
from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.samples import subsample
from jaxhmm.host import replace
from jaxhmm.models import HMM
from jaxhmm.optimizers import em, lbfgs
from jaxhmm.optimizers.checkpoint import Checkpoint
from jaxhmm.optimizers.multistart import Optima, Pool, Tasks
from jaxhmm.optimizers.objective import AbstractObjective, Status
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.links import SIMPLEX

METHODS = ("lbfgs", "em")
AGREEMENT = 0.01
"""Starts whose log-likelihoods differ by less have found the same maximum."""
PROGRESS_DELAY = 3.0  # seconds; a quick fit stays quiet

LANES, MOST_TEAMS = (1, 8, 64), 8
LONGEST_UNCHUNKED = 2**12  # beside other starts; its few chunks would not repay their compilation
WORK_PER_ROUND = 2**21  # rows times states, in all lanes
WORK_PER_TURN, MOST_ROUNDS = 2**22, 5

SUBSAMPLE = 2**15
SUBSAMPLE_WINDOW = 2**10
SHORTEST_SCREENED = 4 * SUBSAMPLE
SCREENING_TOLERANCE = 1e-4
FINALISTS = 3
FINALIST_MARGIN = 30.0  # of the subsample's log-likelihood; four times the chance error of this gap


def progress_bar(problem: Problem, stage: str, total: int, unit: str) -> tqdm:
    quiet = not problem.settings.progress
    return tqdm(
        desc=stage,
        total=total,
        unit=unit,
        delay=PROGRESS_DELAY,
        miniters=0,
        leave=False,
        disable=quiet,
    )


def ranking(values: np.ndarray, statuses: np.ndarray) -> np.ndarray:
    """The starts along the first axis, from the best.

    A collapsed state's value means nothing, and convergence wins a tie.
    """
    merits = values + AGREEMENT * (statuses == Status.CONVERGED)
    return np.lexsort((-merits, statuses == Status.COLLAPSED, ~(values > -np.inf)), axis=0)


def search(problem: Problem) -> Optima:
    """Where each start ends on all its data. Start s of data set d is number `s * D + d`."""
    problem.check_has_parameters()
    checkpoint = problem.checkpoint(problem.settings.method)

    def on_all_data(tasks: Tasks) -> Optima:
        return _maximise(
            problem, problem.data, problem.ends, problem.objective, tasks, checkpoint, "Fitting"
        )

    starts, budget = problem.starts, problem.settings.max_evaluations
    points, datasets = (
        starts.reshape(-1, starts.shape[-1]),
        np.tile(np.arange(starts.shape[1]), len(starts)),
    )
    sample = screening_sample(problem) if starts.shape[1] == 1 and len(starts) > 1 else None
    if sample is None:
        return on_all_data(Tasks(points, datasets, np.full(len(points), budget)))

    share = sample.count(sample.any_observed()).sum() / problem.n_observations[0]
    screened = screen(problem, sample, share, checkpoint)
    leaders, followed = _distinct(screened)
    is_finalist = screened.values[leaders] >= screened.values[leaders[0]] - FINALIST_MARGIN
    is_finalist &= np.arange(len(leaders)) < FINALISTS
    points = off_the_boundary(problem, screened.points[leaders])
    ended = on_all_data(Tasks(points, datasets[leaders], np.where(is_finalist, budget, 1)))
    ended.statuses[~is_finalist & (ended.statuses != Status.COLLAPSED)] = Status.SCREENED_OUT
    return Optima(*(x[followed] for x in ended))


def screening_sample(problem: Problem) -> Sequences | None:
    model, data = problem.model, problem.data
    if data.n_rows < SHORTEST_SCREENED or np.count_nonzero(data.any_observed()) < SHORTEST_SCREENED:
        return None
    # The join between two windows might be a forbidden move.
    can_join = (
        isinstance(model, HMM) and model.process.is_dense and model.process.transition.allowed.all()
    )
    return subsample(data, SUBSAMPLE, SUBSAMPLE_WINDOW, bool(can_join), problem.rng)


def _distinct(optima: Optima) -> tuple[np.ndarray, np.ndarray]:
    """The best start at each maximum, from the best on, and which of those each start follows."""
    order = ranking(optima.values, optima.statuses)
    with np.errstate(invalid="ignore"):
        is_new = np.r_[True, np.abs(np.diff(optima.values[order])) >= 10 * AGREEMENT]
    return order[is_new], (np.cumsum(is_new) - 1)[np.argsort(order)]


def off_the_boundary(problem: Problem, points: np.ndarray) -> np.ndarray:
    """Give every allowed probability a little, as a subsample may have missed a rare move."""

    def lift(parameter: Parameter) -> Parameter:
        if parameter.link != SIMPLEX or parameter.effects or not parameter.layout.n_free:
            return parameter
        return parameter.with_eta(np.maximum(parameter.working, -np.log(SUBSAMPLE)))

    lifted = map_parameters(lift, problem.coordinates.model(points.astype(np.float64)))
    return problem.coordinates.vector(lifted, points.shape[:1])


def screen(
    problem: Problem, sample: Sequences, share: float, checkpoint: Checkpoint | None
) -> Optima:
    """Run every start on a sample that is this share of the data."""
    points, ends = problem.starts[:, 0], np.array([0, len(sample.lengths)])
    budgets = np.full(len(points), problem.settings.max_evaluations)
    with jax.enable_x64(problem.settings.precision == np.float64):
        likelihood = problem.likelihood.on(sample, ends, SCREENING_TOLERANCE, share)
    tasks = Tasks(points, np.zeros(len(points), int), budgets)
    return _maximise(problem, sample, ends, likelihood, tasks, checkpoint, "Screening")


def _maximise(
    problem: Problem,
    data: Sequences,
    ends: np.ndarray,
    likelihood: Likelihood,
    tasks: Tasks,
    checkpoint: Checkpoint | None,
    stage: str,
) -> Optima:
    settings = problem.settings
    is_em, tasks = (
        settings.method == "em",
        tasks._replace(points=tasks.points.astype(settings.precision)),
    )
    sizes = _pool_sizes(problem, likelihood.datasets, len(tasks.points))
    collapsed = CollapseCheck(problem.coordinates, data, ends, settings.penalty is not None)
    pool = Pool(em.step if is_em else lbfgs.step, *sizes, collapsed)
    if pool.lanes > 1 and likelihood.datasets.span <= LONGEST_UNCHUNKED:
        likelihood = replace(likelihood, schedule="sequential")

    def as_objective(likelihood: Likelihood) -> AbstractObjective:
        return Expectation(likelihood, exact_streams(problem.model, data)) if is_em else likelihood

    with (
        progress_bar(problem, stage, len(tasks.points), "start") as bar,
        jax.enable_x64(settings.precision == np.float64),
    ):
        if likelihood.measured_curvature is not None:
            probe = functools.partial(pool.values, as_objective(likelihood))
            likelihood = with_measured_curvature(likelihood, tasks.points[0], probe)
        return pool.maximise(
            as_objective(likelihood),
            tasks,
            checkpoint,
            stage,
            lambda done: bar.update(done - bar.n),
        )


def _pool_sizes(problem: Problem, data: Datasets, n_tasks: int) -> tuple[int, int, int]:
    """Lanes that fill the vector registers but seldom idle, teams of them, and rounds a turn."""
    work = data.span * problem.model.n_states
    wanted = 1 if n_tasks < 3 else 8 if n_tasks < 512 else 64
    if data.n_sequences >= 8 or problem.model.networks:  # those fill them by themselves
        wanted = 1
    lanes = max(n for n in LANES if n == 1 or (n <= wanted and n * work <= WORK_PER_ROUND))
    # XLA spreads a large round over the cores itself.
    teams = MOST_TEAMS if work <= WORK_PER_ROUND else 1
    return lanes, teams, int(np.clip(WORK_PER_TURN // (lanes * work), 1, MOST_ROUNDS))
