"""The forms in which data arrive."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, get_args

import jax
import numpy as np

from jaxhmm.data.ordering import in_sequence_order
from jaxhmm.data.table import VALUES, Table, end_to_end
from jaxhmm.host import namespace
from jaxhmm.kernels.arrays import check_lengths
from jaxhmm.precision import as_array

FEW_LABELS = 10  # rows for each
Filling = Literal["previous", "interpolate", "skip_observation"]


class DataOptions(TypedDict, total=False):
    """How to read the data. Every function that takes data takes these as keywords."""

    lengths: Any
    """The rows of each sequence that are not padding, for `[B, T, ...]` arrays."""
    sequence: str | list[str] | None
    """The column, or columns, that tell sequences apart. None says that there is only one."""
    time: str | None
    """The column by which to sort each sequence."""
    interval: Any
    """The step between times, such as `0.5` or `"15min"`. Rows that are absent are inserted."""
    weights: Any
    """How many times each sequence counts: a column, or one number for each sequence."""
    known_states: Any
    """A column or array with a state, a set of states or nothing in each row; or a mask."""
    missing_covariates: Filling | None
    """What to do where a covariate is missing, instead of refusing."""


def read_table(
    data: Any, options: Mapping[str, Any], event_ndim: int | None = 0, is_irregular: bool = False
) -> Table:
    """Read data in any form. A bare array has `event_ndim` axes in each row, or any if None.

    Times that are irregular are sorted, and may be any distance apart.
    """
    unknown = options.keys() - DataOptions.__optional_keys__
    if unknown:
        raise TypeError(
            f"{unknown.pop()!r} is not an option. Those for data are "
            f"{', '.join(DataOptions.__annotations__)}."
        )
    if options.get("missing_covariates") not in (None, *get_args(Filling)):
        raise ValueError(f"missing_covariates must be one of {get_args(Filling)}.")
    lengths, columns = options.get("lengths"), _columns(data)
    if lengths is not None and np.ndim(lengths) > 1:
        raise ValueError("lengths must be one number for each sequence. Of a mask, pass its sums.")
    if columns is not None:
        table = _from_columns(columns, lengths)
    elif isinstance(data, list | tuple) and data and _columns(data[0]) is not None:
        table = _from_tables([_columns(part) for part in data])
    else:
        table = _from_arrays(data, lengths, event_ndim)
    if 0 in table.shape:
        raise ValueError("The data have no rows.")
    if not options and VALUES in table.columns:
        return table
    return in_sequence_order(dataclasses.replace(table, options=options), is_irregular)


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def _columns(data: Any) -> Mapping[str, Any] | None:
    """A table's columns, or None if the data are no table."""
    if isinstance(data, Mapping):
        return {name: _array(cells) for name, cells in data.items()}
    if fields := getattr(getattr(data, "dtype", None), "names", None):
        return {name: data[name] for name in fields}
    if not is_frame(data):
        return None
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        if not data.columns.is_unique:
            twice = data.columns[data.columns.duplicated()][0]
            raise ValueError(f"The table has two columns named {twice!r}. Drop or rename one.")
        return {name: _array(cells) for name, cells in data.items()}
    import narwhals

    frame = narwhals.from_native(data, eager_only=True)
    return {cells.name: _from_narwhals(cells) for cells in frame.iter_columns()}


def _from_narwhals(cells: Any) -> Any:
    import narwhals
    import pandas as pd

    if cells.dtype == narwhals.Enum:
        return pd.Categorical(cells.to_list(), cells.dtype.categories)
    if cells.dtype == narwhals.Categorical:
        return pd.Categorical(cells.to_list())
    if cells.dtype == narwhals.String and len(cells) and not cells.null_count():
        labels = cells.unique().to_list()
        if FEW_LABELS * len(labels) < len(cells):  # as IDs are; a new string for each row is slow
            codes = cells.replace_strict(labels, range(len(labels)), return_dtype=narwhals.Int32)
            return np.array(labels, object)[codes.to_numpy()]
    return cells.to_numpy()


def _array(cells: Any) -> Any:
    """An array that is indexed by position. Of pandas's types it keeps those that NumPy lacks."""
    dtype = getattr(cells, "dtype", None)
    if isinstance(cells, jax.Array | np.ndarray):
        if isinstance(cells, np.ma.MaskedArray):
            return np.ma.filled(cells.astype(float), np.nan)
        return cells
    if hasattr(cells, "array") and not isinstance(dtype, np.dtype):
        return cells.array
    if type(cells).__name__ == "Categorical":
        return cells
    array = as_array(cells)
    # NumPy would turn the NaN among a list of strings into the string "nan".
    return np.array(cells, object) if array.dtype.kind == "U" else array


def _from_columns(columns: Mapping[str, Any], lengths: Any) -> Table:
    n_axes = 1 + np.ndim(lengths)
    shapes = {name: tuple(np.shape(cells)[:n_axes]) for name, cells in columns.items()}
    if not shapes:
        raise ValueError("The data have no columns.")
    (first, shape), *others = shapes.items()
    for name, other in others:
        if other != shape:
            raise ValueError(
                f"Column {name!r} has {list(other)} rows, but column {first!r} has {list(shape)}."
            )
    if len(shape) < n_axes:
        raise ValueError(
            "With lengths, each column must be padded to [B, T]. For sequences end to end, name "
            "the column that tells them apart with sequence=."
            if lengths is not None
            else f"Column {first!r} must be an array with a value for each row."
        )
    *batch, n_steps = shape
    return Table(columns, n_steps, check_lengths(lengths, batch[0] if batch else None, n_steps))


def _from_tables(parts: list[Any]) -> Table:
    if any(part is None for part in parts):
        raise TypeError("The data mix tables with arrays. Give a batch's lengths as lengths=.")
    lengths = np.array([_from_columns(part, None).n_steps for part in parts])
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    columns = {name: _joined([part[name] for part in parts]) for name in shared}
    return Table(columns, **end_to_end(lengths))


def _joined(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray | jax.Array) for part in parts):
        return namespace(*parts).concatenate([part for part in parts if len(part)] or parts)
    import pandas as pd

    return _array(pd.concat([pd.Series(part) for part in parts]))


def _sequence(cells: Any, name: str, event_ndim: int | None) -> Any:
    if isinstance(cells, str | bytes):
        raise TypeError(f"{name} must be an array or a table, not a {type(cells).__name__}.")
    array = _array(cells)
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array or a table, not {cells!r:.60}.")
    if event_ndim == 0 and array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if event_ndim is None or array.ndim in (1, 1 + event_ndim):
        return array
    row = "a vector a row: [T, D]" if event_ndim else "one number a row: [T] or [T, 1]"
    raise ValueError(
        f"{name} has the shape {list(array.shape)}, but the emissions take {row}. "
        "For several sequences, pass a list of arrays, or a padded [B, T] array with lengths."
    )


def _padded(data: Any, lengths: Any, event_ndim: int | None) -> Table:
    values, lengths = _array(data), as_array(lengths)
    if lengths.ndim == 0:  # as under `vmap`
        return _from_columns({VALUES: _sequence(values, "The data", event_ndim)}, lengths)
    if event_ndim == 0 and values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    has_axes = values.ndim >= 2 if event_ndim is None else values.ndim == 2 + event_ndim
    if not has_axes or (values.shape[1] == 1 and len(values) != len(lengths)):
        raise ValueError(
            f"With lengths, the data must be a padded [B, T{', D' * (event_ndim or 0)}] array, but "
            f"have the shape {list(values.shape)}. If they are sequences end to end, as in "
            "hmmlearn, pass np.split(data, np.cumsum(lengths)[:-1]) and no lengths. A vector in "
            "each row needs a family such as jh.MultivariateNormal."
        )
    return _from_columns({VALUES: values}, lengths)


def _holds_sequences(data: Any, event_ndim: int | None) -> bool:
    if not (isinstance(data, list | tuple) and len(data) > 0):
        return False
    if event_ndim is None:
        return not isinstance(data[0], list | tuple) and as_array(data[0]).ndim > 0
    if len(data) > 1 and all(isinstance(row, list | tuple) and len(row) == 1 for row in data):
        return as_array(data[0]).ndim > 1  # [T, 1], as from `tolist`
    return as_array(data[0]).ndim > event_ndim


def _from_arrays(data: Any, lengths: Any, event_ndim: int | None) -> Table:
    is_nested = _holds_sequences(data, event_ndim)
    if lengths is not None:
        if is_nested and len({len(part) for part in data}) > 1:
            raise ValueError("A list of sequences has its own lengths: leave out the argument.")
        return _padded(data, lengths, event_ndim)
    if not is_nested:
        values = _sequence(data, "The data", event_ndim)
        return Table({VALUES: values}, len(values))
    parts = [_sequence(part, f"Sequence {i}", event_ndim) for i, part in enumerate(data)]
    return Table({VALUES: _joined(parts)}, **end_to_end(np.array([len(part) for part in parts])))
