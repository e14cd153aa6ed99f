"""Mixtures of families with each other, or with a point."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.arithmetic import Log
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import Support
from jaxhmm.distributions.wrapper import LIMITS, AbstractWrapper
from jaxhmm.host import namespace, to_rank
from jaxhmm.parameters.links import PROBABILITY, SIMPLEX


def log_sum(*logs: Array) -> Array:
    return Log().add(list(logs))


class AbstractInflated(AbstractWrapper):
    """Gives one value with a probability of its own, and otherwise draws from the base."""

    point: ClassVar[float]
    mass: ClassVar[str]

    def __init__(self, base: AbstractDistribution, mass: Any):
        super().__init__((base,), mass)
        if {self.point, LIMITS} & base.atoms:
            raise ValueError(
                f"{type(self).__name__} cannot wrap a family that is censored, or has its own mass "
                "at that value. Censor the inflated family instead."
            )

    @property
    def atoms(self) -> frozenset[Any]:
        return self.base.atoms | (set() if self.support.is_discrete else {self.point})

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        base = self.base.support
        return dataclasses.replace(
            base,
            description=f"{self.point:g} and {base.description}",
            contains=lambda x: base.contains(x) | (x == self.point),
        )

    def admits(self, x: np.ndarray) -> Any:
        return self.base.admits(x) | (x == self.point)

    def log_density(self, x: Array, *features: Any) -> Array:
        inflated, plain = self.logs(self.mass)
        from_base = plain + self.base.log_mass(x, features[0])
        shares_point = self.base.support.is_discrete
        at_point = log_sum(inflated, from_base) if shares_point else inflated
        return jnp.where(x == self.point, at_point, from_base)

    def tails(self, x: Array, before: bool = False) -> Tails:
        (inflated, plain), (lower, upper) = self.logs(self.mass), self.base.tails(x, before)
        is_passed = x > self.point if before else x >= self.point
        return (
            log_sum(plain + lower, jnp.where(is_passed, inflated, -jnp.inf)),
            log_sum(plain + upper, jnp.where(is_passed, -jnp.inf, inflated)),
        )

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        is_point = jax.random.bernoulli(first, getattr(self, self.mass), shape)
        return jnp.where(is_point, self.point, self.base.draw(second, shape))

    def means(self) -> Any:
        mass = getattr(self, self.mass)
        return mass * self.point + (1 - mass) * self.base.means()

    def estimates(self, x: Any, weights: Any) -> dict[str, Any]:
        # A discrete base gives the point too, so it starts with half of those rows.
        share = (0.5 if self.base.support.is_discrete else 1) * (x == self.point)
        mass = Average(namespace(x).where(x == x, weights, 0))(share)
        own = {self.parameters[self.mass].spec.name: mass}
        return self.base.estimates(x, weights * (1 - share)) | own

    def information(self) -> dict[str, Any]:
        return {self.mass: self.variance_of(self.mass)}

    def shares(self) -> list[Any]:
        return [jnp.exp(self.logs(self.mass)[1])]


class ZeroInflated(AbstractInflated):
    """Exactly 0 with the probability `zero_mass`, and otherwise a value of `base`."""

    zero_mass = Natural(PROBABILITY)
    point, mass = 0.0, "zero_mass"

    def __init__(self, base: AbstractDistribution, zero_mass: Any = None):
        super().__init__(base, zero_mass)


class OneInflated(AbstractInflated):
    """Exactly 1 with the probability `one_mass`, and otherwise a value of `base`."""

    one_mass = Natural(PROBABILITY)
    point, mass = 1.0, "one_mass"

    def __init__(self, base: AbstractDistribution, one_mass: Any = None):
        super().__init__(base, one_mass)


class Mixture(AbstractWrapper):
    """In each state, one of K families, chosen anew in each row by `weights`, `[N, K]`."""

    weights = Natural(SIMPLEX, axes=1)

    def __init__(self, components: Sequence[AbstractDistribution], weights: Any = None):
        if not isinstance(components, Sequence) or len(components) < 2:
            raise ValueError("Mixture takes a list of two or more families.")
        super().__init__(tuple(components), weights, takes_vectors=True)
        if len({(part.support.is_discrete, part.event_ndim) for part in self.parts}) > 1:
            raise ValueError(
                "A mixture's families must be all discrete or all continuous, and of one shape."
            )

        if len({part.atoms for part in self.parts}) > 1 or LIMITS in self.atoms:
            raise ValueError("Inflate or censor a mixture as a whole, and not its families.")

    @property
    def components(self) -> tuple[AbstractDistribution, ...]:
        return self.parts

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        each = [part.support for part in self.parts]
        return dataclasses.replace(
            each[0],
            description=" or ".join(dict.fromkeys(own.description for own in each)),
            contains=lambda x: functools.reduce(operator.or_, [own.contains(x) for own in each]),
            lower=min(own.lower for own in each),
            upper=max(own.upper for own in each),
        )

    def length(self) -> int:
        return len(self.parts)

    def admits(self, x: np.ndarray) -> Any:
        return functools.reduce(operator.or_, [part.admits(x) for part in self.parts])

    def _weighted(self, logs: list[Array], extra_axes: int = 0) -> Array:
        weights = [
            to_rank(w, w.ndim + extra_axes) for w in jnp.unstack(self.logs("weights"), axis=-1)
        ]
        return log_sum(*map(jnp.add, weights, logs))

    def log_density(self, x: Array, *features: Any) -> Array:
        return self._weighted([p.log_mass(x, f) for p, f in zip(self.parts, features, strict=True)])

    def tails(self, x: Array, before: bool = False) -> Tails:
        each = [part.tails(x, before) for part in self.parts]
        lower, upper = (
            self._weighted([t[side] for t in each], self.event_ndim or 0) for side in (0, 1)
        )
        return lower, upper

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        key, *keys = jax.random.split(key, 1 + len(self.parts))
        draws = [part.draw(own, shape) for part, own in zip(self.parts, keys, strict=True)]
        chosen = jax.random.categorical(key, self.logs("weights"), shape=shape)
        return jnp.choose(to_rank(chosen, draws[0].ndim), draws, mode="clip")

    def means(self) -> Any:
        extra = (None,) * (self.event_ndim or 0)
        return sum(self.weights[..., k, *extra] * part.means() for k, part in enumerate(self.parts))

    def estimates(self, x: Any, weights: Any) -> dict[str, Any]:
        """Each family starts on its own stretch of a state's rows."""
        feature = self.summary(self.inside(x))[..., 0]
        mean, sd = Average(np.where(self.support.contains(x), weights, 0)).mean_and_sd(feature)
        places = np.nan_to_num((feature - mean) / sd).clip(-1, 1)
        estimates = {}
        for part, centre in zip(self.parts, np.linspace(-1, 1, len(self.parts)), strict=True):
            estimates |= part.estimates(x, weights * np.exp(-((places - centre) ** 2)))
        return estimates

    def information(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def shares(self) -> list[Any]:
        return list(self.weights.T)
