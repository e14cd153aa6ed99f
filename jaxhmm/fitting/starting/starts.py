"""Start values drawn from the data, for many starts and data sets at once."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates, filled
from jaxhmm.fitting.starting.guesses import Guesser, by_chains
from jaxhmm.host import replace, to_rank
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.effects import Regression
from jaxhmm.parameters.links import REAL, SIMPLEX

FEWEST_ROWS, MOST_ROWS = 256, 4096  # in a data set's sample
SAMPLED_ROWS = 2**18  # for all starts together, as far as those limits allow
NUMBERS_AT_ONCE = 2**22
LOWEST_LOGIT = -8.0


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
    guessers = [
        Guesser.of(*part, ends, size, len(seeds) * is_nested, rng)
        for part in by_chains(model, data)
    ]
    drawer = _Drawer(coordinates, seeds, guessers, rng)
    step = max(1, NUMBERS_AT_ONCE // max(guesser.size for guesser in guessers))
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


@dataclasses.dataclass(frozen=True)
class _Drawer:
    coordinates: Coordinates
    seeds: list[Any]
    guessers: list[Guesser]
    rng: np.random.Generator

    def draw(self, starts: np.ndarray, datasets: np.ndarray) -> np.ndarray:
        model, guesses = self.seeds[0], {}
        for guesser in self.guessers:
            members = guesser.members(starts, datasets)
            guesses |= guesser.families(members, datasets)
            if guesser is self.guessers[0]:
                guesses |= model.process.guesses(
                    guesser.moves(starts, members), guesser.sample, self.rng
                )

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
