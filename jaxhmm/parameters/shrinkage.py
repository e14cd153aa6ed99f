"""Coefficients that are drawn towards 0: those of smooths, random effects and spline densities."""

from collections.abc import Callable, Collection
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Table, covariates
from jaxhmm.data.cells import renumber
from jaxhmm.data.design import Design
from jaxhmm.data.formulas import parse
from jaxhmm.data.penalised import FEWEST_KNOTS, GroupTerm, SmoothTerm
from jaxhmm.data.recomputing import recomputed
from jaxhmm.data.splines import SplineBasis, learn_basis
from jaxhmm.host import namespace, replace
from jaxhmm.parameters.effects import AbstractSlopes, Learned, Read, add_rows, weighted_sum
from jaxhmm.parameters.layout import Layout
from jaxhmm.parameters.links import Link
from jaxhmm.precision import is_traced


class Shrinkage(eqx.Module):
    """Coefficients `[columns, entries]` are normal, with the variance `sd² / stiffness`.

    Its numbers are leaves, so that no change of them compiles anything, but are not trainable.
    """

    stiffness: Any
    """For each column; 0 for one that is not shrunk."""
    log_sd: Any
    """For each entry. Until a fit has estimated it, it is infinite, and nothing is shrunk."""
    freedom: Any
    """For each entry, the effective number of its shrunk coefficients in the fit."""

    @classmethod
    def unknown(cls, stiffness: np.ndarray, n_entries: int) -> Self:
        return cls(
            stiffness,
            np.full(n_entries, np.inf),
            np.full(n_entries, 1.0 * np.count_nonzero(stiffness)),
        )

    def map_entries(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, log_sd=function(self.log_sd), freedom=function(self.freedom))

    @property
    def precision(self) -> Any:
        return self.stiffness[:, None] * namespace(self.log_sd).exp(-2 * self.log_sd)


class AbstractShrunk(AbstractSlopes):
    """A term of a formula whose slopes are shrunk, by an sd for each entry that it reaches."""

    shrinkage: eqx.AbstractVar[Any]
    """None until it has seen data."""
    term: eqx.AbstractVar[Any]


class Smooth(AbstractShrunk):
    slopes: Any
    shrinkage: Shrinkage | None
    layout: Layout = eqx.field(static=True)
    term: SmoothTerm = eqx.field(static=True)
    argument: Design = eqx.field(static=True)
    basis: SplineBasis | None = eqx.field(static=True)

    @property
    def inputs(self) -> tuple[str, ...]:
        return parse(self.term.argument).variables

    @property
    def columns(self) -> tuple[str, ...]:
        size = 0 if self.shrinkage is None else len(self.shrinkage.stiffness)
        return tuple(f"{self.term.label}[{k + 1}]" for k in range(size))

    def read(self, table: Table) -> Read:
        read = Read(*self.argument.read(table))
        for name in read.labels:
            raise ValueError(f"{self.term.label} needs numbers, but {name!r} is a factor.")
        return read

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        argument, matrix = self.argument.matrix(table, *read, used)
        if matrix.shape[-1] != 1:
            raise ValueError(f"{self.term.label} needs one number a row, not {matrix.shape[-1]}.")
        x, new = matrix[..., 0], replace(self, argument=argument)
        if self.basis is None:
            new = new._having_seen(x[np.broadcast_to(used, table.shape)])
        return new, covariates.only_in(used, new.basis.at(x).astype(x.dtype))

    def _having_seen(self, x: np.ndarray) -> Self:
        n_distinct, period = len(np.unique(x)), self.term.period
        if n_distinct < FEWEST_KNOTS:
            raise ValueError(
                f"{self.term.label} needs {FEWEST_KNOTS} distinct values or more, but has "
                f"{n_distinct}. Use a plain term."
            )
        basis, stiffness = learn_basis(x, min(self.term.n_knots, n_distinct), period)
        shrinkage = Shrinkage.unknown(stiffness, self.layout.n_free)
        return replace(self, basis=basis, shrinkage=shrinkage)

    def reencode(
        self, encoded: Array, values: dict[str, Array], changed: Collection[str], link: Link
    ) -> Array:
        assert self.basis is not None
        return self.basis.at(recomputed(self.argument, encoded[:, :1], values, changed)[:, 0])

    def anonymous(self) -> Self:
        return replace(self, basis=None, argument=self.argument.anonymous())

    @staticmethod
    def apply(eta: Any, weights: Any, rows: Any) -> Any:
        return eta + weighted_sum(rows, weights)


class RandomEffect(AbstractShrunk):
    """An encoded row is the number of its level, from 1; or 0, for no effect."""

    slopes: Any
    shrinkage: Shrinkage | None
    layout: Layout = eqx.field(static=True)
    term: GroupTerm = eqx.field(static=True)
    levels: tuple[Any, ...] | None = eqx.field(static=True)
    apply = staticmethod(add_rows)

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.term.column,)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.term.label}[{level}]" for level in self.levels or ())

    @property
    def mean_square(self) -> float:
        return 1 / len(self.levels or [0])

    def read(self, table: Table) -> Read:
        name = self.term.column
        if is_traced((table.cells(covariates.split_lag(table, name)[0]), table.lengths)):
            raise ValueError(f"{self.term.label} needs concrete data: use model.prepare.")
        codes, labels = covariates.factor(table, name)
        return Read({name: codes}, {name: labels})

    def encode(self, table: Table, read: Read, used: Any, link: Link) -> tuple[Self, Any]:
        (values,), (labels,) = read.values.values(), read.labels.values()
        codes = np.where(np.isnan(values) | ~table.is_real, -1, values).astype(int)
        new = self
        if self.levels is None:
            new = self._having_seen(tuple(labels[k] for k in np.unique(codes[codes >= 0])))
        numbers = 1.0 + renumber(codes, labels, new.levels or ())
        return new, covariates.only_in(used, numbers[..., None])

    def _having_seen(self, levels: tuple[Any, ...]) -> Self:
        if len(levels) < 2:
            raise ValueError(
                f"{self.term.label} needs 2 levels or more, but column {self.term.column!r} has "
                f"{len(levels)}."
            )
        shrinkage = Shrinkage.unknown(np.ones(len(levels)), self.layout.n_free)
        return replace(self, levels=levels, shrinkage=shrinkage)

    def reencode(
        self, encoded: Array, values: dict[str, Array], changed: Collection[str], link: Link
    ) -> Array:
        raise ValueError(f"A simulation cannot feed its own output into {self.term.label}.")

    def anonymous(self) -> Self:
        return replace(self, levels=tuple(range(len(self.levels or ()))))

    def weights(self) -> None:
        return None

    def rows(self, encoded: Any, n_axes: int, dtype: Any, key: PRNGKeyArray | None) -> Learned:
        """Each row's own effects, looked up before the engine runs."""
        effects = self.layout.expand(self.slopes).reshape(len(self.slopes), -1)
        xp = namespace(effects, encoded)
        padded = xp.concatenate([xp.zeros_like(effects[:1]), effects])
        return Learned(padded[encoded[..., 0].astype(jnp.int32)].astype(dtype))


def shrunk_effect(term: SmoothTerm | GroupTerm, layout: Layout) -> AbstractShrunk:
    if isinstance(term, GroupTerm):
        return RandomEffect(slopes=None, shrinkage=None, layout=layout, term=term, levels=None)
    argument = Design(term.argument)
    return Smooth(
        slopes=None, shrinkage=None, layout=layout, term=term, argument=argument, basis=None
    )
