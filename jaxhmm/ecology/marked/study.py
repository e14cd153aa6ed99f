"""When the occasions of a study were, and what is known of each."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxhmm.data import read_table
from jaxhmm.data.cells import as_label, as_labels, as_numbers, holds_labels

DECIMALS = 9  # so that 0.1 + 0.2 and 0.3 are one level

Columns = tuple[tuple[str, tuple[Any, ...], tuple[Any, ...] | None], ...]
"""A small table as plain data: each column's name, its cells, and its levels if it is a factor."""


def frozen_columns(table: Any) -> Columns:
    rows, columns = read_table(table, {"sequence": None}), []
    for name, cells in rows.columns.items():
        if holds_labels(cells):
            codes, levels = as_labels(cells)
            columns.append((name, tuple(codes.tolist()), tuple(levels)))
        else:
            # NaN equals nothing, and so cannot be part of a compilation key.
            numbers = [x if x == x else None for x in rows.numbers(name).tolist()]
            columns.append((name, tuple(numbers), None))
    return tuple(columns)


def thawed_columns(columns: Columns) -> dict[str, Any]:
    return {
        name: np.array(cells, float) if levels is None else factor(np.array(cells), levels)
        for name, cells, levels in columns
    }


def factor(codes: np.ndarray, levels: Any) -> Any:
    import pandas as pd

    return pd.Categorical.from_codes(codes, pd.Index(list(levels), object))


def times_as_factor(times: np.ndarray) -> Any:
    levels, codes = np.unique(times.round(DECIMALS), return_inverse=True)
    return factor(codes, map(as_label, levels))


@dataclasses.dataclass(frozen=True)
class Study:
    intervals: tuple[float, ...] | None
    """From each occasion to the next; None if all are 1."""
    first_time: float
    covariates: Columns

    @classmethod
    def of(cls, intervals: Any, first_time: float, occasions: Any) -> Self:
        if intervals is not None:
            lengths = as_numbers(intervals, "intervals", lambda k: f"place {k}")
            if lengths.ndim != 1 or not (np.isfinite(lengths) & (lengths > 0)).all():
                raise ValueError(f"intervals must be a list of positive numbers, not {intervals}.")
            intervals = tuple(lengths.tolist())
        covariates = () if occasions is None else frozen_columns(occasions)
        for name in {name for name, *_ in covariates} & {"time", "Time", "interval"}:
            raise ValueError(
                f"The model makes the column {name!r} itself, from intervals and first_time. "
                "Rename that of occasions."
            )
        return cls(intervals, float(first_time), covariates)

    @property
    def n_occasions(self) -> int | None:
        """None if only the data can tell."""
        if self.intervals is not None:
            return len(self.intervals) + 1
        return len(self.covariates[0][1]) if self.covariates else None

    def columns(self, n_occasions: int) -> dict[str, Any]:
        """What formulas may read of each occasion. `interval` is the time until the next."""
        intervals = np.ones(n_occasions - 1) if self.intervals is None else self.intervals
        if len(intervals) != n_occasions - 1:
            raise ValueError(
                f"{n_occasions} occasions need {n_occasions - 1} intervals, not {len(intervals)}."
            )
        if self.covariates and len(self.covariates[0][1]) != n_occasions:
            raise ValueError(
                f"occasions needs a row for each of {n_occasions} occasions, not "
                f"{len(self.covariates[0][1])}. Leave empty what no parameter uses."
            )
        elapsed = np.r_[0, np.cumsum(intervals)]
        return thawed_columns(self.covariates) | {
            "time": times_as_factor(self.first_time + elapsed),
            "Time": elapsed,
            "interval": np.r_[intervals, 1],
        }

    def per_unit(self, survival: Any) -> Any:
        """The survival that gives this one over an interval of the mean length."""
        return survival ** (1 / float(np.mean(self.intervals or 1)))
