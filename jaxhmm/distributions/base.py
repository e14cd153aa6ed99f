"""What a family of distributions defines, and what it gets in return.

A family's methods read its parameters as attributes, and broadcast them against `x`. The axes of
one observation, if it has any, come last. The same methods serve a user's call and the engine,
which puts a block's values in the place of the parameters.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.data import Table
from jaxhmm.data.table import title
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import REALS, Support
from jaxhmm.host import namespace, replace, to_rank
from jaxhmm.parameters import Param, Parameter, fixed
from jaxhmm.parameters.effects import Column
from jaxhmm.parameters.links import POSITIVE, REAL, Link
from jaxhmm.precision import as_array, cast_to, float_dtype, in_precision_of

Tails = tuple[Array, Array]


class Natural:
    """Declares a family's parameter, and reads it on the natural scale.

    Args:
        link: `"identity"` for any number, `"log"` for a positive one, `"logit"` for a probability.
        axes: How many axes it has after that of the states, each as long as an observation.
        known: Whether it is no parameter to estimate, but one number or `jh.column(name)`.
        optional: Whether a known one may be left out. It then reads as None.
    """

    def __init__(
        self, link: Link | str = REAL, axes: int = 0, known: bool = False, optional: bool = False
    ):
        self.link = Link.named(link) if isinstance(link, str) else link
        self.axes, self.known, self.optional = axes, known, optional

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, family: "AbstractDistribution | None", _: type | None = None) -> Any:
        if family is None:
            return self
        parameter = family.parameters.get(self.name)
        if self.known and isinstance(parameter, Parameter):
            return parameter.value[..., 0]
        return None if parameter is None else parameter.value

    def parameter(self, label: str, given: Any) -> Parameter:
        if not self.known:
            return Parameter.described(label, self.link, given)
        given = given if isinstance(given, Param) or given is None else fixed(given)
        is_number = given and given.rules.fixed.array.all() and np.ndim(given.value) == 0
        if not is_number and not isinstance(given and given.source, Column):
            raise ValueError(f"{label} must be one number, or jh.column(name).")
        if is_number:
            given = fixed(as_array(given.value)[None])  # an axis that broadcasts against states
        return Parameter.described(label, self.link, given, state_axes=0).sized((1,))


class AbstractDistribution(eqx.Module):
    """A family of distributions, with its parameters in every state.

    A family declares each parameter as a `Natural`, and defines `log_density` and `means`. The
    other methods in the first group are optional. Its constructor takes the parameters in order.
    """

    parameters: dict[str, Any]
    parts: tuple["AbstractDistribution", ...]
    """The families that it wraps."""
    derived: PyTree
    """The result of `derive`, where that has been computed ahead."""

    support: ClassVar[Support] = REALS
    event_ndim: ClassVar[int | None] = 0
    """The axes of one observation; None if any will do."""
    spread: ClassVar[str | None] = None
    """The parameter by which a state can shrink onto a point of infinite density, if any."""
    guess_is_exact: ClassVar[bool] = False
    """Whether `guess` maximises the weighted likelihood, and so is the M-step of EM."""
    is_coarse: ClassVar[bool] = False
    """Whether it has so few values that one row says little of its state."""

    def __init__(self, *values: Any, **named: Any):
        declared, family = self.declared, type(self).__name__
        if len(values) > len(declared) or not named.keys() <= set(list(declared)[len(values) :]):
            raise TypeError(f"{family} takes the parameters {', '.join(declared)}.")
        given = dict(zip(declared, values, strict=False)) | named
        self.parameters = {
            name: natural.parameter(f"{family}'s {name}", given.get(name))
            for name, natural in declared.items()
            if not natural.optional or given.get(name) is not None
        }
        self.parts, self.derived = (), None

    # What a family defines

    @abc.abstractmethod
    def log_density(self, x: Array, *features: Any) -> Array:
        """At values inside the support, and with their `features` if it defines any."""

    @abc.abstractmethod
    def means(self) -> Any:
        """The mean in each state, by which a fit numbers the states."""

    def log_tails(self, x: Array) -> Tails:
        """The logarithms of Pr(X ≤ x) and Pr(X > x), at values inside the support."""
        raise NotImplementedError(f"{type(self).__name__} has no CDF: it defines no log_tails.")

    def draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """Random values, for a shape that the parameters broadcast to."""
        raise NotImplementedError(f"{type(self).__name__} has no sampler: it defines no draw.")

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        """Start values for states whose rows have these averages. The rest start at 0 or 1."""
        mean, sd = average.mean_and_sd(x)
        free = {name: natural.link for name, natural in self.declared.items() if not natural.known}
        locations = [name for name, link in free.items() if link == REAL]
        scales = [name for name, link in free.items() if link == POSITIVE]
        scales.sort(key=lambda name: name not in (self.spread, "scale", "sd"))
        return dict(zip([*locations[:1], *scales[:1]], [mean, sd], strict=False))

    def information(self) -> dict[str, Any]:
        """Roughly, one observation's Fisher information on each link-scale parameter.

        It only guides the search. What is left out is 1.
        """
        scale = next((x for x in (self.spread, "scale", "sd") if x in self.parameters), None)
        return {
            name: self.parameters[scale].value ** -2
            for name, natural in self.declared.items()
            if scale and natural.link == REAL
        }

    def width(self) -> Any:
        """About the standard deviation in each state, if the family has a `spread`."""
        return self.parameters[self.spread or ""].value

    def derive(self) -> PyTree:
        """Work on the parameters alone, which `log_density` then reads as `constants`."""
        return None

    def features(self, x: Any) -> tuple[Any, ...]:
        """Work on the data alone, in NumPy or JAX. A fit does it once."""
        return ()

    def admits(self, x: np.ndarray) -> Any:
        """Which values are possible, where that depends on known parameters too."""
        return self.support.contains(x)

    def summary(self, x: np.ndarray) -> np.ndarray:
        """A few numbers along a last axis, by which rows can be sorted into states."""
        return x if self.event_ndim else x[..., None]

    # What users call

    def log_prob(self, x: Any) -> Any:
        """The log-density or log-probability: `-inf` outside the support, and 0 where missing."""
        x = as_array(x)
        return in_precision_of(x, _log_prob, self, x)

    def cdf(self, x: Any) -> Any:
        """Pr(X ≤ x); for a vector, that of each entry by itself."""
        x = as_array(x)
        return in_precision_of(x, _cdf, self, x)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Any:
        """Random values of the shape `[*shape, states]`."""
        return self.in_own_precision(lambda own, key: _sample(own, key, tuple(shape)), key)

    def in_own_precision(self, compute: Callable[..., Any], *others: Any) -> Any:
        """`compute(self, *others)` by JAX, in float64 if the parameters are on the host."""
        return in_precision_of(
            next(iter(jax.tree.leaves(self)), np.zeros(0)), compute, self, *others
        )

    # What the rest of the library calls

    @property
    def declared(self) -> dict[str, Natural]:
        fields = [field for cls in reversed(type(self).__mro__) for field in vars(cls).values()]
        return {field.name: field for field in fields if isinstance(field, Natural)}

    @property
    def atoms(self) -> frozenset[Any]:
        """The values at which a continuous family gives a probability, and not a density."""
        return frozenset()

    @property
    def constants(self) -> Any:
        return self.derive() if self.derived is None else self.derived

    def logs(self, name: str) -> Any:
        """The logarithms of probabilities; for a single one, also that of its complement."""
        return self.parameters[name].working

    def variance_of(self, name: str) -> Any:
        """`p (1 - p)` for a probability."""
        return jnp.exp(sum(self.logs(name)))

    def is_exact_for(self, parameter: Parameter) -> bool:
        """Whether an exact `guess` stays exact under a parameter's constraints."""
        return parameter.is_unconstrained

    def inside(self, x: Any) -> Any:
        """The values, with a stand-in for those that are missing or outside the support."""
        contained = to_rank(self.support.contains(x), x.ndim)
        return namespace(x).where(contained, x, self.support.stand_in)

    def prepared(self, x: Any) -> tuple[Any, ...]:
        return self.features(self.inside(x))

    def is_missing(self, x: Any) -> Any:
        is_nan = namespace(x).isnan(x)
        return is_nan.all(-1) if self.event_ndim else is_nan

    def log_mass(self, x: Array, features: tuple[Any, ...] | None = None) -> Array:
        """The log-density at any value."""
        contained = self.support.contains(x)
        if features is None:
            safe = self.prepared(x)
        else:  # those of the padding are NaN
            safe = jax.tree.map(lambda f: jnp.where(jnp.isnan(f), 0, f), features)
        return jnp.where(contained, self.log_density(self.inside(x), *safe), -jnp.inf)

    def score(self, x: Array, features: tuple[Any, ...] | None = None) -> Array:
        """The same, but 0 for a missing value."""
        return jnp.where(self.is_missing(x), 0, self.log_mass(x, features))

    def tails(self, x: Array, before: bool = False) -> Tails:
        """`log_tails` at any value, or just before it."""
        support = self.support
        if support.is_discrete:
            x = jnp.ceil(x) - 1 if before else jnp.floor(x)
        is_under = x < support.lower if support.is_discrete else x <= support.lower
        is_over, is_nan = x >= support.upper, jnp.isnan(x)
        is_within = ~(is_under | is_over | is_nan)
        lower, upper = self.log_tails(jnp.where(is_within, x, support.stand_in))
        at_ends = [
            jnp.where(is_nan, jnp.nan, jnp.where(is_empty, -jnp.inf, 0))
            for is_empty in (is_under, is_over)
        ]
        return jnp.where(is_within, lower, at_ends[0]), jnp.where(is_within, upper, at_ends[1])

    def walk(self) -> Iterator["AbstractDistribution"]:
        """The families that it wraps, and then itself."""
        for part in self.parts:
            yield from part.walk()
        yield self

    def named(self, prefix: str) -> Self:
        """With its parameters named as in a model."""
        parameters = {name: p.named(prefix + name) for name, p in self.parameters.items()}
        prefixes = [
            f"{prefix}{k}." if len(self.parts) > 1 else prefix for k in range(len(self.parts))
        ]
        parts = tuple(part.named(own) for part, own in zip(self.parts, prefixes, strict=True))
        return replace(self, parameters=parameters, parts=parts)

    def length(self) -> int | None:
        """The length of the axes that parameters have after the states', if it is known yet."""
        shapes = [p.given_shape for name, p in self.parameters.items() if self.declared[name].axes]
        return next((shape[-1] for shape in shapes if shape), None)

    def sized(
        self, n_states: int, names: tuple[str, ...] | None, length: int | None = None
    ) -> Self:
        """With a value for each state, in all parameters whose shape is known."""
        own_length, declared = self.length() or length, self.declared

        def with_shape(parameter: Parameter, natural: Natural) -> Parameter:
            if natural.known or (natural.axes and own_length is None):
                return parameter
            return parameter.sized((n_states, *[own_length or 0] * natural.axes), names)

        parameters = {name: with_shape(p, declared[name]) for name, p in self.parameters.items()}
        parts = tuple(part.sized(n_states, names, length) for part in self.parts)
        return replace(self, parameters=parameters, parts=parts)

    def columns_read(self, name: str) -> Any:
        """The table's columns that hold the stream of this name."""
        return (name,)

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        """The family once it has seen data, and its observations as numbers."""
        (name,) = columns
        x = table.numbers(name)
        if x.shape not in (table.shape, (*table.shape, 1)):
            raise ValueError(
                f"{title(name)} has the shape {list(x.shape)}, but {type(self).__name__} takes "
                "one number a row."
            )
        return self, x.reshape(table.shape)

    def decode(self, x: np.ndarray) -> np.ndarray:
        """Drawn values as users write them."""
        return x.astype(int) if self.support.is_discrete else x

    def location(self) -> Any:
        """What the states are sorted by."""
        return self.means()

    def shares(self) -> list[Any]:
        """Of the observations, how many come from each part."""
        return [1.0] * len(self.parts)

    def informations(self, visits: Array) -> dict[str, Array]:
        """`information` from this many rows in each state, by the names in the model."""
        own, all_names = self.information(), {}
        for part, share in zip(self.parts, self.shares(), strict=True):
            all_names |= part.informations(visits * share)
        for name, natural in self.declared.items():
            if not natural.known:
                each = to_rank(visits, 1 + natural.axes) * own.get(name, 1.0)
                all_names[self.parameters[name].spec.name] = each
        return all_names

    def estimates(self, x: Any, weights: Any) -> dict[str, Any]:
        """`guess` for all its parameters and its parts', by their names in the model."""
        average = Average(namespace(x, weights).where(self.support.contains(x), weights, 0))
        guesses = self.guess(self.inside(x), average)
        return {self.parameters[name].spec.name: value for name, value in guesses.items()}


@jax.jit
def _log_prob(family: AbstractDistribution, x: Array) -> Array:
    return cast_to(float_dtype(x), family).score(x.astype(float_dtype(x)))


@jax.jit
def _cdf(family: AbstractDistribution, x: Array) -> Array:
    return jnp.exp(cast_to(float_dtype(x), family).tails(x.astype(float_dtype(x)))[0])


@functools.partial(jax.jit, static_argnums=2)
def _sample(family: AbstractDistribution, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    means = jax.eval_shape(family.means).shape
    return family.draw(key, (*shape, *means[: len(means) - (family.event_ndim or 0)]))
