"""An HMM's streams together: their log-densities for the engine, and their tails for residuals."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxhmm.data import Sequences
from jaxhmm.distributions import AbstractDistribution
from jaxhmm.distributions.streams import at_rows, block_scores
from jaxhmm.models.base import KNOWN_STATES, StreamTails
from jaxhmm.models.digits import Digits

Seen = tuple[Digits | None, ...]
"""The part of the state that each stream depends on; None for all of it."""


def _spread(digits: Digits | None, tree: PyTree) -> PyTree:
    """From a second axis of a part's states to one of whole states."""
    return tree if digits is None else jax.tree.map(lambda x: digits.spread(x, 1), tree)


@dataclasses.dataclass(frozen=True)
class LogDensities:
    """The function of the emissions' term. Equal ones share their compilations."""

    seen: Seen
    reported: Digits | None

    def __call__(self, params: PyTree, rows: PyTree) -> Array:
        (families, zeros), (observations, encoded, known) = params, rows
        terms = [] if zeros is None else [zeros]  # their gradient counts the visits
        if known is not None:
            terms.append(jnp.where(jnp.isnan(known), 0, known))
        for family, x, digits in zip(families, observations, self.seen, strict=True):
            terms.append(_spread(digits, block_scores(family, x, encoded)))
        return _spread(self.reported, functools.reduce(jnp.add, terms))


@functools.partial(jax.jit, static_argnums=2)
def stream_tails(
    families: tuple[AbstractDistribution, ...], data: Sequences, seen: Seen
) -> list[StreamTails]:
    each = []
    for family, x, digits in zip(families, data.observations, seen, strict=True):
        family, x = at_rows(family, data), x[:, None]
        at, has_ties = family.tails(x), family.support.is_discrete or family.atoms
        before = family.tails(x, before=True) if has_ties else at
        each.append(_spread(digits, (before, at, family.score(x))))
    scores, known = [score for *_, score in each], data.covariates.get(KNOWN_STATES, 0.0)
    return [
        StreamTails(before, at, sum(scores[:k] + scores[k + 1 :], known))
        for k, (before, at, _) in enumerate(each)
    ]
