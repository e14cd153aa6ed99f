"""Behaviour from the lengths of steps and the turns between them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxhmm.data import Sequences, Table
from jaxhmm.distributions import AbstractDistribution, Gamma, VonMises, ZeroInflated
from jaxhmm.distributions.streams import Streams
from jaxhmm.ecology.tracking.tracks import ANGLE, STEP
from jaxhmm.host import replace
from jaxhmm.models import HMM


class StepAndTurn(HMM):
    """An `HMM` of the columns `step` and `angle`, as `steps_and_turns` makes them.

    If the data that it is first fitted to have steps of length 0, which its family cannot give,
    each state gets a probability of them, `step.zero_mass`.

    Args:
        step: The family of the lengths; by default `Gamma()`.
        angle: The family of the turns; by default `VonMises()`.
        others: Further streams, by column.
    """

    def __init__(
        self,
        n_states: int = 2,
        step: AbstractDistribution | None = None,
        angle: AbstractDistribution | None = None,
        transition: Any = None,
        initial: Any = None,
        state_names: Sequence[str] | None = None,
        others: Mapping[str, AbstractDistribution] | None = None,
    ):
        streams = {STEP: step or Gamma(), ANGLE: angle or VonMises(), **(others or {})}
        super().__init__(n_states, streams, transition, initial, state_names)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        if not self._needs_zero_mass(table):
            return super().encode(table)
        inflated = {**self.streams, STEP: ZeroInflated(self.streams[STEP])}
        streams = Streams.of(inflated, self.n_states, self.state_names)
        return replace(self, streams=streams).encode(table)

    def _needs_zero_mass(self, table: Table) -> bool:
        is_fitted = all(p.coefficients is not None for p in self.parameters.values())
        if is_fitted or self.streams[STEP].support.contains(np.zeros(())):
            return False
        steps = table.numbers(STEP)
        return isinstance(steps, np.ndarray) and bool((steps[table.is_real] == 0).any())
