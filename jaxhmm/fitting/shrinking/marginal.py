"""Fitting a model with smooths, random effects or spline densities.

The usual search finds the best of the starts under guessed sds. From there the sds and the
coefficients that are not shrunk climb the marginal likelihood.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxhmm.distributions import Spline
from jaxhmm.fitting.information import data_units
from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.results.result import Fit
from jaxhmm.fitting.shrinking.laplace import Laplace, Mode
from jaxhmm.fitting.shrinking.outer import Outer
from jaxhmm.fitting.shrinking.places import placed_blocks
from jaxhmm.fitting.stage import progress_bar
from jaxhmm.fitting.verdict import MESSAGES
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.optimizers.hosted import climb_from_host
from jaxhmm.optimizers.objective import Status
from jaxhmm.parameters.blocks import Block, blocks_of, with_shrinkage

TOLERANCE = 1e-6
FIRST_RUN = 6  # evaluations
SHARE_OF_BUDGET = 0.1  # of max_evaluations, as each of these takes many gradients
NOTABLE_ERROR = 1.0  # of the log-likelihood, which is what AIC charges for a parameter
ROUGH = (
    " The Laplace approximation is rough here: by quadrature, the log-likelihood is about "
    "{error:.1f} too {side}, and the sds may be biased."
)
NO_MODE = (
    "Not converged: the smooths or random effects have no proper maximum to integrate around. Use "
    "fewer states or terms, or more starts."
)
DEGENERATE = (
    "Not converged: the Laplace approximation fails, as the data leave a random effect or a curve "
    "with no clear peak. It needs more observations of each individual. Drop the term, or use a "
    "mixture of a few classes."
)


def fit_marginal(problem: Problem, fit_joint: Callable[[Problem], Fit]) -> Fit:
    """`fit_joint` maximises a problem's joint density, under the sds that its model has."""
    _check_supported(problem)
    guessed = with_shrinkage(problem.model, log_sd=_guessed_log_sds(problem))
    problem = dataclasses.replace(problem, model=guessed, holds_sds=True)
    joint = fit_joint(problem)
    if set(joint.start_endings) <= {str(Status.COLLAPSED), str(Status.IMPOSSIBLE)}:
        return _failed(joint, joint.message)
    if doubt := _spline_doubt(joint.model):
        return _failed(joint, doubt)

    point = problem.coordinates.vector(joint.model)
    laplace = Laplace(problem, point)
    first = laplace.first_mode(point)
    if first is None:
        return _failed(joint, NO_MODE if joint.converged else joint.message)
    mode, status, history = _maximise(problem, laplace, first)
    if laplace.is_degenerate(mode):
        return _failed(joint, DEGENERATE)
    message = MESSAGES.get(status, NO_MODE).format(evaluations=len(history))
    if abs(error := laplace.error(mode)) > NOTABLE_ERROR:
        message += ROUGH.format(error=abs(error), side="high" if error > 0 else "low")
    fit = dataclasses.replace(
        joint, converged=status == Status.CONVERGED, message=message, history=history
    )
    return _at_mode(fit, problem, laplace, mode)


def _at_mode(fit: Fit, problem: Problem, laplace: Laplace, mode: Mode) -> Fit:
    """With the final values in the place of the joint maximum's."""
    freedom = Outer(laplace, mode).degrees_of_freedom()
    model = problem.coordinates.finished(mode.point)
    model = with_shrinkage(model, log_sd=mode.log_sds, freedom=freedom)
    places, log_prior = laplace.places, problem.log_prior(model)
    total = laplace.log_integral(mode, places.is_random)
    n_params = problem.n_params - len(places.inner) + np.where(places.is_random, 1, freedom).sum()
    gaps = fit.start_log_likelihoods - (fit.log_likelihood + fit.log_prior)
    doubt = _spline_doubt(model) or model.doubt(problem.data)
    return dataclasses.replace(
        fit,
        model=model,
        log_likelihood=total - log_prior,
        log_prior=log_prior,
        n_params=float(n_params),
        converged=fit.converged and doubt is None,
        message=doubt or fit.message,
        start_log_likelihoods=total + gaps,
    )


def _failed(joint: Fit, message: str) -> Fit:
    return dataclasses.replace(joint, log_likelihood=np.nan, converged=False, message=message)


def _check_supported(problem: Problem) -> None:
    random = next((block for block in blocks_of(problem.model) if block.is_random), None)
    if random is None:
        return
    weights = problem.data.weights
    if weights is not None and (weights != 1).any():
        raise ValueError(
            f"{random.term} takes no weights, as the copies of a sequence would share one effect. "
            "Give each individual its own rows."
        )
    if problem.model.has_extra_term:
        raise ValueError(
            f"{random.term} is not supported in a model with a term outside the sum over "
            "sequences, such as that for individuals that were never seen."
        )


def _spline_doubt(model: AbstractModel) -> str | None:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Spline))
    return next(filter(None, (node.doubt() for node in nodes if isinstance(node, Spline))), None)


def _guessed_log_sds(problem: Problem) -> np.ndarray:
    """Wide enough for a curve to bend, but not for one state to do another's work."""
    coordinates, units = problem.coordinates, np.ones(problem.coordinates.size)
    start = coordinates.model(problem.starts[0, 0])
    if isinstance(start, HMM):
        with jax.enable_x64(True):
            units = data_units(coordinates, start)

    def guess(block: Block) -> np.ndarray:
        return units[block.coefficients[-1]] * (2.0 if block.effect is None else 0.5)

    return np.log(np.concatenate([guess(block) for block in placed_blocks(coordinates)]))


def _maximise(problem: Problem, laplace: Laplace, mode: Mode) -> tuple[Mode, Status, np.ndarray]:
    """In ever longer runs, each with axes that suit the sds that it starts from."""
    budget = math.ceil(problem.settings.max_evaluations * SHARE_OF_BUDGET)
    status, values = Status.RUNNING, []
    with progress_bar(problem, "Integrating", 0, "step") as bar:
        while status == Status.RUNNING and len(values) < budget and not laplace.is_degenerate(mode):
            outer, rounds = Outer(laplace, mode), min(FIRST_RUN + len(values), budget - len(values))
            summit = climb_from_host(
                outer.evaluate, outer.start, outer.longest_steps, TOLERANCE, rounds
            )
            mode, status = summit.found or mode, summit.status
            values += summit.values
            bar.update(len(summit.values))
    status = Status.OUT_OF_EVALUATIONS if status == Status.RUNNING else status
    return mode, status, np.maximum.accumulate(values)
