"""Families of vectors. Each reads a `[T, D]` array, or the table's `columns`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.data import Table
from jaxhmm.data.ordering import as_list
from jaxhmm.distributions import special
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape, dirichlet_information, gaussian_tails
from jaxhmm.distributions.discrete import successes_tails
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import COUNTS, PROPORTIONS, REALS
from jaxhmm.host import namespace, replace
from jaxhmm.idioms import SLAB
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.links import COVARIANCE, POSITIVE, REAL, SIMPLEX, VARIANCES

SHARES_TOLERANCE = 1e-4


class AbstractMultivariate(AbstractDistribution):
    columns: tuple[str, ...] | None = eqx.field(static=True)
    event_ndim = 1

    def __init__(self, columns: Sequence[str] | None, *values: Any):
        self.columns = None if columns is None else tuple(as_list(columns))
        super().__init__(*values)

    def columns_read(self, name: str) -> tuple[str, ...]:
        return self.columns or (name,)

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        x, length = table.stacked(columns), self.length()
        if x.shape != (*table.shape, length or x.shape[-1]):
            raise ValueError(
                f"The data have {list(x.shape[len(table.shape) :])} values a row, but "
                f"{type(self).__name__} takes {length or 'a vector'}. "
                "A padded batch needs lengths=."
            )
        return replace(self, columns=columns) if len(columns) > 1 else self, x


def _dot(x: Array, y: Array) -> Array:
    """Over the last axis. XLA fuses a few terms with what is around them, but not a reduction."""
    if x.shape[-1] > SLAB:
        return (x * y).sum(-1)
    return sum(x[..., k] * y[..., k] for k in range(x.shape[-1]))  # pyright: ignore[reportReturnType]


class MultivariateNormal(AbstractMultivariate):
    """For correlated measurements. A partly missing row counts with the entries that it has.

    Args:
        mean: `[N, D]`.
        cov: `[N, D, D]`, or `[D, D]` for every state.
        kind: `"full"`, `"diagonal"`, or `"tied"` for one full matrix that all states share.
    """

    mean, cov = Natural(REAL, axes=1), Natural(COVARIANCE, axes=2)
    support = dataclasses.replace(
        REALS, contains=lambda x: ~(abs(x) == np.inf).any(-1) & (x == x).any(-1)
    )
    spread, guess_is_exact = "cov", True

    def __init__(
        self,
        mean: Any = None,
        cov: Any = None,
        columns: Sequence[str] | None = None,
        kind: Literal["full", "diagonal", "tied"] = "full",
    ):
        if kind not in ("full", "diagonal", "tied"):
            raise ValueError(f'kind must be "full", "diagonal" or "tied", not {kind!r}.')
        cov = as_param(cov)
        if kind == "tied":
            cov = dataclasses.replace(cov, rules=dataclasses.replace(cov.rules, tied=True))
        super().__init__(columns, mean, cov)
        if kind == "diagonal":
            self.parameters["cov"] = Parameter.described("MultivariateNormal's cov", VARIANCES, cov)

    @property
    def _is_diagonal(self) -> bool:
        return self.parameters["cov"].spec.link == VARIANCES

    def _whitening(self) -> tuple[Any, Any]:
        return COVARIANCE.whitening(self.parameters["cov"].working)

    def _variances(self) -> Any:
        return self.cov.diagonal(0, -2, -1)

    def derive(self) -> PyTree:
        whitening, log_determinant = self._whitening()
        if self._is_diagonal:
            return self.mean, whitening.diagonal(0, -2, -1), None
        return self.mean, whitening, log_determinant

    def log_density(self, x: Array, *_: Any) -> Array:
        (mean, whitening, log_determinant), is_seen = self.constants, ~jnp.isnan(x)
        deviation = jnp.where(is_seen, jnp.where(is_seen, x, 0) - mean, 0)
        seen = is_seen.astype(x.dtype)
        constant = -0.5 * math.log(2 * math.pi) * _dot(seen, seen)
        if log_determinant is None:
            z = deviation * whitening
            return constant + _dot(seen, jnp.log(whitening)) - 0.5 * _dot(z, z)

        def whole() -> Array:
            if x.shape[-1] > SLAB:
                z = jnp.einsum("...ij,...j->...i", whitening, deviation, precision="highest")
                return log_determinant - 0.5 * _dot(z, z)
            rows = [
                _dot(whitening[..., k, : k + 1], deviation[..., : k + 1])
                for k in range(x.shape[-1])
            ]
            return log_determinant - 0.5 * sum(z**2 for z in rows)

        def marginal() -> Array:
            return _marginal(whitening, deviation, is_seen) + log_determinant

        return constant + lax.cond(is_seen.all(), whole, jax.checkpoint(marginal))  # pyright: ignore[reportPrivateImportUsage]

    def log_tails(self, x: Array) -> Tails:
        return gaussian_tails((x - self.mean) / jnp.sqrt(self._variances()))

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        root = jnp.linalg.inv(self._whitening()[0])
        z = jax.random.normal(key, (*shape, 1, root.shape[-1]))
        return self.mean + (root * z).sum(-1)

    def means(self) -> Any:
        return self.mean

    def _residual_sds(self) -> Any:
        return math.e ** self.parameters["cov"].working.diagonal(0, -2, -1)

    def width(self) -> Any:
        """Of each entry given those before it, and 0 where those explain all but its rounding."""
        sds = self._residual_sds()
        return sds * (sds**2 > 64 * np.finfo(sds.dtype).eps * self._variances())

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        xp, is_seen = namespace(x), x == x
        mean = average(xp.where(is_seen, x, 0)) / average(is_seen)
        deviation = xp.where(is_seen, x - mean, 0)
        if self._is_diagonal:
            cov = average(deviation**2)[..., None] * xp.eye(x.shape[-1], dtype=x.dtype)
        else:
            cov = average.outer(deviation)
        if self.parameters["cov"].spec.rules.tied is True:
            pooled = (average.shares[..., None, None] * cov).sum(-3, keepdims=True)
            cov = xp.broadcast_to(pooled, cov.shape)
        # A singular matrix has no coefficients, so it would not be seen to have collapsed.
        precision, eye = np.finfo(cov.dtype), xp.eye(x.shape[-1], dtype=cov.dtype)
        return {"mean": mean, "cov": cov + eye * (8 * precision.eps * cov + precision.tiny**0.5)}

    def is_exact_for(self, parameter: Parameter) -> bool:
        rules = dataclasses.replace(parameter.spec.rules, tied=False)
        untied = replace(parameter, spec=dataclasses.replace(parameter.spec, rules=rules))
        is_pooled = parameter.link.event_ndim and parameter.spec.rules.tied is True
        return (untied if is_pooled else parameter).is_unconstrained

    def information(self) -> dict[str, Any]:
        whitening, eye = self._whitening()[0], np.eye(self.mean.shape[-1], dtype=bool)
        on_slopes = self._variances()[..., None, :] / self._residual_sds()[..., None] ** 2
        return {"mean": (whitening**2).sum(-2), "cov": jnp.where(eye, 2, on_slopes)}


def _marginal(whitening: Array, deviation: Array, is_seen: Array) -> Array:
    """The log-density's kernel, integrated over the missing entries one first index at a time."""
    ndim = max(2, deviation.ndim)
    arrays = [
        jnp.expand_dims(x, range(rank - x.ndim))
        for x, rank in ((whitening, ndim + 1), (deviation, ndim), (is_seen, ndim))
    ]

    def at(index: Array) -> Array:
        whitening, deviation, is_seen = (x[jnp.minimum(index, len(x) - 1)] for x in arrays)
        z = (whitening * deviation[..., None, :]).sum(-1)
        free = jnp.where(is_seen[..., None, :], 0, whitening)
        precision = jnp.matmul(free.mT, free, precision="highest")
        root = jnp.linalg.cholesky(
            precision + is_seen[..., None] * jnp.eye(z.shape[-1], dtype=z.dtype)
        )
        pull = jnp.matmul(free.mT, z[..., None], precision="highest")
        explained = jax.scipy.linalg.solve_triangular(root, pull, lower=True)[..., 0]
        return (0.5 * (explained**2 - z**2) - jnp.log(root.diagonal(0, -2, -1))).sum(-1)

    return lax.map(at, jnp.arange(len(arrays[1]))).reshape(deviation.shape[:-1])


class Dirichlet(AbstractMultivariate):
    """For positive shares that sum to 1. `concentration` is `[N, D]`."""

    concentration = Natural(POSITIVE, axes=1)
    support = dataclasses.replace(
        PROPORTIONS,
        description="whole rows of positive shares that sum to 1",
        contains=lambda x: (x > 0).all(-1) & (abs(x.sum(-1) - 1) < SHARES_TOLERANCE),
    )
    spread = "concentration"

    def __init__(self, concentration: Any = None, columns: Sequence[str] | None = None):
        super().__init__(columns, concentration)

    @property
    def _total(self) -> Any:
        return self.concentration.sum(-1, keepdims=True)

    def derive(self) -> PyTree:
        log_beta = special.log_gamma(self.concentration).sum(-1)
        return self.concentration - 1, log_beta - special.log_gamma(self._total[..., 0])

    def features(self, x: Any) -> tuple[Any, ...]:
        return (namespace(x).log(x),)

    def log_density(self, x: Array, *features: Any) -> Array:
        powers, log_beta = self.constants
        return _dot(powers, features[0]) - log_beta

    def log_tails(self, x: Array) -> Tails:
        return special.beta_tails(self.concentration, self._total - self.concentration, x, 1 - x)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        x = jax.random.dirichlet(key, self.concentration, shape)
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def means(self) -> Any:
        return self.concentration / self._total

    def width(self) -> Any:
        return (self.means() * (1 - self.means()) / (self._total + 1)) ** 0.5

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd(x)
        total = (mean * (1 - mean)).sum(-1, keepdims=True) / (sd**2).sum(-1, keepdims=True) - 1
        return {"concentration": mean * total.clip(0.1, 1e6)}

    def information(self) -> dict[str, Any]:
        return {"concentration": dirichlet_information(self.concentration, self._total)}


class Multinomial(AbstractMultivariate):
    """For counts in several classes, given their sum. `probs` is `[N, D]`.

    Only the sampler, the CDF and the means need `trials`, one number or `jh.column(name)`.
    """

    probs, trials = Natural(SIMPLEX, axes=1), Natural(known=True, optional=True)
    support = dataclasses.replace(
        COUNTS,
        description="whole rows of counts that sum to its trials, if it has any",
        contains=lambda x: COUNTS.contains(x).all(-1),
    )
    guess_is_exact = True

    def __init__(self, probs: Any = None, columns: Sequence[str] | None = None, trials: Any = None):
        super().__init__(columns, probs, trials)

    @property
    def _trials(self) -> Any:
        if self.trials is None:
            raise NotImplementedError("Multinomial needs trials for its sampler and its CDF.")
        return self.trials[..., None]

    def admits(self, x: np.ndarray) -> Any:
        return self.support.contains(x) & (self.trials is None or x.sum(-1) == self.trials)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (special.log_gamma(x.sum(-1) + 1) - special.log_gamma(x + 1).sum(-1),)

    def log_density(self, x: Array, *features: Any) -> Array:
        return features[0] + _dot(x, jnp.where(x == 0, 0, self.logs("probs")))

    def log_tails(self, x: Array) -> Tails:
        return successes_tails(x, self._trials, self.probs, 1 - self.probs)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        probs = jnp.broadcast_to(self.probs, (*shape, self.probs.shape[-1]))
        return jax.random.multinomial(key, jnp.broadcast_to(self._trials[..., 0], shape), probs)

    def means(self) -> Any:
        return self.probs if self.trials is None else self._trials * self.probs

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"probs": average(x) / average(x).sum(-1, keepdims=True)}

    def information(self) -> dict[str, Any]:
        return {"probs": self.means()}

    def summary(self, x: np.ndarray) -> np.ndarray:
        return x / np.maximum(x.sum(-1, keepdims=True), 1)
