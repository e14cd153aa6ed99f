"""Giving each function of a row the columns and covariates that it reads."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxhmm.data import Table, covariates
from jaxhmm.host import namespace, to_rank
from jaxhmm.models.patterns import encode_by_pattern
from jaxhmm.models.row_functions import DENSITY
from jaxhmm.parameters import Parameter


class Encoded(NamedTuple):
    parameters: tuple[Parameter, ...]
    """Once their formulas have seen the data."""
    marks: Any
    """0 in the rows that are observed, and NaN in the others."""
    by_function: dict[str, tuple[dict[str, Any], dict[str, Any]]]
    """The columns that each reads, and the covariates of its parameters."""


def _any(flags: list[Any]) -> Any:
    return functools.reduce(operator.or_, flags)


class RowEncoder:
    """For a row model that knows what its functions read."""

    def __init__(self, model: Any, table: Table):
        self.model, self.table, self.needs = model, table, dict(model.needs)
        self.observed = {name: table.numbers(name) for name in model.observations}
        self.reads = {p.name: p.read(self._table_of(p.name)) for p in model.own if p.effects}
        self.columns = {
            part: {
                name: covariates.numbers(table, name)
                for name in need.columns
                if part != DENSITY or name not in self.observed
            }
            for part, need in self.needs.items()
        }

    def _table_of(self, parameter: str) -> Table:
        if parameter not in self.model.by_visit:
            return self.table
        assert self.table.visits is not None
        return self.table.visits

    def _skipped(self, table: Table) -> Any:
        """The rows, or the visits, that lack a covariate of the density and may."""
        values = dict(self.columns[DENSITY]) if table is self.table else {}
        for name in self.needs[DENSITY].varying:
            if self._table_of(name) is table:
                values |= {k: x for read in self.reads[name] for k, x in read.values.items()}
        return covariates.skipped_rows(table, values, self.model.observations)

    def _used(self) -> dict[str, Any]:
        table = self.table
        is_seen = _any([table.any_in_row(x == x) for x in self.observed.values()])
        is_first = table.position == 0
        has_move = ~table.next_rows(is_first) if self.model.reads_row_left else ~is_first
        usual = {
            DENSITY: table.is_real & is_seen & ~self._skipped(table),
            "transition": table.is_real & (has_move | (is_first & ("initial" not in self.needs))),
            "initial": table.is_real & is_first,
        }
        return self.model.rows_used(table, usual)

    def _skip_visits(self, visits: Table) -> None:
        skipped = np.broadcast_to(self._skipped(visits), visits.shape)
        skipped = skipped.reshape(*self.table.shape, -1)
        self.observed = {
            name: np.where(to_rank(skipped, x.ndim), np.nan, x) for name, x in self.observed.items()
        }

    def _encode(self, parameter: Parameter, used: dict[str, Any]) -> tuple[Parameter, Any]:
        name, table = parameter.name, self._table_of(parameter.name)
        readers = [used[part] for part, need in self.needs.items() if name in need.varying]
        rows = used[name] if name in used else _any(readers)
        reads = self.reads.pop(name)  # which frees them before the next parameter's are encoded
        if table is self.table and self.model.merges_sequences and table.offsets is not None:
            return encode_by_pattern(parameter, table, reads, rows)
        if table is self.table:
            return parameter.encode(table, reads, rows)
        flat = [x.reshape(*table.shape, -1) for x in self.observed.values()]
        was_made = _any([(x == x).any(-1) for x in flat]).reshape(len(rows), -1)
        parameter, own = parameter.encode(table, reads, np.ravel(was_made & rows[:, None]))
        return parameter, tuple(x.reshape(*was_made.shape, *x.shape[1:]) for x in own)

    def encode(self) -> Encoded:
        if self.model.by_visit and self.table.visits is not None:
            self._skip_visits(self.table.visits)
        used, parameters, encoded = self._used(), self.model.parameters, {}
        for name in list(self.reads):
            parameters[name], encoded[name] = self._encode(parameters[name], used)
        rows = {}
        for part, need in self.needs.items():
            for name, column in self.columns[part].items():
                covariates.check_present(self.table, name, column, used[part])
            own = self.columns[part] | (self.observed if part == DENSITY else {})
            filled = {
                name: covariates.with_stand_in(column, used[part]) for name, column in own.items()
            }
            rows[part] = filled, {name: encoded[name] for name in need.varying}

        dtype = np.result_type(*(x.dtype for x in self.observed.values()))
        marks = namespace(used[DENSITY]).where(used[DENSITY], 0, np.nan)
        marks = marks.astype(jnp.promote_types(dtype, np.float32), copy=False)
        return Encoded(tuple(parameters.values()), marks, rows)
