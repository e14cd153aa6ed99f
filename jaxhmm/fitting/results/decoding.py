"""Paths drawn from the posterior, and tables that sum a path up."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhmm.data import Sequences, Table
from jaxhmm.data.ordering import sequence_labels
from jaxhmm.fitting.results.replication import batches
from jaxhmm.models import AbstractModel
from jaxhmm.models.simulation import copies
from jaxhmm.precision import in_precision_of

if TYPE_CHECKING:
    import pandas as pd


def state_labels(model: AbstractModel) -> "pd.Index":
    import pandas as pd

    return pd.Index(model.state_names or range(model.n_states), name="state")


def check_possible(log_probs: Any, table: Table) -> None:
    for k in np.flatnonzero(~np.isfinite(log_probs))[:1]:
        name = sequence_labels(table).tolist()[k]
        raise ValueError(f"Sequence {name!r} is impossible under the fitted model.")


def sample_paths(model: AbstractModel, data: Sequences, count: int, seed: int) -> np.ndarray:
    """`count` paths through the packed rows, end to end."""

    def draw(model: AbstractModel, data: Sequences, key: Any) -> Any:
        return model.draw_states(data, key)

    parts = [
        in_precision_of(np.zeros(0), draw, model, copies(data, size), key)
        for key, size in batches(count, data.n_rows, seed)
    ]
    return np.concatenate(parts)[: count * data.n_rows]


def time_in_states(
    model: AbstractModel, data: Sequences, path: np.ndarray, probs: np.ndarray
) -> "pd.DataFrame":
    import pandas as pd

    weights = np.ones(len(data.lengths)) if data.weights is None else data.weights
    shares = np.repeat(weights / (weights @ data.lengths), data.lengths)
    columns = {"viterbi": np.bincount(path, shares, model.n_states), "expected": shares @ probs}
    return pd.DataFrame(columns, state_labels(model))


def dwell_times(
    model: AbstractModel, data: Sequences, table: Table, path: np.ndarray
) -> "pd.DataFrame":
    import pandas as pd

    is_first = np.zeros(data.n_rows + 1, bool)
    is_first[model.restarts(data)] = is_first[-1] = True
    bounds = np.flatnonzero(is_first | (np.diff(path, prepend=-1, append=-1) != 0))
    starts, ends = bounds[:-1], bounds[1:]
    sequences = np.searchsorted(data.offsets, starts, "right") - 1
    return pd.DataFrame(
        {
            "sequence": sequence_labels(table)[sequences],
            "start": starts - data.offsets[sequences],
            "state": state_labels(model)[path[starts]],
            "length": ends - starts,
            "censored": is_first[starts] | is_first[ends],
        }
    )
