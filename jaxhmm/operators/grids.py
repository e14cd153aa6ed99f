"""Operators whose states lie on a line or a grid, and move to the cells nearby."""

import itertools
from collections.abc import Sequence
from typing import Any, get_args

import equinox as eqx
import numpy as np

from jaxhmm.arithmetic import AbstractArithmetic, Weights
from jaxhmm.operators.base import AbstractOperator, AbstractStep
from jaxhmm.operators.pattern import Pattern
from jaxhmm.operators.products import InTurn
from jaxhmm.operators.shifts import Edge, Grid, Offset, Shifts
from jaxhmm.operators.weights import real_array, row_labels

Edges = Edge | Sequence[Edge]


class Banded(AbstractOperator):
    """A banded matrix, for a count or a position on a line.

    Args:
        values: `[N, K]`, where `[i, k]` is the probability of moving from i to `i + offsets[k]`;
            or `[K]`, the same for every state.
        offsets: K different whole numbers.
        n_states: Needed if all states share the values.
        edges: What becomes of a move past either end, as for `Stencil`.
        log: Whether the values are logarithms.
    """

    weights: Any
    offsets: tuple[int, ...] = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)

    def __init__(
        self,
        values: Any,
        offsets: Sequence[int],
        n_states: int | None = None,
        *,
        edges: Edge = "reflect",
        log: bool = False,
    ):
        values, steps = real_array("values", values), Pattern(offsets).host
        if steps.ndim != 1 or steps.dtype.kind not in "iu" or len(set(steps)) < len(steps):
            raise ValueError(f"offsets must be different whole numbers, not {offsets!r}.")
        if n_states is None and values.ndim < 2:
            raise ValueError("Banded needs n_states if all states share the values.")
        self.grid = _grid(len(values) if n_states is None else n_states, edges, None)
        if values.shape not in (steps.shape, (self.grid.size, len(steps))):
            raise ValueError(
                f"values has the shape {list(values.shape)}; expected [K] = [{len(steps)}] "
                f"or [N, K] = {[self.grid.size, len(steps)]}."
            )
        self.weights, self.offsets = Weights(values, log), tuple(steps.tolist())
        _check_width(self.grid, [max(self.offsets) - min(self.offsets) + 1])
        self.check()

    @property
    def n_states(self) -> int:
        return self.grid.size

    def lay_out(self, arithmetic: AbstractArithmetic) -> AbstractStep:
        offsets = [(offset,) for offset in self.offsets]
        return Shifts.from_departures(arithmetic, self.weights, offsets, self.grid)


class Stencil(AbstractOperator):
    """Moves to nearby cells of a grid, whose cells are the states in row-major order.

    Args:
        values: A kernel with an odd length along each axis of the grid. Its centre is the
            probability of staying, and the entry after it that of moving to the next cell.
            `[*shape, *kernel]` gives each cell a kernel of its own, for the moves out of it.
        shape: The number of cells along each axis.
        edges: What becomes of a move off the grid, for all axes or for each. With `"reflect"` it is
            refused and the chain stays where it is, with `"absorb"` its probability is lost, and
            with `"wrap"` it comes in on the other side.
        forbidden: True for the cells that the chain cannot be in. A move into one is refused.
        log: Whether the values are logarithms.
    """

    weights: Any
    kernel_shape: tuple[int, ...] = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)

    def __init__(
        self,
        values: Any,
        shape: int | Sequence[int],
        *,
        edges: Edges = "reflect",
        forbidden: Any = None,
        log: bool = False,
    ):
        self.grid = _grid(shape, edges, forbidden)
        n_axes = len(self.grid.shape)
        self.weights = Weights(_kernel("values", values, self.grid, n_axes), log)
        self.kernel_shape = self.weights.values.shape[-n_axes:]
        _check_width(self.grid, self.kernel_shape)
        self.check()

    @property
    def n_states(self) -> int:
        return self.grid.size

    def lay_out(self, arithmetic: AbstractArithmetic) -> AbstractStep:
        cells, lanes = self.weights.shape[: -1 - len(self.kernel_shape)], self.weights.shape[-1]
        weights = self.weights.reshape(*cells, -1, lanes)
        return Shifts.from_departures(arithmetic, weights, _offsets(self.kernel_shape), self.grid)

    def row_labels(self) -> list[np.ndarray]:
        return [row_labels(self.weights.values.shape, len(self.kernel_shape))]


class SeparableStencil(AbstractOperator):
    """A move along each axis in turn. Use it for a wide kernel that is a product, like a Gaussian.

    Its cost is the sum of the kernels' lengths, where that of a `Stencil` is their product. Each
    axis's move is refused or not on its own. `values` has a kernel for each axis, `[K]` or
    `[*shape, K]` with K odd; the other arguments are those of `Stencil`.
    """

    weights: tuple[Any, ...]
    grid: Grid = eqx.field(static=True)

    def __init__(
        self,
        values: Sequence[Any],
        shape: int | Sequence[int],
        *,
        edges: Edges = "reflect",
        forbidden: Any = None,
        log: bool = False,
    ):
        grid = self.grid = _grid(shape, edges, forbidden)
        if len(values) != len(grid.shape):
            raise ValueError(
                f"values needs a kernel for each of {len(grid.shape)} axes, not {len(values)}."
            )
        self.weights = tuple(
            Weights(_kernel(f"values[{axis}]", kernel, grid, 1), log)
            for axis, kernel in enumerate(values)
        )
        _check_width(grid, [weights.values.shape[-1] for weights in self.weights])
        self.check()

    @property
    def n_states(self) -> int:
        return self.grid.size

    def lay_out(self, arithmetic: AbstractArithmetic) -> AbstractStep:
        def along(axis: int, weights: Any) -> Shifts:
            lengths = [weights.shape[-2] if k == axis else 1 for k in range(len(self.weights))]
            return Shifts.from_departures(arithmetic, weights, _offsets(lengths), self.grid)

        return InTurn(tuple(itertools.starmap(along, enumerate(self.weights))))


def _offsets(kernel_shape: Sequence[int]) -> list[Offset]:
    return list(itertools.product(*(range(-(k // 2), k // 2 + 1) for k in kernel_shape)))


def _grid(shape: Any, edges: Edges, forbidden: Any) -> Grid:
    sizes = np.atleast_1d(shape)
    if sizes.ndim > 1 or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise ValueError(f"The number of cells must be whole and at least 1, not {shape!r}.")
    each = (edges,) * len(sizes) if isinstance(edges, str) else tuple(edges)
    if len(each) != len(sizes) or not set(each) <= set(get_args(Edge)):
        raise ValueError(
            f"edges must be one of {get_args(Edge)}, or one for each axis, not {edges!r}."
        )
    mask = None if forbidden is None else Pattern(forbidden)
    if mask and (mask.host.dtype != bool or list(mask.host.shape) != sizes.tolist()):
        raise ValueError(
            f"forbidden must hold booleans of the shape {sizes.tolist()}, "
            f"not {mask.host.dtype} of the shape {list(mask.host.shape)}."
        )
    return Grid(tuple(sizes.tolist()), each, mask)


def _kernel(name: str, values: Any, grid: Grid, n_axes: int) -> Any:
    array = real_array(name, values)
    cells, kernel = array.shape[:-n_axes], array.shape[-n_axes:]
    if cells not in ((), grid.shape) or len(kernel) < n_axes or any(k % 2 == 0 for k in kernel):
        raise ValueError(
            f"{name} has the shape {list(array.shape)}; expected a {n_axes}-D kernel of odd "
            f"lengths, alone or after the grid's axes {list(grid.shape)}."
        )
    return array


def _check_width(grid: Grid, widths: Sequence[int]) -> None:
    """Two offsets that lead to one cell would be two paths to Viterbi, and not one."""
    for axis, (size, edge, width) in enumerate(zip(grid.shape, grid.edges, widths, strict=True)):
        if edge == "wrap" and width > size:
            raise ValueError(f"The moves span {width} cells, but wrapped axis {axis} has {size}.")
