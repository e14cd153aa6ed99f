"""What any model of named parameters and functions of one row needs."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import Weights
from jaxhmm.data import VALUES, Sequences, Table, covariates
from jaxhmm.host import replace, to_rank
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.rowwise import PerRow, density_term, varying_transition_term
from jaxhmm.kernels.stationary import log_stationary_of
from jaxhmm.kernels.transitions import as_weights, operator_term
from jaxhmm.models.base import KNOWN_STATES, AbstractModel, Key, StreamTails, at_least
from jaxhmm.models.needs import find_needs
from jaxhmm.models.patterns import typical_rows
from jaxhmm.models.row_encoding import RowEncoder
from jaxhmm.models.row_functions import DENSITY, Needs, RowFunction, operator_in_row, vector_in_row
from jaxhmm.parameters import Parameter

NOT_LAID_OUT = "The model has not seen data yet. Use the one that jh.initialize(model, data) gives."


class AbstractRowModel(AbstractModel):
    """δ, Γ and P are functions `f(p, row)` of the parameters' values and of one row's numbers."""

    own: eqx.AbstractVar[tuple[Parameter, ...]]
    observations: eqx.AbstractVar[tuple[str, ...]]
    """The columns that are observed, and may be missing."""
    needs: eqx.AbstractVar[tuple[tuple[str, Needs], ...] | None]
    """What each function reads. None until the model has seen data."""

    reads_row_left: ClassVar[bool] = False
    """Whether a move has the covariates of the row that it leaves, and not of the one it enters."""
    by_visit: ClassVar[tuple[str, ...]] = ()
    """The parameters of the density that have a value for each of a row's visits."""

    @abc.abstractmethod
    def function(self, part: str) -> Callable[..., Any] | None:
        """`initial` (None if stationary), `transition`, `log_density`, `draw` or `cdf`."""

    def sized_by(self, table: Table) -> Self:
        """The model with the sizes that it takes from the first data that it sees."""
        return self

    def rows_used(self, table: Table, usual: dict[str, Any]) -> dict[str, Any]:
        """By function or by parameter, the rows in which it needs its covariates."""
        return usual

    def __getattr__(self, name: str) -> Any:
        for parameter in self.__dict__.get("own", ()):
            if parameter.name == name:
                return parameter.value
        raise AttributeError(f"{type(self).__name__} has no attribute or parameter {name!r}.")

    @property
    def event_ndim(self) -> None:
        return None

    @property
    def chain_states(self) -> int:
        """How many states the functions speak of."""
        reported = self.reported_states
        return self.n_states if reported is None else len(reported)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        model = self if self.needs else self.sized_by(table)._with_needs(table)
        own, marks, rows = RowEncoder(model, table).encode()
        heads = {"first": jax.tree.map(table.first_rows, rows.get("initial", rows["transition"]))}
        moves = rows["transition"]
        if not self.reads_row_left:
            moves = jax.tree.map(table.next_rows, moves)
        in_rows = {DENSITY: rows[DENSITY], "transition": moves}
        return replace(model, own=own), model.sequences(table, (marks,), in_rows, heads)

    def _with_needs(self, table: Table) -> Self:
        parts = {part: self.function(part) for part in ("initial", "transition", DENSITY)}
        functions = {part: function for part, function in parts.items() if function is not None}
        is_bare = VALUES in self.observations
        needs = find_needs(functions, self.own, table, self.chain_states, is_bare, self.by_visit)
        return replace(self, needs=tuple(needs.items()))

    def covariates_in_use(self, data: Sequences) -> dict[str, tuple[np.ndarray, ...]]:
        observed, in_density = data.covariates[DENSITY]
        parts = (
            (data.heads["first"][1], data.lengths > 0),
            (data.covariates["transition"][1], data.continues()),
            (in_density, data.observed(0)),
        )
        in_use = {
            name: typical_rows(own, used) for rows, used in parts for name, own in rows.items()
        }
        for name in in_density.keys() & set(self.by_visit):
            counts = observed[self.observations[0]]
            was_made = ~np.isnan(counts.reshape(*counts.shape[:2], -1)).all(-1)
            in_use[name] = typical_rows(in_density[name], was_made & data.observed(0)[:, None])
        return in_use

    def per_row(
        self, part: str, rows: PyTree, data: Sequences, key: Key = None, n_axes: int | None = None
    ) -> tuple[RowFunction, PyTree, PyTree]:
        """One of the functions as `function(params, row)`, its params, and its rows."""
        if self.needs is None:
            raise ValueError(NOT_LAID_OUT)
        function = self.function(part)
        assert function is not None
        source = part if part in dict(self.needs) else DENSITY
        need, parameters = dict(self.needs)[source], at_least(data.dtype, self).parameters
        names = need.parameters
        if part != source:
            names = [p.name for p in self.own if not p.effects or p.name in need.varying]
        params = {name: parameters[name].for_engine() for name in names}
        n_axes = 1 + data.is_padded if n_axes is None else n_axes
        varying = {
            name: parameters[name].rows(own, n_axes + (name in self.by_visit), data.dtype, key)
            for name, own in rows[1].items()
        }
        n_visits = 0
        if self.by_visit and source == DENSITY:
            n_visits = rows[0][self.observations[0]].shape[n_axes]
        is_bare = VALUES in self.observations
        return RowFunction(function, is_bare, self.by_visit, n_visits), params, (rows[0], varying)

    def chain(self, data: Sequences, key: Key = None) -> Chain:
        function, params, rows = self.per_row(
            "transition", data.covariates["transition"], data, key
        )
        per_row = functools.partial(PerRow, batched=data.is_padded)
        if jax.tree.leaves(rows):
            moves, _ = varying_transition_term(per_row(function, params, rows), data.dtype)
        else:
            moves = operator_term(operator_in_row(function, data.dtype, params, rows), data.dtype)
        function, params, rows = self.per_row(DENSITY, data.covariates[DENSITY], data, key)
        rows = data.observations[0], self._known_states(data), rows
        densities, _ = density_term(per_row(_Scores(function), params, rows), data.dtype)
        return data.chain(self._initial_term(data, key), moves, densities, self.chain_states)

    def _known_states(self, data: Sequences) -> Any:
        known, reported = data.covariates.get(KNOWN_STATES), self.reported_states
        return known if known is None or reported is None else known[..., reported]

    def _initial_term(self, data: Sequences, key: Key) -> Term:
        part = "transition" if self.function("initial") is None else "initial"
        function, params, rows = self.per_row(part, data.heads["first"], data, key, n_axes=1)

        def of_row(row: PyTree) -> Any:
            if part == "initial":
                return vector_in_row(function, data.dtype, params, row)
            moves = operator_in_row(function, data.dtype, params, row)
            return Weights(log_stationary_of(moves), is_log=True)

        if not jax.tree.leaves(rows) or data.batch is None:
            return Term(as_weights, of_row(jax.tree.map(lambda x: x[0], rows)))
        return Term(as_weights, jax.vmap(of_row)(rows), batched_params=True)

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        covariates.refuse_own_lags(table, self.inputs, self.observations)
        model, data = self.encode(self.with_stand_ins(table))
        return model, dataclasses.replace(data, observations=(np.full(table.shape, np.nan),))

    def with_stand_ins(self, table: Table) -> Table:
        """The table with any valid numbers as the observations, which are yet to be drawn."""
        stand_ins = {name: np.ones(table.shape) for name in self.observations}
        computed, columns = dict(table.computed) | stand_ins, stand_ins | dict(table.columns)
        return replace(table, computed=computed, columns=columns)

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        if self.function("draw") is None:
            raise ValueError(f"To simulate, a {type(self).__name__} needs the function draw.")
        drawn = _draw(*self.per_row("draw", data.covariates[DENSITY], data), key, states)
        drawn = drawn if isinstance(drawn, dict) else {self.observations[0]: drawn}
        return jax.tree.map(np.array, drawn)

    def with_observations(self, data: Sequences, key: PRNGKeyArray, states: Array) -> Sequences:
        in_moves = [x for part, need in self.needs or () if part != DENSITY for x in need.columns]
        covariates.refuse_own_lags(Table({}, 0), self.inputs + in_moves, self.observations)
        return self.with_drawn(data, self.draw(key, data, states))

    def with_drawn(self, data: Sequences, drawn: dict[str, np.ndarray]) -> Sequences:
        """Packed data with these values in the place of each observation that they have."""
        (columns, varying), observed = data.covariates[DENSITY], self.observed_columns(data)
        new = {x: np.where(np.isnan(observed[x]), columns[x], drawn[x]) for x in self.observations}
        in_rows = data.covariates | {DENSITY: (columns | new, varying)}
        return dataclasses.replace(data, covariates=in_rows)

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        columns, marks = data.covariates[DENSITY][0], data.observations[0]
        return {x: columns[x] + to_rank(marks, columns[x].ndim) for x in self.observations}

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        if self.function("cdf") is None:
            raise ValueError(f"For residuals, a {type(self).__name__} needs the function cdf.")
        cdfs = in_each_row(*self.per_row("cdf", data.covariates[DENSITY], data))
        cdfs = [
            x + data.observations[0][:, None]
            for x in (cdfs if isinstance(cdfs, tuple) else [cdfs] * 2)
        ]
        before, at = ((jnp.log(x), jnp.log1p(-jnp.minimum(x, 1))) for x in cdfs)
        known = self._known_states(data)
        return {self.observations[0]: StreamTails(before, at, 0.0 if known is None else known)}


@functools.partial(jax.jit, static_argnums=0)
def in_each_row(function: RowFunction, params: PyTree, rows: PyTree) -> Any:
    return jax.vmap(functools.partial(function, params))(rows)


@functools.partial(jax.jit, static_argnums=0)
def _draw(
    function: RowFunction, params: PyTree, rows: PyTree, key: PRNGKeyArray, states: Array
) -> Any:
    def one(key: PRNGKeyArray, row: PyTree, state: Array) -> Any:
        return function.function(key, *function.arguments(params, row), state)

    return jax.vmap(one)(jax.random.split(key, len(states)), rows, states)


@dataclasses.dataclass(frozen=True)
class _Scores:
    """The model's log-densities, but for missing observations and known states."""

    function: RowFunction

    def __call__(self, params: PyTree, rows: PyTree) -> Array:
        mark, known, row = rows
        logs = jnp.where(jnp.isnan(mark), 0, jnp.asarray(self.function(params, row), mark.dtype))
        return logs if known is None else logs + known
