"""All of a model's observations: named streams that are independent given the state."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.data import VALUES, Sequences, Table, covariates
from jaxhmm.data.table import entry_name
from jaxhmm.distributions.base import AbstractDistribution
from jaxhmm.host import namespace, replace, to_rank
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.predictor import Evaluated, Predictor
from jaxhmm.precision import is_traced

CHECKED_AT_ONCE = 2**16  # rows; so that a check stays in cache and copies no large array

Covariates = dict[str, tuple[Any, ...]]
"""By parameter, an array for each of its effects."""


class Streams(eqx.Module, Mapping[str, AbstractDistribution]):
    """Families by name, in the order in which they were written."""

    names: tuple[str, ...] = eqx.field(static=True)
    families: tuple[AbstractDistribution, ...]

    @classmethod
    def of(cls, emissions: Any, n_states: int, state_names: tuple[str, ...] | None) -> Self:
        named = dict(emissions) if isinstance(emissions, Mapping) else {VALUES: emissions}
        for family in named.values() or [emissions]:
            if not isinstance(family, AbstractDistribution):
                raise TypeError(
                    f"emissions must be a distribution like jh.Normal(), or a dict of them by "
                    f"column, not {family!r}."
                )
        families = [
            family.sized(n_states, state_names).named("" if name == VALUES else f"{name}.")
            for name, family in named.items()
        ]
        return cls(tuple(named), tuple(families))

    def __getitem__(self, name: str) -> AbstractDistribution:
        return dict(zip(self.names, self.families, strict=True))[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def columns(self) -> list[str]:
        return [column for name, family in self.items() for column in family.columns_read(name)]

    def encode(
        self, table: Table, spare: list[str], n_states: int, state_names: tuple[str, ...] | None
    ) -> tuple[Self, tuple[Any, ...], Covariates]:
        """The streams once they have seen data, their observations, and their covariates.

        A stream without a name is in the `spare` columns, which nothing else uses.
        """
        families, observations, encoded, named_columns = [], [], {}, self.columns
        for name, family in self.items():
            columns = family.columns_read(name)
            if columns == (VALUES,) and VALUES not in table.columns:
                columns = _only_candidates(family, spare)
            family, x = family.read(table, columns)
            if any(p.spec.layout is None for p in parameters_of(family)):
                family = family.sized(n_states, state_names, x.shape[-1])
            family, x, own = _with_covariates(family, table, x, {*columns, *named_columns})
            if isinstance(x, np.ndarray) and not is_traced((table.lengths, family, own)):
                _check_support(family, table, x, own, columns)
            families.append(family)
            observations.append(x)
            encoded |= own
        return replace(self, families=tuple(families)), tuple(observations), encoded

    def for_engine(self) -> tuple[AbstractDistribution, ...]:
        return tuple(_derived(map_parameters(Parameter.for_engine, f), True) for f in self.families)


def _only_candidates(family: AbstractDistribution, spare: list[str]) -> tuple[str, ...]:
    if not spare or (len(spare) > 1 and family.event_ndim == 0):
        raise ValueError(
            f"The table has the columns {spare[:20]}. Say which holds the observations, as in "
            f"emissions={{{(spare or ['x'])[0]!r}: jh.{type(family).__name__}()}}."
        )
    return tuple(spare)


def _with_covariates(
    family: AbstractDistribution, table: Table, x: Any, observed: set[str]
) -> tuple[AbstractDistribution, Any, Covariates]:
    reads = {p.name: p.read(table) for p in parameters_of(family) if p.effects}
    if not reads and not covariates.lead_in(table):
        return family, x, {}
    values = {name: v for own in reads.values() for read in own for name, v in read.values.items()}
    skipped = covariates.skipped_rows(table, values, observed)
    if np.ndim(skipped):
        x = namespace(x, skipped).where(to_rank(skipped, x.ndim), np.nan, x)
    used, encoded = ~family.is_missing(x) & table.is_real, {}

    def encode(parameter: Parameter) -> Parameter:
        if parameter.effects:
            parameter, encoded[parameter.name] = parameter.encode(
                table, reads[parameter.name], used
            )
        return parameter

    return map_parameters(encode, family), x, encoded


def with_known(family: AbstractDistribution, encoded: Covariates) -> AbstractDistribution:
    """The family with the values that its known parameters have in some rows."""

    def evaluate(parameter: Parameter) -> Any:
        if parameter.spec.state_axes or not parameter.effects:
            return parameter
        return Evaluated(encoded[parameter.name][0][..., 0], parameter.spec)

    return map_parameters(evaluate, family)


def _check_support(
    family: AbstractDistribution,
    table: Table,
    x: np.ndarray,
    encoded: Covariates,
    columns: tuple[str, ...],
) -> None:
    step = max(1, CHECKED_AT_ONCE // math.prod(x.shape[1:]))
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        own = jax.tree.map(lambda column, rows=rows: np.asarray(column[rows]), encoded)
        is_valid = np.asarray((with_known(family, own) if own else family).admits(x[rows]))
        if is_valid.all():
            continue
        outside = ~is_valid & ~family.is_missing(x[rows]) & np.asarray(table.is_real[rows])
        if outside.any():
            index = start * math.prod(table.shape[1:]) + int(np.argmax(outside))
            value = x[rows][outside][0]
            raise ValueError(
                f"{type(family).__name__} takes {family.support.description}, but "
                f"{_subject(columns)} {value.tolist()} at {table.place(index)}. "
                f"Mark a missing value as NaN.{_remedy(family, value)}"
            )


def _subject(columns: Any) -> str:
    if len(columns) > 1:
        return f"the columns {list(columns)} have"
    return "the data have" if columns == (VALUES,) else f"column {columns[-1]!r} has"


def _remedy(family: AbstractDistribution, value: np.ndarray) -> str:
    if family.event_ndim or value not in (0, 1):
        return ""
    wrapper = "ZeroInflated" if value == 0 else "OneInflated"
    return f" Exact {'ones' if value else 'zeros'} need jh.{wrapper}(jh.{type(family).__name__}())."


def _is_predictor(node: Any) -> bool:
    return isinstance(node, Predictor)


def _derived(family: AbstractDistribution, is_outermost: bool = False) -> AbstractDistribution:
    """With the work on its parameters done, unless they vary."""
    varies = any(map(_is_predictor, jax.tree.leaves(family, is_leaf=_is_predictor)))
    derived = None if varies else family.derive()
    family = replace(family, derived=derived, parts=tuple(map(_derived, family.parts)))
    # Each array that the engine is given gets a gradient, whether the density reads it or not.
    is_spent = is_outermost and derived is not None and not family.parts
    return replace(family, parameters={}) if is_spent else family


def _in_block(
    family: AbstractDistribution, rows: Covariates, used: Array | None
) -> AbstractDistribution:
    """A family from the engine, with values that broadcast against `[steps, states, lanes]`."""

    def evaluate(node: Any) -> Any:
        if not _is_predictor(node):
            return jnp.moveaxis(node, -1, 1)
        working = node.at(rows[node.spec.name], used)
        return Evaluated(jax.tree.map(lambda x: jnp.moveaxis(x, -1, 2), working), node.spec)

    return jax.tree.map(evaluate, family, is_leaf=_is_predictor)


def at_rows(
    family: AbstractDistribution, data: Sequences, states: Array | None = None
) -> AbstractDistribution:
    """The family with values `[rows or 1, states, ...]` in packed data, or in one state of each."""

    def evaluate(parameter: Parameter) -> Evaluated:
        if parameter.effects:
            working = parameter.working_at(data.covariates[parameter.name])
        else:
            working = jax.tree.map(lambda x: jnp.asarray(x)[None], parameter.working)
        return Evaluated(
            working if states is None else jax.tree.map(in_state, working), parameter.spec
        )

    def in_state(x: Array) -> Array:
        assert states is not None
        return x[
            jnp.minimum(jnp.arange(len(states)), len(x) - 1), jnp.minimum(states, x.shape[1] - 1)
        ]

    return map_parameters(evaluate, family)


def block_scores(
    family: AbstractDistribution, rows: PyTree, encoded: Covariates
) -> Float[Array, "steps states lanes"]:
    """For the engine's rows `[steps, *event, lanes]`: values, or those and their features."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1)[:, None], rows)
    x, features = rows if isinstance(rows, tuple) else (rows, None)
    used = ~family.is_missing(x)[:, 0] if encoded else None
    return _in_block(family, encoded, used).score(x, features)


def entry_names(stream: str, family: AbstractDistribution, length: int) -> list[str]:
    """For a stream of vectors: its columns, or if it has only one, that with each index."""
    columns = list(family.columns_read(stream))
    return columns if len(columns) > 1 else [entry_name(columns[0], (k,)) for k in range(length)]
