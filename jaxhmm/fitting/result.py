"""The result of a fit."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from jaxhmm.data import DataOptions, Sequences, Table, read_table
from jaxhmm.data.reading import is_frame
from jaxhmm.fitting import summary
from jaxhmm.fitting.search import AGREEMENT
from jaxhmm.kernels.paths import NO_STATE
from jaxhmm.models import AbstractModel


class Rows(NamedTuple):
    """Packed data on the host, and the table, without its columns, that leads back to the input."""

    sequences: Sequences
    table: Table


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model, and how the search went.

    The methods take the fitted data, or else other data and the keywords of `jh.DataOptions`.
    """

    model: AbstractModel
    log_likelihood: float
    log_prior: float
    """Of the priors and the penalty together; 0 without any."""
    n_params: int
    """The free coefficients, those on a boundary included."""
    n_observations: float
    """The rows that have an observation, each counted by its sequence's weight."""
    converged: bool
    message: str
    """Why the best start stopped."""
    start_log_likelihoods: np.ndarray
    """Where each start ended. With priors or a penalty, they are included."""
    start_endings: tuple[str, ...]
    history: np.ndarray
    """The same for the best start, after each of its evaluations or minibatches."""
    _rows: Rows | None
    _options: dict[str, Any]

    @property
    def aic(self) -> float:
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.n_observations or math.nan) * self.n_params - 2 * self.log_likelihood

    @property
    def n_starts(self) -> int:
        return len(self.start_endings)

    @property
    def n_agreeing(self) -> int:
        """How many starts reached the reported maximum. If only one did, try more."""
        reported = self.log_likelihood + self.log_prior
        return int(np.sum(np.abs(self.start_log_likelihoods - reported) < AGREEMENT))

    def viterbi(self, data: Any = None, **options: Unpack[DataOptions]) -> np.ndarray:
        """The most probable path, one state for each row."""
        sequences, table = self._read(data, options)
        result = self.model.viterbi(sequences)
        _check_possible(result.log_prob, table)
        return table.restore(np.array(result.states), NO_STATE)

    def state_probs(self, data: Any = None, **options: Unpack[DataOptions]) -> np.ndarray:
        """Each state's probability at each row, given all the rows of its sequence."""
        sequences, table = self._read(data, options)
        result = self.model.smooth(sequences)
        _check_possible(result.log_likelihood, table)
        return table.restore(np.array(result.probs), 0.0)

    def _read(self, data: Any, options: DataOptions) -> Rows:
        if data is not None:
            is_table = (is_frame(data) or isinstance(data, Mapping)) and "lengths" not in options
            inherited = {
                k: x for k, x in self._options.items() if is_table or k == "missing_covariates"
            }
            table = read_table(data, inherited | options, self.model.event_ndim).on_host().packed()
            return Rows(self.model.encode(table)[1].in_float64(), table)
        if options:
            raise TypeError(f"{', '.join(options)} would describe other data, but none were given.")
        if self._rows is None:
            raise ValueError("This fit holds no data, so pass some.")
        return self._rows

    def __repr__(self) -> str:
        return summary.as_text(self)


def _check_possible(log_probs: Any, table: Table) -> None:
    for k in np.flatnonzero(~np.isfinite(log_probs))[:1]:
        name = int(k) if table.labels is None or table.is_one_sequence else table.labels[k]
        raise ValueError(f"Sequence {name!r} is impossible under the fitted model.")
