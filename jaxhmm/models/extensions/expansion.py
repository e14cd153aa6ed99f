"""Hidden processes that build an operator from several parameters, often on more states.

Such a process writes one step's operator and the first distribution. Those methods see each
parameter as its values in one row, without lanes.
"""

import abc
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.streams import Covariates
from jaxhmm.host import replace
from jaxhmm.idioms import over_lanes
from jaxhmm.kernels.chain import Term
from jaxhmm.models.base import Counts, Key
from jaxhmm.models.process import AbstractProcess
from jaxhmm.operators import AbstractOperator
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.links import SIMPLEX
from jaxhmm.parameters.predictor import Evaluated, Predictor
from jaxhmm.precision import in_precision_of

OWN_COLUMNS = "the process's columns"
"""The key, among covariates and heads, of what a process reads beside its parameters'."""

Columns = dict[str, Any]


def _is_value(node: Any) -> bool:
    return isinstance(node, Parameter | Evaluated | Predictor)


class AbstractExpansion(AbstractProcess):
    is_stationary: eqx.AbstractVar[bool]

    # What a process defines, beside `moving`

    @property
    @abc.abstractmethod
    def starting(self) -> list[Parameter]:
        """The parameters of the first distribution, if that is not the stationary one."""

    @abc.abstractmethod
    def operator(self, columns: Columns) -> AbstractOperator:
        """The move into a row that has these `columns`. Its values are `Weights`."""

    @abc.abstractmethod
    def log_initial(self, columns: Columns) -> Array:
        """Over the chain's states."""

    def log_stationary(self) -> Array:
        """Over the chain's states."""
        raise ValueError("This model has no one stationary distribution.")

    def columns(self, table: Table) -> Columns:
        """What `operator` reads of each row."""
        return {}

    def acts(self, parameter: Parameter, columns: Columns) -> Any:
        """In which moves a parameter of the moves has a part."""
        return True

    # What follows from that

    @property
    def of_first_rows(self) -> list[Parameter]:
        return self.starting + (self.moving if self.is_stationary else [])

    def with_values(self, workings: dict[str, Any]) -> Self:
        """With these working values in the place of the parameters of their names."""

        def put(node: Any) -> Any:
            name = node.spec.name if _is_value(node) else None
            return Evaluated(workings[name], node.spec) if name in workings else node

        return jax.tree.map(put, self, is_leaf=_is_value)

    def _at_rows(
        self, function: Any, varying: Sequence[Parameter], encoded: PyTree, key: Key = None
    ) -> Array:
        """`function(process, columns)`, with a first axis of rows if anything varies."""
        workings = {p.name: p.working_at(encoded[p.name], key) for p in varying if p.effects}
        rows = workings, encoded.get(OWN_COLUMNS, {})

        def of_row(workings: dict[str, Any], columns: Columns) -> Array:
            return function(self.with_values(workings), columns)

        return jax.vmap(of_row)(*rows) if jax.tree.leaves(rows) else of_row(*rows)

    def _log_first(self, columns: Columns) -> Array:
        return self.log_stationary() if self.is_stationary else self.log_initial(columns)

    def _reported_probs(self, logs: Array) -> Array:
        return jnp.exp(logs) if self.reported is None else self.reported.fold(jnp.exp(logs))

    def in_own_precision(self, compute: Any) -> Any:
        return in_precision_of(jax.tree.leaves(self)[0], compute, self)

    def initial_value(self) -> Any:
        return self.in_own_precision(lambda own: own._reported_probs(own._log_first({})))

    def long_run(self, encoded: Covariates, n_rows: int, is_cycle: bool) -> Array:
        if is_cycle:
            raise ValueError("Only a plain HMM has a periodically stationary distribution.")
        logs = self._at_rows(lambda own, _: own.log_stationary(), self.moving, encoded)
        return jnp.atleast_2d(self._reported_probs(logs))

    def encode(self, table: Table) -> tuple[Self, Covariates, Covariates]:
        columns, rows, heads = self.columns(table), {}, {}
        moving, first = ({p.name for p in own} for own in (self.moving, self.of_first_rows))

        def encode(parameter: Parameter) -> Parameter:
            if not parameter.effects:
                return parameter
            name, moves = parameter.name, self.acts(parameter, columns)
            used = np.where(table.position > 0, moves & (name in moving), name in first)
            new, encoded = parameter.encode(table, parameter.read(table), table.is_real & used)
            if name in moving:
                rows[name] = tuple(map(table.next_rows, encoded))
            if name in first:
                heads[name] = tuple(map(table.first_rows, encoded))
            return new

        process = map_parameters(encode, self)
        if columns:
            rows[OWN_COLUMNS] = jax.tree.map(table.next_rows, columns)
        return process, rows, heads

    def covariates_in_use(self, data: Sequences) -> Covariates:
        in_use, columns = {}, data.covariates.get(OWN_COLUMNS, {})
        for parameter in (p for p in parameters_of(self) if p.effects):
            name, parts = parameter.name, []
            if name in data.heads:
                parts.append([x[data.lengths > 0] for x in data.heads[name]])
            if name in data.covariates:
                used = data.continues() & self.acts(parameter, columns)
                parts.append([x[used] for x in data.covariates[name]])
            in_use[name] = tuple(map(np.concatenate, zip(*parts, strict=True)))
        return in_use

    def log_first(self, heads: Covariates, is_batch: bool, key: Key) -> Array:
        logs = self._at_rows(type(self)._log_first, self.of_first_rows, heads, key)
        return logs[0] if logs.ndim == 2 and not is_batch else logs

    def moves(self) -> PyTree:
        """Beside the values, zeros to add to their logarithms, whose gradients count their uses."""
        moving = {parameter.name: parameter for parameter in self.moving}
        values = map_parameters(lambda p: p.for_engine() if p.name in moving else None, self)
        counted = [p for p in moving.values() if self.is_counted(p)]
        like = {p.name: replace(p, effects=()).working for p in counted}
        return values, jax.tree.map(jnp.zeros_like, like)

    def is_counted(self, parameter: Parameter) -> bool:
        """Whether its working values are logarithms that the operator multiplies as they are."""
        return parameter.link == SIMPLEX

    def term(self, moves: PyTree, data: Sequences, key: Key) -> Term:
        encoded = {
            p.name: p.rows(data.covariates[p.name], 1 + data.is_padded, data.dtype, key)
            for p in self.moving
            if p.effects
        }
        rows = encoded, data.covariates.get(OWN_COLUMNS, {})
        if not jax.tree.leaves(rows):
            return Term(_of_block, moves, n_values=self.n_values)
        return Term(_of_block, moves, rows, False, data.is_padded, 0.0, self.n_values)

    @property
    def n_values(self) -> int | None:
        """How many numbers describe the operator; None if it is dense."""
        return None

    def of_block(self, zeros: dict[str, Any], varying: dict[str, Any], columns: Columns) -> Any:
        """The operators of some steps, from arrays with lanes. `varying` has an axis of steps."""

        def of_row(process: Self, zeros: Any, varying: Any, columns: Columns) -> AbstractOperator:
            values = jax.tree.leaves(process.with_values(varying), is_leaf=_is_value)
            workings = {own.spec.name: own.working for own in values}
            counted = jax.tree.map(jnp.add, {name: workings[name] for name in zeros}, zeros)
            return process.with_values(workings | counted).operator(columns)

        def of_step(varying: Any, columns: Columns) -> AbstractOperator:
            return over_lanes(of_row, self, zeros, varying, columns)

        return (jax.vmap(of_step) if varying or columns else of_step)(varying, columns)

    def counts(self, first: Array, moves: PyTree, visits: Array | None) -> Counts:
        assert visits is not None
        return Counts(first, moves[1], visits)

    def information(self, counts: Counts) -> dict[str, Array]:
        """For rows of probabilities: how often each entry would be used at its value."""
        information, first = {}, {parameter.name for parameter in self.of_first_rows}
        for parameter in (p for p in parameters_of(self) if p.link == SIMPLEX):
            shape, name = parameter.layout.shape, parameter.name
            uses = counts.moves.get(name, 0.0) + jnp.zeros(shape, counts.first.dtype)
            uses += (name in first) * counts.first.sum() / np.prod(shape).item()
            is_constant = not parameter.effects
            information[name] = (
                uses.sum(-1, keepdims=True) * parameter.value if is_constant else uses
            )
        return information


def _of_block(params: PyTree, rows: PyTree) -> AbstractOperator:
    (process, zeros), (encoded, columns) = params, rows or ({}, {})
    values = jax.tree.leaves(process, is_leaf=_is_value)
    varying = {
        own.spec.name: own.at(encoded[own.spec.name]) for own in values if own.spec.name in encoded
    }
    return process.of_block(zeros, varying, columns)
