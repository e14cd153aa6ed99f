"""Families of angles, in radians. Their CDFs count from -π."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import i0e
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import safe_log
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import ANGLES
from jaxhmm.host import namespace
from jaxhmm.parameters.links import ANGLE, POSITIVE, PROBABILITY, wrap

NODES = 48


class AbstractCircular(AbstractDistribution):
    mean = Natural(ANGLE)
    support, spread = ANGLES, "concentration"

    def __init__(self, mean: Any, concentration: Any):
        super().__init__(mean, concentration)

    @abc.abstractmethod
    def mass_up_to(self, deviation: Array) -> Array:
        """The signed probability between the mean and a deviation in [-π, π] from it."""

    def features(self, x: Any) -> tuple[Any, ...]:
        return namespace(x).cos(x / 2), namespace(x).sin(x / 2)

    def halves(self) -> tuple[Array, Array]:
        return jnp.cos(self.mean / 2), jnp.sin(self.mean / 2)

    def tails(self, x: Array, before: bool = False) -> Tails:
        return super().tails(jnp.where(jnp.abs(x) <= np.pi, x, wrap(x)), before)

    def log_tails(self, x: Array) -> Tails:
        def unwrapped(angle: Any) -> Array:
            deviation = angle - self.mean
            return self.mass_up_to(wrap(deviation)) + (deviation - wrap(deviation)) / (2 * np.pi)

        lower = jnp.clip(unwrapped(x) - unwrapped(-np.pi), 0, 1)
        return safe_log(lower), safe_log(1 - lower)

    def means(self) -> Any:
        return self.mean

    def summary(self, x: np.ndarray) -> np.ndarray:
        return np.stack([np.cos(x), np.sin(x)], -1)


def _half_chord_squared(mean_cos: Array, mean_sin: Array, cos: Array, sin: Array) -> Array:
    """`sin²((x - mean) / 2)` from half angles, which unlike `1 - cos` keeps its digits near 0."""
    return (sin * mean_cos - cos * mean_sin) ** 2


def _resultant(x: np.ndarray, average: Average) -> tuple[np.ndarray, np.ndarray]:
    cos, sin = average(np.cos(x)), average(np.sin(x))
    return np.arctan2(sin, cos), np.hypot(cos, sin).clip(0.05, 0.999)


class VonMises(AbstractCircular):
    """The circle's normal distribution. `concentration` is 0 for a uniform angle."""

    concentration = Natural(POSITIVE)

    def __init__(self, mean: Any = None, concentration: Any = None):
        super().__init__(mean, concentration)

    def derive(self) -> PyTree:
        peak = -jnp.log(2 * math.pi * i0e(self.concentration))
        return self.halves(), 2 * self.concentration, peak

    def log_density(self, x: Array, *features: Any) -> Array:
        halves, steepness, peak = self.constants
        return peak - steepness * _half_chord_squared(*halves, *features)

    def mass_up_to(self, deviation: Array) -> Array:
        kappa = self.concentration
        reach = 14 / jnp.sqrt(kappa + 1e-3)  # beyond which the density is under rounding
        end = jnp.clip(deviation, -reach, reach)

        def add(total: Array, node: Array) -> tuple[Array, None]:
            return total + node[1] * jnp.exp(
                -2 * kappa * jnp.sin(end * (node[0] + 1) / 4) ** 2
            ), None

        nodes = jnp.array(np.polynomial.legendre.leggauss(NODES), end.dtype).T
        return lax.scan(add, jnp.zeros_like(end), nodes)[0] * end / (4 * math.pi * i0e(kappa))

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        """By rejection from a wrapped Cauchy, as Best and Fisher (1979) do."""
        kappa = jnp.broadcast_to(jnp.maximum(self.concentration, 1e-12), shape)
        excess = 0.5 / kappa + 0.25 / kappa**2 / (1 + jnp.sqrt(1 + 0.25 / kappa**2))
        tangent_scale = jnp.sqrt(excess / (excess + 2))

        def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            key, angle, is_done = state
            key, first, second = jax.random.split(key, 3)
            proposal = 2 * jnp.arctan(tangent_scale * jax.random.cauchy(first, shape))
            c = kappa * (excess + 2 * jnp.sin(proposal / 2) ** 2)
            is_rejected = jnp.log(c) + 1 - c < jnp.log(jax.random.uniform(second, shape))
            return key, jnp.where(is_done, angle, proposal), is_done | ~is_rejected

        start = key, jnp.zeros(shape), jnp.zeros(shape, bool)
        return wrap(self.mean + lax.while_loop(lambda state: ~state[2].all(), retry, start)[1])

    def width(self) -> Any:
        return self.concentration**-0.5

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        mean, length = _resultant(x, average)
        return {"mean": mean, "concentration": length * (2 - length**2) / (1 - length**2)}

    def information(self) -> dict[str, Any]:
        kappa = self.concentration
        return {
            "mean": kappa**2 / (0.5 + jnp.sqrt(2.25 + kappa**2)),
            "concentration": kappa**2 / (2 + 1.5 * kappa**2),
        }


class WrappedCauchy(AbstractCircular):
    """For angles with a sharp peak. `concentration` is the mean resultant length, from 0 to 1."""

    concentration = Natural(PROBABILITY)

    def __init__(self, mean: Any = None, concentration: Any = None):
        super().__init__(mean, concentration)

    def derive(self) -> PyTree:
        rho, log_gap = self.concentration, self.logs("concentration")[1]
        peak = jnp.log1p(rho) - log_gap - math.log(2 * math.pi)
        return self.halves(), 4 * rho * jnp.exp(-2 * log_gap), peak

    def log_density(self, x: Array, *features: Any) -> Array:
        halves, steepness, peak = self.constants
        return peak - jnp.log1p(steepness * _half_chord_squared(*halves, *features))

    def mass_up_to(self, deviation: Array) -> Array:
        sin, cos = jnp.sin(deviation / 2), jnp.cos(deviation / 2)
        return jnp.arctan2((1 + self.concentration) * sin, self.width() * cos) / math.pi

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        tangent = jax.random.cauchy(key, shape) * self.width() / (1 + self.concentration)
        return wrap(self.mean + 2 * jnp.arctan(tangent))

    def width(self) -> Any:
        return math.e ** self.logs("concentration")[1]

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        return dict(zip(("mean", "concentration"), _resultant(x, average), strict=True))

    def information(self) -> dict[str, Any]:
        on_logit = 2 * (self.concentration / (1 + self.concentration)) ** 2
        return {"mean": on_logit / self.width() ** 2, "concentration": on_logit}
