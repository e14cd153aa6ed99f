"""A symmetric matrix with a small block for each individual, and a dense border that all share.

Its coordinates are the first individual's, the second's and so on, and then the shared ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Arrow(NamedTuple):
    blocks: np.ndarray
    """`[individuals, own, own]`"""
    border: np.ndarray
    """`[individuals, own, shared]`"""
    corner: np.ndarray
    """`[shared, shared]`"""

    @classmethod
    def of_products(
        cls, times: Callable[[np.ndarray], np.ndarray], scales: np.ndarray, shape: tuple[int, int]
    ) -> "Arrow":
        """From products with vectors of these scales, each of which serves all individuals.

        `times` takes and gives them as rows.
        """
        n_own, width = shape[0] * shape[1], shape[1]
        products = times(scales * _probes(shape, len(scales))).T
        own = products[:n_own].reshape(*shape, products.shape[1])
        blocks = own[..., :width] / scales[:n_own].reshape(shape)[:, None]
        corner = products[n_own:, width:] / scales[n_own:]
        border = own[..., width:] / scales[n_own:]
        return cls((blocks + blocks.mT) / 2, border, (corner + corner.T) / 2)

    def plus(self, diagonal: np.ndarray) -> "Arrow":
        own, shared = _split(diagonal, self.blocks)
        blocks = self.blocks + own[..., None] * np.eye(own.shape[1])
        return Arrow(blocks, self.border, self.corner + np.diag(shared))

    def diagonal(self) -> np.ndarray:
        return np.r_[self.blocks.diagonal(0, 1, 2).ravel(), self.corner.diagonal()]

    def only(self, is_kept: np.ndarray) -> "Arrow":
        """Without some of the shared coordinates."""
        kept = _split(is_kept, self.blocks)[1]
        return Arrow(self.blocks, self.border[..., kept], self.corner[np.ix_(kept, kept)])

    def root(self) -> "Root | None":
        """Of the inverse; None unless the matrix is positive definite."""
        if not all(np.isfinite(part).all() for part in self):
            return None
        try:
            blocks = np.linalg.inv(np.linalg.cholesky(self.blocks)).mT
            half = blocks.mT @ self.border
            rest = self.corner - np.tensordot(half, half, ((0, 1), (0, 1)))
            corner = np.linalg.inv(np.linalg.cholesky(rest)).T
        except np.linalg.LinAlgError:
            return None
        border = (-blocks @ half @ corner).reshape(blocks[..., :1].size, len(corner))
        return Root(blocks, np.r_[border, corner])


class Root(NamedTuple):
    """An upper triangular R for which R Rᵀ is an arrow's inverse."""

    blocks: np.ndarray
    shared: np.ndarray
    """The last columns, whole."""

    def times(self, x: np.ndarray) -> np.ndarray:
        """R x, for a vector or a matrix."""
        own, shared = _split(x, self.blocks)
        own = np.einsum("ijk,ik...->ij...", self.blocks, own)
        return _joined(own, np.zeros_like(shared)) + self.shared @ shared

    def transposed_times(self, x: np.ndarray) -> np.ndarray:
        own = np.einsum("ikj,ik...->ij...", self.blocks, _split(x, self.blocks)[0])
        return _joined(own, self.shared.T @ x)

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self.times(self.transposed_times(x))

    def variances(self) -> np.ndarray:
        """The inverse's diagonal."""
        own = _joined((self.blocks**2).sum(-1), np.zeros(self.shared.shape[1]))
        return own + (self.shared**2).sum(1)

    def log_determinant(self) -> float:
        corner = self.shared[len(self.shared) - self.shared.shape[1] :]
        return np.log(self.blocks.diagonal(0, 1, 2)).sum() + np.log(corner.diagonal()).sum()

    def axes(self) -> np.ndarray:
        """Few rows v over which vᵀ H v sums to the trace of R Rᵀ H, for any such arrow H."""
        return self.times(_probes(self.blocks.shape[:2], len(self.shared)).T).T


def _probes(shape: tuple[int, ...], size: int) -> np.ndarray:
    """Rows with 1 at the same coordinate of every individual, or at one that is shared."""
    n_shared = size - shape[0] * shape[1]
    kinds = np.r_[np.tile(np.arange(shape[1]), shape[0]), shape[1] + np.arange(n_shared)]
    return 1.0 * (kinds == np.arange(shape[1] + n_shared)[:, None])


def _split(x: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n_own = blocks.shape[0] * blocks.shape[1]
    return x[:n_own].reshape(*blocks.shape[:2], *x.shape[1:]), x[n_own:]


def _joined(own: np.ndarray, shared: np.ndarray) -> np.ndarray:
    return np.concatenate([own.reshape(own.shape[0] * own.shape[1], *own.shape[2:]), shared])
