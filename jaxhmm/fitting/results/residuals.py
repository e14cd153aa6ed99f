"""Pseudo-residuals: where each observation falls in its distribution given the others."""

import collections
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.host import special
from jaxhmm.kernels.jobs import OwnRowLeftOut
from jaxhmm.kernels.solve import solve
from jaxhmm.models import AbstractModel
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
        return collections.OrderedDict(model.tails(data)), solve(
            OwnRowLeftOut(given == "earlier"), "auto", model.chain(data)
        )

    streams, (log_likelihood, states) = in_precision_of(data.widest, compute, model, data)
    rng, log_sum, columns = np.random.default_rng(seed), special().logsumexp, {}
    for name, tails in streams.items():
        own = states if tails.at[0].shape[1] == states.shape[1] else _reported(model, states)
        weights = own + (tails.others if given == "others" else 0)
        share = SHARES.get(ties) or rng.random(len(states))
        with np.errstate(all="ignore"):
            weights = weights - log_sum(weights, -1, keepdims=True)
            before, at = jax.tree.map(
                lambda x, weights=weights: log_sum(weights + x, -1), tails[:2]
            )
            logs = np.logaddexp(np.log1p(-share) + np.array(before), np.log(share) + np.array(at))
        lower, upper = np.where(logs == -np.inf, LOWEST_LOG, logs)
        # The smaller tail has the digits.
        columns[name] = np.sign(upper - lower) * special().ndtri_exp(np.minimum(lower, upper))
    return log_likelihood, columns


def _reported(model: AbstractModel, logs: np.ndarray) -> np.ndarray:
    """The log-probabilities of the chain's states as those of the user's."""
    groups = [logs[:, model.reported_states == state] for state in range(model.n_states)]
    return np.stack([special().logsumexp(group, 1) for group in groups], 1)
