"""Data sets simulated from a fit, as many at a time as memory allows."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxhmm.data import VALUES, Sequences, Table
from jaxhmm.kernels.paths import NO_STATE
from jaxhmm.limits import check_count
from jaxhmm.models import AbstractModel
from jaxhmm.models.simulation import Replicates, Simulation, by_replicate, observed_by_replicate
from jaxhmm.precision import in_precision_of

ROWS_AT_ONCE = 2**21


def batches(count: int, n_rows: float, seed: int) -> Iterator[tuple[PRNGKeyArray, int]]:
    """A key and a size for each. For one compilation all are alike, so the last may overshoot."""
    n_batches = -(-check_count("replicates", count) // max(1, int(ROWS_AT_ONCE // n_rows)))
    for key in jax.random.split(jax.random.key(seed), n_batches):
        yield key, -(-count // n_batches)


def replicates(
    model: AbstractModel, data: Sequences, count: int, seed: int
) -> Iterator[Replicates]:
    """Batches of data sets like these packed ones, `count` in all."""
    n_rows, left = data.count(np.ones(data.n_rows, bool)).sum(), count
    for key, size in batches(count, n_rows, seed):
        many, ends, states = in_precision_of(
            np.zeros(0), lambda *own, size=size: own[0].replicate(*own[1:], size), model, key, data
        )
        ends, left = ends[: left + 1], left - size
        many = many.run_of_sequences(0, ends[-1])
        yield Replicates(many, ends, states[: many.n_rows])


def simulate_like(
    model: AbstractModel, data: Sequences, table: Table, count: int | None, seed: int
) -> Simulation:
    """In the rows of the table that the data came from."""
    is_weighted = data.weights is not None and (data.weights != 1).any()
    if is_weighted or not model.replicates_in_place:
        raise ValueError(
            "A replicate of these data does not fit in their rows, as sequences have weights, or "
            "their number or times are random, or their first rows are given. Pass the rows to "
            "simulate."
        )
    states, parts = [], []
    for batch in replicates(model, data, 1 if count is None else count, seed):
        states.append(batch.states)
        parts.append(model.as_written(model.observed_columns(batch.data)))
    columns = {
        name: observed_by_replicate(
            table, np.concatenate([part[name] for part in parts]), count, np.nan
        )
        for name in parts[0]
    }
    path = by_replicate(table, np.concatenate(states), count, NO_STATE)
    return Simulation(path, columns.get(VALUES, columns))
