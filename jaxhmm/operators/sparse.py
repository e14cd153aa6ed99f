"""Any pattern of moves."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from jaxhmm.arithmetic import AbstractArithmetic, Weights
from jaxhmm.operators.base import AbstractOperator, AbstractStep
from jaxhmm.operators.gathers import Gathers, Tables
from jaxhmm.operators.pattern import Pattern
from jaxhmm.operators.weights import real_array


class Sparse(AbstractOperator):
    """A list of moves: `values[k]` is the probability of moving from `sources[k]` to `targets[k]`.

    The indices must be concrete, and sorting them takes time. For other values on the same
    pattern, use `with_values`. With `log`, the values are logarithms.
    """

    weights: Any
    tables: Tables = eqx.field(static=True)

    def __init__(
        self, values: Any, sources: Any, targets: Any, n_states: int, *, log: bool = False
    ):
        values = real_array("values", values)
        if not isinstance(n_states, int | np.integer) or not 0 < n_states < 2**31:
            raise ValueError(f"n_states must be a whole number from 1 up, not {n_states!r}.")
        if values.ndim != 1 or not len(values):
            raise ValueError(
                f"values has the shape {list(values.shape)}; expected one number for each move, "
                "and at least one move."
            )
        self.weights = Weights(values, log)
        self.tables = Tables.of(
            _indices("sources", sources, len(values), n_states),
            _indices("targets", targets, len(values), n_states),
            int(n_states),
        )
        self.check()

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From a SciPy sparse matrix. The moves are in the order of its rows, then its columns."""
        if not hasattr(matrix, "tocsr"):
            raise TypeError(f"from_scipy needs a SciPy sparse matrix, not {type(matrix).__name__}.")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix has the shape {list(matrix.shape)}; expected [N, N].")
        rows = matrix.tocsr(copy=True)
        rows.sum_duplicates()
        entries = rows.tocoo()
        return cls(entries.data, entries.row, entries.col, matrix.shape[0])

    @property
    def n_states(self) -> int:
        return self.tables.n_states

    @property
    def sources(self) -> np.ndarray:
        return self.tables.sources.host

    @property
    def targets(self) -> np.ndarray:
        return self.tables.targets.host

    def lay_out(self, arithmetic: AbstractArithmetic) -> AbstractStep:
        return Gathers.from_list(arithmetic, self.weights, self.tables)

    def row_labels(self) -> list[np.ndarray]:
        return [self.sources]


def _indices(name: str, given: Any, n_moves: int, n_states: int) -> Pattern:
    indices = Pattern(given).host
    if indices.shape != (n_moves,) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must hold an integer for each of the {n_moves} values, "
            f"not {indices.dtype} of the shape {list(indices.shape)}."
        )
    outside = indices[(indices < 0) | (indices >= n_states)]
    if len(outside):
        raise ValueError(f"{name} must lie between 0 and {n_states - 1}, but one is {outside[0]}.")
    return Pattern(indices.astype(np.int32))
