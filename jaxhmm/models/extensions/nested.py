"""An outer state that selects the inner chain, and can change only where that chain restarts."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Weights, safe_log
from jaxhmm.data import Sequences, Table
from jaxhmm.host import namespace
from jaxhmm.kernels.stationary import log_stationary
from jaxhmm.limits import check_size
from jaxhmm.models.digits import Digits
from jaxhmm.models.extensions.expansion import AbstractExpansion, Columns
from jaxhmm.models.extensions.matrices import one_for_each, sticky_matrices
from jaxhmm.models.markov import Markov
from jaxhmm.operators import Dense
from jaxhmm.parameters import Parameter, parameters_of

RESTARTS = "restarts"
"""A table's computed column that is 1 where the inner chain restarts within a sequence."""
MOST_STATES = 256


def inner_chains(
    label: str, count: int, n: int, names: tuple[str, ...] | None, transition: Any, initial: Any
) -> tuple[Markov, ...]:
    check_size("pairs of states", count * n, MOST_STATES, "Use fewer.")
    pairs = zip(
        one_for_each(transition, (count,), 2), one_for_each(initial, (count,), 1), strict=True
    )
    return tuple(Markov(n, names, *pair).named(f"{label}{k}.") for k, pair in enumerate(pairs))


def log_start(chain: Markov) -> Array:
    """For a chain whose parameters are one row's values."""
    if chain.initial is None:
        return log_stationary(jnp.asarray(chain.transition.working))
    return chain.initial.working


class AbstractNested(AbstractExpansion):
    """The chain's state is the outer state and then the inner one."""

    inner: eqx.AbstractVar[tuple[Markov, ...]]
    shape: eqx.AbstractVar[tuple[int, int]]
    restarts: eqx.AbstractVar[bool]
    """Whether the inner chain can restart within a sequence."""
    is_stationary: ClassVar[bool] = False

    @abc.abstractmethod
    def log_outer_first(self) -> Array: ...

    def log_outer_moves(self) -> Array:
        return safe_log(jnp.eye(self.shape[0], dtype=self.inner[0].transition.working.dtype))

    @property
    def moving(self) -> list[Parameter]:
        return parameters_of(
            self.inner if self.restarts else [own.transition for own in self.inner]
        )

    @property
    def starting(self) -> list[Parameter]:
        return [own.starting for own in self.inner]

    def columns(self, table: Table) -> Columns:
        if not self.restarts:
            return {}
        return {RESTARTS: table.computed.get(RESTARTS, np.zeros(table.shape))}

    def acts(self, parameter: Parameter, columns: Columns) -> Any:
        if not self.restarts:
            return True
        is_inner_move = any(parameter.name == own.transition.name for own in self.inner)
        is_start = any(parameter.name == own.starting.name for own in self.inner)
        return np.where(columns[RESTARTS] > 0, is_start or not is_inner_move, is_inner_move)

    def _log_inner_starts(self) -> Array:
        return jnp.stack([log_start(own) for own in self.inner])

    def operator(self, columns: Columns) -> Dense:
        inner = jnp.stack([own.transition.working for own in self.inner])
        is_same = np.eye(self.shape[0], dtype=bool)[:, None, :, None]
        logs = jnp.where(is_same, inner[:, :, None], -jnp.inf)
        if self.restarts:
            anew = self.log_outer_moves()[:, None, :, None] + self._log_inner_starts()
            logs = jnp.where(columns[RESTARTS] > 0, anew, logs)
        return Dense(Weights(logs.reshape((self.shape[0] * self.shape[1],) * 2), is_log=True))

    def log_initial(self, columns: Columns) -> Array:
        return (self.log_outer_first()[:, None] + self._log_inner_starts()).ravel()

    def inner_values(self) -> Any:
        """`[outer states, N, N]`"""
        values = [own.transition.value for own in self.inner]
        return namespace(*values).stack(values)

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Each inner chain has its own, or they would never part."""
        count, n = len(matrices), self.shape[1]
        return {own.transition.name: sticky_matrices(count, n, rng) for own in self.inner}

    @property
    def outer(self) -> Digits:
        return Digits(self.shape, (0,))
