"""The built-in families. Each parameter takes numbers, `jh.fixed(numbers)` or nothing."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, PyTree

from jaxhmm.distributions.base import COUNTS, POSITIVE_REALS, REALS, AbstractDistribution, Natural
from jaxhmm.parameters import POSITIVE, REAL


class Normal(AbstractDistribution):
    """For measurements that may take either sign."""

    mean, sd = Natural(REAL), Natural(POSITIVE)
    support = REALS
    spread = "sd"

    def __init__(self, mean: Any = None, sd: Any = None):
        self.parameters = self._describe(mean=mean, sd=sd)

    def constants(self) -> PyTree:
        return self.mean, math.sqrt(0.5) / self.sd, -jnp.log(self.sd * math.sqrt(2 * math.pi))

    @staticmethod
    def log_density(constants: PyTree, x: Array) -> Array:
        mean, scale, peak = constants
        return peak - ((x - mean) * scale) ** 2

    def means(self) -> Any:
        return self.mean

    def sds(self) -> Any:
        return self.sd

    @staticmethod
    def from_moments(mean: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean": mean, "sd": sd}

    def information(self) -> dict[str, Any]:
        return {"mean": self.sd**-2, "sd": 2.0}


class Gamma(AbstractDistribution):
    """For positive, skewed measurements such as step lengths. Its shape is `(mean / sd) ** 2`."""

    mean, sd = Natural(POSITIVE), Natural(POSITIVE)
    support = POSITIVE_REALS
    spread = "sd"

    def __init__(self, mean: Any = None, sd: Any = None):
        self.parameters = self._describe(mean=mean, sd=sd)

    def constants(self) -> PyTree:
        shape = (self.mean / self.sd) ** 2
        rate = shape / self.mean
        return shape - 1, rate, shape * jnp.log(rate) - gammaln(shape)

    @staticmethod
    def log_density(constants: PyTree, x: Array) -> Array:
        power, rate, constant = constants
        return power * jnp.log(x) - rate * x + constant

    def means(self) -> Any:
        return self.mean

    def sds(self) -> Any:
        return self.sd

    @staticmethod
    def from_moments(mean: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean": mean, "sd": sd}

    def information(self) -> dict[str, Any]:
        shape = (self.mean / self.sd) ** 2
        on_sd = 2 + 2 / (1 + 3 * shape)  # close to 4k(kψ'(k) - 1), which is costly to compile
        return {"mean": shape + on_sd, "sd": on_sd}


class Poisson(AbstractDistribution):
    """For counts."""

    rate = Natural(POSITIVE)
    support = COUNTS

    def __init__(self, rate: Any = None):
        self.parameters = self._describe(rate=rate)

    def constants(self) -> PyTree:
        return self.rate, jnp.log(self.rate)

    @staticmethod
    def log_density(constants: PyTree, x: Array) -> Array:
        rate, log_rate = constants
        return x * log_rate - rate - gammaln(x + 1)

    def means(self) -> Any:
        return self.rate

    def sds(self) -> Any:
        return self.rate**0.5

    @staticmethod
    def from_moments(mean: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
        return {"rate": np.maximum(mean, 0.01 * (mean.max() or 1))}

    def information(self) -> dict[str, Any]:
        return {"rate": self.rate}
