"""A model, its checked data and a fit's options: all that every way of fitting starts from."""

import dataclasses
import functools
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.numbering import numbered
from jaxhmm.fitting.objective import Likelihood, Penalty, log_prior
from jaxhmm.fitting.starting.guesses import MOST_SORTED_STATES
from jaxhmm.fitting.starting.nesting import seeds_from
from jaxhmm.fitting.starting.starts import draw_starts
from jaxhmm.limits import check_count, check_size
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.models.base import KNOWN_STATES
from jaxhmm.models.markov import Markov
from jaxhmm.optimizers.checkpoint import Checkpoint
from jaxhmm.parameters import map_parameters, partition
from jaxhmm.parameters.blocks import blocks_of
from jaxhmm.precision import cast_to

DEFAULT_STARTS, MOST_STARTS = 10, 10**6
TOLERANCE = 1e-7
"""The rise in log-likelihood that may be left at convergence, by the quadratic model."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fit` that are not about the data."""

    method: Any = "lbfgs"
    starts: int | None = None
    seed: int = 0
    init: Any = None
    penalty: Penalty | None = None
    max_evaluations: int = 1000
    dtype: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = True
    devices: Mesh | None = None

    def __post_init__(self) -> None:
        check_count("max_evaluations", self.max_evaluations)
        if self.starts is not None:
            check_size("starts", check_count("starts", self.starts), MOST_STARTS)
        if self.precision.name not in ("float32", "float64"):
            raise ValueError(f'dtype must be "float32" or "float64", not "{self.precision}".')
        if self.penalty is not None and not callable(self.penalty):
            raise TypeError(f"penalty must be a function of the model, not {self.penalty!r}.")
        if self.init is not None and not isinstance(
            getattr(self.init, "model", self.init), AbstractModel
        ):
            raise TypeError(f"init must be a fit or a model, not a {type(self.init).__name__}.")

    @property
    def precision(self) -> np.dtype:
        platform = self.devices.devices[0].platform if self.devices else jax.default_backend()
        return np.dtype(self.dtype or ("float32" if platform == "tpu" else "float64"))


def read(model: AbstractModel, data: Any, options: DataOptions, packed: bool = True) -> Table:
    """The data on the host, and by default with their sequences end to end."""
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a model such as jh.HMM, not a {type(model).__name__}.")
    if isinstance(data, Sequences):
        raise TypeError("A fit takes the data themselves, and not the result of model.prepare.")
    table = model.read(data, options).on_host()
    return table.packed() if packed else table


def on_host(model: AbstractModel) -> AbstractModel:
    return cast_to(np.float64, jax.tree.map(np.asarray, model))


@dataclasses.dataclass(frozen=True)
class Problem:
    model: AbstractModel
    """As it was given, but for what it has learnt from the data. It may lack values."""
    data: Sequences
    ends: np.ndarray
    """Data set d is the sequences from `ends[d]` up to `ends[d + 1]`."""
    settings: Settings
    holds_sds: bool = False
    """Whether it is a step of a marginal fit, in which shrunk coefficients have given sds."""

    def __post_init__(self) -> None:
        is_extension = isinstance(self.model, HMM) and not isinstance(self.model.process, Markov)
        if is_extension and self.settings.method == "em":
            raise ValueError(f'A {type(self.model).__name__} cannot be fitted by method="em".')

    @classmethod
    def of(cls, model: AbstractModel, table: Table, settings: Settings) -> "Problem":
        """For one data set."""
        return cls.of_sequences(*on_host(model).encode(table), settings)

    @classmethod
    def of_sequences(cls, model: AbstractModel, data: Sequences, settings: Settings) -> "Problem":
        problem = cls(model, data, np.array([0, len(data.lengths)]), settings)
        if not problem.n_observations[0]:
            raise ValueError("The data have no observations: every row is missing.")
        return problem

    @functools.cached_property
    def n_observations(self) -> np.ndarray:
        return np.add.reduceat(self.data.count(self.data.any_observed()), self.ends[:-1])

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.model, self.data)

    @functools.cached_property
    def n_params(self) -> int:
        anchored = map_parameters(lambda p: p.anchored(True), self.coordinates.template)
        return sum(x.size for x in jax.tree.leaves(partition(anchored)[0]))

    def check_has_parameters(self) -> None:
        if not self.n_params:
            raise ValueError("The model has nothing to estimate. Use model.log_likelihood(data).")

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        is_usual = self.settings.method == "lbfgs" and self.settings.precision == np.float64
        if blocks_of(self.model) and not (self.holds_sds and is_usual):
            raise ValueError(
                "A model with s(...), re(...) or jh.Spline is fitted only by jh.fit with "
                'method="lbfgs" in float64. EM, minibatches, fit_each, profiles and the bootstrap '
                "do not support it."
            )
        return Likelihood(self.coordinates, self.settings.precision, self.settings.penalty)

    @functools.cached_property
    def objective(self) -> Likelihood:
        """On all the data, of which it holds a copy."""
        with jax.enable_x64(self.settings.precision == np.float64):
            return self.likelihood.on(self.data, self.ends, TOLERANCE)

    def copied_data(self) -> Sequences:
        """In float64, and out of the reach of later changes to the user's arrays."""
        if self.model.merges_sequences:  # such a model's encoded rows are its own copies
            return self.data.in_float64()
        if self.settings.precision != np.float64 or self.settings.devices is not None:
            return self.data.map_rows(lambda x: np.array(x, np.float64))
        observations, covariates = self.objective.datasets.rows
        values = tuple(own[0] if isinstance(own, tuple) else own for own in observations)
        padded = dataclasses.replace(self.data, observations=values, covariates=covariates)
        return padded.map_rows(lambda x: np.asarray(x)[: self.data.n_rows])

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.settings.seed)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """`[starts, datasets, coefficients]`"""
        init, seeds = self.settings.init, [self.model]
        # Networks keep their weights in every start, and very many states cannot be guessed.
        is_alone = self.model.has_networks or (
            isinstance(self.model, HMM) and self.model.n_states > MOST_SORTED_STATES
        )
        count = self.settings.starts or (1 if is_alone else DEFAULT_STARTS)
        if init is not None:
            seeds = seeds_from(on_host(getattr(init, "model", init)), self.model, self.coordinates)
        return draw_starts(
            self.coordinates, seeds[:count], self.data, self.ends, count, self.rng, init is not None
        )

    def numbered(self, points: np.ndarray) -> np.ndarray:
        """The same optima, with the states in their proper order."""
        if KNOWN_STATES in self.data.covariates:
            return points
        return numbered(points, self.model, self.coordinates, self.settings.penalty)

    @functools.cached_property
    def is_penalised(self) -> bool:
        return self.settings.penalty is not None or self.model.has_priors

    def log_prior(self, model: AbstractModel) -> float:
        if not self.is_penalised:
            return 0.0
        with jax.enable_x64(self.settings.precision == np.float64):
            return float(log_prior(model, self.settings.penalty))

    def checkpoint(self, *method: Any) -> Checkpoint | None:
        """That of this very problem and method."""
        settings = self.settings
        if settings.checkpoint is None:
            return None
        first = self.coordinates.finished(self.starts[0, 0])
        # A function cannot be compared, but what it gives can.
        glimpse = self.data.take(
            np.argsort(self.data.lengths)[-1:], 0, np.array([min(self.data.n_steps, 256)])
        )
        values = [
            f"{x:.6g}" for x in (first.log_likelihood(glimpse.in_float64()), self.log_prior(first))
        ]
        links = [(p.name, p.link) for p in first.parameters.values()]
        described = repr((values, links, settings.precision, settings.max_evaluations, method))
        return Checkpoint(
            settings.checkpoint, (self.data, self.ends, self.starts, first, described)
        )
