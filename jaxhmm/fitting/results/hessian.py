"""The observed information, exactly."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.objective import Penalty, learned_leaves, log_prior
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.hessian import hessian


def _chain_and_rest(
    point: Array, arguments: tuple[Coordinates, Sequences, Penalty | None]
) -> tuple[Chain, Any]:
    coordinates, data, penalty = arguments
    model = coordinates.model(point)
    extra = model.extra_log_likelihood(data)
    return model.chain(data), log_prior(model, penalty) + (0.0 if extra is None else extra)


def observed_information(
    coordinates: Coordinates, data: Sequences, point: np.ndarray, penalty: Penalty | None
) -> np.ndarray:
    """The negative Hessian of the log-likelihood of packed data, with any priors."""
    data = coordinates.template.distinct(data, np.array([0, len(data.lengths)]))[0]
    with jax.enable_x64(True):
        arguments = coordinates.anonymous(), data, penalty
        information = -hessian(_chain_and_rest, point, arguments, learned_leaves)
    if not np.isfinite(information).all():
        raise ValueError("The Hessian is not finite at the estimates.")
    is_idle = coordinates.idle()
    return np.where(is_idle | is_idle[:, None], 0, information + information.T) / 2
