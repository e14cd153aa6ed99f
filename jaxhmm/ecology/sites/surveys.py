"""What all models of repeated visits to sites share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import Sequences, Table, covariates
from jaxhmm.data.cells import as_labels
from jaxhmm.data.ordering import as_list
from jaxhmm.distributions.supports import Support
from jaxhmm.ecology.base import (
    AbstractEcologicalModel,
    occasion_columns,
    occasion_numbers,
    time_unit,
)
from jaxhmm.ecology.sites.survey_table import VISIT, Survey, SurveyColumns, by_season, visited_once
from jaxhmm.host import replace
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.jobs import Forward
from jaxhmm.models.base import StreamTails
from jaxhmm.models.row_functions import DENSITY
from jaxhmm.models.rows import in_each_row
from jaxhmm.parameters.links import Link
from jaxhmm.parameters.quantities import Quantities


class AbstractSurveyModel(AbstractEcologicalModel):
    """The chain steps from season to season, and a site's state is the same at all its visits.

    The observations, and the parameters named in `by_visit`, have a first axis of visits. Those
    that were not made are NaN.
    """

    n_states: int = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    observations: tuple[str, ...] = eqx.field(static=True)
    columns: SurveyColumns = eqx.field(static=True)

    support: ClassVar[Support]

    def read(self, data: Any, options: Mapping[str, Any]) -> Survey:
        survey = self.columns.read(data, options)
        assert survey.visits is not None
        for name in self.inputs:
            if covariates.split_lag(survey, name)[1]:
                raise ValueError(f"A survey's formulas take no {name}. Make that column yourself.")
        observed = {x: self._observed(survey, x) for x in self.observations if x in survey.columns}
        was_visited = np.any([~np.isnan(x).all(1) for x in observed.values()], 0)

        times = self._times(survey)
        seasonal = [p for p in self.own if p.name not in self.by_visit]
        names = [name for p in seasonal for effect in p.effects for name in effect.inputs]
        names += [x for x in map(options.get, ("weights", "known_states")) if isinstance(x, str)]
        names = [name for name in names if name in survey.columns and name not in times]
        computed = (
            by_season(survey, names, was_visited, options.get("known_states")) | times | observed
        )
        in_visits = {name: x.repeat(survey.n_visits) for name, x in times.items()}
        if not times and VISIT in survey.columns:  # the occasions of one season are its visits
            numbered = self._visit_times(survey.visits)
            in_visits = {name: x for name, x in numbered.items() if name not in survey.columns}
        return replace(survey, computed=computed, visits=replace(survey.visits, computed=in_visits))

    def _visit_times(self, visits: Table) -> dict[str, Any]:
        codes, labels = as_labels(visits.cells(VISIT))
        times = occasion_columns(codes, labels)
        if self.columns.visits:
            times["Time"] = np.append(occasion_numbers(labels, self.columns.visits), np.nan)[codes]
        return times

    @property
    def first_time(self) -> Any:
        """That at which `Time` is 0; None until it is known."""
        return next(iter(self.columns.visits or self.columns.seasons), None)

    @property
    def time_unit(self) -> float:
        return time_unit(self.columns.visits or self.columns.seasons)

    def _observed(self, survey: Survey, name: str) -> np.ndarray:
        assert survey.visits is not None
        values = np.asarray(survey.visits.numbers(name))
        is_wrong = ~self.support.contains(values) & ~np.isnan(values)
        if is_wrong.any():
            raise ValueError(
                f"Column {name!r} must hold {self.support.description}, but has "
                f"{values[is_wrong][0]:g} at {survey.visits.first_place(is_wrong)}. Leave the cell "
                "empty for a visit that was not made."
            )
        return values.reshape(-1, survey.n_visits)

    def _times(self, survey: Survey) -> dict[str, Any]:
        """The columns that say the season, which the seasons without a row have too."""
        season = self.columns.season
        if season is None:
            return {}
        occasions = np.arange(survey.shape[0]) % len(survey.seasons)
        times = occasion_columns(occasions, survey.seasons)
        for name in times.keys() & survey.columns.keys() & set(self.inputs) - {season}:
            raise ValueError(f"In a formula, {name} is the season. Rename the column {name!r}.")
        is_factor = str(survey.columns[season].dtype) == "category"
        return {season: times["time"] if is_factor else np.array(survey.seasons)[occasions]} | times

    def sized_by(self, table: Table) -> Self:
        assert isinstance(table, Survey)
        if self.columns.season is not None and len(table.seasons) < 2:
            raise ValueError(
                f"Column {self.columns.season!r} has one season, but the model needs two or more."
            )
        return self

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        assert isinstance(table, Survey)
        model, data = super().encode(table)
        columns = dataclasses.replace(self.columns, seasons=table.seasons)
        numbers_visits = columns.season is None and "Time" in {*self.inputs} - {*table.columns}
        if numbers_visits and VISIT in table.columns and not columns.visits:
            columns = dataclasses.replace(columns, visits=tuple(as_labels(table.columns[VISIT])[1]))
        return replace(model, columns=columns), data

    def doubt(self, data: Sequences) -> str | None:
        seasons, observed = self.columns.seasons, self.observed_columns(data).values()
        if len(seasons) < 2 or not all(np.isnan(x[:: len(seasons)]).all() for x in observed):
            return None
        return (
            f"Not converged: no site was visited in the first season, {seasons[0]!r}, which the "
            "initial parameters describe. Fit these sites alone, from their own first season."
        )

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        """Every row of the input is a visit, unless it is skipped for want of a covariate."""
        survey = table if isinstance(table, Survey) else visited_once(table)
        covariates.refuse_own_lags(survey, self.inputs, self.observations)
        zeros = np.where(survey.slots < 0, np.nan, 0)
        computed = dict(survey.computed) | dict.fromkeys(self.observations, zeros)
        model, data = self.encode(replace(survey, computed=computed))
        return model, model.unobserved(model.with_columns(data, model.observed_columns(data)))

    def covariates_for(self, name: str, table: Table) -> tuple[dict[str, Any], Any]:
        """A prediction takes the season from the model's own column, as a fit does."""
        if self.columns.season in table.columns and self.columns.seasons:
            occasions, seasons = self.columns.occasions(table, None)
            times = occasion_columns(occasions, seasons)
            table = replace(table, computed=times | dict(table.computed))
        return super().covariates_for(name, table)

    def with_columns(self, data: Sequences, columns: dict[str, Any]) -> Sequences:
        """The same data with other observations."""
        own, varying = data.covariates[DENSITY]
        in_rows = data.covariates | {DENSITY: (own | columns, varying)}
        return dataclasses.replace(data, covariates=in_rows)

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        drawn, given = super().draw(key, data, states), data.covariates[DENSITY][0]
        return {x: np.where(np.isnan(given[x]), np.nan, drawn[x]) for x in self.observations}

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        raise ValueError("A survey has no pseudo-residuals. Check it by simulation: fit.check().")

    def projected(self, data: Sequences) -> Float[Array, "sites seasons states"]:
        """The distribution of the chain's state that the parameters alone give."""
        probs = derivatives.run(Forward(), "auto", self.chain(self.unobserved(data))).probs
        return probs.reshape(-1, len(self.columns.seasons), self.chain_states)

    def projected_moves(self, data: Sequences, probs: Array) -> Array:
        """`[sites, seasons - 1, N, N]`: the probability of each pair of states in a row."""
        function, params, rows = self.per_row("transition", data.covariates["transition"], data)
        varies = bool(jax.tree.leaves(rows))
        matrices = in_each_row(function, params, rows) if varies else function(params, rows)
        if varies:
            matrices = matrices.reshape(*probs.shape, -1)
        return (probs[..., None] * matrices)[:, :-1]

    def by_season(self, name: str, link: Link, values: Array, of: Any = None) -> Quantities:
        """From natural values for all seasons, or for as many of the last."""
        labels = []
        for season in self.columns.seasons[-len(values) :]:
            index = ", ".join(str(part) for part in (of, season) if part is not None)
            labels.append(f"{name}[{index}]" if index else name)
        return Quantities(labels, link, link.to_real(values))


def over_sites(data: Sequences, values: Array) -> Array:
    """The sum over a first axis of sequences, each counted by its weight."""
    weights = jnp.ones(len(values)) if data.weights is None else data.weights
    return jnp.tensordot(weights, values, 1)


def survey_columns(
    site: str | Sequence[str], season: str | None = None, species: str | None = None
) -> SurveyColumns:
    if not as_list(site):
        raise ValueError("site must name the column, or columns, that tell the sites apart.")
    return SurveyColumns(tuple(as_list(site)), season, species)
