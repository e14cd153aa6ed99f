"""Moves by fixed offsets on a grid, applied as shifted slices of the message."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.idioms import stored
from jaxhmm.operators.base import AbstractStep, Moves
from jaxhmm.operators.pattern import Pattern

Edge = Literal["reflect", "absorb", "wrap"]
Offset = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Cells in row-major order. Arrays over them are `[..., *shape, lanes]`."""

    shape: tuple[int, ...]
    edges: tuple[Edge, ...]
    forbidden: Pattern | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def refuses_moves(self) -> bool:
        return self.forbidden is not None or "reflect" in self.edges

    def where_open(self, cells: Array, fill: float) -> Array:
        if self.forbidden is None:
            return cells
        return jnp.where(self.forbidden.load()[..., None], fill, cells)

    def neighbours(
        self, cells: Array, offsets: Sequence[Offset], reflected: Any, absorbed: Any
    ) -> list[Array]:
        """For each offset, the value that far from every cell, or what is given beyond an edge."""
        first = cells.ndim - 1 - len(self.shape)
        before, after = np.maximum(0, [-np.min(offsets, 0), np.max(offsets, 0)]).tolist()
        # Absorbing edges come last, so that they get the corners.
        for edge, fill in ("wrap", None), ("reflect", reflected), ("absorb", absorbed):
            widths = [(0, 0)] * cells.ndim
            for axis in np.flatnonzero(np.equal(self.edges, edge)):
                widths[first + axis] = before[axis], after[axis]
            if np.any(widths) and edge == "wrap":
                cells = jnp.pad(cells, widths, "wrap")
            elif np.any(widths):
                cells = lax.pad(cells, jnp.array(fill, cells.dtype), [(*w, 0) for w in widths])
        cells = stored(cells)

        def window(offset: Offset) -> Array:
            starts = np.add(before, offset)
            return cells[..., *map(slice, starts, starts + self.shape), :]

        return [window(offset) for offset in offsets]


def _opposite(offsets: Sequence[Offset]) -> tuple[Offset, ...]:
    return tuple(tuple(-step for step in offset) for offset in offsets)


class Shifts(AbstractStep):
    """Each offset has a weight for all cells, or one for each cell that its moves arrive in."""

    weights: tuple[Array, ...]
    offsets: tuple[Offset, ...] = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)

    @classmethod
    def from_departures(
        cls, arithmetic: AbstractArithmetic, weights: Array, offsets: Sequence[Offset], grid: Grid
    ) -> Self:
        """From `[offsets, lanes]`, or `[*shape, offsets, lanes]` by the cell that a move leaves."""
        by_offset = dict(zip(offsets, jnp.unstack(weights, axis=-2), strict=True))
        if grid.refuses_moves:
            closed = grid.where_open(jnp.zeros((*grid.shape, 1), bool), True)
            stay = (0,) * len(grid.shape)
            refused = grid.neighbours(closed, offsets, reflected=True, absorbed=False)
            by_offset[stay] = arithmetic.merge(
                [
                    jnp.where(is_refused | (offset == stay), weight, arithmetic.zero)
                    for (offset, weight), is_refused in zip(by_offset.items(), refused, strict=True)
                ]
            )
        backwards = cls(tuple(by_offset.values()), _opposite(list(by_offset)), grid)
        return backwards.transpose(arithmetic)

    @property
    def n_states(self) -> int:
        return self.grid.size

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        grid, zero = self.grid, arithmetic.zero
        cells = grid.where_open(message.reshape(*message.shape[:-2], *grid.shape, -1), zero)
        sources = grid.neighbours(cells, _opposite(self.offsets), zero, zero)
        moved = arithmetic.add(list(map(arithmetic.times, sources, self.weights)))
        # Fused with the reshaping, the sum would find each cell by a division.
        return stored(grid.where_open(moved, zero)).reshape(message.shape)

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        # A weight that rolls around an edge which is not wrapped only ever meets a zero.
        offsets = _opposite(self.offsets)
        weights = [
            weight if weight.ndim == 1 else jnp.roll(weight, offset, range(len(offset)))
            for weight, offset in zip(self.weights, offsets, strict=True)
        ]
        return type(self)(tuple(weights), offsets, self.grid)

    def per_state(self) -> Self:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*self.grid.shape, x.shape[-1])), self)

    def moves(self) -> Moves:
        grid = self.grid
        with jax.ensure_compile_time_eval():
            cells = grid.where_open(jnp.arange(grid.size).reshape(*grid.shape, 1), -1)
            sources = np.stack(grid.neighbours(cells, _opposite(self.offsets), -1, -1))
        targets = np.broadcast_to(cells, sources.shape)
        weights = jnp.stack([jnp.broadcast_to(weight, cells.shape) for weight in self.weights])
        exists = (sources >= 0) & (targets >= 0)
        places = Pattern(np.flatnonzero(exists)).load()
        return Moves(sources[exists], targets[exists], weights.ravel()[places])
