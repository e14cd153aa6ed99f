"""Traps, and the cells in which an activity centre may lie."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxhmm.data import read_table
from jaxhmm.ecology.marked.study import Columns, frozen_columns, thawed_columns
from jaxhmm.host import Frozen
from jaxhmm.limits import check_size

MOST_CELLS = 40_000
OFF_LATTICE = 1e-3  # of the spacing


def coordinates(name: str, table: Any) -> np.ndarray:
    """`[rows, 2]`, from the columns `x` and `y`."""
    rows = read_table(table, {"sequence": None})
    places = np.asarray(rows.stacked(("x", "y")), np.float64)
    if not (is_known := np.isfinite(places).all(1)).all():
        raise ValueError(f"{name} has no x and y at {rows.first_place(~is_known)}.")
    return places


@dataclasses.dataclass(frozen=True)
class Habitat:
    """Some cells of a square lattice."""

    centres: Frozen
    spacing: float
    covariates: Columns
    buffer: float | None = None

    @classmethod
    def of(cls, traps: np.ndarray, mask: Any, buffer: float | None, spacing: float | None) -> Self:
        if spacing is None or not 0 < spacing < np.inf:
            raise ValueError(f"spacing, the side of a cell, must be positive, not {spacing!r}.")
        if (mask is None) == (buffer is None):
            raise ValueError("Give either a mask of cells, or the buffer around the traps.")
        if buffer is not None:
            mask = _around(traps, buffer, spacing)
        centres = coordinates("mask", mask)
        steps = (centres - centres.min(0)) / spacing
        _check_cells(np.prod(steps.max(0).round() + 1))
        is_off = (abs(steps - steps.round()) > OFF_LATTICE).any(1)
        if is_off.any() or len(np.unique(steps.round(), axis=0)) < len(steps):
            raise ValueError(
                f"mask must list different cells of a lattice with the spacing {spacing}."
            )
        if len(steps) > 1 and np.gcd.reduce(steps.round().astype(int).ravel()) > 1:
            raise ValueError(f"The cells of mask lie further apart than the spacing {spacing}.")
        return cls(Frozen.of(centres), float(spacing), frozen_columns(mask), buffer)

    @property
    def size(self) -> int:
        return self.centres.shape[0]

    @property
    def cell_area(self) -> float:
        return self.spacing**2

    def columns(self) -> dict[str, Any]:
        return thawed_columns(self.covariates)

    def lattice(self) -> tuple[tuple[int, int], np.ndarray]:
        """The shape of the lattice, and each cell's place in it."""
        centres = self.centres.array
        steps = np.rint((centres - centres.min(0)) / self.spacing).astype(np.int32)
        width, height = (steps.max(0) + 1).tolist()
        return (width, height), steps[:, 0] * height + steps[:, 1]


def _check_cells(n_cells: float) -> None:
    check_size("cells of habitat", n_cells, MOST_CELLS, "Raise spacing.")


def _around(traps: np.ndarray, buffer: float, spacing: float) -> dict[str, np.ndarray]:
    """The cells whose centres are within the buffer of a trap."""
    if not spacing <= buffer < np.inf:
        raise ValueError(f"buffer must be at least the spacing, {spacing}, but is {buffer!r}.")
    counts = np.ceil((np.ptp(traps, axis=0) + 2 * buffer) / spacing)
    _check_cells(counts.prod())
    middle = (traps.min(0) + traps.max(0)) / 2
    cells = middle + spacing * (np.indices(counts.astype(int)).reshape(2, -1).T - (counts - 1) / 2)
    is_near = np.any([np.hypot(*(cells - trap).T) <= buffer for trap in traps], 0)
    return {"x": cells[is_near, 0], "y": cells[is_near, 1]}
