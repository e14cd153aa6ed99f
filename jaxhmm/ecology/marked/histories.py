"""Capture histories as users write them: a string or a row of a matrix for each animal."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxhmm.data import Table, read_table
from jaxhmm.data.cells import as_labels, as_numbers, renumber
from jaxhmm.data.ordering import as_list, groups
from jaxhmm.data.reading import is_frame

HISTORY = "ch"
FREQUENCY = "freq"
MISSED, UNSEEN = -1, 0
ZEROS_LOST = (
    "If the histories were read as numbers, their leading zeros are lost: read them as text, as "
    'with pandas.read_csv(path, dtype={"ch": str}).'
)


@dataclasses.dataclass(frozen=True)
class Histories:
    events: np.ndarray
    """`[animals, occasions]`: `MISSED`, `UNSEEN`, or from 1 up what was recorded."""
    columns: Mapping[str, Any]
    """The animals' covariates."""
    counts: np.ndarray | None = None
    """How many animals each row stands for; negative if they were not released."""
    labels: list[Any] | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, data: Any, options: Mapping[str, Any], symbols: Sequence[str]) -> Self:
        """`symbols` are those that mean a capture."""
        animals = table_of_animals(data, options)
        cells = animals.cells(HISTORY)
        events = _events(*(_from_matrix if np.ndim(cells) > 1 else _from_strings)(cells), symbols)
        if events.shape[1] < 2:
            raise ValueError(f"A history needs two occasions or more. {ZEROS_LOST}")
        if not (was_seen := (events > 0).any(1)).all():
            raise ValueError(
                f"The history at {animals.first_place(~was_seen)} has no capture. Drop it: the "
                "data are the animals that were seen."
            )
        return cls.of_animals(events, animals, options)

    @classmethod
    def of_animals(cls, events: np.ndarray, animals: Table, options: Mapping[str, Any]) -> Self:
        weights, labels = options.get("weights"), None
        if weights is None:
            weights = column_like(animals, FREQUENCY)
        if options.get("sequence") is not None:
            codes, names = groups(animals, options["sequence"])
            names = names if len(as_list(options["sequence"])) > 1 else [(x,) for x in names]
            labels = [(*names[code], row) for row, code in enumerate(codes.tolist())]
        taken = (HISTORY, weights) if isinstance(weights, str) else (HISTORY,)
        columns = {name: x for name, x in animals.columns.items() if name not in taken}
        return cls(events, columns, _counts(animals, weights), labels, options)

    @property
    def n_occasions(self) -> int:
        return self.events.shape[1]

    @property
    def first_captures(self) -> np.ndarray:
        return np.argmax(self.events > 0, 1)

    @property
    def ends(self) -> np.ndarray:
        """The first occasion on which each animal is no longer followed."""
        if self.counts is None:
            return np.full(len(self.events), self.n_occasions)
        after_last_capture = np.argmax(self.events[:, ::-1] > 0, 1)
        return self.n_occasions - np.where(self.counts < 0, after_last_capture, 0)

    def one_by_one(self) -> Self:
        """With a row for each animal."""
        if self.counts is None:
            return self
        if (self.counts % 1).any():
            raise ValueError("To simulate data like these, their frequencies must be whole.")
        rows = np.repeat(np.arange(len(self.counts)), np.abs(self.counts).astype(int))
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return type(self)(self.events[rows], columns, np.sign(self.counts)[rows])


def table_of_animals(data: Any, options: Mapping[str, Any]) -> Table:
    if isinstance(data, str | os.PathLike):
        raise TypeError("Pass a table or a list of histories. ecology.read_inp reads a MARK file.")
    for name in ("lengths", "time", "interval"):
        if options.get(name) is not None:
            raise ValueError(
                f"Capture histories take no {name}=. Give uneven times to the model as intervals, "
                "and write '.' for an occasion that was missed."
            )
    is_table = is_frame(data) or isinstance(data, Mapping)
    table = read_table(data if is_table else {HISTORY: data}, {**options, "sequence": None})
    return table.on_host()


def column_like(table: Table, name: str) -> str | None:
    """An optional column must not go unread for its case or a stray space."""
    return next((own for own in table.columns if str(own).strip().lower() == name), None)


def _counts(animals: Table, weights: Any) -> np.ndarray | None:
    if weights is None:
        return None
    is_column = isinstance(weights, str)
    counts = animals.numbers(weights) if is_column else as_numbers(weights, "weights")
    if counts.shape != animals.shape:
        raise ValueError(f"weights has {counts.size} numbers for {animals.shape[0]} histories.")
    if not np.isfinite(counts).all():
        raise ValueError(
            f"The frequency is missing at {animals.first_place(~np.isfinite(counts))}."
        )
    return np.asarray(counts, np.float64)


def _from_matrix(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each cell's place among the symbols that occur, -1 if it is empty, and those symbols."""
    if cells.ndim > 2:
        raise ValueError(f"Histories must be [animals, occasions], not {list(cells.shape)}.")
    flat = cells.ravel().astype(np.int8) if cells.dtype == bool else cells.ravel()
    codes, found = as_labels(flat, sort=False)
    return codes.reshape(cells.shape), [str(symbol) for symbol in found]


def _from_strings(cells: Any) -> tuple[np.ndarray, list[str]]:
    kinds, strings = as_labels(cells, sort=False)
    if (kinds < 0).any():
        raise ValueError(f"Column {HISTORY!r} is empty at row {np.argmin(kinds)}.")
    for kind, string in enumerate(strings):
        if not isinstance(string, str):
            row = np.argmax(kinds == kind)
            raise ValueError(
                f"Column {HISTORY!r} has the number {string} at row {row}. {ZEROS_LOST}"
            )
        if len(string) != len(strings[0]):
            raise ValueError(
                f"The history {string!r} at row {np.argmax(kinds == kind)} has {len(string)} "
                f"occasions, but the first has {len(strings[0])}. {ZEROS_LOST}"
            )
    points = np.array(strings).view(np.uint32)
    codes, found = as_labels(points, sort=False)
    codes = codes.astype(np.min_scalar_type(-len(found))).reshape(len(strings), -1)
    return codes[kinds], [chr(point) for point in found]


def _events(codes: np.ndarray, found: list[str], symbols: Sequence[str]) -> np.ndarray:
    known = [".", "0", *symbols]
    places = renumber(np.arange(len(found)), found, known)
    if (places < 0).any():
        row, occasion = np.argwhere(codes == np.argmin(places))[0]
        raise ValueError(
            f"The history at row {row} has {found[np.argmin(places)]!r} on occasion "
            f"{occasion + 1}. The model knows {list(symbols)} for a capture, '0' for none and '.' "
            "for an occasion missed. A loss on capture is a negative freq."
        )
    return np.append(places - 1, MISSED).astype(np.int16)[codes]


def as_strings(events: np.ndarray, symbols: Sequence[str]) -> np.ndarray:
    """Histories as they are read. With longer names than one character, they are a matrix."""
    cells = np.array([".", "0", *symbols])[events + 1]
    if any(len(symbol) > 1 for symbol in symbols):
        return cells
    return np.ascontiguousarray(cells).view(f"U{events.shape[-1]}")[..., 0]
