"""Weighted averages over rows, from which families guess their parameters."""

from typing import Any

import numpy as np

from jaxhmm.host import namespace, to_rank


class Average:
    """Rows are the first axis of everything; the weights have a last axis of states."""

    def __init__(self, weights: Any):
        totals = weights.sum(0)
        self.weights, self.shares = weights / totals, totals / totals.sum(-1, keepdims=True)

    def __call__(self, values: Any) -> Any:
        weights = to_rank(self.weights, values.ndim)
        if namespace(weights, values) is np:  # which would store the product
            return np.einsum("t...,t...->...", weights, values)
        return (weights * values).sum(0)

    def mean_and_sd(self, x: Any) -> tuple[Any, Any]:
        mean = self(x)
        return mean, self((x - mean) ** 2) ** 0.5

    def outer(self, vectors: Any) -> Any:
        xp = namespace(self.weights, vectors)
        options = {} if xp is np else {"precision": "highest"}
        left = xp.moveaxis(self.weights[..., None] * vectors, 0, -1)
        return xp.matmul(left, xp.moveaxis(vectors, 0, -2), **options)
