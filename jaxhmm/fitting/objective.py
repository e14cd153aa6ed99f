"""The log-likelihood, plus any priors, as an objective."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from jaxhmm.data import Sequences
from jaxhmm.fitting import information
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.datasets import Datasets
from jaxhmm.host import replace
from jaxhmm.idioms import sum_in_stages
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.gradient import TERMS, Gradient
from jaxhmm.kernels.plan import Schedule
from jaxhmm.kernels.solve import solve
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.models.base import Counts, Key
from jaxhmm.optimizers.objective import AbstractObjective, Evaluation, Scalar, Vector
from jaxhmm.parameters.blocks import blocks_of, shrinkage_penalty
from jaxhmm.parameters.effects import Learned
from jaxhmm.precision import cast_to

Penalty = Callable[[Any], Any]

MOST_CURVED_PRIORS = 256  # coefficients; beyond, the priors' curvature costs more than it helps


def log_prior(model: AbstractModel, penalty: Penalty | None) -> Any:
    return model.log_prior() - (0.0 if penalty is None else penalty(model))


def expected_counts(
    chain: Chain, wanted: Chain, schedule: Schedule, carefully: bool
) -> tuple[Scalar, Chain]:
    """The total log-likelihood, and its gradient for the wanted leaves, with None for the rest."""
    job = Gradient(tuple(jax.tree.leaves(wanted)), total=chain.batch is not None)
    each, gradients = solve(job, schedule, chain, fallbacks=carefully)
    structure = jax.tree.structure(eqx.filter(chain, wanted))
    return sum_in_stages(jnp.ravel(each), 0), jax.tree.unflatten(structure, gradients)


def learned_leaves(chain: Chain) -> Chain:
    """Flags for the leaves that a model's coefficients can reach."""

    def of_rows(node: Any) -> Any:
        return Learned(True) if isinstance(node, Learned) else False

    def of_term(term: Any) -> Any:
        rows = jax.tree.map(of_rows, term.rows, is_leaf=lambda node: isinstance(node, Learned))
        return term.with_arrays(
            jax.tree.map(lambda x: jnp.issubdtype(x.dtype, jnp.inexact), term.params), rows
        )

    terms = {name: of_term(getattr(chain, name)) for name in TERMS}
    return replace(jax.tree.map(lambda _: False, chain), **terms)


class Likelihood(AbstractObjective):
    coordinates: Coordinates
    data: Datasets | Sequences
    """Sequences once one data set has been selected."""
    observed_shares: Array
    """Of each data set's rows, how many each stream has."""
    tolerance: Array
    longest_step: Vector
    boundary_kinds: information.BoundaryKinds
    measured_curvature: Array | None
    """For each data set, if the model does not know its information."""
    outside_weight: Array
    """Of the priors and any extra term; less than 1 for a part of the data."""
    key: Key
    penalty: Penalty | None = eqx.field(static=True)
    schedule: Schedule = eqx.field(static=True)

    def __init__(self, coordinates: Coordinates, dtype: np.dtype, penalty: Penalty | None):
        """Without data yet: see `on`."""
        longest, size = information.longest_steps(coordinates), coordinates.size
        measured = None if isinstance(coordinates.template, HMM) else np.ones((1, size))
        numbers = coordinates.anonymous(), longest, measured, np.ones(())
        self.coordinates, self.longest_step, self.measured_curvature, self.outside_weight = cast_to(
            dtype, numbers
        )
        self.boundary_kinds = information.boundary_kinds(coordinates)
        self.penalty, self.schedule = penalty, "auto"
        self.data = self.observed_shares = self.tolerance = self.key = None  # pyright: ignore[reportAttributeAccessIssue]

    def on(
        self,
        data: Sequences,
        ends: np.ndarray,
        tolerance: float,
        share: float = 1.0,
        span: int = 1,
        mesh: Mesh | None = None,
    ) -> Self:
        """The objective on packed data sets, which `Datasets` describes.

        If they are only a `share` of the data, the priors count as much.
        """
        dtype = self.longest_step.dtype
        data, ends = self.coordinates.template.distinct(data, ends)

        def per_dataset(per_sequence: np.ndarray) -> np.ndarray:
            return np.add.reduceat(per_sequence, ends[:-1])

        counts = [per_dataset(data.count(data.observed(k))) for k in range(len(data.observations))]
        n_rows = per_dataset(data.lengths * (1 if data.weights is None else data.weights))
        shares = np.stack(counts, -1) / np.maximum(n_rows, 1e-300)[:, None]
        # A gradient summed over n values cannot be brought closer to 0 than their rounding.
        tolerances = tolerance + sum(counts) * (16 * float(np.finfo(dtype).eps)) ** 2
        model = cast_to(np.float64, self.coordinates.template)
        datasets = Datasets(model.precomputed(data), ends, dtype, span, mesh, model.has_networks)
        shares, tolerances, weight = cast_to(dtype, (shares, tolerances, np.array(float(share))))
        return replace(
            self, data=datasets, observed_shares=shares, tolerance=tolerances, outside_weight=weight
        )

    def select(self, problem: Int[Array, ""] | int) -> Self:
        names = "observed_shares", "tolerance", "measured_curvature"
        own = {name: jax.tree.map(lambda x: x[problem], getattr(self, name)) for name in names}
        return replace(self, data=self.datasets.select(problem), **own)

    @property
    def datasets(self) -> Datasets:
        assert isinstance(self.data, Datasets)
        return self.data

    @property
    def sequences(self) -> Sequences:
        assert isinstance(self.data, Sequences)
        return self.data

    def outside(self, point: Vector) -> Scalar:
        """All that is added to the sum over sequences."""
        model = self.coordinates.model(point)
        extra = model.extra_log_likelihood(self.sequences)
        terms = log_prior(model, self.penalty) - shrinkage_penalty(model)
        terms += 0.0 if extra is None else extra
        return (self.outside_weight * terms).astype(point.dtype)

    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        def build(point: Vector) -> tuple[PyTree, Chain]:
            chain = self.coordinates.model(point).chain(self.sequences, self.key).cast()
            return (eqx.filter(chain, learned_leaves(chain)), self.outside(point)), chain

        (_, outside), pull_back, chain = jax.vjp(build, point, has_aux=True)
        value, gradients = expected_counts(chain, learned_leaves(chain), self.schedule, carefully)
        (gradient,) = pull_back((gradients, jnp.ones_like(outside)))
        model = self.coordinates.template
        counts = model.counts(gradients) if isinstance(model, HMM) else None
        return self.evaluation(point, value + outside, gradient, counts)

    def evaluation(
        self, point: Vector, value: Scalar, gradient: Vector, counts: Counts | None
    ) -> Evaluation:
        """With the curvature and the escape that go with a gradient."""
        model = self.coordinates.model(point)
        if isinstance(model, HMM) and counts is not None:
            known = information.complete_data_information(
                self.coordinates, model, counts, self.observed_shares
            )
        else:
            known = self.measured_curvature * information.fading(
                point, self.boundary_kinds.is_probability
            )
        if (self.penalty or model.has_priors) and len(point) <= MOST_CURVED_PRIORS:
            known += jnp.abs(jnp.diag(jax.hessian(self.outside)(point)))
        if blocks_of(model):  # the penalty is a sum of squares, so this is its curvature
            known += jax.grad(lambda x: shrinkage_penalty(self.coordinates.model(x)))(0 * point + 1)
        curvature = jnp.maximum(known, jnp.abs(gradient) / self.longest_step)
        curvature += jnp.isfinite(self.longest_step) * information.FEWEST_COUNTS
        escape = information.escape(point, gradient, known, self.boundary_kinds)
        return Evaluation(value, *cast_to(point.dtype, (gradient, curvature, escape)))
