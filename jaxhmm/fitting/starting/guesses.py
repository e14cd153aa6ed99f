"""Guesses from the data: a sample of rows is sorted into states, whose families then guess."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.distributions.streams import Streams, with_known
from jaxhmm.fitting.numbering import given_ranks, is_exchangeable
from jaxhmm.fitting.starting import sorting
from jaxhmm.fitting.starting.samples import start_rows
from jaxhmm.host import replace
from jaxhmm.models import HMM
from jaxhmm.models.base import KNOWN_STATES
from jaxhmm.models.structured import Structured

MOST_SORTED_STATES = 256
BLUR = 0.3  # of a coarse family's rows, the share that is spread over all states


def by_chains(model: HMM, data: Sequences) -> Iterator[tuple[HMM, tuple[int, ...], Sequences]]:
    """Streams that depend on the same chains: as a model, those chains' sizes, and their data."""
    seen = [model.stream_digits(k) for k in range(len(model.streams))]
    for digits in dict.fromkeys(seen):
        if digits is None:
            yield model, (model.n_states,), data
            continue
        streams = [k for k, own in enumerate(seen) if own == digits]
        names = tuple(model.streams.names[k] for k in streams)
        families = tuple(model.streams.families[k] for k in streams)
        observations = tuple(data.observations[k] for k in streams)
        part = replace(model, n_states=digits.size, streams=Streams(names, families), process=None)
        covariates = {name: x for name, x in data.covariates.items() if name != KNOWN_STATES}
        own = dataclasses.replace(data, observations=observations, covariates=covariates)
        if not own.any_observed().any():
            raise ValueError(f"The columns {list(names)} have no observations.")
        yield part, tuple(digits.shape[digit] for digit in digits.kept), own


def _features(model: HMM, sample: Sequences) -> np.ndarray:
    """`[datasets, features, rows]`, standardised, with 0 for the missing."""
    pairs = zip(model.streams.families, sample.observations, strict=True)
    x = np.concatenate([with_known(f, sample.covariates).summary(x) for f, x in pairs], -1)
    is_seen = np.isfinite(x)
    count = np.maximum(is_seen.sum(0), 1)
    x = np.where(is_seen, x - np.where(is_seen, x, 0).sum(0) / count, 0)
    sd = np.sqrt((x**2).sum(0) / count)
    return np.ascontiguousarray(np.moveaxis(x / np.where(sd > 0, sd, 1), 0, -1), np.float32)


@dataclasses.dataclass(frozen=True)
class Guesser:
    model: HMM
    shape: tuple[int, ...]
    sample: Sequences
    """With first axes of rows and data sets."""
    features: np.ndarray
    n_alike: int
    """How many first starts have the same guess in all states."""
    rng: np.random.Generator

    @classmethod
    def of(
        cls,
        model: HMM,
        shape: tuple[int, ...],
        data: Sequences,
        ends: np.ndarray,
        size: int,
        n_alike: int,
        rng: np.random.Generator,
    ) -> Self:
        rows = start_rows(data, ends, size, 4 * sorting.WINDOW, rng)
        sample = data.map_rows(lambda x: np.asarray(x[rows], np.float64))
        return cls(model, shape, sample, _features(model, sample), n_alike, rng)

    @property
    def size(self) -> int:
        """How many numbers one start takes."""
        widest = self.model.n_states * max(x[0, 0].size for x in self.sample.observations)
        return self.features.shape[2] * max(widest, self.features.shape[1])

    def families(self, members: np.ndarray, datasets: np.ndarray) -> dict[str, Any]:
        """The guesses of the streams' parameters, by name."""
        own, guesses = self.sample.map_rows(lambda x: x[:, datasets, None]), {}
        # One row more, spread over all, keeps a state from being empty or starting on a point.
        weights = np.moveaxis(members, -1, 0) + np.float64(1 / members.shape[-1])
        for family, x in zip(self.model.streams.families, own.observations, strict=True):
            blur = BLUR * weights.mean(-1, keepdims=True) if family.is_coarse else 0
            guesses |= with_known(family, own.covariates).estimates(x, weights + blur)
        return guesses

    def members(self, starts: np.ndarray, datasets: np.ndarray) -> np.ndarray:
        """`[starts, states, rows]`: how much each row belongs to each state."""
        model, x = self.model, self.features[datasets]
        n = model.n_states
        if n > MOST_SORTED_STATES:
            return np.ones((len(x), 1, x.shape[-1]), np.float32)  # the same guess for all
        if len(model.streams) > 1:  # later starts heed some streams more than others
            x = (
                x
                * np.where(starts[:, None] > 1, self.rng.random(x.shape[:2]), 1).astype(x.dtype)[
                    ..., None
                ]
            )
        is_coarse = all(family.is_coarse for family in model.streams.families)
        ways = sorting.FOR_LABELS if is_coarse else sorting.FOR_MEASUREMENTS
        labels = np.zeros(x[:, 0].shape, int)
        # Where the order of the states matters, the best way gets to try each in each rank.
        turns = starts if is_exchangeable(model) else np.maximum(starts + 1 - min(n, 5), 0)
        for way in dict.fromkeys(ways):
            chosen = np.isin(turns % len(ways), [k for k, other in enumerate(ways) if other is way])
            if chosen.any():
                labels[chosen] = way(x[chosen], n, self.rng)
        members = sorting.one_hot(labels, n)
        levels = (members * x[:, :1]).sum(-1) / np.maximum(members.sum(-1), 1)
        order = np.take_along_axis(np.argsort(levels, -1), self._ranks(starts), -1)
        members = members[np.arange(len(x))[:, None], order]

        if KNOWN_STATES in self.sample.covariates:
            allowed = np.moveaxis(self.sample.covariates[KNOWN_STATES][:, datasets] == 0, 0, -1)
            known = allowed & ~allowed.all(1, keepdims=True)
            members = np.where(
                known.any(-1, keepdims=True) & (starts % 2 == 0)[:, None, None], known, members
            )
        return np.where((starts < self.n_alike)[:, None, None], 1, members)

    def _ranks(self, starts: np.ndarray) -> np.ndarray:
        """Under constraints it matters which state gets which mean, and only the user may know."""
        model = self.model
        rising, given = np.arange(model.n_states), given_ranks(model)
        turns, n = starts if given is None else starts // 2, model.n_states
        laps = (turns // n)[:, None]
        shuffled = self.rng.permuted(np.tile(rising, (len(starts), 1)), axis=1)
        # In each lap every state gets every rank.
        ranks = np.select([laps == 0, laps == 1], [rising, rising[::-1]], shuffled)
        ranks = (ranks + turns[:, None]) % n
        if given is not None:
            ranks[starts % 2 == 0] = given
        elif len(self.shape) > 1:  # so that each outer state spans the range with its inner ones
            ranks = ranks[:, np.arange(n).reshape(self.shape[::-1]).T.ravel()]
        if any(p.spec.rules.increasing for p in model.parameters.values()):
            ranks[starts % 4 != 3] = rising
        return ranks

    def moves(self, starts: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Sticky at random, or in every fourth start as the sorted rows follow each other."""
        is_whole = self.model.process is not None and not isinstance(self.model.process, Structured)
        n = self.model.n_states if is_whole else members.shape[1]
        stay = np.where(starts > 0, self.rng.uniform(0.5, 0.95, len(starts)), 0.9)[:, None, None]
        counted = members[..., :-1] @ members[..., 1:].mT + 1
        counted = counted / counted.sum(-1, keepdims=True)
        return np.where(
            (starts[:, None, None] % 4 == 3) & (n == members.shape[1]),
            counted,
            stay * np.eye(n) + (1 - stay) / n,
        )
