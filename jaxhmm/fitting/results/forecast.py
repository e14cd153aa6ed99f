"""What may follow the last observation of each sequence."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxhmm.data import VALUES, Sequences, Table
from jaxhmm.data.ordering import sequence_labels
from jaxhmm.data.table import by_entry, end_to_end
from jaxhmm.fitting.results.decoding import check_possible, state_labels
from jaxhmm.fitting.results.intervals import tails
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.jobs import Forward
from jaxhmm.kernels.solve import solve
from jaxhmm.kernels.transitions import as_weights
from jaxhmm.limits import check_count
from jaxhmm.models import AbstractModel
from jaxhmm.models.base import KNOWN_STATES
from jaxhmm.models.lags import going_on
from jaxhmm.models.reporting import fold
from jaxhmm.models.simulation import check_simulated_rows, copies, draw_path

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """Given the estimates, whose own uncertainty is left out."""

    states: "pd.DataFrame"
    """Each state's exact probability, by sequence and number of rows ahead."""
    draws: Any
    """Whole futures, `[replicates, rows of states]`; for named streams a dict of them."""

    def observations(self, level: float = 0.95) -> "pd.DataFrame":
        """The median and the central interval of the draws of each numeric column."""
        import pandas as pd

        (lower, upper), columns = tails(level), {}
        draws = self.draws if isinstance(self.draws, dict) else {VALUES: self.draws}
        for name, x in by_entry(draws, 2).items():
            if x.dtype.kind in "biuf":
                ends = np.quantile(x, [lower, 0.5, upper], 0, method="inverted_cdf")
                for part, values in zip(("lower", "median", "upper"), ends, strict=True):
                    columns[name, part] = values
        return pd.DataFrame(columns, self.states.index)

    def __repr__(self) -> str:
        return f"{self.states!r}\n\n{self.observations()!r}"


def _last_observed(data: Sequences) -> np.ndarray:
    """The place within each sequence; its first row if none is."""
    is_seen = data.any_observed()
    if KNOWN_STATES in data.covariates:
        is_seen = is_seen | (data.covariates[KNOWN_STATES] < 0).any(1)
    rows = np.where(is_seen, np.arange(data.n_rows), 0)
    return np.maximum(np.maximum.reduceat(rows, data.offsets) - data.offsets, 0)


def _future(
    model: AbstractModel, data: Sequences, table: Table, steps: int | None
) -> tuple[np.ndarray, Sequences]:
    """Each sequence's last row of the past, and the rows from that one on."""
    if steps is None:
        lasts, rows = _last_observed(data), model.encode_unobserved(going_on(table))[1].in_float64()
        if (lasts == data.lengths - 1).all():
            raise ValueError("The data have no rows to forecast: add some with no observations.")
        return lasts, rows.take(np.arange(len(lasts)), lasts, data.lengths - lasts)
    if model.inputs:
        raise ValueError(
            f"A forecast needs {sorted(set(model.inputs))} in the rows to come. In place of a "
            "number of steps, pass the data with those rows added and their observations empty."
        )
    lengths = np.full(len(data.lengths), check_count("steps", steps) + 1)
    check_simulated_rows(lengths.sum())
    blank = Table({VALUES: np.zeros(lengths.sum())}, **end_to_end(lengths))
    return data.lengths - 1, model.encode_unobserved(blank)[1].in_float64()


def _starting_from(probs: np.ndarray, model: AbstractModel, data: Sequences) -> Chain:
    chain = model.chain(model.unobserved(data))
    return dataclasses.replace(chain, initial=Term(as_weights, probs, batched_params=True))


def forecast(
    model: AbstractModel, data: Sequences, table: Table, steps: int | None, count: int, seed: int
) -> Forecast:
    import pandas as pd

    lasts, future = _future(model, data, table, steps)
    many = copies(future, check_count("replicates", count))
    with jax.enable_x64(True):
        past = jax.device_get(solve(Forward(), "auto", model.chain(data)))
        check_possible(past.log_likelihood, table)
        now = past.probs[data.offsets + lasts]
        probs = np.asarray(solve(Forward(), "auto", _starting_from(now, model, future)).probs)
        first, second = jax.random.split(jax.random.key(seed))
        path = draw_path(_starting_from(np.tile(now, (count, 1)), model, many), first)
        columns = model.draw(second, many, path)

    sequences = np.repeat(np.arange(len(lasts)), future.lengths)
    ahead = np.arange(future.n_rows) - future.offsets[sequences]
    labels = [sequence_labels(table)[sequences], ahead]
    index = pd.MultiIndex.from_arrays(labels, names=["sequence", "ahead"])
    probs = fold(probs, model.reported_states, model.n_states)
    draws = {name: x.reshape(count, -1, *x.shape[1:])[:, ahead > 0] for name, x in columns.items()}
    states = pd.DataFrame(probs[ahead > 0], index[ahead > 0], state_labels(model))
    return Forecast(states, draws.get(VALUES, draws))
