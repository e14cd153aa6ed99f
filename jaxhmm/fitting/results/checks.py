"""Simulation checks: a statistic of the data, against its values in data sets from the fit."""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxhmm.data import VALUES, Sequences
from jaxhmm.data.table import by_entry
from jaxhmm.fitting.results.intervals import tails
from jaxhmm.fitting.results.replication import replicates
from jaxhmm.models import AbstractModel
from jaxhmm.models.simulation import one_by_one

if TYPE_CHECKING:
    import pandas as pd

Statistic = Literal["quantiles", "acf"] | Callable[[Any], Any]

PROBABILITIES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
LAGS = 30


def _quantiles(x: np.ndarray, _: np.ndarray) -> dict[Any, float]:
    seen = np.sort(x[~np.isnan(x)])  # NumPy sorts faster than it selects this many
    places = np.multiply(PROBABILITIES, len(seen) - 1)
    values = np.interp(places, np.arange(len(seen)), seen) if len(seen) else places * np.nan
    return dict(zip(PROBABILITIES, values, strict=True))


def autocorrelations(x: np.ndarray, lengths: np.ndarray, lags: int = LAGS) -> dict[int, Any]:
    """Over the pairs of rows of one sequence that both have a value."""
    n_lags = min(lags, lengths.max() - 1)
    places = np.arange(len(x)) + n_lags * np.repeat(np.arange(len(lengths)), lengths)
    spaced, is_seen = np.zeros((2, places[-1] + 1))
    is_seen[places] = ~np.isnan(x)
    with np.errstate(invalid="ignore"):
        spaced[places] = np.nan_to_num(x - np.nansum(x) / is_seen.sum())
        products = [
            (spaced[lag:] @ spaced[: len(spaced) - lag])
            / (is_seen[lag:] @ is_seen[: len(spaced) - lag])
            for lag in range(n_lags + 1)
        ]
        return {lag: products[lag] / products[0] for lag in range(1, n_lags + 1)}


BUILT_IN = {"quantiles": (_quantiles, "probability"), "acf": (autocorrelations, "lag")}


def _evaluate(
    statistic: Statistic, model: AbstractModel, columns: dict[str, np.ndarray], starts: np.ndarray
) -> dict[Any, float]:
    if callable(statistic):
        written = model.as_written(columns)
        result = statistic(written.get(VALUES, written))
        named = result if isinstance(result, Mapping) else {"value": result}
        arrays = {name: np.asarray(x, float) for name, x in named.items()}
        return {name: float(x) for name, x in by_entry(arrays, 0).items()}
    return {
        (name, key): value
        for name, x in by_entry(columns).items()
        for key, value in BUILT_IN[statistic][0](x, np.diff(starts, append=len(x))).items()
    }


def check(
    model: AbstractModel, data: Sequences, statistic: Statistic, count: int, level: float, seed: int
) -> "pd.DataFrame":
    import pandas as pd

    if not callable(statistic) and statistic not in BUILT_IN:
        raise ValueError(f'statistic must be "quantiles", "acf" or a function, not {statistic!r}.')
    (lower, upper), whole, simulated = tails(level), one_by_one(data), []
    observed = pd.Series(
        _evaluate(statistic, model, model.observed_columns(whole), model.restarts(whole))
    )
    for many, ends, _ in replicates(model, data, count, seed):
        columns, starts = model.observed_columns(many), model.restarts(many)
        for first, end in itertools.pairwise(many.row_bounds()[ends]):
            own = {name: x[first:end] for name, x in columns.items()}
            within = starts[slice(*np.searchsorted(starts, [first, end]))]
            values = _evaluate(statistic, model, own, within - first)
            simulated.append([values.get(key, np.nan) for key in observed.index])
    values = pd.DataFrame(simulated, columns=observed.index)
    fewer = np.minimum(values.le(observed).sum(), values.ge(observed).sum())
    table = pd.DataFrame(
        {
            "observed": observed,
            "lower": values.quantile(lower),
            "median": values.median(),
            "upper": values.quantile(upper),
            "p": np.minimum(1, 2 * (fewer + 1) / (values.count() + 1)) + 0 * observed,
        }
    )
    return table if callable(statistic) else table.rename_axis(["column", BUILT_IN[statistic][1]])
