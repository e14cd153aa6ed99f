"""Families of real numbers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.distributions import special
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import POSITIVE_REALS, PROPORTIONS
from jaxhmm.host import namespace
from jaxhmm.parameters.links import POSITIVE, REAL, log, softplus

Shape = tuple[int, ...]

NEARLY_NORMAL = 1000.0  # degrees of freedom


def _gaussian(mean: Array, sd: Array) -> PyTree:
    return mean, math.sqrt(0.5) / sd, -jnp.log(sd * math.sqrt(2 * math.pi))


def _gaussian_density(x: Array, mean: Array, scale: Array, peak: Array) -> Array:
    return peak - ((x - mean) * scale) ** 2


def gaussian_tails(z: Array) -> Tails:
    return log_ndtr(z), log_ndtr(-z)


class Normal(AbstractDistribution):
    """For measurements that may take either sign."""

    mean, sd = Natural(REAL), Natural(POSITIVE)
    spread, guess_is_exact = "sd", True

    def __init__(self, mean: Any = None, sd: Any = None):
        super().__init__(mean, sd)

    def derive(self) -> PyTree:
        return _gaussian(self.mean, self.sd)

    def log_density(self, x: Array, *_: Any) -> Array:
        return _gaussian_density(x, *self.constants)

    def log_tails(self, x: Array) -> Tails:
        return gaussian_tails((x - self.mean) / self.sd)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.mean + self.sd * jax.random.normal(key, shape)

    def means(self) -> Any:
        return self.mean

    def information(self) -> dict[str, Any]:
        return {"mean": self.sd**-2, "sd": 2.0}


class LogNormal(AbstractDistribution):
    """For positive measurements whose logarithm is normal."""

    meanlog, sdlog = Natural(REAL), Natural(POSITIVE)
    support, spread, guess_is_exact = POSITIVE_REALS, "sdlog", True

    def __init__(self, meanlog: Any = None, sdlog: Any = None):
        super().__init__(meanlog, sdlog)

    def derive(self) -> PyTree:
        return _gaussian(self.meanlog, self.sdlog)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (namespace(x).log(x),)

    def log_density(self, x: Array, *features: Any) -> Array:
        (log_x,) = features
        return _gaussian_density(log_x, *self.constants) - log_x

    def log_tails(self, x: Array) -> Tails:
        return gaussian_tails((jnp.log(x) - self.meanlog) / self.sdlog)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jnp.exp(self.meanlog + self.sdlog * jax.random.normal(key, shape))

    def means(self) -> Any:
        return math.e ** (self.meanlog + self.sdlog**2 / 2)

    def width(self) -> Any:
        return self.means() * self.sdlog

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return super().guess(log(x), average)

    def information(self) -> dict[str, Any]:
        return {"meanlog": self.sdlog**-2, "sdlog": 2.0}


class Gamma(AbstractDistribution):
    """For positive, skewed measurements such as step lengths. Its shape is `(mean / sd) ** 2`."""

    mean, sd = Natural(POSITIVE), Natural(POSITIVE)
    support, spread = POSITIVE_REALS, "sd"

    def __init__(self, mean: Any = None, sd: Any = None):
        super().__init__(mean, sd)

    @property
    def shape(self) -> Any:
        return (self.mean / self.sd) ** 2

    def derive(self) -> PyTree:
        shape, mean = self.shape, self.mean
        return shape, mean, 1 / mean, jnp.log(mean), -special.gamma_remainder(shape)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (namespace(x).log(x),)

    def log_density(self, x: Array, *features: Any) -> Array:
        (shape, mean, per_mean, log_mean, constant), (log_x,) = self.constants, features
        return constant - shape * special.deviance((x - mean) * per_mean, log_x - log_mean) - log_x

    def log_tails(self, x: Array) -> Tails:
        return special.gamma_tails(self.shape, x * self.shape / self.mean)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        x = jax.random.gamma(key, self.shape, shape) * self.mean / self.shape
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def means(self) -> Any:
        return self.mean

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return dict(zip(("mean", "sd"), average.mean_and_sd(x), strict=True))

    def information(self) -> dict[str, Any]:
        on_sd = 2 + 2 / (1 + 3 * self.shape)  # close to 4k(kψ'(k) - 1), which is slow to compile
        return {"mean": self.shape + on_sd, "sd": on_sd}


class Exponential(AbstractDistribution):
    """For waiting times. Its mean is `1 / rate`."""

    rate = Natural(POSITIVE)
    support, guess_is_exact = POSITIVE_REALS, True

    def __init__(self, rate: Any = None):
        super().__init__(rate)

    def derive(self) -> PyTree:
        return self.rate, jnp.log(self.rate)

    def log_density(self, x: Array, *_: Any) -> Array:
        rate, log_rate = self.constants
        return log_rate - rate * x

    def log_tails(self, x: Array) -> Tails:
        return special.log_complement(-self.rate * x), -self.rate * x

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jnp.exp(-jax.random.gumbel(key, shape)) / self.rate

    def means(self) -> Any:
        return 1 / self.rate

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"rate": 1 / average(x)}


class Weibull(AbstractDistribution):
    """For positive measurements: Pr(X > x) is `exp(-(x / scale) ** shape)`."""

    shape, scale = Natural(POSITIVE), Natural(POSITIVE)
    support, spread = POSITIVE_REALS, "shape"

    def __init__(self, shape: Any = None, scale: Any = None):
        super().__init__(shape, scale)

    def derive(self) -> PyTree:
        return self.shape, jnp.log(self.shape), jnp.log(self.scale)

    def features(self, x: Any) -> tuple[Any, ...]:
        return (namespace(x).log(x),)

    def log_density(self, x: Array, *features: Any) -> Array:
        (shape, log_shape, log_scale), (log_x,) = self.constants, features
        z = shape * (log_x - log_scale)
        # Beyond this the density is 0 anyway, and an overflow would make the gradient NaN.
        return log_shape - log_x + z - jnp.exp(jnp.minimum(z, 80))

    def log_tails(self, x: Array) -> Tails:
        upper = -((x / self.scale) ** self.shape)
        return special.log_complement(upper), upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.scale * jnp.exp(-jax.random.gumbel(key, shape) / self.shape)

    def means(self) -> Any:
        return self.scale * math.e ** special.log_gamma(1 + 1 / self.shape)

    def width(self) -> Any:
        return 1.3 * self.scale / self.shape

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd(log(x))  # the logarithm has a Gumbel distribution
        return {"shape": 1.28 / sd, "scale": math.e ** (mean + 0.45 * sd)}

    def information(self) -> dict[str, Any]:
        return {"shape": 1.82, "scale": self.shape**2}


def beta_from_moments(mean: Any, variance: Any) -> dict[str, Any]:
    total = (mean * (1 - mean) / variance - 1).clip(0.1, 1e6)
    return {"shape1": mean * total, "shape2": (1 - mean) * total}


def dirichlet_information(own: Any, total: Any) -> Any:
    """Close to `own² (ψ'(own) - ψ'(total))`."""
    share = own / total
    return own * (1 - share) + (0.5 + 0.5 / (1 + 2 * own)) * (1 - share**2)


class Beta(AbstractDistribution):
    """For proportions. Its mean is `shape1 / (shape1 + shape2)`."""

    shape1, shape2 = Natural(POSITIVE), Natural(POSITIVE)
    support, spread = PROPORTIONS, "shape1"

    def __init__(self, shape1: Any = None, shape2: Any = None):
        super().__init__(shape1, shape2)

    def derive(self) -> PyTree:
        return self.shape1 - 1, self.shape2 - 1, special.log_beta(self.shape1, self.shape2)

    def features(self, x: Any) -> tuple[Any, ...]:
        return namespace(x).log(x), namespace(x).log1p(-x)

    def log_density(self, x: Array, *features: Any) -> Array:
        first, second, log_beta = self.constants
        return first * features[0] + second * features[1] - log_beta

    def log_tails(self, x: Array) -> Tails:
        return special.beta_tails(self.shape1, self.shape2, x, 1 - x)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        x = jax.random.beta(key, self.shape1, self.shape2, shape)
        return jnp.clip(x, jnp.finfo(x.dtype).tiny, 1 - jnp.finfo(x.dtype).eps)

    def means(self) -> Any:
        return self.shape1 / (self.shape1 + self.shape2)

    def width(self) -> Any:
        return (self.means() * (1 - self.means()) / (self.shape1 + self.shape2 + 1)) ** 0.5

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd(x)
        return beta_from_moments(mean, sd**2)

    def information(self) -> dict[str, Any]:
        total = self.shape1 + self.shape2
        return {name: dirichlet_information(getattr(self, name), total) for name in self.parameters}


def _student_tails(t: Array, df: Array) -> Tails:
    is_central = jnp.abs(t) < jnp.finfo(t.dtype).eps ** 0.25  # where the formula is singular
    share = df / (df + jnp.where(is_central, 1, t) ** 2)
    outer = log(special.incomplete_beta(df / 2, jnp.full_like(share, 0.5), share) / 2)
    inner = special.log_complement(outer)
    near = jnp.exp(special.log_rising(df / 2, 0.5)) / math.sqrt(2 * math.pi) * t * is_central
    return (
        jnp.where(is_central, jnp.log(0.5 + near), jnp.where(t < 0, outer, inner)),
        jnp.where(is_central, jnp.log(0.5 - near), jnp.where(t < 0, inner, outer)),
    )


def _nearly_normal_tails(t: Array, df: Array) -> Tails:
    """Hill's (1970) expansion, for where the incomplete beta function loses its digits."""
    ratio = t**2 / df + jnp.finfo(t.dtype).eps ** 2
    z = t * jnp.sqrt((1 - 0.5 / df) * jnp.log1p(ratio) / ratio)
    return gaussian_tails(z * (1 + (z**2 + 3) / (48 * (df - 0.5) ** 2)))


class StudentT(AbstractDistribution):
    """For measurements with outliers. Where `df` is 1 or less, `mean` is only the centre."""

    mean, scale, df = Natural(REAL), Natural(POSITIVE), Natural(POSITIVE)
    spread = "scale"

    def __init__(self, mean: Any = None, scale: Any = None, df: Any = None):
        super().__init__(mean, scale, df)

    def derive(self) -> PyTree:
        peak = special.log_rising(self.df / 2, 0.5) - jnp.log(self.scale * math.sqrt(2 * math.pi))
        return self.mean, 1 / (self.scale * jnp.sqrt(self.df)), (self.df + 1) / 2, peak

    def log_density(self, x: Array, *_: Any) -> Array:
        mean, scale, power, peak = self.constants
        return peak - power * jnp.log1p(((x - mean) * scale) ** 2)

    def log_tails(self, x: Array) -> Tails:
        t, is_many = (x - self.mean) / self.scale, self.df > NEARLY_NORMAL
        few, many = jnp.where(is_many, 1, self.df), jnp.where(is_many, self.df, NEARLY_NORMAL)
        exact = _student_tails(t, few)
        lower, upper = (
            jnp.where(is_many, *pair)
            for pair in zip(_nearly_normal_tails(t, many), exact, strict=True)
        )
        return lower, upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.mean + self.scale * jax.random.t(key, self.df, shape)

    def means(self) -> Any:
        return self.mean

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return {"mean": average(x), "scale": average(abs(x - average(x))), "df": 5.0}

    def information(self) -> dict[str, Any]:
        df = self.df
        return {
            "mean": (df + 1) / (df + 3) * self.scale**-2,
            "scale": 2 * df / (df + 3),
            "df": 3.5 / ((df + 1.2) * (df + 2.7)),
        }


class Logistic(AbstractDistribution):
    """Like the normal, with heavier tails. Its sd is 1.81 times its `scale`."""

    mean, scale = Natural(REAL), Natural(POSITIVE)
    spread = "scale"

    def __init__(self, mean: Any = None, scale: Any = None):
        super().__init__(mean, scale)

    def derive(self) -> PyTree:
        return self.mean, 1 / self.scale, jnp.log(self.scale)

    def log_density(self, x: Array, *_: Any) -> Array:
        mean, per_scale, log_scale = self.constants
        z = (x - mean) * per_scale
        return z - 2 * softplus(z) - log_scale

    def log_tails(self, x: Array) -> Tails:
        z = (x - self.mean) / self.scale
        return -softplus(-z), -softplus(z)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.mean + self.scale * jax.random.logistic(key, shape)

    def means(self) -> Any:
        return self.mean

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, sd = average.mean_and_sd(x)
        return {"mean": mean, "scale": sd / 1.81}

    def information(self) -> dict[str, Any]:
        return {"mean": self.scale**-2 / 3, "scale": 1.43}
