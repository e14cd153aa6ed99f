"""A parameter of any kind: coefficients that may take any real value, and their meaning."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from jaxhmm.data import Table, covariates
from jaxhmm.host import namespace, replace
from jaxhmm.limits import check_size
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.effects import AbstractEffect, AbstractSlopes, Column, Network, Read
from jaxhmm.parameters.layout import Kind, Layout
from jaxhmm.parameters.links import SIMPLEX, Link, log
from jaxhmm.parameters.predictor import (
    Evaluated,
    Predictor,
    lanes_as_rows,
    rows_as_lanes,
    with_lane,
)
from jaxhmm.parameters.shrinkage import AbstractShrunk, Shrinkage
from jaxhmm.parameters.spec import SUM_TOLERANCE, Spec
from jaxhmm.precision import as_array, float_dtype, is_traced

MOST_ENTRIES = 2**26
Key = PRNGKeyArray | None


class NoValueError(ValueError):
    """A parameter has no one value: none was given, or it changes from row to row."""


class Parameter(eqx.Module):
    """Its methods compute with the coefficients' own library, so NumPy's float64 stays float64.

    The numbers may have first axes more than the parameter has, as those of stacked models do.
    """

    coefficients: Any
    """The estimated part of the link-scale values where all effects are 0. None if unknown."""
    held: Any
    """The fixed part. Until the shape is known, it is all of them."""
    effects: tuple[AbstractEffect, ...]
    spec: Spec = eqx.field(static=True)
    shrinkage: Shrinkage | None = None
    """Of its own coefficients, in a spline density."""

    @classmethod
    def described(cls, name: str, usual: Link, description: Any, state_axes: int = 1) -> Self:
        given = as_param(description)
        spec = Spec.of(name, usual, given.rules, state_axes)
        eta = None if given.value is None else spec.to_real(_as_numbers(name, given.value))
        return cls(None, eta, () if given.source is None else (given.source,), spec)

    def sized(self, shape: tuple[int, ...], state_names: tuple[str, ...] | None = None) -> Self:
        """The parameter with this shape. A value without the states' axis stands for each."""
        own = self.held if self.spec.layout is None else self.spec.layout
        spreads = self.spec.layout is None and self.spec.state_axes == 1
        if (
            own is not None
            and own.shape != shape
            and not (spreads and own.shape in (shape[1:], ()))
        ):
            raise ValueError(
                f"{self.name} has the shape {list(own.shape)}; "
                f"with {shape[0]} states it must be {list(shape)}."
            )
        if self.spec.layout is not None:
            return self
        check_size(f"entries of {self.name}, shaped {list(shape)}", math.prod(shape), MOST_ENTRIES)
        eta = None if own is None else namespace(own).broadcast_to(own, shape)
        spec, effects = self.spec.laid_out(shape, eta, bool(self.effects), state_names)
        new = replace(self, held=None, effects=self.effects + effects, spec=spec)
        if eta is None:
            return new if new.layout.n_free else replace(new, coefficients=np.zeros(0))
        with np.errstate(all="ignore"):
            new = replace(new, held=new.layout.held(eta)).with_eta(eta)
        if not is_traced(eta):
            new._check_keeps(eta)
        return new

    def _check_keeps(self, eta: np.ndarray) -> None:
        if not np.isfinite(self.coefficients).all():
            raise ValueError(f"{self.name} must rise from state to state, as it is increasing.")
        is_tied = self.layout.ties is not None and not self.effects
        if is_tied and not np.allclose(self.link.from_real(eta), self.value, atol=0):
            raise ValueError(f"Entries of {self.name} are tied, but were given different values.")

    def named(self, name: str) -> Self:
        return replace(self, spec=dataclasses.replace(self.spec, name=name))

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def link(self) -> Link:
        return self.spec.link

    @property
    def layout(self) -> Layout:
        if self.spec.layout is None:
            raise self._no_value()
        return self.spec.layout

    @property
    def given_shape(self) -> tuple[int, ...] | None:
        own = self.held if self.spec.layout is None else self.spec.layout
        return None if own is None else own.shape

    @property
    def allowed(self) -> np.ndarray:
        """The entries that are no structural zeros."""
        return self.layout.kinds != Kind.LOWEST

    @property
    def slope_effects(self) -> list[AbstractSlopes]:
        return [effect for effect in self.effects if isinstance(effect, AbstractSlopes)]

    @property
    def shrunk_effects(self) -> list[AbstractShrunk]:
        return [effect for effect in self.effects if isinstance(effect, AbstractShrunk)]

    @property
    def unshrunk(self) -> Self:
        """Without its smooths and random effects."""
        kept = tuple(effect for effect in self.effects if not isinstance(effect, AbstractShrunk))
        return replace(self, effects=kept)

    @property
    def by_column(self) -> Any:
        """A spline density's coefficients as `[columns, states]`."""
        own = self.coefficients
        return None if own is None else own.reshape(self.layout.shape).T

    @property
    def network(self) -> Network | None:
        return next((effect for effect in self.effects if isinstance(effect, Network)), None)

    @property
    def is_estimated(self) -> bool:
        return bool(self.layout.n_free or self.slope_effects or self.network)

    @property
    def is_unconstrained(self) -> bool:
        """Whether nothing but structural zeros keeps it from any value in its range."""
        rules = self.spec.rules
        has_rules = rules.tied is not False or rules.increasing or rules.prior is not None
        has_others = self.held is not None or self.effects or self.link != self.spec.usual
        return not has_rules and not has_others

    def _no_value(self) -> NoValueError:
        return NoValueError(
            f"{self.name} has no value yet. Give one, or take values from the data with "
            "jh.initialize(model, data) or jh.fit(model, data)."
        )

    @property
    def eta(self) -> Any:
        """Every entry on the link scale, where all effects are 0."""
        if self.spec.layout is None and self.held is not None:
            return self.held
        if self.coefficients is None:
            raise self._no_value()
        held = lax.stop_gradient(self.held) if is_traced(self.held) else self.held
        eta = self.layout.expand(self.coefficients, held)
        if not self.spec.rules.increasing:
            return eta
        xp, axis = namespace(eta), -len(self.layout.shape)
        first, gaps = xp.split(eta, [1], axis)
        return xp.cumsum(xp.concatenate([first, xp.exp(gaps)], axis), axis)

    def with_eta(self, eta: Any) -> Self:
        """The nearest values that the constraints allow. Fixed entries stay as they are."""
        if self.spec.rules.increasing:
            xp, axis = namespace(eta), -len(self.layout.shape)
            eta = xp.concatenate([xp.split(eta, [1], axis)[0], log(xp.diff(eta, axis=axis))], axis)
        return replace(self, coefficients=self.layout.average(self.layout.relative(eta)))

    def with_slopes(self, function: Callable[[AbstractSlopes], Any]) -> Self:
        effects = [
            replace(effect, slopes=function(effect))
            if isinstance(effect, AbstractSlopes)
            else effect
            for effect in self.effects
        ]
        return replace(self, effects=tuple(effects))

    def anchored(self, anchored: bool) -> Self:
        """The same probabilities, with or without a reference in each row."""
        spec = self.spec.anchored if anchored else self.spec.floating
        if spec is self.spec:
            return self
        new = replace(self, spec=spec)
        return new if self.coefficients is None else new.with_eta(self.eta)

    @property
    def working(self) -> Any:
        if self.effects:
            raise NoValueError(
                f"{self.name} changes from row to row. Read it with model.predict({self.name!r}, "
                "data), or its coefficients with model.coefficients."
            )
        return self._evaluated(self.eta).working

    @property
    def value(self) -> Any:
        """On the natural scale."""
        return self.spec.natural(self.working)

    def read(self, table: Table) -> list[Read]:
        return [effect.read(table) for effect in self.effects]

    def encode(self, table: Table, reads: list[Read], used: Any) -> tuple[Self, tuple[Any, ...]]:
        """The parameter once its formulas have seen data, and its covariates in the rows `used`."""
        for read in reads:
            for name, values in read.values.items():
                covariates.check_present(table, name, values, used)
        pairs = [
            effect.encode(table, read, used, self.link)
            for effect, read in zip(self.effects, reads, strict=True)
        ]
        if self.link == SIMPLEX and any(isinstance(effect, Column) for effect in self.effects):
            _check_shares(self, table, pairs[0][1], used)
        return replace(self, effects=tuple(x for x, _ in pairs)), tuple(x for _, x in pairs)

    def for_engine(self) -> Evaluated | Predictor:
        if not self.effects:
            return Evaluated(self.working, self.spec)
        if any(effect.slopes is None for effect in self.slope_effects):
            raise self._no_value()
        weights = tuple(effect.weights() for effect in self.effects)
        return Predictor(self.eta, weights, tuple(map(type, self.effects)), self.spec)

    def rows(self, encoded: tuple[Any, ...], n_axes: int, dtype: Any, key: Key) -> Any:
        """What its `Predictor` reads of covariates that have this many first axes."""
        if key is not None:  # so that no two networks drop out alike
            key = jax.random.fold_in(key, zlib.crc32(self.name.encode()) >> 1)
        pairs = zip(self.effects, encoded, strict=True)
        return tuple(effect.rows(own, n_axes, dtype, key) for effect, own in pairs)

    def working_at(self, encoded: tuple[Any, ...], key: Key = None) -> Any:
        """The working values of a parameter that varies, at a first axis of rows."""
        rows = rows_as_lanes(self.rows(encoded, 1, float_dtype(encoded[0]), key))
        return lanes_as_rows(with_lane(self.for_engine()).at(rows))

    def at_rows(self, encoded: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        """The natural values in rows of this shape."""
        if not self.effects:
            value = self.value
            return namespace(value).broadcast_to(value, (*shape, *value.shape))
        flat = tuple(x.reshape(math.prod(shape), *x.shape[len(shape) :]) for x in encoded)
        return self.spec.natural(self.working_at(flat)).reshape(*shape, *self.layout.shape)

    def shift(self, means: tuple[Any, ...]) -> Any:
        """What its effects add on average, given their covariates' means."""
        pairs = zip(self.effects, means, strict=True)
        return sum(effect.shift(own, self.layout.shape) for effect, own in pairs)

    def typical(self, means: tuple[Any, ...]) -> Evaluated:
        """The parameter at its covariates' means. A network's share is left out."""
        return self._evaluated(self.eta + self.shift(means))

    def _evaluated(self, eta: Any) -> Evaluated:
        return Evaluated(
            jax.tree.map(lambda x: x[..., 0], self.spec.working(eta[..., None])), self.spec
        )

    def in_order(self, order: np.ndarray, entries: Any) -> Any:
        """An array whose last axes are like the parameter's, with state `order[k]` as state k."""
        first_axes = [slice(None)] * (entries.ndim - len(self.layout.shape))
        return entries[*first_axes, *np.ix_(*[order] * self.spec.state_axes)]

    def reordered(self, order: np.ndarray) -> Self:
        """The parameter with its states in that order, as far as its constraints allow."""

        def slopes(effect: AbstractSlopes) -> Any:
            entries = self.in_order(order, effect.layout.expand(effect.slopes))
            # Shrinkage is towards the reference, so under another it would be another model.
            is_shrunk = isinstance(effect, AbstractShrunk)
            return effect.layout.average(entries if is_shrunk else self.layout.relative(entries))

        moved = self.with_eta(self.in_order(order, self.eta)).with_slopes(slopes)
        return moved.with_sds_of(self, order)

    def with_sds_of(self, old: Self, order: np.ndarray) -> Self:
        """With the sds of its shrunk coefficients from the parameter before it was reordered."""

        def moved(effect: AbstractEffect, before: Any) -> AbstractEffect:
            if not isinstance(effect, AbstractShrunk):
                return effect
            shrinkage = before.shrinkage.map_entries(
                lambda x: effect.layout.average(self.in_order(order, before.layout.expand(x)))
            )
            return replace(effect, shrinkage=shrinkage)

        own = old.shrinkage and old.shrinkage.map_entries(lambda x: x[order])
        return replace(self, effects=tuple(map(moved, self.effects, old.effects)), shrinkage=own)

    def log_prior(self) -> Any:
        prior = self.spec.rules.prior
        if prior is None or not self.is_estimated:
            return 0.0
        if not self.effects:
            shares, value = self.layout.shares, self.value
            if is_traced(value):  # the prior of a structural zero may have an infinite slope
                is_mirrored = self.link.event_ndim == 2  # a covariance has shares in one half only
                moves = shares + shares.mT if is_mirrored else shares
                value = jnp.where(moves > 0, value, lax.stop_gradient(value))
            logs = jnp.asarray(prior(value))
            if logs.shape != shares.shape[: logs.ndim]:
                return logs.sum()
            shares = shares.max(tuple(range(logs.ndim, shares.ndim))) if logs.ndim else 1.0
            return jnp.where(shares > 0, shares * logs, 0).sum()
        slopes = [effect.slopes for effect in self.unshrunk.slope_effects]
        arrays = self.network.arrays if self.network else slopes
        return sum(prior(x).sum() for x in arrays if eqx.is_inexact_array(x))


def _check_shares(parameter: Parameter, table: Table, logs: Any, used: Any) -> None:
    size = parameter.layout.shape[-1]
    if logs.shape[-1] % size == 0 and not is_traced((logs, used)):
        totals = np.exp(logs).reshape(*table.shape, -1, size).sum(-1)
        if (is_off := (abs(totals - 1) > SUM_TOLERANCE).any(-1) & used).any():
            raise ValueError(
                f"The columns of {parameter.name} do not sum to 1 at {table.first_place(is_off)}."
            )


def _as_numbers(name: str, value: Any) -> Any:
    """Concrete numbers in float64 on the host, whatever JAX's setting; tracers as they are."""
    if is_traced(value):
        return as_array(value)
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, not {value!r:.80}.") from None
