"""Start values drawn from the data, for many starts and data sets at once.

A start sorts a sample of the rows into states, and lets each family guess from its states' rows.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.distributions.streams import with_known
from jaxhmm.fitting import sorting
from jaxhmm.fitting.coordinates import Coordinates, filled
from jaxhmm.fitting.numbering import given_ranks, is_exchangeable
from jaxhmm.fitting.samples import start_rows
from jaxhmm.host import replace, to_rank
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.models.base import KNOWN_STATES
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.effects import Regression
from jaxhmm.parameters.links import REAL, SIMPLEX

FEWEST_ROWS, MOST_ROWS = 256, 4096  # in a data set's sample
SAMPLED_ROWS = 2**18  # for all starts together, as far as those limits allow
NUMBERS_AT_ONCE = 2**22
MOST_SORTED_STATES = 256
LOWEST_LOGIT = -8.0
BLUR = 0.3  # of a coarse family's rows, the share that is spread over all states


def draw_starts(
    coordinates: Coordinates,
    seeds: list[AbstractModel],
    data: Sequences,
    ends: np.ndarray,
    count: int,
    rng: np.random.Generator,
    is_nested: bool = False,
) -> np.ndarray:
    """`[count, datasets, coefficients]`. The first starts keep the values that `seeds` have.

    If those come from a smaller model, what they lack starts the same in all states.
    """
    n_datasets, model = len(ends) - 1, seeds[0]
    starts, datasets = np.divmod(np.arange(count * n_datasets), n_datasets)
    if not isinstance(model, HMM):
        points = _jittered(coordinates, filled(model.with_guesses(data)), starts > 0, rng)
        return points.reshape(count, n_datasets, -1)

    size = np.clip(SAMPLED_ROWS // len(starts), FEWEST_ROWS, MOST_ROWS)
    rows = start_rows(data, ends, size, 4 * sorting.WINDOW, rng)
    sample = data.map_rows(lambda x: np.asarray(x[rows], np.float64))
    drawer = _Drawer(coordinates, seeds, sample, _features(model, sample), is_nested, rng)
    width = max(
        model.n_states * max(x[0, 0].size for x in sample.observations), drawer.features.shape[1]
    )
    step = max(1, NUMBERS_AT_ONCE // (len(rows) * width))
    with np.errstate(all="ignore"):
        parts = [
            drawer.draw(starts[k : k + step], datasets[k : k + step])
            for k in range(0, len(starts), step)
        ]
    return np.concatenate(parts).reshape(count, n_datasets, -1)


def _jittered(
    coordinates: Coordinates,
    template: AbstractModel,
    is_moved: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """For a model that cannot guess: its own values, and random steps away from them."""

    def spread(parameter: Parameter) -> Any:
        own = np.abs(parameter.coefficients)
        return np.where(own > 0, own / 2, 1) if parameter.link == REAL else 1.0

    spreads = coordinates.per_coefficient(template, spread, lambda *_: 0.3, 0.0)
    noise = rng.normal(size=(len(is_moved), len(spreads)))
    return coordinates.vector(template) + is_moved[:, None] * spreads * noise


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
class _Drawer:
    coordinates: Coordinates
    seeds: list[Any]
    sample: Sequences
    """With first axes of rows and data sets."""
    features: np.ndarray
    is_nested: bool
    rng: np.random.Generator

    def draw(self, starts: np.ndarray, datasets: np.ndarray) -> np.ndarray:
        model: HMM = self.seeds[0]
        members = self._members(starts, datasets)
        own = self.sample.map_rows(lambda x: x[:, datasets, None])
        # One row more, spread over all, keeps a state from being empty or starting on a point.
        weights = np.moveaxis(members, -1, 0) + np.float64(1 / members.shape[-1])
        guesses = {"transition": self._moves(starts, members)} if model.process.is_dense else {}
        for family, x in zip(model.streams.families, own.observations, strict=True):
            blurred = (
                weights + BLUR * weights.mean(-1, keepdims=True) if family.is_coarse else weights
            )
            guesses |= with_known(family, own.covariates).estimates(x, blurred)

        def fill(parameter: Parameter) -> Parameter:
            if parameter.network:
                return model.parameters[parameter.name]
            if not parameter.is_estimated:
                return parameter
            started = self._started(parameter, guesses.get(parameter.name), starts)
            for k, seed in enumerate(self.seeds):
                started = _keeping_given(started, seed.parameters[parameter.name], starts == k)
            return started

        return self.coordinates.vector(
            map_parameters(fill, self.coordinates.template), starts.shape
        )

    def _members(self, starts: np.ndarray, datasets: np.ndarray) -> np.ndarray:
        """`[starts, states, rows]`: how much each row belongs to each state."""
        model, x = self.seeds[0], self.features[datasets]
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
        return np.where((self.is_nested & (starts < len(self.seeds)))[:, None, None], 1, members)

    def _ranks(self, starts: np.ndarray) -> np.ndarray:
        """Under constraints it matters which state gets which mean, and only the user may know."""
        model = self.seeds[0]
        rising, given = np.arange(model.n_states), given_ranks(model)
        turns, n = starts if given is None else starts // 2, model.n_states
        laps = (turns // n)[:, None]
        shuffled = self.rng.permuted(np.tile(rising, (len(starts), 1)), axis=1)
        # In each lap every state gets every rank.
        ranks = np.select([laps == 0, laps == 1], [rising, rising[::-1]], shuffled)
        ranks = (ranks + turns[:, None]) % n
        if given is not None:
            ranks[starts % 2 == 0] = given
        if any(p.spec.rules.increasing for p in model.parameters.values()):
            ranks[starts % 4 != 3] = rising
        return ranks

    def _moves(self, starts: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Sticky at random, or in every fourth start as the sorted rows follow each other."""
        n = self.seeds[0].n_states
        stay = np.where(starts > 0, self.rng.uniform(0.5, 0.95, len(starts)), 0.9)[:, None, None]
        counted = members[..., :-1] @ members[..., 1:].mT + 1
        counted = counted / counted.sum(-1, keepdims=True)
        return np.where(
            (starts[:, None, None] % 4 == 3) & (n <= MOST_SORTED_STATES),
            counted,
            stay * np.eye(n) + (1 - stay) / n,
        )

    def _started(self, parameter: Parameter, guess: Any, starts: np.ndarray) -> Parameter:
        """The parameter whose value at its covariates' means is the guess."""
        shape = (len(starts), *parameter.layout.shape)
        eta = (
            np.zeros(shape)
            if guess is None
            else _on_link_scale(parameter, np.broadcast_to(guess, shape))
        )
        effects = list(
            parameter.with_slopes(lambda e: np.zeros((len(starts), *e.slopes.shape))).effects
        )
        for k, scale in enumerate(self.coordinates.scales.get(parameter.name, ())):
            if isinstance(effect := effects[k], Regression):
                wanted = effect.layout.average(
                    parameter.layout.relative(eta) - effect.shift(scale.means, ())
                )
                effects[k] = replace(effect, slopes=scale.unit[:, None] * wanted[:, None])
        started = replace(parameter, effects=tuple(effects))
        return started.with_eta(eta - started.shift(self.coordinates.means(parameter)))


def _on_link_scale(parameter: Parameter, guess: np.ndarray) -> np.ndarray:
    """A guess, moved inside the parameter's range and into its order."""
    link = parameter.link
    if parameter.spec.rules.bounds is not None:
        width = link.upper - link.lower
        margin = 0.02 * (width if np.isfinite(width) else np.ptp(guess) or np.abs(guess).max() or 1)
        guess = np.clip(guess, link.lower + margin, link.upper - margin)
    eta = link.to_real(guess)
    if link.is_probability:
        eta = np.clip(eta, LOWEST_LOGIT, None if link == SIMPLEX else -LOWEST_LOGIT)
    eta = np.where(np.isfinite(eta), eta, 0)
    if parameter.spec.rules.increasing:
        steps = to_rank(np.arange(eta.shape[1]), eta.ndim - 1)
        eta = np.sort(eta, 1) + 0.01 * (np.ptp(eta) or 1) * steps
    return eta


def _keeping_given(started: Parameter, given: Parameter, is_kept: np.ndarray) -> Parameter:
    """In some starts, the values that the user gave, with 0 for any slopes that were left out."""
    if given.coefficients is None or not is_kept.any():
        return started
    lacks_slopes = any(effect.slopes is None for effect in given.slope_effects)
    if lacks_slopes and not given.layout.n_free:
        return started
    given = given.anchored(False).with_slopes(
        lambda e: np.zeros(1) if e.slopes is None else e.slopes
    )
    return jax.tree.map(
        lambda new, old: np.where(to_rank(is_kept, new.ndim), old, new) if new.ndim > 1 else new,
        started,
        given,
    )
