"""Capture histories as rows, one for each animal and occasion."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhmm.data import Table
from jaxhmm.data.cells import as_numbers, holds_labels
from jaxhmm.data.table import end_to_end, title
from jaxhmm.ecology.marked.histories import HISTORY, MISSED, Histories
from jaxhmm.ecology.marked.study import Study, times_as_factor


@dataclasses.dataclass(frozen=True)
class HistoryTable(Table):
    """Results go back to `[animals, occasions]`. A column is spread over rows only when read."""

    by_occasion: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def _animals(self) -> np.ndarray:
        assert self.source is not None
        return self.source // self.input_shape[1]

    def occasions(self) -> np.ndarray:
        assert self.source is not None
        return self.source % self.input_shape[1]

    def cells(self, name: str) -> Any:
        if name in self.computed:
            return self.computed[name]
        if name in self.by_occasion:
            return self.by_occasion[name][self.occasions()]
        if name in self.columns and np.ndim(self.columns[name]) == 1:
            return self.columns[name][self._animals()]
        return super().cells(name)

    def numbers(self, name: str) -> Any:
        if name != HISTORY:
            return super().numbers(name)
        return np.where(self.computed[name] == MISSED, np.nan, self.computed[name])

    def place(self, index: Any) -> str:
        assert self.source is not None
        row, occasion = divmod(int(self.source[index]), self.input_shape[1])
        return f"row {row}, occasion {occasion + 1}"

    def without_columns(self) -> Table:
        return dataclasses.replace(super().without_columns(), by_occasion={})

    def by_itself(self) -> Table:
        animals, rows = np.unique(self._animals(), return_inverse=True)
        n_occasions = self.input_shape[1]
        return dataclasses.replace(
            self.without_columns(),
            source=rows * n_occasions + self.occasions(),
            input_shape=(len(animals), n_occasions),
        )


def as_rows(
    histories: Histories, study: Study, inputs: Sequence[str], from_first_capture: bool
) -> HistoryTable:
    """The column `ch` has the events. Formulas will read `inputs`."""
    events, n_occasions = histories.events, histories.n_occasions
    starts = histories.first_captures if from_first_capture else np.zeros(len(events), int)
    ends, occasions = histories.ends, np.arange(n_occasions)
    is_followed = (occasions >= starts[:, None]) & (occasions < ends[:, None])
    weights = None if histories.counts is None else np.abs(histories.counts)
    table = HistoryTable(
        histories.columns,
        **end_to_end(ends - starts),
        source=np.flatnonzero(is_followed).astype(np.min_scalar_type(-events.size - 1)),
        input_shape=events.shape,
        labels=histories.labels,
        options={**histories.options, "weights": weights},
        by_occasion=study.columns(n_occasions),
    )
    computed: dict[str, Any] = {HISTORY: events[is_followed]}
    if from_first_capture and {"age", "Age", "cohort", "Cohort"} & set(inputs):
        computed |= _since_marking(table, starts)
    own = {*computed, *table.by_occasion}
    _refuse_two_meanings(inputs, histories.columns, own)
    columns = {name: _of_animals(histories, name, table) for name in inputs if name not in own}
    found = {name: cells for name, cells in columns.items() if cells is not None}
    return dataclasses.replace(table, columns={**histories.columns, **found}, computed=computed)


def _since_marking(table: HistoryTable, starts: np.ndarray) -> dict[str, Any]:
    elapsed, cohorts = table.by_occasion["Time"], np.repeat(starts, table.lengths)
    ages = np.maximum(elapsed - elapsed[:, None], 0).ravel()
    pairs = cohorts * len(elapsed) + table.occasions()
    return {
        "age": times_as_factor(ages)[pairs],
        "Age": ages[pairs],
        "cohort": table.by_occasion["time"][cohorts],
        "Cohort": elapsed[cohorts],
    }


def _refuse_two_meanings(inputs: Sequence[str], given: Mapping[str, Any], own: set[str]) -> None:
    for name in inputs:
        if name in given and name in own:
            raise ValueError(
                f"A formula reads {name!r}, which is both a column of the data and one that the "
                "model has for each occasion. Rename the data's column."
            )


def _of_animals(histories: Histories, name: str, table: HistoryTable) -> Any:
    """A covariate by animal and occasion: a matrix, or columns named like `mass1`, `mass2`."""
    columns, shape = histories.columns, histories.events.shape
    if name in columns:
        if np.ndim(columns[name]) > 1 and np.shape(columns[name])[1] != shape[1]:
            raise ValueError(
                f"Column {name!r} has {np.shape(columns[name])[1]} values for each animal, but "
                f"there are {shape[1]} occasions. Use NaN where no parameter needs it."
            )
        return None
    names = [f"{name}{time}" for time in table.by_occasion["time"]]
    for column in columns:
        if column not in names and re.fullmatch(rf"{re.escape(name)}\d+(\.\d+)?", str(column)):
            raise ValueError(
                f"Column {column!r} is for no occasion: by intervals and first_time, {name!r} is "
                f"read from {names[:20]}. Rename the columns, or drop that one."
            )
    given = {own: columns[own] for own in names if own in columns}
    if not given:
        return None
    if any(map(holds_labels, given.values())):
        cells, empty = {own: np.asarray(x, object) for own, x in given.items()}, None
    else:
        cells, empty = {own: as_numbers(x, title(own)) for own, x in given.items()}, np.nan
    return np.stack([cells.get(own, np.full(shape[0], empty)) for own in names], 1)
