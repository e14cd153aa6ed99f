"""The result of a fit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Unpack

import numpy as np

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.reading import is_frame
from jaxhmm.fitting import summary
from jaxhmm.fitting.residuals import pseudo_residuals
from jaxhmm.fitting.uncertainty import Uncertainty
from jaxhmm.kernels.paths import NO_STATE
from jaxhmm.models import AbstractModel
from jaxhmm.optimizers.multistart import AGREEMENT

if TYPE_CHECKING:
    import pandas as pd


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
    _penalty: Any = None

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

    def estimates(
        self, of: Callable[[Any], Any] | None = None, level: float = 0.95
    ) -> "pd.DataFrame":
        """A table of estimates with standard errors and intervals, from the exact Hessian.

        Its column `note` names those on a boundary or not identifiable, which have neither.

        Args:
            of: A function of the model, in JAX, that gives an array or a dict of them. The table
                is then of those, by the delta method.
            level: The intervals' coverage.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}.")
        return self._uncertainty.table(of, level)

    @functools.cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self.model, self._read(None, {}).sequences, self._penalty)

    def pseudo_residuals(
        self,
        data: Any = None,
        *,
        given: Literal["others", "earlier"] = "others",
        ties: Literal["random", "middle", "upper"] = "random",
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> "pd.DataFrame":
        """Normal quantiles of each observation's CDF: a row for each row, a column a stream.

        Under the model they are standard normal.

        Args:
            given: All other observations, or only those of earlier rows.
            ties: Where to place a value that has a probability of its own, within that probability.
        """
        import pandas as pd

        sequences, table = self._read(data, options)
        log_likelihood, columns = pseudo_residuals(self.model, sequences, given, ties, seed)
        _check_possible(log_likelihood, table)
        return pd.DataFrame(
            {name or "x": table.restore(x, np.nan).ravel() for name, x in columns.items()}
        )

    def _read(self, data: Any, options: DataOptions) -> Rows:
        if data is not None:
            is_table = (is_frame(data) or isinstance(data, Mapping)) and "lengths" not in options
            inherited = {
                k: x for k, x in self._options.items() if is_table or k == "missing_covariates"
            }
            table = self.model.read(data, inherited | options).on_host().packed()
            return Rows(self.model.encode(table)[1].in_float64(), table)
        if options:
            raise TypeError(f"{', '.join(options)} would describe other data, but none were given.")
        if self._rows is None:
            raise ValueError("This fit holds no data, so pass some.")
        sequences, table = self._rows
        if sequences.offsets is None:  # a fit on minibatches leaves the data where they are
            return Rows(
                sequences.select(np.arange(len(sequences.sequence_lengths()))).in_float64(),
                table.packed(),
            )
        return self._rows

    def __repr__(self) -> str:
        return summary.as_text(self)


def _check_possible(log_probs: Any, table: Table) -> None:
    for k in np.flatnonzero(~np.isfinite(log_probs))[:1]:
        name = int(k) if table.labels is None or table.is_one_sequence else table.labels[k]
        raise ValueError(f"Sequence {name!r} is impossible under the fitted model.")
