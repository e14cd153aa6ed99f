"""Discrete random effects: each individual belongs to one of a few groups, with its own moves."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.covariates import split_lag
from jaxhmm.data.ordering import as_list, groups, sequence_labels
from jaxhmm.data.table import end_to_end
from jaxhmm.kernels.jobs import Forward
from jaxhmm.kernels.solve import solve
from jaxhmm.limits import check_count
from jaxhmm.models.base import check_states
from jaxhmm.models.digits import Digits
from jaxhmm.models.extensions.expansion import OWN_COLUMNS
from jaxhmm.models.extensions.nested import RESTARTS, AbstractNested, inner_chains
from jaxhmm.models.hmm import HMM, Emissions
from jaxhmm.models.markov import Markov
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import SIMPLEX

if TYPE_CHECKING:
    import pandas as pd


class Grouped(AbstractNested):
    inner: tuple[Markov, ...]
    membership: Parameter
    shape: tuple[int, int] = eqx.field(static=True)
    restarts: bool = eqx.field(static=True)

    @property
    def reported(self) -> Digits:
        return Digits(self.shape, (1,))

    @property
    def starting(self) -> list[Parameter]:
        return [*super().starting, self.membership]

    def log_outer_first(self) -> Array:
        return self.membership.working

    def transition_value(self) -> Any:
        return self.inner_values()

    def reported_moves(self, counts: Any) -> Any:
        return counts.reshape(*counts.shape[:-2], *self.shape, *self.shape).sum((-4, -2))


class MixedHMM(HMM):
    """An HMM whose individuals fall into `n_groups` hidden groups that move differently.

    Args:
        transition: One parameter for every group, a list of them, or `[groups, N, N]`.
        initial: Likewise; or `"stationary"`.
        membership: `[groups]`, or a formula of the covariates in an individual's first row.
        individual: The column that names it, if an individual has several sequences.
    """

    process: Grouped
    individual: str | None = eqx.field(static=True)

    def __init__(
        self,
        n_states: int,
        emissions: Emissions,
        n_groups: int = 2,
        transition: Any = None,
        initial: Any = None,
        membership: Any = None,
        *,
        individual: str | None = None,
        state_names: Sequence[str] | None = None,
    ):
        (n, names), count = check_states(n_states, state_names), check_count("n_groups", n_groups)
        inner = inner_chains("group", count, n, names, transition, initial)
        shares = Parameter.described("membership", SIMPLEX, membership, 0).sized((count,))
        process = Grouped(
            inner=inner, membership=shares, shape=(count, n), restarts=individual is not None
        )
        self._assemble(n, names, emissions, process)
        self.individual = individual

    @property
    def membership(self) -> Any:
        """Each group's share of the individuals."""
        return self.process.membership.value

    def restarts(self, data: Sequences) -> np.ndarray:
        if self.individual is None:
            return data.offsets
        return np.flatnonzero(np.roll(data.covariates[OWN_COLUMNS][RESTARTS], 1))

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        table = super().read(data, options)
        if self.individual is not None:
            return self._by_individual(table.on_host().packed(), self.individual)
        if len(columns := as_list(options.get("sequence"))) > 1:
            raise ValueError(
                f"Sequences are told apart by {columns}. Say which of them a group belongs to, as "
                f"in individual={columns[0]!r}."
            )
        return table

    def _by_individual(self, table: Table, column: str) -> Table:
        """An individual's sequences as one, in which the chain restarts."""
        if any(split_lag(table, name)[1] for name in self.inputs):
            raise ValueError("A MixedHMM with individual takes no lag. Make the column yourself.")
        if table.options.get("missing_covariates") in ("previous", "interpolate"):
            raise ValueError("A MixedHMM with individual cannot fill covariates. Fill them first.")
        given = np.flatnonzero(np.ones(table.shape) if table.source is None else table.source >= 0)
        cells = {column: table.cells(column)[given]}
        codes, labels = groups(Table(cells, len(given)), column)
        sequences = np.searchsorted(table.offsets, given, "right") - 1
        owners = codes[np.searchsorted(sequences, np.arange(len(table.lengths)))]
        if (codes != owners[sequences]).any():
            raise ValueError(f"Column {column!r} changes within a sequence. Add it to sequence=.")
        if not isinstance(table.options.get("weights"), str | None):
            raise ValueError("A MixedHMM with individual takes weights as a column.")
        table = table.only(np.argsort(owners, kind="stable"))
        restarts = {RESTARTS: (table.position == 0).astype(float)}
        lengths = np.bincount(np.sort(owners), table.lengths).astype(int)
        computed = dict(table.computed) | restarts
        return dataclasses.replace(table, labels=labels, computed=computed, **end_to_end(lengths))

    def memberships(self, data: Any, **options: Unpack[DataOptions]) -> "pd.DataFrame":
        """The probability of each group for each individual, given all its rows."""
        import pandas as pd

        table = self.read(data, options).on_host().packed()
        model, rows = self.encode(table)
        with jax.enable_x64(True):
            probs = np.asarray(solve(Forward(), "auto", model.chain(rows.in_float64())).probs)
        shares = self.process.outer.fold(probs[rows.offsets + rows.lengths - 1])
        return pd.DataFrame(shares, sequence_labels(table)).rename_axis(columns="group")
