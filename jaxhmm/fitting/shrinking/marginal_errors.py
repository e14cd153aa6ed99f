"""The uncertainty of a marginal fit, over its coefficients and then its log-sds.

The inner coefficients vary around their mode, and the mode moves with all that is estimated.
"""

from collections.abc import Callable

import numpy as np

from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.shrinking.laplace import Laplace
from jaxhmm.fitting.shrinking.outer import Outer

STEP = 3e-3  # about standard errors


def marginal_axes(
    problem: Problem, point: np.ndarray, principal_axes: Callable[..., tuple[np.ndarray, ...]]
) -> tuple[np.ndarray, np.ndarray]:
    """Independent directions in rows, and the information along each.

    `principal_axes(information, is_bounded)` gives these for a matrix.
    """
    laplace = Laplace(problem, point)
    first = laplace.first_mode(point)
    if first is None:
        raise ValueError("The smooths or random effects have no proper maximum at the estimates.")
    outer = Outer(laplace, first)

    def at(z: np.ndarray) -> np.ndarray:
        evaluation, mode = outer.evaluate(z)
        if mode is None:
            raise ValueError("The marginal likelihood is not finite beside the estimates.")
        return np.r_[evaluation.gradient, mode.point, mode.log_sds]

    size, centre = len(outer.start), at(outer.start)
    changes = np.array([at(outer.start + step) - centre for step in STEP * np.eye(size)]) / STEP
    information, moves = -(changes[:, :size] + changes[:, :size].T) / 2, changes[:, size:]

    # An sd of 0 is on a boundary, where its logarithm has no error and nothing else depends on it.
    is_idle, is_redundant = outer.is_idle, outer.is_redundant
    moves[is_idle] = np.eye(size, moves.shape[1], moves.shape[1] - size)[is_idle]
    information[is_idle] = information[is_redundant] = 0
    axes, sizes = principal_axes(information, outer.is_bounded)
    sizes[is_redundant] = 0

    inner = laplace.places.inner
    around = np.zeros((len(inner), moves.shape[1]))
    around[:, inner] = first.root.times(np.eye(len(inner))).T
    return np.r_[axes @ moves, around], np.r_[sizes, np.ones(len(inner))]
