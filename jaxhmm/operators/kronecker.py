"""Chains that move side by side."""

import math
from typing import Any

import numpy as np

from jaxhmm.arithmetic import AbstractArithmetic, Weights
from jaxhmm.operators.base import AbstractOperator, AbstractStep
from jaxhmm.operators.dense import Dense
from jaxhmm.operators.products import SideBySide
from jaxhmm.operators.weights import real_array


class Kronecker(AbstractOperator):
    """The Kronecker product: independent chains as one, whose observations may depend on all.

    States are numbered as by `np.ravel_multi_index` over the factors' states.

    Args:
        factors: Operators or square matrices.
        log: Whether the matrices among them hold logarithms.
    """

    factors: tuple[AbstractOperator, ...]

    def __init__(self, *factors: Any, log: bool = False):
        if not factors:
            raise ValueError("Kronecker needs at least one factor.")
        self.factors = tuple(_as_operator(factor, log) for factor in factors)

    @property
    def n_states(self) -> int:
        return math.prod(factor.n_states for factor in self.factors)

    def lay_out(self, arithmetic: AbstractArithmetic) -> AbstractStep:
        return SideBySide(tuple(factor.lay_out(arithmetic) for factor in self.factors))

    def row_labels(self) -> list[np.ndarray]:
        return [labels for factor in self.factors for labels in factor.row_labels()]


def _as_operator(factor: Any, log: bool) -> AbstractOperator:
    if isinstance(factor, AbstractOperator):
        return factor
    matrix = real_array("A factor of Kronecker", factor)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"A factor of Kronecker has the shape {list(matrix.shape)}; "
            "expected an operator or a square matrix, each as an argument of its own."
        )
    dense = Dense(Weights(matrix, log))
    dense.check()
    return dense
