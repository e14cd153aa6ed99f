"""The columns that parameters depend on: their lags, and what to do where one is missing."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxhmm.data.cells import as_labels
from jaxhmm.data.ordering import as_list
from jaxhmm.data.table import Table
from jaxhmm.host import namespace, to_rank
from jaxhmm.precision import is_traced

LAG = re.compile(
    r"(?<![\w.`])lag\(\s*(?:`([^`]+)`|([\w.]+))\s*(?:,\s*(?:offset\s*=\s*)?(\d+)\s*)?\)"
)
_LAGGED = re.compile(r"lag\((.+), (\d+)\)")
_LEAD_IN = "lead in"


def name_lags(formula: str) -> str:
    """The formula with each lag as a column's name, which the functions below know."""
    return LAG.sub(lambda match: f"`lag({match[1] or match[2]}, {match[3] or 1})`", formula)


def split_lag(table: Table, name: str) -> tuple[str, int]:
    match = None if name in table.columns else _LAGGED.fullmatch(name)
    return (name, 0) if match is None else (match[1], int(match[2]))


def lead_in(table: Table) -> int:
    """How many first rows of each sequence are conditioned on, for the lags of the states."""
    return table.options.get(_LEAD_IN, 0)


def with_lead_in(table: Table, n_rows: int) -> Table:
    """A table whose lags repeat a sequence's first value before its start."""
    return dataclasses.replace(table, options={**table.options, _LEAD_IN: n_rows})


def lagged(table: Table, values: Any, lag: int) -> Any:
    if not lag:
        return values
    xp, axis = namespace(values), len(table.shape) - 1
    if lead_in(table):
        return xp.take(values, np.arange(table.shape[-1]) - np.minimum(table.position, lag), axis)
    has_lag = to_rank(table.position >= lag, values.ndim - axis)
    return xp.where(has_lag, xp.roll(values, lag, axis), np.nan)


def _filled(table: Table, column: str, values: Any, is_factor: bool) -> Any:
    """Fill gaps as `missing_covariates` says, never from another sequence."""
    how = table.options.get("missing_covariates")
    if "interval" in table.options and column in as_list(table.options.get("sequence")):
        how = "previous"  # an inserted row belongs to its sequence
    if how not in ("previous", "interpolate"):
        return values
    if is_traced((values, table.lengths)):
        raise ValueError(f"missing_covariates={how!r} needs concrete data: use model.prepare.")
    flat = np.asarray(values).reshape(table.is_real.size, -1)
    is_known = ~np.isnan(flat) & np.ravel(table.is_real)[:, None]
    rows = np.arange(len(flat))[:, None]
    first = rows - np.broadcast_to(table.position, table.shape).reshape(-1, 1)
    before = np.maximum.accumulate(np.where(is_known, rows, -1))
    filled = np.where(before >= first, np.take_along_axis(flat, before, 0), np.nan)
    if how == "interpolate" and not is_factor:
        after = np.minimum.accumulate(np.where(is_known, rows, len(flat) - 1)[::-1])[::-1]
        following = np.where(first[after, 0] == first, np.take_along_axis(flat, after, 0), np.nan)
        filled += (following - filled) * (rows - before) / np.maximum(after - before, 1)
    return np.where(is_known, flat, filled).reshape(values.shape)


def as_variable(table: Table, name: str, values: Any, is_factor: bool) -> Any:
    """From the values of its column."""
    column, lag = split_lag(table, name)
    return lagged(table, _filled(table, column, values, is_factor), lag)


def numbers(table: Table, name: str) -> Any:
    """A numeric covariate, with NaN where it stays missing."""
    return as_variable(table, name, table.numbers(split_lag(table, name)[0]), False)


def factor(table: Table, name: str) -> tuple[np.ndarray, list[Any]]:
    """A factor's places among its labels, with NaN where it stays missing, and the labels."""
    codes, labels = as_labels(table.cells(split_lag(table, name)[0]))
    return as_variable(table, name, np.where(codes < 0, np.nan, codes), True), labels


def skipped_rows(table: Table, values: dict[str, Any], observed: Iterable[str]) -> Any:
    """The rows whose observation is conditioned on, or skipped, for want of these covariates."""
    skips_all = table.options.get("missing_covariates") == "skip_observation"
    n_first = max([lead_in(table), *(split_lag(table, name)[1] for name in values)])
    skipped = np.broadcast_to(table.position < n_first, table.shape) if n_first else np.False_
    for name, column in values.items():
        source, lag = split_lag(table, name)
        if skips_all or (lag and source in observed):
            skipped = skipped | table.any_in_row(namespace(column).isnan(column))
    return skipped


def check_present(table: Table, name: str, values: Any, used: Any) -> None:
    if is_traced((values, used)):
        return
    values, how = np.asarray(values), table.options.get("missing_covariates")
    absent = table.any_in_row(~np.isfinite(values)) & np.asarray(used)
    if not absent.any():
        return
    if np.isinf(values[absent][0]).any():
        raise ValueError(f"Covariate {name!r} is infinite at {table.first_place(absent)}.")
    if (absent & (table.position < split_lag(table, name)[1])).any():
        raise ValueError(
            f"The states need {name!r} in a sequence's first rows, which have no such lag. Make "
            "the lagged column yourself, and drop or fill those rows."
        )
    remedy = {
        None: 'Fill it in, or pass missing_covariates="previous", "interpolate" or '
        '"skip_observation".',
        "previous": "Its sequence has no earlier value. Fill it in.",
        "interpolate": "Its sequence lacks a value on one side of it. Fill it in.",
        "skip_observation": "The states need it there, so skipping the observation does not help.",
    }
    raise ValueError(f"Covariate {name!r} is missing at {table.first_place(absent)}. {remedy[how]}")


def refuse_own_lags(table: Table, inputs: Iterable[str], observed: Iterable[str]) -> None:
    """For a model that draws all rows at once, so that none can depend on what it draws."""
    for name in sorted({split_lag(table, name)[0] for name in inputs} & set(observed)):
        raise ValueError(f"The model cannot be simulated, as it has its own {name!r} as an input.")


def only_in(used: Any, values: Any) -> Any:
    """Zeros in the other rows, so that no function sees what those hold."""
    xp = namespace(used, values)
    return xp.where(to_rank(used, values.ndim), values, 0)


def with_stand_in(column: Any, used: Any) -> Any:
    """With a row that is used in the place of each that is not, so that no gradient meets a NaN."""
    xp = namespace(column, used)
    used = xp.broadcast_to(used, column.shape[: used.ndim])
    first = column.reshape(-1, *column.shape[used.ndim :])[xp.argmax(used)]
    return xp.where(to_rank(used, column.ndim), column, xp.where(used.any(), first, 1))
