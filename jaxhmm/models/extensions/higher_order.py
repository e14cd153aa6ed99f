"""Chains that remember more than their last state."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Weights
from jaxhmm.data import Sequences
from jaxhmm.idioms import UNROLLED_STATES
from jaxhmm.kernels.stationary import log_stationary
from jaxhmm.limits import check_count, check_size
from jaxhmm.models.base import check_states
from jaxhmm.models.digits import Digits
from jaxhmm.models.extensions.expansion import AbstractExpansion, Columns
from jaxhmm.models.hmm import HMM, Emissions
from jaxhmm.models.markov import initial_parameter
from jaxhmm.operators import AbstractOperator, Dense, Sparse
from jaxhmm.parameters import Parameter, parameters_of
from jaxhmm.parameters.links import SIMPLEX

MOST_MOVES, HIGHEST_ORDER = 2**20, 19
MOST_STATIONARY = 512  # histories, whose elimination takes the cube of their number


def _moves(n: int, histories: int) -> tuple[np.ndarray, np.ndarray]:
    """The history that each entry of the transitions leaves, and the one that it leads to."""
    entries = np.arange(histories * n, dtype=np.int32)
    return entries // n, entries % histories


@functools.lru_cache(maxsize=8)
def _pattern(n: int, histories: int) -> Sparse:
    return Sparse(np.full(histories * n, 1 / n), *_moves(n, histories), histories)


class HigherOrder(AbstractExpansion):
    """The chain's state is the last few states, of which the latest is the last digit."""

    transition: Parameter
    initial: Parameter | None
    n: int = eqx.field(static=True)
    histories: int = eqx.field(static=True)
    is_stationary: bool = eqx.field(static=True)

    @property
    def reported(self) -> Digits:
        return Digits((self.histories // self.n, self.n), (1,))

    @property
    def moving(self) -> list[Parameter]:
        return [self.transition]

    @property
    def starting(self) -> list[Parameter]:
        return parameters_of(self.initial)

    @property
    def n_values(self) -> int | None:
        """Among a few histories, a full matrix is faster for all its zeros."""
        return self.histories * self.n if self.histories > UNROLLED_STATES else None

    def _log_matrix(self) -> Array:
        logs = jnp.asarray(self.transition.working).reshape(self.histories, self.n)
        sources, targets = np.indices((self.histories,) * 2)
        follows = sources * self.n % self.histories == targets - targets % self.n
        return jnp.where(follows, jnp.tile(logs, self.histories // self.n), -jnp.inf)

    def operator(self, columns: Columns) -> AbstractOperator:
        if self.n_values is None:
            return Dense(Weights(self._log_matrix(), is_log=True))
        logs = self.transition.working.ravel()
        return _pattern(self.n, self.histories).with_values(logs, log=True)

    def log_initial(self, columns: Columns) -> Array:
        assert self.initial is not None
        unchanging = np.linspace(0, self.histories - 1, self.n).round().astype(np.int32)
        logs = jnp.asarray(self.initial.working)
        return jnp.full(self.histories, -jnp.inf, logs.dtype).at[unchanging].set(logs)

    def log_stationary(self) -> Array:
        check_size("histories", self.histories, MOST_STATIONARY, "Do not ask for stationarity.")
        return log_stationary(self._log_matrix())

    def transition_value(self) -> Any:
        return self.transition.value

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        older = range(1, len(self.transition.layout.shape) - 1)
        return {"transition": np.expand_dims(matrices, tuple(older))}

    def reported_moves(self, counts: Any) -> Any:
        if self.n_values is None:
            counts = counts[..., *_moves(self.n, self.histories)]
        return counts.reshape(*counts.shape[:-1], -1, self.n, self.n).sum(-3)


class HigherOrderHMM(HMM):
    """An HMM whose next state depends on the last `order` states.

    Args:
        transition: With an axis for each of those states from the oldest, and a last for the next.
        initial: `[N]`, with the states before the first row taken to be the first row's; or
            `"stationary"`.
    """

    process: HigherOrder

    def __init__(
        self,
        n_states: int,
        emissions: Emissions,
        order: int = 2,
        transition: Any = None,
        initial: Any = None,
        *,
        state_names: Sequence[str] | None = None,
    ):
        n, names = check_states(n_states, state_names)
        order, remedy = check_count("order", order), "Lower the order, or use jh.SemiMarkovHMM."
        check_size("states in its memory", order, HIGHEST_ORDER, remedy)
        check_size("transition probabilities", n ** (order + 1), MOST_MOVES, remedy)
        moves = Parameter.described("transition", SIMPLEX, transition, order + 1)
        moves, first = moves.sized((n,) * (order + 1), names), initial_parameter(n, names, initial)
        process = HigherOrder(
            transition=moves, initial=first, n=n, histories=n**order, is_stationary=first is None
        )
        self._assemble(n, names, emissions, process)
