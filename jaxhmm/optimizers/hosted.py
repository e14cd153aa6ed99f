"""L-BFGS for a function that cannot be traced, such as one with a search inside it."""

from collections.abc import Callable

import jax
import numpy as np

from jaxhmm.optimizers import lbfgs
from jaxhmm.optimizers.objective import Evaluation, Status

_advance = jax.jit(lbfgs._advance)


def climb_from_host(
    evaluate: Callable[[np.ndarray], Evaluation],
    point: np.ndarray,
    longest: np.ndarray,
    tolerance: float,
    rounds: int,
) -> tuple[lbfgs.Climb, list[float]]:
    """Maximise in float64, for at most this many rounds. Also give each round's value."""
    with jax.enable_x64(True):
        climb, values = lbfgs.begin(point), []
        while len(values) < rounds and climb.status == Status.RUNNING:
            at_trial = evaluate(np.asarray(climb.trial))
            values.append(float(at_trial.value))
            climb = jax.tree.map(np.asarray, _advance(climb, at_trial, longest, tolerance))
    return climb, values
