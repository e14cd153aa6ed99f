"""Two time scales: a coarse chain whose state selects the fine chain of each period."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.cells import as_labels
from jaxhmm.host import to_rank
from jaxhmm.limits import check_count
from jaxhmm.models.extensions.expansion import OWN_COLUMNS, Columns
from jaxhmm.models.extensions.factored import AbstractFactoredHMM
from jaxhmm.models.extensions.matrices import sticky_matrices
from jaxhmm.models.extensions.nested import RESTARTS, AbstractNested, inner_chains, log_start
from jaxhmm.models.feedback import Drawn
from jaxhmm.models.markov import Markov
from jaxhmm.parameters import Parameter
from jaxhmm.precision import is_traced


class TwoScales(AbstractNested):
    coarse: Markov
    inner: tuple[Markov, ...]
    shape: tuple[int, int] = eqx.field(static=True)
    period: str = eqx.field(static=True)
    restarts: ClassVar[bool] = True

    @property
    def can_reorder(self) -> bool:
        return False

    @property
    def moving(self) -> list[Parameter]:
        return [self.coarse.transition, *super().moving]

    @property
    def starting(self) -> list[Parameter]:
        return [self.coarse.starting, *super().starting]

    def log_outer_first(self) -> Array:
        return log_start(self.coarse)

    def log_outer_moves(self) -> Array:
        return self.coarse.transition.working

    def transition_value(self) -> Any:
        return {"coarse": self.coarse.transition.value, "fine": self.inner_values()}

    def columns(self, table: Table) -> Columns:
        cells = table.cells(self.period)
        if is_traced((cells, table.lengths)):
            raise ValueError("A HierarchicalHMM needs concrete data: use model.prepare.")
        codes = as_labels(np.ravel(cells), sort=False)[0].reshape(table.shape)
        if (is_blank := (codes < 0) & table.is_real).any():
            raise ValueError(
                f"Column {self.period!r} is empty at {table.first_place(is_blank)}, so the row "
                "belongs to no period."
            )
        restarts = ((codes != np.roll(codes, 1, -1)) | (table.position == 0)) & table.is_real
        sequences = np.cumsum(np.broadcast_to(table.position == 0, table.shape))[restarts.ravel()]
        periods = sequences * (codes.max() + 1) + codes[restarts]
        is_again = np.ones(len(periods), bool)
        is_again[np.unique(periods, return_index=True)[1]] = False
        if is_again.any():
            raise ValueError(
                f"Column {self.period!r} returns to an earlier value at "
                f"{table.place(np.flatnonzero(restarts)[np.argmax(is_again)])}. Sort the rows, and "
                "give each period of a sequence a value of its own."
            )
        return {RESTARTS: restarts.astype(float)}

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        coarse = sticky_matrices(len(matrices), self.shape[0], rng)
        return super().guesses(matrices, sample, rng) | {self.coarse.transition.name: coarse}


class HierarchicalHMM(AbstractFactoredHMM):
    """A coarse chain over periods, such as days, each of whose states has its own fine chain.

    The table has a row for each fine step. State `k * n_fine + j` is fine state j of coarse state
    k; `split` and `marginals` take them apart.

    Args:
        period: The column whose every change starts a new period, where the fine chain restarts.
        fine: Families by column, with `n_coarse * n_fine` values in each parameter.
        coarse: The same with `n_coarse` values, for columns that have one value in each period.
        fine_transition: One parameter for every coarse state, a list of them, or `[K, M, M]`.
        fine_initial: Likewise; or `"stationary"`.
    """

    process: TwoScales
    feeds_back = False

    def __init__(
        self,
        n_coarse: int,
        n_fine: int,
        period: str,
        fine: Mapping[str, Any],
        coarse: Mapping[str, Any] | None = None,
        *,
        coarse_transition: Any = None,
        coarse_initial: Any = None,
        fine_transition: Any = None,
        fine_initial: Any = None,
    ):
        shape = check_count("n_coarse", n_coarse), check_count("n_fine", n_fine)
        inner = inner_chains("fine", *shape, None, fine_transition, fine_initial)
        outer = Markov(shape[0], None, coarse_transition, coarse_initial).named("coarse.")
        emissions = ({("coarse",): coarse} if coarse else {}) | {("coarse", "fine"): fine}
        process = TwoScales(coarse=outer, inner=inner, shape=shape, period=period)
        self._assemble_chains({"coarse": shape[0], "fine": shape[1]}, emissions, process)

    @property
    def inputs(self) -> list[str]:
        return [*super().inputs, self.process.period]

    def _is_coarse(self, stream: int) -> bool:
        return self.seen[stream].kept == (0,)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        model, data = super().encode(table)
        observations, periods = list(data.observations), _periods(data)
        for k in filter(self._is_coarse, range(len(observations))):
            name = self.streams.names[k]
            observations[k] = _once_a_period(np.asarray(observations[k]), periods, table, name)
        return model, dataclasses.replace(data, observations=tuple(observations))

    def _drawn(self, key: PRNGKeyArray, data: Sequences, states: Array) -> Drawn:
        periods = _periods(data)
        firsts, drawn = np.searchsorted(periods, periods), super()._drawn(key, data, states)
        each = [x[firsts] if self._is_coarse(k) else x for k, x in enumerate(drawn.observations)]
        return drawn._replace(observations=each)


def _periods(data: Sequences) -> np.ndarray:
    """The number of each row's period, counted through all the rows."""
    is_last = np.array(data.covariates[OWN_COLUMNS][RESTARTS]).ravel() > 0
    if data.offsets is not None:
        is_last |= ~data.continues()
    return np.cumsum(is_last) - is_last


def _once_a_period(x: np.ndarray, periods: np.ndarray, table: Table, name: str) -> np.ndarray:
    """A coarse observation may stand in any or all of its period's rows, but counts once."""
    flat = x.reshape(len(periods), -1)
    rows = np.flatnonzero(~np.isnan(flat).all(1) & np.ravel(table.is_real))
    firsts = rows[np.searchsorted(periods[rows], periods[rows])]
    differs = ~np.isclose(flat[rows], flat[firsts], 0, 0, equal_nan=True).all(1)
    if differs.any():
        raise ValueError(
            f"The coarse column {name!r} changes within a period, at "
            f"{table.place(rows[np.argmax(differs)])}."
        )
    is_first = np.isin(np.arange(len(flat)), firsts).reshape(table.shape)
    return np.where(to_rank(is_first, x.ndim), x, np.nan)
