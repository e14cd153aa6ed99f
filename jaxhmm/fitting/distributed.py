"""One fit to the sequences of several hosts, each of which has read only its own.

All hosts run the same search, so all that steers it must be the same on each. What a host derives
from its own data is added up over the hosts, or replaced by the first one's.
"""

import dataclasses
import functools
import hashlib
import re

import jax
import numpy as np

from jaxhmm.data import Sequences, Table
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.hosts import from_each_host, from_first_host
from jaxhmm.fitting.problem import Problem, Settings, on_host
from jaxhmm.fitting.results.result import Fit, Rows
from jaxhmm.fitting.search import search
from jaxhmm.fitting.verdict import Verdicts
from jaxhmm.host import replace
from jaxhmm.models import AbstractModel
from jaxhmm.parameters.blocks import blocks_of

DOUBTED = "Not converged, for a reason that another host's message gives."


class _SharedProblem(Problem):
    """Its data are this host's."""

    @functools.cached_property
    def n_observations(self) -> np.ndarray:
        return from_each_host(self.settings.devices, super().n_observations).sum(0)

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        own = super().coordinates
        return replace(own, scales=from_first_host(self.settings.devices, own.scales))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return from_first_host(self.settings.devices, super().starts)


def fit_on_hosts(model: AbstractModel, table: Table, settings: Settings) -> Fit:
    """The same fit on every host. It holds no data, as none of them has all."""
    if settings.checkpoint is not None:
        raise ValueError("A fit on several hosts cannot keep a checkpoint. Resume one by init=.")
    if model.has_extra_term:
        raise ValueError("A model with an extra likelihood term cannot be fitted on several hosts.")
    mesh, (model, data) = settings.devices, on_host(model).encode(table)
    if blocks_of(model):
        raise ValueError("s(...), re(...) and jh.Spline cannot be fitted on several hosts.")
    _check_alike(model, data, settings)
    problem = _SharedProblem.of_sequences(model, data, settings)
    result = Verdicts(problem, search(problem)).fit(0, Rows(data, table.without_columns()))

    flags = result.converged, result.model.enlarged(data) is not None
    converged, is_cut_off = from_each_host(mesh, flags)
    if is_cut_off.any():
        raise ValueError("The model's states are cut off too early for these data. Allow more.")
    if result.converged and not converged.all():
        result = dataclasses.replace(result, converged=False, message=DOUBTED)
    return dataclasses.replace(result, _rows=None)


def _check_alike(model: AbstractModel, data: Sequences, settings: Settings) -> None:
    """A coefficient must not mean one level or knot here and another there."""
    assert settings.devices is not None
    if len({device.process_index for device in settings.devices.devices}) < jax.process_count():
        raise ValueError("devices must be of one host, or include some of every host.")
    columns = data.observations, data.covariates, data.heads, data.weights
    described = (
        jax.tree.structure((model, columns)),
        [np.shape(x) for x in jax.tree.leaves(model)],
        [x.shape[1:] for x in jax.tree.leaves(columns)],
        (settings.method, settings.starts, settings.max_evaluations, settings.precision),
    )
    text = re.sub("0x[0-9a-f]+", "", repr(described))  # functions have other addresses elsewhere
    digest = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
    digests = from_each_host(settings.devices, digest)
    if len(others := np.flatnonzero((digests != digests[0]).any(1))):
        raise ValueError(
            f"Hosts 0 and {others[0]} differ in their model or options, or in the levels, knots or "
            "scalings that the model learnt from their data. Let it learn those first, by "
            "jh.initialize(model, sample) with the same sample on every host."
        )
