"""L-BFGS for a function that cannot be traced, such as one with a search inside it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.optimizers import lbfgs
from jaxhmm.optimizers.objective import Evaluation, Status
from jaxhmm.precision import cast_to

_advance = jax.jit(lbfgs.advance)


class Summit(NamedTuple):
    status: Status
    at_point: Evaluation
    found: Any
    """What the function gave there beside its evaluation; None if it was nowhere finite."""
    values: list[float]
    """Of each round."""


def on_host(value: Any, gradient: Any, curvature: Any = 1.0, escape: Any = 0.0) -> Evaluation:
    """An evaluation of NumPy arrays."""
    parts: Any = np.float64(value), *np.broadcast_arrays(gradient, curvature, escape)
    return Evaluation(*parts)


def climb_from_host(
    evaluate: Callable[[np.ndarray], tuple[Evaluation, Any]],
    point: np.ndarray,
    longest: Any,
    tolerance: float,
    rounds: int,
    enough: float = np.inf,
) -> Summit:
    """Maximise in the point's precision, for at most this many rounds or until a rise is enough."""
    with jax.enable_x64(point.dtype == np.float64):
        climb, found, values = lbfgs.begin(point), None, []
        while len(values) < rounds and climb.status == Status.RUNNING:
            at_trial, own = evaluate(np.asarray(climb.trial))
            values.append(float(at_trial.value))
            at_trial = cast_to(point.dtype, at_trial)
            climb = jax.device_get(_advance(climb, at_trial, longest, point.dtype.type(tolerance)))
            is_accepted = at_trial.value > -np.inf and at_trial.value == climb.at_point.value
            if is_accepted and np.array_equal(at_trial.gradient, climb.at_point.gradient):
                found = own
            if values[-1] - values[0] >= enough:
                break
    return Summit(Status(int(climb.status)), climb.at_point, found, values)
