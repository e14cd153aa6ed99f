"""When a population was counted, so that `time` and `Time` mean the same in any data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxhmm.data import Table, read_table
from jaxhmm.data.cells import as_label, as_labels
from jaxhmm.ecology.base import are_numbers, occasion_columns, occasion_numbers, time_unit


@dataclasses.dataclass(frozen=True)
class Censuses:
    column: str | None = None
    """That of the times; None if they are the rows' places from 1."""
    times: tuple[Any, ...] = ()
    """Empty until the data have been seen, and if no formula reads `Time`."""

    def read(self, data: Any, options: Mapping[str, Any], inputs: Sequence[str]) -> Table:
        """Packed rows in the order of their times, with `time` and `Time` if formulas read them."""
        column = options.get("time") or self.column or _usual_column(data, options)
        options = options if column is None else {**options, "time": column}
        table = read_table(data, options).on_host().packed()
        wanted = {"time", "Time"} & set(inputs)
        if not wanted:
            return table
        for name in wanted & table.columns.keys() - {column}:
            raise ValueError(f"In a formula, {name} is the census. Rename the column {name!r}.")
        if self.times and self.column is None and column is not None:
            raise ValueError(
                "The model's Time counts rows, as it was fitted without times, so it cannot be "
                f"read from the column {column!r}."
            )
        codes, labels = as_labels(table.position + 1 if column is None else table.cells(column))
        times = occasion_columns(codes, labels)
        times["Time"] = np.append(_steps(labels, self.times or labels), np.nan)[codes]
        return dataclasses.replace(table, computed={**table.computed, **times})

    def learned(self, table: Table, inputs: Sequence[str]) -> Self:
        if self.times or "Time" not in inputs:
            return self
        times = tuple(map(as_label, table.cells("time").categories))
        return type(self)(table.options.get("time"), times)


def _usual_column(data: Any, options: Mapping[str, Any]) -> str | None:
    given = read_table(data, {**options, "sequence": None, "interval": None})
    if "time" not in given.columns:
        return None
    if given.lengths is not None:
        raise ValueError(
            "The column 'time' can order only one table. Join the sequences and pass sequence=."
        )
    return "time"


def _steps(labels: Sequence[Any], known: Sequence[Any]) -> np.ndarray:
    """From the first known census. Years in which no site was counted are steps too."""
    if len(known) > 1 and are_numbers([*labels, *known]):
        return (np.array(labels) - min(known)) / time_unit(known)
    return occasion_numbers(labels, known)
