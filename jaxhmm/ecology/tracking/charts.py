"""A grid of cells on a plane, some of which are land, and maps of quantities over it."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.data import Table
from jaxhmm.host import Frozen
from jaxhmm.limits import check_size
from jaxhmm.operators import Pattern

EVEN = 1e-3  # of a cell's width; it admits centres that were rounded for saving
MOST_VALUES = 2**26  # of one map, which is compiled in


@dataclasses.dataclass(frozen=True)
class Chart:
    """Its pairs are of x and y, but its arrays are `[y, x]`. Cells are numbered row by row."""

    origin: tuple[float, ...]
    """The centre of cell 0."""
    widths: tuple[float, ...]
    """Negative along an axis whose coordinates fall."""
    land: Pattern

    @classmethod
    def of(cls, x: Any, y: Any, land: Any) -> Self:
        axes = [np.asarray(own, np.float64) for own in (x, y)]
        for name, own in zip("xy", axes, strict=True):
            gaps = np.diff(own) if own.ndim == 1 and len(own) > 1 else np.zeros(1)
            if not (abs(gaps - gaps.mean()) < EVEN * abs(gaps.mean())).all():
                raise ValueError(f"{name} must be two or more evenly spaced centres of cells.")
        shape = len(axes[1]), len(axes[0])
        land = np.zeros(shape, bool) if land is None else np.asarray(land)
        if land.dtype != bool or land.shape != shape or land.all():
            raise ValueError(f"land must be booleans, [y, x] = {list(shape)}, and not all True.")
        widths = tuple(float(np.diff(own).mean()) for own in axes)
        return cls((float(axes[0][0]), float(axes[1][0])), widths, Pattern(land))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.land.host.shape

    def centre(self, cell: Any) -> tuple[Any, Any]:
        row, column = divmod(cell, self.shape[1])
        return self.origin[0] + self.widths[0] * column, self.origin[1] + self.widths[1] * row

    def indices(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The row and the column of the nearest cell, as floating-point numbers."""
        row = ((y - self.origin[1]) / self.widths[1]).round()
        return row, ((x - self.origin[0]) / self.widths[0]).round()

    def cell(self, x: Any, y: Any) -> Any:
        row, column = self.indices(x, y)
        return row * self.shape[1] + column

    def check_places(self, table: Table, x: np.ndarray, y: np.ndarray) -> None:
        """Each is unknown or at sea."""
        row, column = self.indices(x, y)
        is_inside = (row >= 0) & (row < self.shape[0]) & (column >= 0) & (column < self.shape[1])
        cells = np.where(is_inside, self.cell(x, y), 0).astype(int)
        problems = {
            "has only one of its coordinates": np.isnan(x) != np.isnan(y),
            "is outside the grid": ~is_inside & ~np.isnan(x),
            "is on land": is_inside & self.land.host.ravel()[cells],
        }
        for problem, flags in problems.items():
            if (flags & table.is_real).any():
                place = table.first_place(flags & table.is_real)
                raise ValueError(f"The known place at {place} {problem}.")

    def map(self, name: str, values: Any) -> Frozen:
        """`[layers, cells]`, or `[cells]` if it is the same at all times, with 1 on land."""
        if np.shape(values)[-2:] != self.shape or np.ndim(values) > 3:
            raise ValueError(
                f"The map of {name!r} has the shape {list(np.shape(values))}; expected [y, x] = "
                f"{list(self.shape)}, alone or after an axis of layers."
            )
        check_size(f"values in the map of {name!r}", np.size(values), MOST_VALUES)
        values = np.where(self.land.host, 1, np.ma.filled(np.ma.asarray(values, float), np.nan))
        for index in np.argwhere(~np.isfinite(values))[:1].tolist():
            raise ValueError(f"The map of {name!r} has no value at {index}, which is not land.")
        return Frozen.of(values.reshape(*values.shape[:-2], -1))


@dataclasses.dataclass(frozen=True)
class Spread:
    """The summary of a distribution over the cells: the means of x and y, and their sds."""

    chart: Chart

    def __call__(self, probs: Float[Array, " cells"]) -> Float[Array, " 4"]:
        centres = jnp.stack(self.chart.centre(jnp.arange(len(probs))))
        means = (centres * probs).sum(1)
        return jnp.concatenate([means, jnp.sqrt(((centres - means[:, None]) ** 2 * probs).sum(1))])
