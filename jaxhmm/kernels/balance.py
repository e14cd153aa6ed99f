"""The balance equations of a sparse chain, solved on the host by SciPy.

With A = diag(rates of leaving) - (moves between different states), the stationary distribution π
has πA = 0. Nothing is subtracted from 1, so a state that is hardly ever left loses no digits.
"""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

DAMPING = 0.75  # below 1, so that a periodic chain settles too
FEWEST_SWEEPS, MOST_SWEEPS = 40, 1000
SETTLED, TRUSTED = 1e-13, 1e-6  # in relative terms, for every state
NEGLIGIBLE = 1e-280
REFINEMENTS = 4


class NoAnswerError(ValueError):
    """A chain has no single stationary distribution, or none that can be vouched for."""


def _lasting_states(matrix: scipy.sparse.csr_array, most_lost: float) -> np.ndarray:
    """The one group of states that lead to each other and keep all their mass."""
    n_groups, group = connected_components(matrix, connection="strong")
    sources, targets = matrix.tocoo().coords
    leaks = np.zeros(n_groups, bool)
    leaks[group[sources[group[sources] != group[targets]]]] = True
    leaks[group[~(matrix.sum(1) >= 1 - most_lost)]] = True
    if (n_lasting := np.count_nonzero(~leaks)) != 1:
        raise NoAnswerError(f"{n_lasting} groups of states keep their mass")
    return np.flatnonzero(~leaks[group])


class Balance:
    """Solves for π and its derivatives. It tries iteration, and then a sparse factorisation.

    They complement each other: where a factorisation would fill in, the chain mixes fast.
    """

    def __init__(
        self, probs: np.ndarray, sources: np.ndarray, targets: np.ndarray, n: int, most_lost: float
    ):
        matrix = scipy.sparse.csr_array((probs, (sources, targets)), shape=(n, n))
        matrix.eliminate_zeros()
        self.states = _lasting_states(matrix, most_lost)
        matrix = matrix[self.states][:, self.states]
        self.moves = scipy.sparse.csr_array(matrix - scipy.sparse.diags_array(matrix.diagonal()))
        self.leaving, self.sweeps = self.moves.sum(1), 0
        weights = np.ones(1) if len(self.states) == 1 else self._iterate()
        weights = self._factorise() if weights is None else weights
        self.probs = weights / weights.sum()

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """Solve `(xA, x·1) = b` on the lasting states, or the transposed system."""
        x, within = np.zeros_like(b), b[self.states]
        if transposed:
            x[-1] = self.probs @ within
            x[self.states] = self._any_solution(within - x[-1], transposed)
        else:
            any_solution = self._any_solution(within, transposed)
            x[self.states] = any_solution + (b[-1] - any_solution.sum()) * self.probs
        return x

    def _sweep(self, x: np.ndarray, b: np.ndarray | float, transposed: bool) -> np.ndarray:
        moved = (self.moves if transposed else self.moves.T) @ x
        return (1 - DAMPING) * x + DAMPING * (moved + b) / self.leaving

    def _iterate(self) -> np.ndarray | None:
        """Run from two starts until they agree, as a small residual may only mean slow mixing."""
        one, every = np.eye(1, len(self.states))[0] / self.leaving[0], 1 / self.leaving
        for sweep in range(1, MOST_SWEEPS):
            one, every = (self._sweep(x, 0, False) for x in (one, every))
            gap = np.abs(one / every * len(one) - 1).max()
            if gap < SETTLED:
                self.sweeps = 2 * sweep
                return every
            if sweep > FEWEST_SWEEPS and not gap < SETTLED ** (sweep / MOST_SWEEPS):
                break
        return None

    def _factorise(self) -> np.ndarray:
        """The visits to each state between two to an anchor, which must be among the busiest."""

        def without_pivoting(matrix: scipy.sparse.csr_array) -> Any:
            try:
                options = {"SymmetricMode": True}
                return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
            except RuntimeError as error:
                raise NoAnswerError("it mixes too slowly") from error

        diagonal: Any = scipy.sparse.diags_array
        fading = without_pivoting(diagonal(self.leaving * (1 + 1e-10)) - self.moves)
        anchor = np.argmax(fading.solve(np.ones_like(self.leaving), "T") * self.leaving)
        del fading
        others = self.others = np.arange(len(self.states)) != anchor
        self.factors = without_pivoting((diagonal(self.leaving) - self.moves)[others][:, others])

        # A slow chain magnifies rounding. Residuals with more digits repair that, or reveal it.
        moves = self.moves.astype(np.longdouble)
        weights, leaving = np.where(others, 0.0, 1.0), moves.sum(1)
        for _ in range(REFINEMENTS):
            change = self._any_solution(
                (moves.T @ weights - leaving * weights).astype(float), False
            )
            weights += change
            if (np.abs(change) <= TRUSTED * weights + NEGLIGIBLE).all():
                return np.maximum(weights, 0)
        raise NoAnswerError("it mixes too slowly")

    def _any_solution(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        x = np.zeros_like(b)
        if len(b) == 1 or not b.any():
            return x
        if not self.sweeps:
            x[self.others] = self.factors.solve(b[self.others], "N" if transposed else "T")
        for _ in range(self.sweeps):
            x = self._sweep(x, b, transposed)
        return x
