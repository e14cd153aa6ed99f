"""Taking starts to their maxima: directly, or on long data by way of a subsample."""

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.hosts import from_each_host, from_first_host, spans_hosts
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.problem import TOLERANCE, Problem
from jaxhmm.fitting.stage import Stage, ranking
from jaxhmm.fitting.starting.samples import subsample
from jaxhmm.host import replace
from jaxhmm.models import HMM
from jaxhmm.optimizers.checkpoint import Checkpoint
from jaxhmm.optimizers.multistart import AGREEMENT, Optima
from jaxhmm.optimizers.objective import Status
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.links import SIMPLEX

METHODS = ("lbfgs", "em")

SUBSAMPLE = 2**15
SUBSAMPLE_WINDOW = 2**10
SHORTEST_SCREENED = 4 * SUBSAMPLE
SCREENING_TOLERANCE = 3e-3
FINALISTS = 3
FINALIST_MARGIN = 30.0  # of the subsample's log-likelihood; four times the chance error of this gap


def search(problem: Problem) -> Optima:
    """Where each start ends on all its data. Start s of data set d is number `s * D + d`."""
    problem.check_has_parameters()
    starts, budget = problem.starts, problem.settings.max_evaluations
    checkpoint = problem.checkpoint(problem.settings.method)
    final = Stage("Fitting", problem, problem.data, problem.ends, _on_all(problem), checkpoint)
    sample = _screening_sample(problem) if starts.shape[1] == 1 and len(starts) > 1 else None
    mesh = problem.settings.devices
    if from_each_host(mesh, sample is None).any() or sample is None:
        return final.maximise(starts, budget)

    share = sample.n_observations / problem.n_observations[0]
    # Padded like one long sequence, the sample shares its compilation. Only EM visits padding.
    can_share = len(problem.data.lengths) == 1 and mesh is None and problem.settings.method != "em"
    span = problem.data.n_rows if can_share else 1
    screened = screening(problem, sample, share, checkpoint, span).maximise(starts, budget)
    agreed = from_first_host(mesh, screened._replace(histories=()))  # whose lengths differ
    screened = agreed._replace(histories=screened.histories)
    leaders, followed = _distinct(screened)
    is_finalist = screened.values[leaders] >= screened.values[leaders[0]] - FINALIST_MARGIN
    is_finalist &= np.arange(len(leaders)) < FINALISTS
    points = off_the_boundary(problem, screened.points[leaders])
    ended = final.maximise(points[:, None], np.where(is_finalist, budget, 1))
    ended.statuses[~is_finalist & (ended.statuses != Status.COLLAPSED)] = Status.SCREENED_OUT
    return Optima(*(x[followed] for x in ended))


def _on_all(problem: Problem) -> Likelihood:
    """Several devices share out the starts of a small problem, and the data of a large one."""
    mesh, (n_starts, n_datasets, _) = problem.settings.devices, problem.starts.shape
    is_large = problem.data.n_rows >= SHORTEST_SCREENED or n_starts == 1 or spans_hosts(mesh)
    if mesh is None or mesh.size == 1 or n_datasets > 1 or not is_large:
        return problem.objective
    if problem.model.has_extra_term:  # it may read rows by their place, which sharing changes
        return problem.objective
    n_hosts = jax.process_count() if spans_hosts(mesh) else 1
    with jax.enable_x64(problem.settings.precision == np.float64):
        own = problem.likelihood.on(problem.data, problem.ends, TOLERANCE / n_hosts, mesh=mesh)
    shares, tolerances = from_each_host(mesh, (own.observed_shares, own.tolerance))
    return replace(own, observed_shares=shares.mean(0), tolerance=tolerances.sum(0))


def screening(
    problem: Problem, sample: Sequences, share: float, checkpoint: Checkpoint | None, span: int = 1
) -> Stage:
    """The stage on a sample that is this share of the data."""
    ends = np.array([0, len(sample.lengths)])
    with jax.enable_x64(problem.settings.precision == np.float64):
        likelihood = problem.likelihood.on(sample, ends, SCREENING_TOLERANCE, share, span)
    return Stage("Screening", problem, sample, ends, likelihood, checkpoint)


def _screening_sample(problem: Problem) -> Sequences | None:
    model, data = problem.model, problem.data
    if data.n_rows < SHORTEST_SCREENED or np.count_nonzero(data.any_observed()) < SHORTEST_SCREENED:
        return None
    if model.has_extra_term:  # it may count the sequences, and then no share of it suits a sample
        return None
    # The join between two windows might be a forbidden move.
    is_dense = isinstance(model, HMM) and model.process.is_dense
    can_join = is_dense and bool(model.parameters["transition"].allowed.all())
    return subsample(data, SUBSAMPLE, SUBSAMPLE_WINDOW, can_join, problem.rng)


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
