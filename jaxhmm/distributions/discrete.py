"""Families of counts and of labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import Log, safe_log
from jaxhmm.data import Table
from jaxhmm.data.cells import as_labels, renumber
from jaxhmm.data.table import title
from jaxhmm.distributions import special
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape, beta_from_moments, dirichlet_information
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import BINARY, COUNTS, Support
from jaxhmm.host import namespace, replace
from jaxhmm.idioms import UNROLLED_STATES
from jaxhmm.limits import check_size
from jaxhmm.parameters.links import POSITIVE, PROBABILITY, SIMPLEX
from jaxhmm.precision import is_traced

MOST_LABELS = 100_000
MOST_SUMMED_TRIALS = 10_000


class Poisson(AbstractDistribution):
    """For counts."""

    rate = Natural(POSITIVE)
    support, guess_is_exact = COUNTS, True

    def __init__(self, rate: Any = None):
        super().__init__(rate)

    def derive(self) -> PyTree:
        return self.rate, jnp.log(self.rate)

    def features(self, x: Any) -> tuple[Any, ...]:
        count = namespace(x).maximum(x, 1)
        return namespace(x).log(count), special.gamma_remainder(count)

    def log_density(self, x: Array, *features: Any) -> Array:
        (rate, log_rate), (log_count, remainder) = self.constants, features
        count = jnp.maximum(x, 1)
        misfit = count * special.deviance((rate - count) * (1 / count), log_rate - log_count)
        return jnp.where(x == 0, -rate, -(remainder + log_count) - misfit)

    def log_tails(self, x: Array) -> Tails:
        upper, lower = special.gamma_tails(x + 1, self.rate)
        return lower, upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.poisson(key, self.rate, shape).astype(float)

    def means(self) -> Any:
        return self.rate

    def information(self) -> dict[str, Any]:
        return {"rate": self.rate}


class NegativeBinomial(AbstractDistribution):
    """For overdispersed counts. Its variance is `mean + mean ** 2 / size`."""

    mean, size = Natural(POSITIVE), Natural(POSITIVE)
    support = COUNTS

    def __init__(self, mean: Any = None, size: Any = None):
        super().__init__(mean, size)

    def derive(self) -> PyTree:
        size = self.size
        return size, special.gamma_remainder(size), jnp.log(self.mean), jnp.log1p(self.mean / size)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (special.log_gamma(x + 1) + x,)

    def log_density(self, x: Array, *features: Any) -> Array:
        size, remainder, log_mean, log_excess = self.constants
        # This is `log_rising` with its constants taken out, as it tends to the Poisson's.
        gain = (size + x) * (jnp.log1p(x / size) - log_excess)
        return special.gamma_remainder(size + x) - remainder + gain + x * log_mean - features[0]

    def log_tails(self, x: Array) -> Tails:
        total = self.size + self.mean
        lower, upper = special.beta_tails(self.size, x + 1, self.size / total, self.mean / total)
        # Truncation at 1 is common, and this form keeps its digits however large the size.
        at_zero = -self.size * jnp.log1p(self.mean / self.size)
        return jnp.where(x == 0, at_zero, lower), jnp.where(
            x == 0, special.log_complement(at_zero), upper
        )

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        rate = jax.random.gamma(first, self.size, shape) * self.mean / self.size
        return jax.random.poisson(second, rate).astype(float)

    def means(self) -> Any:
        return self.mean

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd(x)
        return {"mean": mean, "size": 1 / ((sd**2 - mean) / mean**2).clip(0.1, 100)}

    def information(self) -> dict[str, Any]:
        share = self.mean / (self.mean + self.size)
        return {"mean": self.size * share, "size": 0.5 * share**2}


class Geometric(AbstractDistribution):
    """For the number of failures, from 0 up, before a success of probability `prob`."""

    prob = Natural(PROBABILITY)
    support, guess_is_exact = COUNTS, True

    def __init__(self, prob: Any = None):
        super().__init__(prob)

    def log_density(self, x: Array, *_: Any) -> Array:
        success, failure = self.logs("prob")
        return success + special.times_log(x, failure)

    def log_tails(self, x: Array) -> Tails:
        upper = (x + 1) * self.logs("prob")[1]
        return special.log_complement(upper), upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jnp.floor(jax.random.exponential(key, shape) / -self.logs("prob")[1])

    def means(self) -> Any:
        return 1 / self.prob - 1

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"prob": 1 / (1 + average(x))}

    def information(self) -> dict[str, Any]:
        return {"prob": jnp.exp(self.logs("prob")[1])}


class Bernoulli(AbstractDistribution):
    """For 0 and 1, or False and True. `prob` is that of 1."""

    prob = Natural(PROBABILITY)
    support, guess_is_exact, is_coarse = BINARY, True, True

    def __init__(self, prob: Any = None):
        super().__init__(prob)

    def log_density(self, x: Array, *_: Any) -> Array:
        success, failure = self.logs("prob")
        return jnp.where(x == 1, success, failure)

    def log_tails(self, x: Array) -> Tails:
        success, failure = self.logs("prob")
        return failure, success

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.bernoulli(key, self.prob, shape).astype(float)

    def means(self) -> Any:
        return self.prob

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"prob": average(x)}

    def information(self) -> dict[str, Any]:
        return {"prob": self.variance_of("prob")}


class AbstractSuccesses(AbstractDistribution):
    """Successes in `trials`, which is one number or `jh.column(name)`."""

    trials = Natural(known=True)
    support = dataclasses.replace(COUNTS, description="whole numbers from 0 to its trials")

    def __init__(self, trials: Any, *others: Any):
        super().__init__(trials, *others)

    def admits(self, x: np.ndarray) -> Any:
        return COUNTS.contains(x) & COUNTS.contains(self.trials - x)

    def log_choices(self, x: Any) -> Any:
        failures = namespace(x, self.trials).maximum(self.trials - x, 0)
        log_gamma = special.log_gamma
        choices = log_gamma(x + failures + 1) - log_gamma(x + 1) - log_gamma(failures + 1)
        return namespace(choices).where(x > self.trials, -np.inf, choices)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (self.log_choices(x),)

    def summary(self, x: np.ndarray) -> np.ndarray:
        return (x / np.maximum(self.trials, 1))[..., None]


def successes_tails(x: Array, trials: Array, success: Array, failure: Array) -> Tails:
    is_all = x >= trials
    lower, upper = special.beta_tails(jnp.where(is_all, 1, trials - x), x + 1, failure, success)
    return jnp.where(is_all, 0, lower), jnp.where(is_all, -jnp.inf, upper)


class Binomial(AbstractSuccesses):
    """For successes in `trials`, which is one number or `jh.column(name)`."""

    prob = Natural(PROBABILITY)
    guess_is_exact = True

    def __init__(self, trials: Any, prob: Any = None):
        super().__init__(trials, prob)

    def log_density(self, x: Array, *features: Any) -> Array:
        (success, failure), failures = self.logs("prob"), jnp.maximum(self.trials - x, 0)
        return features[0] + special.times_log(x, success) + special.times_log(failures, failure)

    def log_tails(self, x: Array) -> Tails:
        return successes_tails(x, self.trials, self.prob, jnp.exp(self.logs("prob")[1]))

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.binomial(key, self.trials, self.prob, shape)

    def means(self) -> Any:
        return self.trials * self.prob

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"prob": average(x) / average(self.trials + 0 * x)}

    def information(self) -> dict[str, Any]:
        return {"prob": self.trials * self.variance_of("prob")}


class BetaBinomial(AbstractSuccesses):
    """For overdispersed successes, whose probability is `Beta(shape1, shape2)` in each row."""

    shape1, shape2 = Natural(POSITIVE), Natural(POSITIVE)

    def __init__(self, trials: Any, shape1: Any = None, shape2: Any = None):
        super().__init__(trials, shape1, shape2)

    def log_density(self, x: Array, *features: Any) -> Array:
        a, b, failures = self.shape1, self.shape2, jnp.maximum(self.trials - x, 0)
        binomial = features[0] + x * jnp.log(a / (a + b)) + failures * jnp.log(b / (a + b))
        rising = special.log_rising
        return binomial + rising(a, x) + rising(b, failures) - rising(a + b, x + failures)

    def log_tails(self, x: Array) -> Tails:
        """A sum over the outcomes, in a loop of fixed length so that it has a derivative."""
        most = lax.stop_gradient(jnp.max(self.trials))

        def add(tails: Array, k: Array) -> tuple[Array, None]:
            def with_term() -> Array:
                term = jnp.exp(self.log_density(k, self.log_choices(k)))
                return tails + jnp.stack([term * (k <= x), term * (k > x)])

            return lax.cond(k <= most, with_term, lambda: tails), None

        zeros = jnp.zeros((2, *jnp.shape(x + self.means())), x.dtype)
        outcomes = jnp.arange(MOST_SUMMED_TRIALS + 1, dtype=x.dtype)
        tails, _ = lax.scan(jax.checkpoint(add), zeros, outcomes)  # pyright: ignore[reportPrivateImportUsage]
        lower, upper = jnp.where(self.trials > MOST_SUMMED_TRIALS, jnp.nan, safe_log(tails))
        return lower, upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        prob = jax.random.beta(first, self.shape1, self.shape2, shape)
        return jax.random.binomial(second, self.trials, prob, shape)

    def means(self) -> Any:
        return self.trials * self.shape1 / (self.shape1 + self.shape2)

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd((x + 0.5) / (self.trials + 1))
        return beta_from_moments(mean, sd**2 + 0.01 * mean * (1 - mean))

    def information(self) -> dict[str, Any]:
        total = self.shape1 + self.shape2
        seen = self.trials / (self.trials + total)  # the share of the variance that is the beta's
        return {
            name: seen * dirichlet_information(getattr(self, name), total)
            for name in ("shape1", "shape2")
        }


class Categorical(AbstractDistribution):
    """For labels. `probs` is `[N, K]`, in the order of `labels`.

    Labels that are left out are 0 to K - 1 if `probs` is given. Otherwise they are those in the
    data, sorted or in a categorical column's own order.
    """

    probs = Natural(SIMPLEX, axes=1)
    labels: tuple[Any, ...] | None = eqx.field(static=True)
    guess_is_exact, is_coarse = True, True

    def __init__(self, probs: Any = None, labels: Sequence[Any] | None = None):
        super().__init__(probs)
        size = super().length()
        if labels is None:
            self.labels = None if size is None else tuple(range(size))
            return
        self.labels = tuple(as_labels(np.array(list(labels), object), sort=False)[1])
        if len(self.labels) != len(labels) or size not in (None, len(labels)):
            raise ValueError(f"Categorical needs {size or ''} distinct labels, not {list(labels)}.")

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        last = len(self.labels or ()) - 1
        return dataclasses.replace(
            COUNTS,
            description=f"whole numbers from 0 to {last}",
            contains=lambda x: COUNTS.contains(x) & (x <= last),
            upper=last,
        )

    def length(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        """Observations as places among the labels."""
        cells, labels = table.cells(columns[0]), self.labels
        are_places = labels is not None and labels == tuple(range(len(labels)))
        if is_traced((cells, table.lengths)) or (are_places and cells.dtype.kind in "biuf"):
            if not are_places:
                raise ValueError(
                    "Categorical needs concrete data for its labels: use model.prepare."
                )
            return super().read(table, columns)
        if np.size(cells) != table.is_real.size:
            return super().read(table, columns)  # which says what is wrong
        rows = np.flatnonzero(table.is_real)
        codes, found = as_labels(np.ravel(cells)[rows] if np.ndim(cells) > 1 else cells[rows])
        if labels is None:
            check_size("labels of a Categorical", len(found), MOST_LABELS)
        labels = labels or tuple(found)
        places = renumber(codes, found, labels)
        for first in np.flatnonzero((places < 0) & (codes >= 0))[:1]:
            raise ValueError(
                f"{title(columns[0])} has {found[codes[first]]!r} at {table.place(rows[first])}, "
                f"but the labels are {list(labels[:20])}. Recode it, or add it to labels."
            )
        x = np.full(table.shape, np.nan)
        x.flat[rows] = np.where(places < 0, np.nan, places)
        return replace(self, labels=labels), x

    def decode(self, x: np.ndarray) -> np.ndarray:
        return np.array(self.labels)[x.astype(int)]

    def log_density(self, x: Array, *_: Any) -> Array:
        return look_up(self.logs("probs"), x)

    def log_tails(self, x: Array) -> Tails:
        logs, is_lower = self.logs("probs"), jnp.arange(len(self.labels or ())) <= x[..., None]
        lower, upper = (
            Log().sum(jnp.where(side, logs, -jnp.inf), -1) for side in (is_lower, ~is_lower)
        )
        return lower, upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.categorical(key, self.logs("probs"), shape=shape).astype(float)

    def means(self) -> Any:
        return (self.probs * np.arange(self.probs.shape[-1])).sum(-1)

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"probs": average(x[..., None] == np.arange(len(self.labels or ())))}

    def information(self) -> dict[str, Any]:
        return {"probs": self.probs}

    def summary(self, x: np.ndarray) -> np.ndarray:
        size = len(self.labels or ())
        points = np.eye(size) if size <= 8 else np.random.default_rng(0).normal(size=(size, 8))
        return np.where(np.isnan(x)[..., None], np.nan, points[np.nan_to_num(x).astype(int)])


def look_up(table: Array, x: Array) -> Array:
    """`table[..., x]`, broadcast."""
    if table.shape[-1] <= UNROLLED_STATES:
        found, *others = jnp.unstack(table, axis=-1)
        for k, entry in enumerate(others, start=1):
            found = jnp.where(x == k, entry, found)
        return found + jnp.zeros_like(x)
    ndim = max(table.ndim - 1, x.ndim) + 1
    table, index = (jnp.expand_dims(a, range(ndim - a.ndim)) for a in (table, x[..., None]))
    return jnp.take_along_axis(table, index.astype(jnp.int32), -1, mode="clip")[..., 0]
