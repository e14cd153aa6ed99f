"""The built-in families. Each parameter takes numbers, `jh.fixed(numbers)` or nothing."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.distributions.base import COUNTS, POSITIVE_REALS, REALS, AbstractDistribution, Natural
from jaxhmm.distributions.special import deviance, gamma_remainder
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
        return shape, self.mean, 1 / self.mean, jnp.log(self.mean), -gamma_remainder(shape)

    @staticmethod
    def log_density(constants: PyTree, x: Array) -> Array:
        shape, mean, per_mean, log_mean, constant = constants
        log_x = jnp.log(x)
        return constant - shape * deviance((x - mean) * per_mean, log_x - log_mean) - log_x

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
        count = jnp.maximum(x, 1)
        log_count = jnp.log(count)
        misfit = count * deviance((rate - count) * (1 / count), log_rate - log_count)
        return jnp.where(x == 0, -rate, -(gamma_remainder(count) + log_count) - misfit)

    def means(self) -> Any:
        return self.rate

    def sds(self) -> Any:
        return self.rate**0.5

    @staticmethod
    def from_moments(mean: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
        return {"rate": np.maximum(mean, 0.01 * (mean.max() or 1))}

    def information(self) -> dict[str, Any]:
        return {"rate": self.rate}
