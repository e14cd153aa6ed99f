"""Start values drawn from the data.

A start sorts a sample of the rows into states, and gives each state its rows' moments. The ways of
sorting take turns, since each finds states that the others miss.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences, read_sequences
from jaxhmm.models import HMM
from jaxhmm.parameters import AbstractParameter, Simplex
from jaxhmm.parameters.base import is_parameter

SAMPLE = 8192
WINDOW = 16  # rows over which the local spread is taken


def sample_windows(
    values: np.ndarray, size: int, width: int, rng: np.random.Generator
) -> np.ndarray:
    """About `size` rows in runs of `width`. They hold the extremes, where a rare state may be."""
    if len(values) <= size + 3 * width:
        return values
    drawn = rng.choice(len(values) // width, size // width, replace=False)
    chosen = np.union1d(drawn, np.r_[0, np.nanargmin(values), np.nanargmax(values)] // width)
    rows = (width * chosen[:, None] + np.arange(width)).ravel()
    return values[rows[rows < len(values)]]


def _cut(feature: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(feature, np.cumsum(shares)[:-1]), feature)


def _by_quantiles(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    return _cut(x, rng.dirichlet(np.full(n, 3.0)))


def _by_clusters(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """k-means from the seeds of k-means++, which finds rare states far from the others."""
    centres, distances = [rng.choice(x)], np.full(len(x), np.inf)
    for _ in range(n - 1):
        distances = np.minimum(distances, (x - centres[-1]) ** 2)
        centres.append(rng.choice(x, p=distances / distances.sum() if distances.any() else None))
    centres, labels = np.sort(centres), np.zeros(len(x), int)
    for _ in range(8):
        labels = np.searchsorted((centres[1:] + centres[:-1]) / 2, x)
        sizes = np.bincount(labels, minlength=n)
        centres = np.where(sizes, np.bincount(labels, x, n) / np.maximum(sizes, 1), centres)
    return labels


def _by_spread(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """For states that share a mean."""
    spread = np.convolve(np.abs(x - np.median(x)), np.ones(min(WINDOW, len(x))), mode="same")
    return _cut(spread, rng.dirichlet(np.full(n, 5.0)))


SORTINGS: tuple[Callable[[np.ndarray, int, np.random.Generator], np.ndarray], ...] = (
    _by_clusters,
    _by_quantiles,
    _by_clusters,
    _by_quantiles,
    _by_spread,
)


def _moments(x: np.ndarray, labels: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """The mean and sd of each label's rows, by rising mean. No state starts on a point."""
    groups = [x[labels == label] for label in range(n)]
    means = np.array([group.mean() if len(group) else rng.choice(x) for group in groups])
    sds = np.array([group.std() if len(group) > 2 and np.ptp(group) else 0 for group in groups])
    sds = np.where(sds > 0, 1.5 * sds, x.std() or np.abs(x[0]) or 1)
    return np.stack([means, sds])[:, np.argsort(means)]


def state_ranks(model: HMM) -> np.ndarray | None:
    """The rank of each state's mean, if the user has given values that tell them apart."""
    try:
        means = model.emissions.means()
    except ValueError:
        return None
    return np.argsort(np.argsort(means, kind="stable")) if np.ptp(means) else None


def draw_starts(model: HMM, data: Sequences, count: int, rng: np.random.Generator) -> list[HMM]:
    """Models with every value filled in. The first keeps the values that the user gave."""
    n, ranks = model.n_states, state_ranks(model)
    observed = sample_windows(data.values[~np.isnan(data.values)], 16 * SAMPLE, 4 * WINDOW, rng)
    starts = []
    for i in range(count):
        x = sample_windows(observed, SAMPLE, 4 * WINDOW, rng)
        moments = _moments(x, SORTINGS[i % len(SORTINGS)](x, n, rng), n, rng)
        # Under constraints it matters which state gets which mean, and only the user may know.
        if ranks is not None and i % 2 == 0:
            moments = moments[:, ranks]
        elif i > 0:
            moments = moments[:, rng.permutation(n) if i > 1 else slice(None, None, -1)]
        stay = rng.uniform(0.5, 0.95) if i else 0.9
        starts.append(_filled(model, moments, stay, keep_given=i == 0))
    return starts


def _filled(model: HMM, moments: np.ndarray, stay: float, keep_given: bool) -> HMM:
    n, family = model.n_states, model.emissions
    guesses = {family.parameters[k].name: v for k, v in family.from_moments(*moments).items()}
    guesses |= {"transition": stay * np.eye(n) + (1 - stay) / n, "initial": np.ones(n)}

    def fill(parameter: AbstractParameter) -> AbstractParameter:
        if parameter.is_fixed or (keep_given and parameter.coefficients is not None):
            return parameter
        guess = guesses[parameter.name]
        return parameter.with_value(
            guess * parameter.allowed if isinstance(parameter, Simplex) else guess
        )

    return jax.tree.map(fill, model, is_leaf=is_parameter)


def prepare(model: HMM, data: Any, lengths: Any) -> tuple[HMM, Sequences, Sequences]:
    """The model on the host in float64, the data as given, and the data packed, all checked."""
    if not isinstance(model, HMM):
        raise TypeError(f"model must be a jh.HMM, not a {type(model).__name__}.")
    given = read_sequences(data, lengths)
    model.emissions.check_support(given)
    packed = given.packed()
    if np.isnan(packed.values).all():
        raise ValueError("The data have no observations: every row is missing.")
    return jax.tree.map(lambda x: np.array(x, np.float64), model), given, packed


def initialize(model: HMM, data: Any, *, lengths: Any = None, seed: int = 0) -> HMM:
    """Fill in the values that a model leaves out, as a start for your own training loop."""
    model, _, packed = prepare(model, data, lengths)
    return draw_starts(model, packed, 1, np.random.default_rng(seed))[0]
