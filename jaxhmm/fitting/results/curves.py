"""A prediction at a table of covariates, as curves to draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhmm.data import Table, read_table
from jaxhmm.data.covariates import name_lags, split_lag
from jaxhmm.fitting.results.intervals import Band
from jaxhmm.models import AbstractModel
from jaxhmm.plot import style
from jaxhmm.plot.effects import Curve

MOST_CURVES = 64

Entries = Sequence[int | tuple[int, ...]]


def as_table(covariates: Any) -> Any:
    """In a dict, a single value stands for every row."""
    import pandas as pd

    if not isinstance(covariates, Mapping):
        return covariates
    if not any(map(np.ndim, covariates.values())):
        raise ValueError("One covariate must have several values, such as np.linspace(0, 1).")
    return pd.DataFrame(dict(covariates))


def with_lags(model: AbstractModel, covariates: Any) -> dict[str, Any]:
    """The rows are points on an axis and no series, so a lag has its column's own value."""
    given = read_table(covariates, {"sequence": None}).columns
    columns = {name_lags(str(name)).strip("`"): x for name, x in given.items()}
    sources = {name: split_lag(Table(columns, 0), name)[0] for name in model.inputs}
    return columns | {name: columns[own] for name, own in sources.items() if own in columns}


def x_axis(covariates: Any, along: str | None) -> tuple[str, Any]:
    """The name and the cells of that column, or else of the only one that varies."""
    table = read_table(covariates, {"sequence": None})
    varying = [along] if along else [name for name, x in table.columns.items() if (x != x[0]).any()]
    if len(varying) != 1:
        raise ValueError(f"One column must vary, not {varying}; or name the x axis with along=.")
    return varying[0], table.cells(varying[0])


def of_entries(model: AbstractModel, name: str, band: Band, entries: Entries | None) -> list[Curve]:
    """Each has the colour of its first index, which is usually a state."""
    shape = band.estimate.shape[1:]
    if not shape:
        return [Curve(name, style.INK, 0, band.estimate, band.lower, band.upper)]
    state_axes = model.parameters[name].spec.state_axes if name in model.parameters else 1
    states = style.state_labels(shape[0], model.state_names if shape[0] == model.n_states else None)
    colours, indices, curves = style.state_colours(shape[0]), _indices(name, shape, entries), []
    if entries is None and state_axes == 2 and shape[0] > 1:
        indices = [index for index in indices if index[0] != index[1]]
    if len(indices) > MOST_CURVES:
        raise ValueError(f"Up to {MOST_CURVES} curves fit, not {len(indices):,}. Choose entries.")
    for k, index in enumerate(indices):
        label = " → ".join(states[state] for state in index[:state_axes]) or name
        kind = sum(other[0] == index[0] for other in indices[:k])
        values = (x[:, *index] for x in (band.estimate, band.lower, band.upper))
        rest = list(index[state_axes:]) or ""
        curves.append(Curve(f"{label} {rest}".strip(), colours[index[0]], kind, *values))
    return curves


def _indices(name: str, shape: tuple[int, ...], entries: Entries | None) -> list[tuple[int, ...]]:
    every = list(np.ndindex(shape))
    indices = every if entries is None else [tuple(np.atleast_1d(x).tolist()) for x in entries]
    for index in set(indices) - set(every):
        raise ValueError(f"{name} has the shape {list(shape)}, and so no entry {index}.")
    return indices
