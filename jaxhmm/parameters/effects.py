"""The ways in which a parameter can change from row to row. Each acts on the link scale."""

import abc
import functools
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Table, covariates
from jaxhmm.data.design import Design
from jaxhmm.data.formulas import parse
from jaxhmm.data.recomputing import recomputed
from jaxhmm.host import namespace, replace
from jaxhmm.idioms import UNROLLED_STATES
from jaxhmm.parameters.layout import Layout
from jaxhmm.parameters.links import Link
from jaxhmm.precision import cast_to, is_traced


class Read(NamedTuple):
    """An effect's columns, with NaN where they are missing."""

    values: dict[str, Any]
    labels: dict[str, list[Any]]


class Learned(NamedTuple):
    """Marks rows that depend on trainable numbers, so that a fit differentiates them."""

    values: Any


class AbstractEffect(eqx.Module):
    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[str, ...]: ...

    def read(self, table: Table) -> Read:
        return Read({name: covariates.numbers(table, name) for name in self.inputs}, {})

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        """The effect once it has seen data, and an array with what it needs of each row."""
        stacked = replace(table, computed=read.values).stacked(self.inputs)
        return self, covariates.only_in(used, stacked)

    @property
    def factor_levels(self) -> dict[str, tuple[Any, ...]]:
        """Of those of its inputs that are factors."""
        return {}

    def reencode(
        self, encoded: Array, values: dict[str, Array], changed: Collection[str], link: Link
    ) -> Array:
        """Encoded rows in JAX at new values of its inputs, of which only some have `changed`."""
        table = Table({}, len(encoded))
        return self.encode(table, Read(values, {}), table.is_real, link)[1]

    def anonymous(self) -> Self:
        """Without the levels and knots of its data, so that other data share a compilation."""
        return self

    def weights(self) -> Any:
        """What `apply` needs beside the rows."""
        return None

    def rows(self, encoded: Any, n_axes: int, dtype: Any, key: PRNGKeyArray | None) -> Any:
        """What `apply` sees of encoded rows, which have `n_axes` first axes."""
        return encoded

    def shift(self, means: Any, shape: tuple[int, ...]) -> Any:
        """What it adds on average, where that follows from the means of its encoded rows."""
        return 0.0

    @staticmethod
    @abc.abstractmethod
    def apply(eta: Array, weights: Any, rows: Array) -> Array:
        """Change `[steps or 1, *shape, lanes]` by rows `[steps, width, lanes]`."""


class AbstractSlopes(AbstractEffect):
    """An effect with a coefficient for each column, in each entry that it reaches."""

    slopes: eqx.AbstractVar[Any]
    """`[columns, coefficients of the layout]`"""
    layout: eqx.AbstractVar[Layout]

    @property
    @abc.abstractmethod
    def columns(self) -> tuple[str, ...]: ...

    @property
    def mean_square(self) -> float:
        """About that of a column, in the coordinates of a search."""
        return 1.0

    def weights(self) -> Any:
        return self.layout.expand(self.slopes)


def weighted_sum(rows: Any, weights: Any) -> Any:
    """`[steps, columns, lanes]` by `[columns, *shape, lanes]`."""
    rows = rows.reshape(*rows.shape[:2], *[1] * (weights.ndim - 2), -1)
    if len(weights) > UNROLLED_STATES:
        return (rows * weights).sum(1)
    return sum(rows[:, k] * weights[k] for k in range(len(weights)))


class Regression(AbstractSlopes):
    """A formula's terms other than its intercept, which is the parameter's own coefficient."""

    slopes: Any
    layout: Layout = eqx.field(static=True)
    design: Design = eqx.field(static=True)

    @property
    def inputs(self) -> tuple[str, ...]:
        return parse(self.design.formula).variables

    @property
    def has_intercept(self) -> bool:
        return parse(self.design.formula).has_intercept

    @property
    def columns(self) -> tuple[str, ...]:
        return self.design.columns or ()

    def shift(self, means: Any, shape: tuple[int, ...]) -> Any:
        n_columns = len(self.columns)
        shift = (means[:n_columns, None] * self.slopes).sum(-2) + means[n_columns:].sum()
        return self.layout.expand(shift)

    def read(self, table: Table) -> Read:
        return Read(*self.design.read(table))

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        design, matrix = self.design.matrix(table, *read, used)
        return replace(self, design=design), matrix

    @property
    def factor_levels(self) -> dict[str, tuple[Any, ...]]:
        return dict(self.design.levels)

    def reencode(
        self, encoded: Array, values: dict[str, Array], changed: Collection[str], link: Link
    ) -> Array:
        return recomputed(self.design, encoded, values, changed)

    def anonymous(self) -> Self:
        return replace(self, design=self.design.anonymous())

    def weights(self) -> Any:
        weights = super().weights()
        if not self.design.has_offset:
            return weights
        ones = (self.layout.slots >= 0)[None].astype(weights.dtype)
        return namespace(weights).concatenate([weights, ones])

    @staticmethod
    def apply(eta: Array, weights: Any, rows: Array) -> Array:
        return eta + weighted_sum(rows, weights)


class Attraction(AbstractSlopes):
    """Adds to an angle's unit vector those of other directions, each with a weight."""

    slopes: Any
    layout: Layout = eqx.field(static=True)
    directions: tuple[str, ...] = eqx.field(static=True)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.directions

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"towards({name})" for name in self.directions)

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        angles = super().encode(table, read, used, link)[1]
        if not is_traced(angles) and (is_wide := (abs(angles) > 6.29).any(-1)).any():
            raise ValueError(
                f"The directions {list(self.directions)} must be in radians, but exceed 2π at "
                f"{table.first_place(is_wide)}."
            )
        xp = namespace(angles)
        return self, xp.concatenate([xp.sin(angles), xp.cos(angles)], -1)

    @staticmethod
    def apply(eta: Array, weights: Any, rows: Array) -> Array:
        xp = namespace(eta, rows)
        sines, cosines = (weighted_sum(half, weights) for half in xp.split(rows, 2, 1))
        return xp.arctan2(xp.sin(eta) + sines, xp.cos(eta) + cosines)


def add_rows(eta: Any, weights: Any, rows: Any) -> Array:
    """Rows that have a value for every entry, or for those along the last axes."""
    shape, width = eta.shape[1:-1], rows.shape[1]
    for n_shared in range(len(shape) + 1):
        if np.prod(shape[n_shared:]) == width:
            return eta + rows.reshape(len(rows), *[1] * n_shared, *shape[n_shared:], -1)
    raise ValueError(f"{width} values a row do not fit a parameter of the shape {list(shape)}.")


class Column(AbstractEffect):
    """A value that is known in each row."""

    names: tuple[str, ...] = eqx.field(static=True)
    apply = staticmethod(add_rows)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.names

    def shift(self, means: Any, shape: tuple[int, ...]) -> Any:
        return add_rows(np.zeros((1, *shape, 1), means.dtype), None, means[None, :, None])[
            0, ..., 0
        ]

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        with np.errstate(all="ignore"):
            eta = link.to_real(super().encode(table, read, used, link)[1])
        eta = covariates.only_in(used, eta.reshape(*table.shape, -1))
        if not is_traced(eta):
            is_valid = ~np.isnan(eta) if link.is_probability else np.isfinite(eta)
            if not is_valid.all():
                raise ValueError(
                    f"Column {', '.join(map(repr, self.names))} must be {link.range}, but is not "
                    f"at {table.first_place(~is_valid.all(-1))}."
                )
        return self, eta


class Network(AbstractEffect):
    """A module's output. It runs on all rows before the engine does, as one large product."""

    arrays: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    """The leaves that are no arrays, such as functions, which `jax.jit` would not take."""
    structure: Any = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    apply = staticmethod(add_rows)

    def __init__(self, module: Any, names: tuple[str, ...]):
        if not callable(module):
            raise TypeError(f"A network must be an Equinox module, not {module!r:.60}.")
        leaves, self.structure = jax.tree.flatten(module)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self.names = names

    @property
    def module(self) -> Any:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.structure.unflatten([y if x is None else jnp.asarray(x) for x, y in pairs])

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.names

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        """Zeros will not do in the other rows, as a module may be singular there."""
        return self, covariates.with_stand_in(super().encode(table, read, used, link)[1], used)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def rows(self, encoded: Any, n_axes: int, dtype: Any, key: PRNGKeyArray | None) -> Learned:  # pyright: ignore[reportIncompatibleMethodOverride]
        network, flat = cast_to(dtype, (self, encoded.reshape(-1, *encoded.shape[n_axes:])))
        is_missing = jnp.isnan(flat)
        module, inputs = network.module, jnp.where(is_missing, 0, flat)
        module = eqx.nn.inference_mode(module) if key is None else module
        keys = None if key is None else jax.random.split(key, len(flat))
        outputs = jax.vmap(module)(inputs, **({"key": keys} if _takes_key(module) else {}))
        # Only traced data can still lack an input here, and then the answer is unknown.
        is_unknown = is_missing.reshape(len(flat), -1).any(1, keepdims=True)
        outputs = jnp.where(is_unknown, jnp.nan, outputs.reshape(len(flat), -1))
        return Learned(outputs.reshape(*encoded.shape[:n_axes], -1))


def _takes_key(module: Any) -> bool:
    accepted = inspect.signature(module).parameters.values()
    return any(p.name == "key" or p.kind == p.VAR_KEYWORD for p in accepted)
