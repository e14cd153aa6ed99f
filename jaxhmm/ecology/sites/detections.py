"""Visits whose result is one of a few outcomes, such as detected or not."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.arithmetic import safe_log
from jaxhmm.distributions.supports import BINARY, Support
from jaxhmm.ecology.sites.surveys import AbstractSurveyModel


class AbstractDetectionModel(AbstractSurveyModel):
    """With several columns, outcome k has the binary digits of k in them, from the lowest."""

    support: ClassVar[Support] = BINARY

    @abc.abstractmethod
    def outcomes(self, p: Any) -> Float[Array, "states outcomes visits"]:
        """The probability of each outcome of each visit."""

    def _cells(self, outcome: Array) -> dict[str, Array]:
        if len(self.observations) == 1:
            return {self.observations[0]: outcome}
        return {name: (outcome >> k) & 1 for k, name in enumerate(self.observations)}

    def log_density(self, p: Any, row: Any) -> Array:
        chances = self.outcomes(p)
        for name, cell in self._cells(jnp.arange(chances.shape[1])[:, None]).items():
            chances = jnp.where(jnp.isnan(row[name]) | (row[name] == cell), chances, 0)
        return safe_log(chances.sum(1)).sum(1)

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> dict[str, Array]:
        return self._cells(jax.random.categorical(key, jnp.log(self.outcomes(p)[state]), 0))


def yes_and_no(p: Any, name: str) -> tuple[Array, Array]:
    """A probability and its complement, which keeps its digits where the first rounds to 1."""
    yes, no = p.log_of(name)
    return jnp.exp(yes), jnp.exp(no)


def as_table(rows: list[list[Any]]) -> Array:
    """`[rows, columns, ...]`, from entries that may be plain numbers."""
    entries = jnp.stack(jnp.broadcast_arrays(*(entry for row in rows for entry in row)))
    return entries.reshape(len(rows), -1, *entries.shape[1:])
