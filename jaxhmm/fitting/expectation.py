"""EM's two steps, for any model.

The E-step is the gradient of the log-likelihood with respect to every logarithm in δ, Γ and P,
which is the expected number of times that the path uses it.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.arithmetic import Log, Weights
from jaxhmm.data import Sequences
from jaxhmm.distributions.streams import with_known
from jaxhmm.fitting.objective import Likelihood, expected_counts
from jaxhmm.host import replace
from jaxhmm.kernels.chain import Chain, Term, the_row
from jaxhmm.kernels.gradient import TERMS
from jaxhmm.models import HMM
from jaxhmm.models.base import Counts
from jaxhmm.models.markov import Markov
from jaxhmm.optimizers.objective import AbstractObjective, Evaluation, Scalar, Vector
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.predictor import lanes_as_rows, rows_as_lanes


def _from_logs(params: PyTree, rows: PyTree) -> PyTree:
    return jax.tree.map(lambda logs: Weights(logs, is_log=True), params if rows is None else rows)


def _tabulated(term: Term, n_sequences: int) -> Term:
    """The same term, with all its logarithms as its arrays."""
    value = term.function(term.params_of(jnp.arange(n_sequences)), rows_as_lanes(term.rows))
    if isinstance(value, jax.Array):
        return Term(the_row, rows=lanes_as_rows(value), padding=0.0)
    logs = Log().encode(value)
    if term.varies:
        return dataclasses.replace(
            term, function=_from_logs, params=None, rows=lanes_as_rows(logs), padding=0.0
        )
    logs = jax.tree.map(
        lambda x: jnp.moveaxis(x, -1, 0) if term.batched_params else x[..., 0], logs
    )
    return dataclasses.replace(term, function=_from_logs, params=logs)


def exact_streams(model: Any, data: Sequences) -> tuple[int, ...]:
    """The streams whose M-step has a closed form, on these data."""

    def is_exact(family: Any, x: np.ndarray) -> bool:
        free = [p for name, p in family.parameters.items() if not family.declared[name].known]
        is_whole = x.ndim == 1 or (np.isnan(x).any(-1) == np.isnan(x).all(-1)).all()
        return family.guess_is_exact and is_whole and all(map(family.is_exact_for, free))

    families = model.streams.families if isinstance(model, HMM) else ()
    return tuple(k for k, family in enumerate(families) if is_exact(family, data.observations[k]))


class Expectation(AbstractObjective):
    likelihood: Likelihood
    exact_streams: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, likelihood: Likelihood, exact_streams: tuple[int, ...]):
        self.likelihood, self.exact_streams = likelihood, exact_streams

    @property
    def longest_step(self) -> Vector:
        return self.likelihood.longest_step

    @property
    def tolerance(self) -> Scalar:
        return self.likelihood.tolerance

    def select(self, problem: Any) -> "Expectation":
        return replace(self, likelihood=self.likelihood.select(problem))

    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        return self.expect(point, carefully)[0]

    def expect(
        self, point: Vector, carefully: bool
    ) -> tuple[Evaluation, Vector, "Surrogate | None"]:
        likelihood = self.likelihood
        chain = _tables(likelihood, point)
        wanted = replace(
            jax.tree.map(lambda _: False, chain),
            **{name: jax.tree.map(lambda _: True, getattr(chain, name)) for name in TERMS},
        )
        value, uses = expected_counts(chain, wanted, likelihood.schedule, carefully)
        surrogate = Surrogate(likelihood, uses)
        at_point = surrogate.unmasked(point)._replace(value=value + likelihood.outside(point))

        closed, coordinates = self._closed_forms(point, surrogate.counts), likelihood.coordinates
        is_open = coordinates.per_coefficient(
            coordinates.template, lambda p: p.name not in closed, lambda *_: True, True
        )

        def maximised(parameter: Parameter) -> Parameter:
            if parameter.name not in closed:
                return parameter
            return parameter.with_eta(parameter.link.to_real(closed[parameter.name]))

        # Parameters with a closed form have no covariates, so their coefficients are coordinates.
        following = coordinates.flatten(map_parameters(maximised, coordinates.model(point)))
        following = jnp.where(
            ~np.asarray(is_open, bool) & jnp.isfinite(following), following, point
        )
        return at_point, following, replace(surrogate, is_open=is_open) if is_open.any() else None

    def _closed_forms(self, point: Vector, counts: Counts | None) -> dict[str, Array]:
        model, data = self.likelihood.coordinates.model(point), self.likelihood.sequences
        if not isinstance(model, HMM) or counts is None or self.likelihood.penalty:
            return {}
        assert isinstance(model.process, Markov)
        closed = model.process.closed_forms(counts)
        covariates = jax.tree.map(lambda x: x[:, None], data.covariates)
        for stream in self.exact_streams:
            family = with_known(model.streams.families[stream], covariates)
            x = data.observations[stream][0]
            estimates = family.estimates(x[:, None], counts.rows)
            tiny = jnp.finfo(x.dtype).tiny
            for name, value in estimates.items():
                link = model.parameters[name].link
                closed[name] = (
                    jnp.clip(value, tiny, 1 - jnp.finfo(x.dtype).epsneg)
                    if link.is_probability
                    else value
                )
        return closed


def _tables(likelihood: Likelihood, point: Vector) -> Chain:
    chain = likelihood.coordinates.model(point).chain(likelihood.sequences).cast()
    return replace(
        chain, **{name: _tabulated(getattr(chain, name), chain.n_sequences) for name in TERMS}
    )


class Surrogate(AbstractObjective):
    """The expected complete-data log-likelihood, in the coordinates that have no closed form."""

    likelihood: Likelihood
    uses: Chain
    is_open: Any

    def __init__(self, likelihood: Likelihood, uses: Chain):
        self.likelihood, self.uses, self.is_open = likelihood, uses, True

    @property
    def longest_step(self) -> Vector:
        return self.likelihood.longest_step

    @property
    def tolerance(self) -> Scalar:
        return self.likelihood.tolerance * 1e-4

    @property
    def counts(self) -> Counts | None:
        model, uses = self.likelihood.coordinates.template, self.uses
        if not isinstance(model, HMM):
            return None
        moves = [
            x.sum(0) if uses.transition.varies else x for x in jax.tree.leaves(uses.transition)
        ]
        moves = jnp.concatenate([x.ravel() for x in moves]).reshape(
            model.parameters["transition"].layout.shape
        )
        first, rows = uses.initial.params.reshape(-1, model.n_states).sum(0), uses.emissions.rows
        return Counts(first, moves, rows.sum(0), rows)

    def unmasked(self, point: Vector) -> Evaluation:
        def expected(point: Vector) -> Scalar:
            tables = _tables(self.likelihood, point)
            logs = jax.tree.leaves([getattr(tables, name) for name in TERMS])
            pairs = zip(jax.tree.leaves(self.uses), logs, strict=True)
            terms = [(n * jnp.where(n != 0, log, 0)).sum() for n, log in pairs]
            return sum(terms, self.likelihood.outside(point))

        return self.likelihood.evaluation(point, *jax.value_and_grad(expected)(point), self.counts)

    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        at_point = self.unmasked(point)
        return at_point._replace(
            gradient=at_point.gradient * self.is_open, escape=jnp.zeros_like(point)
        )
