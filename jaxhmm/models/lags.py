"""What data hold for a model that reads its own observations, so that draws can replace those."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.data import VALUES, Table, covariates
from jaxhmm.data.cells import renumber
from jaxhmm.distributions import AbstractDistribution, Categorical
from jaxhmm.distributions.streams import Streams
from jaxhmm.host import STATIC, to_rank
from jaxhmm.models.process import AbstractProcess
from jaxhmm.parameters import parameters_of
from jaxhmm.parameters.effects import AbstractEffect
from jaxhmm.precision import is_traced

OWN_LAGS = "own lags"
_GOES_ON = "goes on"


class Source(NamedTuple):
    """A variable of the formulas that is one of the model's observations."""

    variable: str
    column: str
    lag: int
    stream: int
    entry: int | None
    """Of a vector."""

    def of(self, x: Any) -> Any:
        """From its stream's values."""
        return x if self.entry is None else x[..., self.entry]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OwnLags:
    """Observations are coded as their family codes them."""

    sources: tuple[Source, ...] = dataclasses.field(metadata=STATIC)
    given: dict[str, Any]
    """By variable: its value where the row that it comes from is not drawn, and otherwise NaN."""
    others: dict[str, tuple[dict[str, Any], ...]]
    """By parameter, the other variables of each effect that has one of these."""
    starts: dict[str, Any]
    """By column: the values that a simulation begins with, and otherwise NaN."""


def with_lead_in(table: Table, process: AbstractProcess) -> Table:
    """If the states need a lag before any row has it, those first rows are conditioned on."""

    def longest(tree: Any) -> int:
        return max((covariates.split_lag(table, name)[1] for name in _inputs(tree)), default=0)

    is_lacking = longest(process.of_first_rows) > 0 or longest(process.moving) > 1
    return covariates.with_lead_in(table, longest(process)) if is_lacking else table


def _inputs(tree: Any) -> list[str]:
    return [name for p in parameters_of(tree) for effect in p.effects for name in effect.inputs]


def _sources(
    table: Table, streams: Streams, process: AbstractProcess, spare: list[str]
) -> tuple[Source, ...]:
    columns = [family.columns_read(name) for name, family in streams.items()]
    columns = [tuple(spare)] if columns == [(VALUES,)] else columns
    places = {
        column: (stream, entry if len(own) > 1 and streams.families[stream].event_ndim else None)
        for stream, own in enumerate(columns)
        for entry, column in enumerate(own)
        if streams.families[stream].event_ndim is not None  # a network's rows are never drawn
    }
    names = dict.fromkeys(_inputs((streams, process)))
    split = [(name, *covariates.split_lag(table, name)) for name in names]
    return tuple(Source(*own, *places[own[1]]) for own in split if own[1] in places)


def labels_of(family: AbstractDistribution) -> tuple[Any, ...] | None:
    """What its codes stand for, if they are few."""
    if isinstance(family, Categorical):
        return family.labels
    support = family.support
    return (0, 1) if support.is_discrete and support.upper == 1 else None


def _codes(table: Table, streams: Streams, source: Source) -> np.ndarray:
    family = streams.families[source.stream]
    if isinstance(family, Categorical):
        return np.asarray(family.read(table, (source.column,))[1])
    return np.asarray(table.numbers(source.column))


def _others(table: Table, effect: AbstractEffect, own: set[str]) -> dict[str, Any]:
    if not own & set(effect.inputs):
        return {}
    values, labels = effect.read(table)
    for name, levels in effect.factor_levels.items():
        codes = np.nan_to_num(values[name], nan=-1).astype(int)
        values[name] = 1.0 * renumber(codes, labels[name], levels)
    return {name: x for name, x in values.items() if name not in own}


def _recorded(
    table: Table, tree: Any, given: dict[Source, Any], starts: dict[str, Any]
) -> dict[str, OwnLags]:
    values = {source.variable: x for source, x in given.items()}
    others = {
        p.name: tuple(_others(table, effect, set(values)) for effect in p.effects)
        for p in parameters_of(tree)
    }
    return {OWN_LAGS: OwnLags(tuple(given), values, others, starts)}


def in_data(
    table: Table,
    streams: Streams,
    process: AbstractProcess,
    spare: list[str],
    observations: tuple[Any, ...],
) -> dict[str, OwnLags]:
    """Covariates for replicates of data, which keep the values that the model conditions on."""
    sources = _sources(table, streams, process, spare)
    if not sources or is_traced((observations, table.lengths, dict(table.columns))):
        return {}

    def given(source: Source) -> np.ndarray:
        family = streams.families[source.stream]
        codes, is_factor = _codes(table, streams, source), isinstance(family, Categorical)
        values = covariates.as_variable(table, source.variable, codes, is_factor)
        is_drawn = 1.0 * ~np.asarray(family.is_missing(observations[source.stream]))
        is_replaced = covariates.lagged(table, is_drawn, source.lag) == 1
        return np.where(to_rank(is_replaced, values.ndim), np.nan, values)

    return _recorded(table, (streams, process), {x: given(x) for x in sources}, {})


def going_on(table: Table) -> Table:
    """For a forecast, which keeps all the values that the table has."""
    return dataclasses.replace(table, options={**table.options, _GOES_ON: True})


def for_simulation(
    table: Table, streams: Streams, process: AbstractProcess, spare: list[str]
) -> tuple[Table, dict[str, OwnLags]]:
    """A table in which the formulas find all their lags, and covariates that say which are given.

    Those are the values in the first rows, or all values of a table that is `going_on`.
    """
    inputs = _inputs((streams, process))
    n_first = max((covariates.split_lag(table, name)[1] for name in inputs), default=0)
    table = covariates.with_lead_in(table, n_first)
    given, kept, filled, goes_on = {}, {}, dict(table.computed), _GOES_ON in table.options
    for source in _sources(table, streams, process, spare):
        family, column = streams.families[source.stream], source.column
        check_single(streams, source)
        if goes_on and source.variable in _inputs(process.moving):
            raise ValueError(
                f"A forecast is not supported where the moves depend on {source.variable!r}."
            )
        codes = np.full(table.shape, np.nan)
        codes = _codes(table, streams, source) if column in table.columns else codes
        kept[column] = np.where(goes_on | (table.position < n_first), codes, np.nan)
        origin = 0.0 if np.all(family.support.contains(np.zeros(1))) else family.support.stand_in
        values = covariates.lagged(table, kept[column], source.lag)
        given[source] = np.where(np.isnan(values) & (table.position < source.lag), origin, values)
        stand_in = np.r_[codes[~np.isnan(codes)], origin][0]
        filled[column] = family.decode(np.nan_to_num(kept[column], nan=stand_in))
    table = dataclasses.replace(table, computed=filled)
    return table, given and _recorded(table, (streams, process), given, {} if goes_on else kept)


def check_single(streams: Streams, source: Source) -> None:
    if streams.families[source.stream].event_ndim and source.entry is None:
        raise ValueError(f"To feed {source.column!r} back, give each of its entries a column.")
