"""The result of a fit."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxhmm.data import Sequences, read_sequences
from jaxhmm.fitting.search import AGREEMENT
from jaxhmm.models import HMM


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model, and how the search went."""

    model: HMM
    log_likelihood: float
    n_params: int
    """The free coefficients, those on a boundary included."""
    n_observations: int
    """The rows that are not missing."""
    converged: bool
    message: str
    """Why the best start stopped."""
    start_log_likelihoods: np.ndarray
    start_endings: tuple[str, ...]
    _data: Sequences

    @property
    def aic(self) -> float:
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.n_observations) * self.n_params - 2 * self.log_likelihood

    @property
    def n_starts(self) -> int:
        return len(self.start_endings)

    @property
    def n_agreeing(self) -> int:
        """How many starts reached the reported maximum. If only one did, try more."""
        return int(np.sum(np.abs(self.start_log_likelihoods - self.log_likelihood) < AGREEMENT))

    def viterbi(self, data: Any = None, *, lengths: Any = None) -> np.ndarray:
        """The most probable path, one state for each row of the fitted data or of other data."""
        result = self.model.viterbi(self._rows(data, lengths))
        _check_possible(result.log_prob)
        return np.array(result.states)

    def state_probs(self, data: Any = None, *, lengths: Any = None) -> np.ndarray:
        """Each state's probability at each row, given all the rows of its sequence."""
        result = self.model.smooth(self._rows(data, lengths))
        _check_possible(result.log_likelihood)
        return np.array(result.probs)

    def _rows(self, data: Any, lengths: Any) -> Sequences:
        return self._data if data is None else read_sequences(data, lengths).on_host()

    def __repr__(self) -> str:
        model = self.model
        columns = {name: getattr(model.emissions, name) for name in model.emissions.names}
        columns["initial"] = model.initial
        columns |= {f"to {j}": model.transition[:, j] for j in range(model.n_states)}
        lines = [
            f"{model.n_states}-state {type(model.emissions).__name__} HMM "
            f"fitted to {self.n_observations:,} observations",
            f"log-likelihood {self.log_likelihood:.3f}, {self.n_params} parameters, "
            f"AIC {self.aic:.3f}, BIC {self.bic:.3f}",
            f"{self.message} {self.n_agreeing} of {self.n_starts} starts reached this value.",
            "",
            "state" + "".join(f"{name:>11}" for name in columns),
        ]
        for state in range(model.n_states):
            cells = "".join(f"{column[state]:>11.4g}" for column in columns.values())
            lines.append(f"{state:>5}{cells}")
        forbidden = np.argwhere(~model.transition_parameter.allowed)
        if len(forbidden):
            lines.append("Forbidden moves: " + ", ".join(f"{i} to {j}" for i, j in forbidden))
        return "\n".join(lines)


def _check_possible(log_probs: Any) -> None:
    impossible = np.flatnonzero(~np.isfinite(log_probs))
    if len(impossible):
        raise ValueError(f"Sequence {impossible[0]} is impossible under the fitted model.")
