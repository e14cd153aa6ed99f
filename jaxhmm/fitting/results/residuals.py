"""Pseudo-residuals: where each observation falls in its distribution given the others."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Log
from jaxhmm.data import Sequences
from jaxhmm.host import special
from jaxhmm.kernels.jobs import OwnRowLeftOut
from jaxhmm.kernels.solve import solve
from jaxhmm.models import AbstractModel
from jaxhmm.models.base import StreamTails
from jaxhmm.precision import in_precision_of

SHARES = {"middle": 0.5, "upper": 1.0}
LOWEST_LOG = float(np.log(np.finfo(float).tiny))  # of a tail that has underflowed


def pseudo_residuals(
    model: AbstractModel, data: Sequences, given: str, ties: str, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each sequence's log-likelihood, and each stream's residuals in the packed rows."""
    if given not in ("others", "earlier"):
        raise ValueError(f'given must be "others" or "earlier", not {given!r}.')
    if ties not in ("random", *SHARES):
        raise ValueError(f'ties must be "random", "middle" or "upper", not {ties!r}.')

    def compute(model: AbstractModel, data: Sequences) -> Any:
        job, rng = OwnRowLeftOut(given == "earlier"), np.random.default_rng(seed)
        (log_likelihood, states), sides = solve(job, "auto", model.chain(data)), OrderedDict()
        for name, tails in model.tails(data).items():
            own = states if tails.at[0].shape[1] == states.shape[1] else _reported(model, states)
            tails = tails if given == "others" else tails._replace(others=0.0)
            sides[name] = _sides(own, tails, SHARES.get(ties) or rng.random(len(states)))
        return log_likelihood, sides

    log_likelihood, sides = in_precision_of(data.widest, compute, model, data)
    return log_likelihood, {name: _normal_quantiles(*own) for name, own in sides.items()}


@jax.jit
def _sides(states: Array, tails: StreamTails, share: Any) -> tuple[Array, Array]:
    """The logarithms of the mass below and above a point that is this share into each value's."""
    weights, log = states + tails.others, Log()

    def mixed(before: Array, at: Array) -> Array:
        within = jnp.logaddexp(
            jnp.log1p(-share) + log.sum(weights + before, 1),
            jnp.log(share) + log.sum(weights + at, 1),
        )
        return jnp.where(within == -jnp.inf, LOWEST_LOG, within - log.sum(weights, 1))

    return mixed(tails.before[0], tails.at[0]), mixed(tails.before[1], tails.at[1])


def _normal_quantiles(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """From the smaller tail, which has the digits."""
    return np.sign(upper - lower) * special().ndtri_exp(np.minimum(lower, upper))


def _reported(model: AbstractModel, logs: Array) -> Array:
    """The log-probabilities of the chain's states as those of the user's."""
    groups = [logs[:, model.reported_states == state] for state in range(model.n_states)]
    return jnp.stack([Log().sum(group, 1) for group in groups], 1)
