"""Maximum likelihood from many starts."""

import dataclasses
import os
import warnings
from typing import Any, Literal, TypeVar, Unpack

import optax

from jaxhmm.data import DataOptions, Table
from jaxhmm.fitting.distributed import fit_on_hosts
from jaxhmm.fitting.hosts import spans_hosts
from jaxhmm.fitting.minibatch import Minibatch, as_minibatch, fit_minibatches
from jaxhmm.fitting.objective import Penalty
from jaxhmm.fitting.problem import Problem, Settings, read
from jaxhmm.fitting.results.result import Fit, Rows
from jaxhmm.fitting.search import search
from jaxhmm.fitting.shrinking.marginal import fit_marginal
from jaxhmm.fitting.verdict import Verdicts
from jaxhmm.kernels.meshes import Devices, as_mesh
from jaxhmm.models import AbstractModel
from jaxhmm.parameters.blocks import blocks_of, without_levels

Model = TypeVar("Model", bound=AbstractModel)


def fit(
    model: AbstractModel,
    data: Any,
    *,
    method: Literal["lbfgs", "em"] | Minibatch | optax.GradientTransformation = "lbfgs",
    starts: int | None = None,
    seed: int = 0,
    init: Fit | AbstractModel | None = None,
    penalty: Penalty | None = None,
    max_evaluations: int = 1000,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    devices: Devices | None = None,
    **options: Unpack[DataOptions],
) -> Fit:
    """Find the parameters under which the data are most probable, given any priors.

    Args:
        model: Values that it gives are the first start; the other starts come from the data.
        data: Arrays or a table, which `options` describe. For an optax optimiser, also batches.
        method: `"lbfgs"`, `"em"`, an optax optimiser, or `jh.Minibatch` for one with options.
        starts: 10 by default, or 1 with networks. If `fit.n_agreeing` is 1, ask for more.
        seed: The same seed gives the same fit.
        init: A fit of the same or a smaller model, whose values are then the first start.
        penalty: A function of the model, which is subtracted from the log-likelihood.
        max_evaluations: Of the likelihood and its gradient, or iterations of EM, for each start.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.
        checkpoint: A file that keeps the search's state. The same call again goes on from it.
        progress: Whether a long fit shows a progress bar.
        devices: A `jax.sharding.Mesh` or a list such as `jax.devices()`, to share the work. If
            they are of several hosts, each passes its own sequences as `data`.
    """
    minibatch = as_minibatch(method, data)
    mesh = None if devices is None else as_mesh(devices)
    settings = Settings(
        method, starts, seed, init, penalty, max_evaluations, dtype, checkpoint, progress, mesh
    )
    if minibatch is not None and mesh is not None:
        raise ValueError('devices needs the method "lbfgs" or "em". Minibatches run on one device.')
    if spans_hosts(mesh):
        result = fit_on_hosts(model, read(model, data, options), settings)
    elif minibatch is not None:
        result = fit_minibatches(model, data, options, settings, minibatch)
    else:
        result = _fit_table(model, read(model, data, options), settings)
    if not result.converged:
        warnings.warn(result.message, RuntimeWarning, stacklevel=2)
    return result


def _fit_table(model: AbstractModel, table: Table, settings: Settings) -> Fit:
    """A model that has cut its states off at a bound is enlarged until that no longer matters."""

    def solve(problem: Problem) -> Fit:
        verdicts = Verdicts(problem, search(problem))
        return verdicts.fit(0, Rows(problem.copied_data(), table.without_columns()))

    problem = Problem.of(without_levels(model), table, settings)
    result = fit_marginal(problem, solve) if blocks_of(problem.model) else solve(problem)
    larger = result.model.enlarged(problem.data)
    if larger is None:
        return result
    checkpoint = settings.checkpoint and f"{settings.checkpoint}+"
    return _fit_table(
        larger, table, dataclasses.replace(settings, init=None, checkpoint=checkpoint)
    )


def initialize(model: Model, data: Any, *, seed: int = 0, **options: Unpack[DataOptions]) -> Model:
    """Fill in the values that a model leaves out, and learn its formulas' levels and knots."""
    problem = Problem.of(model, read(model, data, options), Settings(starts=1, seed=seed))
    if not problem.n_params:
        return problem.coordinates.template  # pyright: ignore[reportReturnType]
    return problem.coordinates.finished(problem.starts[0, 0])  # pyright: ignore[reportReturnType]
