"""What an `HMM` asks of its hidden process."""

import abc
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.streams import Covariates
from jaxhmm.kernels.chain import Term
from jaxhmm.models.base import Counts, Key
from jaxhmm.models.digits import Digits
from jaxhmm.parameters import Parameter


class AbstractProcess(eqx.Module):
    """The parameters of δ and Γ, and the way from them to the engine's terms."""

    @property
    def can_reorder(self) -> bool:
        """Whether the states' numbers mean nothing beyond what the parameters say."""
        return True

    @property
    def reported(self) -> Digits | None:
        """The user's state as a part of the chain's, if the chain has more."""
        return None

    @property
    def plain_transition(self) -> Parameter | None:
        """The parameter that is the chain's whole matrix, if there is one."""
        return None

    @property
    def is_dense(self) -> bool:
        return self.plain_transition is not None

    @property
    def always_forgets(self) -> bool:
        """Whether every state is known to lead to every other, and not only with a period."""
        return False

    @property
    @abc.abstractmethod
    def moving(self) -> list[Parameter]:
        """The parameters of the moves."""

    @property
    @abc.abstractmethod
    def of_first_rows(self) -> list[Parameter]:
        """Those that read a sequence's first row."""

    @abc.abstractmethod
    def transition_value(self) -> Any: ...

    @abc.abstractmethod
    def initial_value(self) -> Any: ...

    @abc.abstractmethod
    def long_run(self, encoded: Covariates, n_rows: int, is_cycle: bool) -> Array:
        """`[rows or 1, states]`: the stationary distribution at each row, or along their cycle."""

    @abc.abstractmethod
    def encode(self, table: Table) -> tuple[Self, Covariates, Covariates]:
        """The process once it has seen data, the covariates of its moves, and of its first rows."""

    @abc.abstractmethod
    def covariates_in_use(self, data: Sequences) -> Covariates: ...

    @abc.abstractmethod
    def log_first(self, heads: Covariates, is_batch: bool, key: Key) -> Array:
        """The logarithm of δ, with a first axis of sequences if they differ in it."""

    @abc.abstractmethod
    def moves(self) -> PyTree:
        """The params of Γ's term, whose gradients hold the expected counts."""

    @abc.abstractmethod
    def term(self, moves: PyTree, data: Sequences, key: Key) -> Term: ...

    @abc.abstractmethod
    def counts(self, first: Array, moves: PyTree, visits: Array | None) -> Counts:
        """From the gradients by the logarithms of δ, by `moves`, and by the log-densities."""

    @abc.abstractmethod
    def information(self, counts: Counts) -> dict[str, Array]:
        """By parameter, about the complete-data information on each entry's link scale."""

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Start values by parameter, given a plain chain's `[starts, N, N]` and some rows."""
        return {}

    def reported_moves(self, counts: Any) -> Any:
        """The chain's expected moves as those between the user's states."""
        return counts
