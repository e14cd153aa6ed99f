"""Pseudo-residuals: where each observation falls in its distribution given the others."""

import operator
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Log
from jaxhmm.data import Sequences
from jaxhmm.host import on_threads, special
from jaxhmm.kernels.jobs import OwnRowLeftOut
from jaxhmm.kernels.solve import solve
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.models.base import StreamTails
from jaxhmm.precision import in_precision_of

SHARES = {"middle": 0.5, "upper": 1.0}
ROWS_AT_ONCE = 2**15  # so that the tails of an HMM, which are each of one row, stay in cache
LOWEST_LOG = float(np.log(np.finfo(float).tiny))  # of a tail that has underflowed


def pseudo_residuals(
    model: AbstractModel, data: Sequences, given: str, ties: str, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each sequence's log-likelihood, and each stream's residuals in the packed rows."""
    if given not in ("others", "earlier"):
        raise ValueError(f'given must be "others" or "earlier", not {given!r}.')
    if ties not in ("random", *SHARES):
        raise ValueError(f'ties must be "random", "middle" or "upper", not {ties!r}.')

    def weigh(model: AbstractModel, data: Sequences) -> Any:
        return solve(OwnRowLeftOut(given == "earlier"), "auto", model.chain(data))

    def sides(model: AbstractModel, data: Sequences, states: Array, first: int) -> Any:
        each, rng = OrderedDict(), np.random.default_rng([seed, first])  # JAX sorts plain dicts
        for name, tails in model.tails(data).items():
            own = states if tails.at[0].shape[1] == states.shape[1] else _reported(model, states)
            tails = tails if given == "others" else tails._replace(others=0.0)
            each[name] = _sides(own, tails, SHARES.get(ties) or rng.random(len(states)))
        return each

    def of_block(first: int) -> dict[str, np.ndarray]:
        start = min(first, len(states) - size)  # all of one size
        rows = slice(start, start + size)
        part = data.map_rows(operator.itemgetter(rows))
        each = in_precision_of(data.widest, sides, model, part, states[rows], first)
        return {name: _normal_quantiles(*own)[first - start :] for name, own in each.items()}

    log_likelihood, states = in_precision_of(data.widest, weigh, model, data)
    size = min(len(states), ROWS_AT_ONCE) if isinstance(model, HMM) else len(states)
    blocks = [of_block(0), *on_threads(of_block, range(size, len(states), size))]
    return log_likelihood, {name: np.concatenate([x[name] for x in blocks]) for name in blocks[0]}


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
