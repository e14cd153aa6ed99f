"""Observations at irregular times, of a chain that can jump at any moment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table, read_table
from jaxhmm.data.ordering import GAPS, seconds
from jaxhmm.distributions import Categorical
from jaxhmm.limits import check_size
from jaxhmm.models.base import KNOWN_STATES, StreamTails, check_states
from jaxhmm.models.extensions.expansion import OWN_COLUMNS
from jaxhmm.models.extensions.exponential import exponentials
from jaxhmm.models.extensions.generator import FIRST_STATE, IS_ENTRY, Generator, entry_times
from jaxhmm.models.extensions.matrices import off_diagonal
from jaxhmm.models.hmm import HMM, Emissions
from jaxhmm.models.markov import initial_parameter
from jaxhmm.models.simulation import Replicates
from jaxhmm.parameters.links import POSITIVE

MOST_STATES = 32
EARLIER = "entered_earlier"


class ContinuousTimeHMM(HMM):
    """An HMM with a generator in the place of a transition matrix. Its data need `time=`.

    Args:
        rates: `[N, N]`, of jumping from i to j; zeros are structural. A mask gives only those.
        initial: As in `HMM`; or `"observed"`, if a sequence's first row gives its true state in
            the first `Categorical` stream, and is then no observation.
        exact: Absorbing states, such as death, that a row shows at the very time they are entered.
        unit: The duration that the rates are per, where times are timestamps.
    """

    process: Generator
    feeds_back = False

    def __init__(
        self,
        n_states: int,
        emissions: Emissions,
        rates: Any = None,
        initial: Any = None,
        *,
        exact: int | str | Sequence[int | str] = (),
        unit: Any = "1D",
        state_names: Sequence[str] | None = None,
    ):
        n, names = check_states(n_states, state_names)
        check_size("states", n, MOST_STATES, "Use fewer, or a jh.HMM on a grid of times.")
        is_observed = isinstance(initial, str) and initial == "observed"
        first = None if is_observed else initial_parameter(n, names, initial)
        moves = off_diagonal("rates", POSITIVE, rates, n, names)
        listed: Any = [exact] if isinstance(exact, int | str) else exact
        timed = tuple(names.index(x) if names and x in names else x for x in listed)
        if any(k not in range(n) or moves.allowed[k].any() for k in timed):
            raise ValueError(f"exact must list states whose rates are all 0, not {exact!r}.")
        process = Generator(
            rates=moves,
            initial=first,
            unit=seconds(unit, "unit"),
            is_stationary=first is None and not is_observed,
            exact=timed,
        )
        self._assemble(n, names, emissions, process)

    @property
    def rates(self) -> Any:
        return self.process.rates.value

    def transition_over(self, gap: Any) -> Any:
        """The probability of being in j a time `gap` after being in i."""

        def compute(process: Generator) -> Array:
            rates = jnp.asarray(process.rates.value)
            gaps = jnp.asarray(gap, rates.dtype)
            matrices = exponentials(rates[None, ..., None], gaps.reshape(-1, 1))
            return matrices.reshape(*gaps.shape, *rates.shape)

        return self.process.in_own_precision(compute)

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        return read_table(data, options, self.event_ndim, is_irregular=True)

    @property
    def replicates_in_place(self) -> bool:
        return not self.process.exact and not self.process.starts_observed

    def _state_stream(self) -> int:
        for k, family in enumerate(self.streams.families):
            if isinstance(family, Categorical) and family.length() == self.n_states:
                return k
        raise ValueError(
            'initial="observed" needs a Categorical stream with a label for each state.'
        )

    def _with_first_states(self, data: Sequences, table: Table) -> Sequences:
        if not self.process.starts_observed:
            return data
        k, observations = self._state_stream(), list(data.observations)
        family, name = self.streams.families[k], self.streams.names[k]
        firsts = table.first_rows(family.read(table, (name,))[1])
        if np.isnan(firsts).any():
            row = np.flatnonzero(table.position == 0)[np.argmax(np.isnan(firsts))]
            raise ValueError(f"A sequence starts at {table.place(row)}, where {name!r} is missing.")
        observations[k] = np.where(table.position == 0, np.nan, observations[k])
        heads = data.heads | {OWN_COLUMNS: {FIRST_STATE: np.eye(self.n_states)[firsts.astype(int)]}}
        return dataclasses.replace(data, observations=tuple(observations), heads=heads)

    def _entries(self, data: Sequences) -> np.ndarray:
        """`[rows, states]`: the exact state that a row's labels or known states leave, if any."""
        allowed = np.ones((data.n_rows, self.n_states), bool)
        allowed &= data.covariates.get(KNOWN_STATES, 0) == 0
        for family, x in zip(self.streams.families, data.observations, strict=True):
            if isinstance(family, Categorical):
                by_label = family.parameters["probs"].allowed.T
                allowed &= np.isnan(x)[:, None] | by_label[np.nan_to_num(x).astype(int)]
        is_exact = np.isin(np.arange(self.n_states), self.process.exact)
        return allowed & is_exact & ~(allowed & ~is_exact).any(1, keepdims=True)

    def _with_columns(self, data: Sequences, columns: dict[str, Any]) -> Sequences:
        own = {OWN_COLUMNS: data.covariates[OWN_COLUMNS] | columns}
        return dataclasses.replace(data, covariates=data.covariates | own)

    def _with_entries(self, data: Sequences) -> Sequences:
        if not self.process.exact:
            return data
        shown, lengths = self._entries(data), data.sequence_lengths()
        starts = np.cumsum(lengths) - lengths
        if self.process.starts_observed:
            firsts = data.heads[OWN_COLUMNS][FIRST_STATE][:, self.process.exact]
            shown[starts[:, None], self.process.exact] = firsts > 0
        # Only the first row to show such a state is its entry.
        before = np.cumsum(shown.any(1)) - shown.any(1)
        is_first = before == np.repeat(before[starts], lengths)
        return self._with_columns(data, {IS_ENTRY: np.roll(shown & is_first[:, None], -1, 0) * 1.0})

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        model, data = super().encode(table)
        labelled = [f for f in model.streams.families if isinstance(f, Categorical)]
        tells = any(not family.parameters["probs"].allowed.all() for family in labelled)
        if self.process.exact and not tells and KNOWN_STATES not in data.covariates:
            raise ValueError(
                "Rows must show an exact state beyond doubt: by known_states, or by a Categorical "
                "label whose probability is 0 in the other states."
            )
        return model, model._with_entries(model._with_first_states(data, table))

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        model, data = super().encode_unobserved(table)
        return model, model._with_first_states(data, table)

    def unobserved(self, data: Sequences) -> Sequences:
        return self._with_entries(super().unobserved(data))

    def _earliness(self, key: PRNGKeyArray, data: Sequences, states: np.ndarray) -> np.ndarray:
        """How long before each row its exact state was entered; 0 in all other rows."""
        is_move = np.isin(states[1:], self.process.exact) & (states[1:] != states[:-1])
        moves, earliness = np.flatnonzero(is_move & data.continues()[:-1]), np.zeros(len(states))
        if not len(moves):
            return earliness
        moves = np.resize(moves, 1 << len(moves).bit_length())  # to share a compilation
        rates, gaps = self.process.rates, data.covariates[OWN_COLUMNS][GAPS][moves]
        values = rates.at_rows([x[moves] for x in data.covariates.get("rates", ())], moves.shape)  # pyright: ignore[reportArgumentType]
        uniform = jax.random.uniform(jax.random.fold_in(key, len(self.streams)), moves.shape)
        before, after = states[moves], states[moves + 1]
        times = entry_times(np.moveaxis(values, 0, -1)[None], gaps, before, after, uniform)
        earliness[moves + 1] = gaps - times
        return earliness

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        columns, path = super().draw(key, data, states), np.asarray(states)
        if self.process.starts_observed:
            name = self.streams.names[self._state_stream()]
            columns[name][data.offsets] = self.streams[name].decode(path[data.offsets])
        return columns | ({EARLIER: self._earliness(key, data, path)} if self.process.exact else {})

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        many, ends, states = super().replicate(key, data, count)
        if not self.process.exact:
            return Replicates(many, ends, states)
        earliness = self._earliness(key, many, states)
        known = np.zeros((len(states), self.n_states)) + many.covariates.get(KNOWN_STATES, 0)
        known[earliness > 0] = np.where(np.eye(self.n_states), 0, -np.inf)[states[earliness > 0]]
        many = dataclasses.replace(many, covariates=many.covariates | {KNOWN_STATES: known})
        gaps = many.covariates[OWN_COLUMNS][GAPS] - np.roll(earliness, -1)
        return Replicates(self._with_entries(self._with_columns(many, {GAPS: gaps})), ends, states)

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        """A row that is there because a state was entered has no residual."""
        tails = super().tails(data)
        if not self.process.exact:
            return tails
        blank = np.where(self._entries(data).any(1, keepdims=True), np.nan, 0)
        return {
            name: jax.tree.map(lambda x: x + blank, own)._replace(others=own.others)
            for name, own in tails.items()
        }
