"""Drawing paths and observations, for many replicates at once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.kernels.chain import Chain, Term, the_row
from jaxhmm.kernels.paths import NO_STATE, SampleStates
from jaxhmm.kernels.solve import solve
from jaxhmm.limits import check_count, check_size

MOST_SIMULATED_ROWS = 2**28


class Simulation(NamedTuple):
    states: np.ndarray
    observations: Any
    """An array, or for named streams a dict of columns."""


class Replicates(NamedTuple):
    """Simulated data sets, packed end to end."""

    data: Sequences
    ends: np.ndarray
    """Data set d is the sequences from `ends[d]` up to `ends[d + 1]`."""
    states: np.ndarray
    """The user's state in each row."""


def draw_path(chain: Chain, key: PRNGKeyArray) -> Array:
    """From the posterior of packed rows. With nothing observed, that is the chain itself."""
    noise = Term(the_row, rows=jax.random.uniform(key, (chain.emissions.n_rows,)), padding=0.0)
    states = solve(SampleStates(), "auto", dataclasses.replace(chain, noise=noise))
    if (states == NO_STATE).any():
        raise ValueError("No path of states is possible for these rows under this model.")
    return states


def check_simulated_rows(n_rows: float) -> None:
    remedy = "Ask for fewer replicates at a time."
    check_size("simulated rows", n_rows, MOST_SIMULATED_ROWS, remedy)


def asked_for(data: Any, replicates: int | None) -> tuple[Any, int]:
    """The rows to simulate, which may be given as their number, and how often."""
    count = 1 if replicates is None else check_count("replicates", replicates)
    if not isinstance(data, int | np.integer):
        return data, count
    check_simulated_rows(count * check_count("The number of rows", data))
    return np.zeros(data), count


def copies(data: Sequences, count: int) -> Sequences:
    """Packed data, this many times over."""
    check_simulated_rows(count * data.n_rows)
    return data if count == 1 else data.select(np.tile(np.arange(len(data.lengths)), count))


def one_by_one(data: Sequences) -> Sequences:
    """Each packed sequence as many times as its weight says, so that each is drawn by itself."""
    if data.weights is None:
        return data
    if (data.weights % 1).any():
        raise ValueError("To simulate data like these, their weights must be whole numbers.")
    check_simulated_rows(data.weights @ data.lengths)
    chosen = np.repeat(np.arange(len(data.lengths)), data.weights.astype(int))
    return dataclasses.replace(data.select(chosen), weights=None)


def by_replicate(table: Table, values: np.ndarray, count: int | None, fill: Any) -> np.ndarray:
    """Values for `copies` of a table's rows, in the input's shape after an axis of replicates."""
    if count is None:
        return table.restore(values, fill)
    stacked = np.moveaxis(values.reshape(count, -1, *values.shape[1:]), 0, -1)
    return np.moveaxis(table.restore(stacked, fill), -1, 0)


def observed_by_replicate(
    table: Table, values: np.ndarray, count: int | None, fill: Any
) -> np.ndarray:
    """The same for observations, which have an axis of visits if the table has those."""
    if table.visits is None:
        return by_replicate(table, values, count, fill)
    return by_replicate(table.visits, values.reshape(-1, *values.shape[2:]), count, fill)


def revealed(known: np.ndarray, states: np.ndarray) -> np.ndarray:
    """What `known_states` would have said of another path, had it looked in the same way.

    A row that named its state names the new one. One that named a set says whether it is in it.
    """
    allowed, is_state = known == 0, states[:, None] == np.arange(known.shape[1])
    in_set = allowed == (allowed & is_state).any(1, keepdims=True)
    return np.where(np.where(allowed.sum(1, keepdims=True) == 1, is_state, in_set), 0, -np.inf)
