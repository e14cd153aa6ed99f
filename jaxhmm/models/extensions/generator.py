"""A hidden process in continuous time, which the rows see at irregular moments."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.arithmetic import Weights, safe_log
from jaxhmm.data import Sequences, Table
from jaxhmm.data.ordering import GAPS, SECONDS
from jaxhmm.kernels.stationary import log_stationary
from jaxhmm.models.base import Counts
from jaxhmm.models.extensions.expansion import OWN_COLUMNS, AbstractExpansion, Columns
from jaxhmm.models.extensions.exponential import exponentials, product
from jaxhmm.operators import Dense
from jaxhmm.parameters import Parameter, parameters_of

IS_ENTRY = "is an exactly timed entry"
FIRST_STATE = "first state"
BISECTIONS = 40


class Generator(AbstractExpansion):
    rates: Parameter
    initial: Parameter | None
    unit: float = eqx.field(static=True)
    """The seconds that the rates are per, if times are on a clock."""
    is_stationary: bool = eqx.field(static=True)
    exact: tuple[int, ...] = eqx.field(static=True)

    @property
    def starts_observed(self) -> bool:
        return self.initial is None and not self.is_stationary

    @property
    def can_reorder(self) -> bool:
        return not self.starts_observed and not self.exact

    @property
    def moving(self) -> list[Parameter]:
        return [self.rates]

    @property
    def starting(self) -> list[Parameter]:
        return parameters_of(self.initial)

    def columns(self, table: Table) -> Columns:
        if SECONDS in table.computed:
            return {GAPS: table.computed[SECONDS] / self.unit}
        if GAPS not in table.computed:
            raise ValueError("A model in continuous time needs a table, and time= for its times.")
        return {GAPS: table.computed[GAPS]}

    def is_counted(self, parameter: Parameter) -> bool:
        return True

    def of_block(self, zeros: dict[str, Any], varying: dict[str, Any], columns: Columns) -> Dense:
        rates = varying["rates"] if varying else self.rates.working[None]
        matrices = exponentials(rates, columns[GAPS], zeros["rates"])
        if IS_ENTRY in columns:  # the density of being elsewhere until now, and of jumping now
            entering = product(matrices, rates * jnp.exp(zeros["rates"]))
            matrices = jnp.where(columns[IS_ENTRY][:, None] > 0, entering, matrices)
        return Dense(Weights(matrices))

    def operator(self, columns: Columns) -> Dense:
        raise NotImplementedError("The matrices of a whole block share their work: see of_block.")

    def log_initial(self, columns: Columns) -> Array:
        if self.initial is None and not columns:
            raise ValueError("The first state of each sequence is in the data.")
        return safe_log(columns[FIRST_STATE]) if self.initial is None else self.initial.working

    def log_stationary(self) -> Array:
        # The elimination reads no diagonal, and gives the same for any multiple of the rest.
        return log_stationary(safe_log(jnp.asarray(self.rates.working)))

    def transition_value(self) -> Any:
        raise ValueError("In continuous time, read model.rates or model.transition_over(gap).")

    def information(self, counts: Counts) -> dict[str, Array]:
        return super().information(counts) | {"rates": counts.moves["rates"]}

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        gaps = sample.covariates[OWN_COLUMNS][GAPS]
        return {"rates": matrices / (np.median(gaps[gaps > 0]) if gaps.any() else 1)}


@jax.jit
def entry_times(rates: Array, gaps: Array, before: Array, after: Array, uniform: Array) -> Array:
    """When in each gap an absorbing state is entered, given that it is; by inverting the CDF.

    The rates are `[1, N, N, gaps or 1]`.
    """

    def absorbed(times: Array) -> Array:
        return exponentials(rates, times[None])[0, before, after, jnp.arange(len(gaps))]

    def halve(turn: Array, times: Array) -> Array:
        return times + jnp.where(absorbed(times) < wanted, 1, -1) * gaps * 0.5 ** (turn + 2)

    wanted = uniform * absorbed(gaps)
    return lax.fori_loop(0, BISECTIONS, halve, gaps / 2)
