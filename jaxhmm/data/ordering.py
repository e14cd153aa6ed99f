"""Grouping a table's rows into sequences, sorting them by time, and inserting the absent."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhmm.data.cells import as_label, as_labels, holds_labels
from jaxhmm.data.table import Table, end_to_end
from jaxhmm.limits import check_size
from jaxhmm.precision import is_traced

if TYPE_CHECKING:
    import pandas as pd

GAPS, SECONDS = "time since the last row", "seconds since the last row"
"""The computed columns of a table whose times are irregular: for numbers, and for a clock."""
OFF_GRID = 0.01  # of a step; it admits times that were rounded for saving
MOST_INSERTED = 10**6  # or ten for each row given; more is a mistaken interval


def in_sequence_order(table: Table, is_irregular: bool = False) -> Table:
    """Apply the options `sequence`, `time` and `interval`."""
    options = table.options
    sequence, time = options.get("sequence"), options.get("time")
    if options.get("interval") is not None and time is None:
        raise ValueError("interval needs time, the name of the column of times.")
    if options.get("interval") is not None and is_irregular:
        raise ValueError("A model in continuous time takes no interval: its times may be any.")
    if table.lengths is not None:
        if sequence is not None or time is not None:
            raise ValueError("sequence and time are for one table, not a list or a padded batch.")
        return table
    if "sequence" not in options:
        check_ids(table)
    if sequence is None and time is None:
        return table

    codes, labels = groups(table, sequence)
    times = None if time is None else _times(table, time, is_irregular)
    order = np.argsort(codes, kind="stable") if times is None else np.lexsort((times[0], codes))
    lengths, computed = np.bincount(codes), {}
    if times is not None:
        order, lengths, computed = _spaced(table, order, lengths, *times, is_irregular)
    in_place = len(order) == len(codes) and (order == np.arange(len(order))).all()
    shape = {"n_steps": len(order)} if sequence is None else end_to_end(lengths)
    return dataclasses.replace(
        table,
        source=None if in_place else order,
        input_shape=codes.shape,
        labels=None if sequence is None else labels,
        computed=computed,
        options=by_sequence(options, None if sequence is None else labels),
        **shape,
    )


def as_list(names: Any) -> list[str]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def groups(table: Table, names: Any) -> tuple[np.ndarray, list[Any]]:
    """Each row's group by these columns, in order of appearance, and the groups' names."""
    codes, labels = np.zeros(table.shape, int), [()]
    for name in as_list(names):
        own, own_labels = as_labels(table.cells(name), sort=False)
        if (own < 0).any():
            raise ValueError(
                f"Column {name!r} is empty at {table.first_place(own < 0)}, so the row belongs to "
                "no sequence. Fill it in, or drop the row."
            )
        codes, pairs = as_labels(codes * len(own_labels) + own, sort=False)
        labels = [(*labels[k // len(own_labels)], own_labels[k % len(own_labels)]) for k in pairs]
    return codes, [label[0] if len(label) == 1 else label for label in labels]


def groups_of_sequences(table: Table, by: Any) -> dict[Any, np.ndarray]:
    """The packed sequences that share their first labels, as many as there are columns `by`."""
    labels, n_labels, members = table.labels or range(len(table.lengths)), len(as_list(by)), {}
    for k, label in enumerate(labels):
        if n_labels and isinstance(label, tuple):
            label = label[0] if n_labels == 1 else label[:n_labels]
        members.setdefault(label, []).append(k)
    return {label: np.array(own) for label, own in members.items()}


def sequence_labels(table: Table) -> "pd.Index":
    import pandas as pd

    is_unnamed = table.labels is None or table.is_one_sequence
    return pd.Index(range(len(table.lengths)) if is_unnamed else table.labels, tupleize_cols=False)


def is_id(name: Any) -> bool:
    return str(name).strip().lower() == "id"


def check_ids(table: Table) -> None:
    """Refuse a column named like an ID that changes within a sequence."""
    for name in filter(is_id, table.columns):
        if is_traced(cells := table.cells(name)):
            continue
        codes = as_labels(cells, sort=False)[0]
        sequences = np.cumsum(table.position == 0)[codes >= 0]
        if ((np.diff(codes[codes >= 0]) != 0) & (np.diff(sequences) == 0)).any():
            raise ValueError(
                f"Column {name!r} has several values. Pass sequence={name!r} if they are separate "
                "sequences, or sequence=None if they are not."
            )


def by_sequence(options: Mapping[str, Any], labels: list[Any] | None) -> Mapping[str, Any]:
    """With weights that are indexed by the sequences' names put in the sequences' order."""
    weights = options.get("weights")
    if labels is None or not hasattr(weights, "items"):
        return options
    given = {as_label(name): weight for name, weight in weights.items()}  # pyright: ignore[reportOptionalMemberAccess]
    if all(label in given for label in labels):
        return {**options, "weights": [given[label] for label in labels]}
    if list(given) != list(range(len(given))):
        absent = next(label for label in labels if label not in given)
        raise ValueError(f"weights has no entry for the sequence {absent!r}.")
    return options


def _times(table: Table, name: str, is_irregular: bool) -> tuple[np.ndarray, bool]:
    """The times as numbers, and whether those are seconds on a clock."""
    import pandas as pd

    cells = table.cells(name)
    is_clock = cells.dtype.kind in "mM" or holds_labels(cells)
    if not is_clock:
        times = np.asarray(table.numbers(name), np.float64)
    else:
        clock = pd.Series(cells)
        if cells.dtype.kind not in "mM":
            text = clock.astype("string").str.strip()
            clock = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
            unread = (clock.isna() & text.notna()).to_numpy()
            if unread.any():
                raise ValueError(
                    f"Column {name!r} has {text[unread].iloc[0]!r} at {table.first_place(unread)}, "
                    "which is neither a number nor an ISO 8601 time. Convert the column with "
                    "pandas.to_datetime and its format."
                )
        if clock.dtype.kind == "M" and not is_irregular:
            clock, is_clock = _on_the_calendar(clock, table.options.get("interval"))
        if not is_clock:
            return clock.to_numpy(np.float64), False
        times = (clock - clock.min()).dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if not np.isfinite(times).all():
        raise ValueError(
            f"Column {name!r} has no time at {table.first_place(~np.isfinite(times))}. "
            "Fill it in, or drop the row."
        )
    return times, is_clock


def _on_the_calendar(clock: Any, interval: Any) -> tuple[Any, bool]:
    """Dates as local days, or as numbers of months, which on a clock would be uneven."""
    local = clock.dt.tz_localize(None)
    if local.isna().any() or (local - local.dt.normalize()).nunique() > 1:
        return clock, True
    is_monthly = local.dt.day.nunique() == 1 or local.dt.is_month_end.all()
    if is_monthly and local.nunique() > 1 and isinstance(interval, int | None):
        return 12 * local.dt.year + local.dt.month, False
    return local, True


def _is_number(span: Any) -> bool:
    is_numeric = isinstance(span, int | float | np.integer | np.floating)
    return is_numeric and not isinstance(span, np.timedelta64)


def _positive(length: float, name: str, given: Any) -> float:
    if not 0 < length < np.inf:
        raise ValueError(f"{name} must be positive, not {given!r}.")
    return length


def seconds(duration: Any, name: str) -> float:
    import pandas as pd

    if _is_number(duration):
        raise TypeError(f'{name} must be a duration such as "15min", not {duration!r}.')
    return _positive(pd.Timedelta(duration).total_seconds(), name, duration)


def _step(interval: Any, is_clock: bool) -> float:
    if is_clock:
        return seconds(interval, "interval")
    if not _is_number(interval):
        raise TypeError(f"interval must be a number, as the times are, not {interval!r}.")
    return _positive(float(interval), "interval", interval)


def _spaced(
    table: Table,
    order: np.ndarray,
    lengths: np.ndarray,
    times: np.ndarray,
    is_clock: bool,
    is_irregular: bool,
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The order with -1 for inserted rows, the new lengths, and the columns that follow."""
    name, interval = table.options["time"], table.options.get("interval")
    starts = np.cumsum(lengths) - lengths
    continues = np.ones(len(order), bool)
    continues[starts] = False
    gaps = np.diff(times[order], prepend=0)
    unit = " seconds" if is_clock else ""

    def refuse(flags: np.ndarray, problem: str) -> None:
        if (flags & continues).any():
            i = int(np.argmax(flags & continues))
            raise ValueError(
                f"In column {name!r}, rows {order[i - 1]} and {order[i]} of one sequence "
                + problem.format(gap=f"{gaps[i]:g}{unit}")
            )

    refuse(gaps == 0, "have the same time. Drop one, or tell sequences apart with sequence=.")
    if is_irregular:
        return order, lengths, {SECONDS if is_clock else GAPS: np.where(continues, gaps, 0)}
    if not continues.any():
        return order, lengths, {}
    step = gaps[continues].min() if interval is None else _step(interval, is_clock)
    steps = np.where(continues, np.round(gaps / step), 1)
    is_off = (np.abs(gaps / step - steps) > OFF_GRID) | (steps == 0)
    if interval is None:
        refuse(
            is_off | (steps > 1),
            f"are {{gap}} apart, but others {step:g}. Pass interval= to insert the missing rows.",
        )
    refuse(is_off, f"are {{gap}} apart, no multiple of {interval!r}. Round the times to the grid.")
    n_inserted = steps.sum() - len(order)
    what = f"rows for interval={interval!r} to insert among {len(order):,}"
    limit = max(MOST_INSERTED, 10 * len(order))
    check_size(what, n_inserted, limit, "Split sequences at their long gaps.")
    if not n_inserted:
        return order, lengths, {}
    places = np.cumsum(steps.astype(int)) - 1
    source = np.full(places[-1] + 1, -1)
    source[places] = order
    grid = {} if is_clock else {name: np.interp(np.arange(len(source)), places, times[order])}
    return source, np.add.reduceat(steps.astype(int), starts), grid
