"""Families that are cut off at known limits, each one number or `jh.column(name)`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import zero_if_impossible
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape
from jaxhmm.distributions.special import log_complement
from jaxhmm.distributions.supports import Support
from jaxhmm.distributions.wrapper import LIMITS, AbstractWrapper

BISECTIONS = 64
NODES = 512


def quantile(family: AbstractDistribution, p: Array) -> Array:
    """By bisection of the CDF, on a scale that has as many digits near 0 as far from it."""
    limit = -float(np.log(jnp.finfo(p.dtype).tiny))

    def value(place: Array) -> Array:
        return jnp.sign(place) * jnp.exp(2 * jnp.abs(place) - limit)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        lower, upper = family.tails(value(middle))
        is_short = jnp.where(p < 0.5, lower < jnp.log(p), upper > jnp.log1p(-p))
        return jnp.where(is_short, middle, bracket[0]), jnp.where(is_short, bracket[1], middle)

    ends = jnp.full(jax.eval_shape(family.tails, p)[0].shape, 0.75 * limit, p.dtype)
    x = value(lax.fori_loop(0, BISECTIONS, halve, (-ends, ends))[1])
    return jnp.round(x) if family.support.is_discrete else x


class AbstractLimited(AbstractWrapper):
    lower, upper = Natural(known=True, optional=True), Natural(known=True, optional=True)

    def __init__(self, base: AbstractDistribution, lower: Any = None, upper: Any = None):
        lower, upper = (None if isinstance(x, float) and np.isinf(x) else x for x in (lower, upper))
        if lower is None and upper is None:
            raise ValueError(f"{type(self).__name__} needs a lower or an upper limit.")
        if all(isinstance(x, int | float) for x in (lower, upper)) and lower >= upper:  # pyright: ignore
            raise ValueError(f"lower must be under upper, but they are {lower} and {upper}.")
        super().__init__((base,), lower, upper)

    @property
    def limits(self) -> tuple[Any, Any]:
        return (
            -np.inf if self.lower is None else self.lower,
            np.inf if self.upper is None else self.upper,
        )

    def estimates(self, x: Any, weights: Any) -> dict[str, Any]:
        return self.base.estimates(x, weights)

    def means(self) -> Any:
        return self.in_own_precision(_mean)


@jax.jit
def _mean(family: AbstractLimited) -> Array:
    """The lowest value plus the integral of the upper tail, by a rule that crowds both ends."""
    uncut = family.base if isinstance(family, Censored) else family
    ends = jax.vmap(lambda p: quantile(uncut, p))(jnp.array([1e-12, 1 - 1e-7]))
    first, last = jnp.clip(ends, *family.limits)
    steps = (jnp.arange(NODES) + 0.5).reshape(-1, *[1] * first.ndim)
    if family.support.is_discrete:
        stride = jnp.ceil((last + 1 - first) / NODES)
        return first + stride * jnp.exp(family.tails(first + (stride * steps - 0.25))[1]).sum(0)
    t = 6 * steps / NODES - 3
    place = (1 + jnp.tanh(jnp.sinh(t) * 1.5)) / 2
    weight = jnp.cosh(t) / jnp.cosh(jnp.sinh(t) * 1.5) ** 2
    upper = jnp.exp(family.tails(first + (last - first) * place)[1])
    return first + (last - first) * (upper * weight).sum(0) / weight.sum(0)


def _log_difference(larger: Array, smaller: Array) -> Array:
    return larger + log_complement(jnp.minimum(smaller - zero_if_impossible(larger), 0))


def _between(start: Tails, end: Tails) -> Array:
    """The log-probability between two points, from the tail in which it keeps its digits."""
    in_lower = end[0] < start[1]
    return _log_difference(
        jnp.where(in_lower, end[0], start[1]), jnp.where(in_lower, start[0], end[1])
    )


class Truncated(AbstractLimited):
    """`base`, given that it lies between `lower` and `upper`, both included."""

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        base = self.base.support
        return dataclasses.replace(base, description=f"{base.description} within its limits")

    def admits(self, x: np.ndarray) -> Any:
        return self.base.admits(x) & (x >= self.limits[0]) & (x <= self.limits[1])

    def _ends(self) -> tuple[Tails, Tails]:
        none, every = jnp.array(-jnp.inf), jnp.array(0.0)
        return (
            (none, every) if self.lower is None else self.base.tails(self.lower, before=True),
            (every, none) if self.upper is None else self.base.tails(self.upper),
        )

    def derive(self) -> PyTree:
        return _between(*self._ends())

    def log_density(self, x: Array, *features: Any) -> Array:
        # A state that puts no mass between the limits, to rounding, gives nothing.
        is_within = (x >= self.limits[0]) & (x <= self.limits[1]) & (self.constants > -jnp.inf)
        logs = self.base.log_mass(x, features[0]) - zero_if_impossible(self.constants)
        return jnp.where(is_within, logs, -jnp.inf)

    def tails(self, x: Array, before: bool = False) -> Tails:
        (start, end), own = self._ends(), self.base.tails(x, before)
        total = _between(start, end)
        return jnp.minimum(_between(start, own) - total, 0), jnp.minimum(
            _between(own, end) - total, 0
        )

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jnp.clip(quantile(self, jax.random.uniform(key, shape, minval=1e-20)), *self.limits)


class Censored(AbstractLimited):
    """`base`, where a value at or beyond a limit says only that: it is at least so far out."""

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        base = self.base.support
        description = f"{base.description}, or values at its limits"
        return dataclasses.replace(base, description=description, contains=lambda x: x == x)

    @property
    def atoms(self) -> frozenset[Any]:
        return self.base.atoms | {LIMITS}

    def admits(self, x: np.ndarray) -> Any:
        return self.base.admits(x) | (x <= self.limits[0]) | (x >= self.limits[1])

    def derive(self) -> PyTree:
        return (
            None if self.lower is None else self.base.tails(self.lower)[0],
            None if self.upper is None else self.base.tails(self.upper, before=True)[1],
        )

    def log_density(self, x: Array, *features: Any) -> Array:
        logs, (below, above) = self.base.log_mass(x, features[0]), self.constants
        logs = logs if below is None else jnp.where(x <= self.lower, below, logs)
        return logs if above is None else jnp.where(x >= self.upper, above, logs)

    def tails(self, x: Array, before: bool = False) -> Tails:
        x = jnp.clip(x, *self.limits)
        lower, upper = self.base.tails(x, before)
        is_end = x <= self.limits[0] if before else x >= self.limits[1]
        at_end = (-jnp.inf, 0) if before else (0, -jnp.inf)
        return jnp.where(is_end, at_end[0], lower), jnp.where(is_end, at_end[1], upper)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jnp.clip(self.base.draw(key, shape), *self.limits)
