"""The basic hidden Markov model."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import Weights
from jaxhmm.data import VALUES, Sequences, Table
from jaxhmm.data.ordering import as_list, is_id
from jaxhmm.distributions import AbstractDistribution
from jaxhmm.distributions.streams import (
    Covariates,
    Streams,
    at_rows,
    entry_names,
    with_known,
)
from jaxhmm.host import replace, to_rank
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.transitions import as_weights
from jaxhmm.models import feedback, lags
from jaxhmm.models.base import (
    KNOWN_STATES,
    AbstractModel,
    Counts,
    Key,
    StreamTails,
    at_least,
    check_states,
)
from jaxhmm.models.densities import LogDensities, Seen, stream_tails
from jaxhmm.models.digits import Digits
from jaxhmm.models.markov import Markov
from jaxhmm.models.process import AbstractProcess
from jaxhmm.models.reporting import renamed
from jaxhmm.models.structured import Structured
from jaxhmm.operators import AbstractOperator
from jaxhmm.parameters import Parameter, parameters_of

Emissions = AbstractDistribution | Mapping[str, AbstractDistribution]

LONG_RUN = ("stationary", "periodic")


class HMM(AbstractModel):
    """A hidden Markov model with `n_states` states.

    Values that are left out come from the data, by `jh.fit` or `jh.initialize`. Zeros in
    `transition` and `initial` are structural: they stay 0 and are not counted as parameters.

    Args:
        emissions: The distribution of an observation in each state, such as `jh.Normal()`, or a
            dict of them by column. These streams are independent given the state.
        transition: `[N, N]`, where `[i, j]` is the probability of moving from i to j; or any
            other parameter, such as a formula; or an operator, such as `jh.Sparse`. A row's
            covariates drive the move into that row.
        initial: `[N]` or any other parameter: the distribution of the state at each sequence's
            first row. `"stationary"` is the one that the transitions there leave unchanged.
        state_names: Names for the states, which formulas and `known_states` may then use.
    """

    n_states: int = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    streams: Streams
    process: AbstractProcess
    feeds_back: ClassVar[bool] = True
    """Whether it can be simulated if it reads its own observations."""

    def __init__(
        self,
        n_states: int,
        emissions: Emissions,
        transition: Any = None,
        initial: Any = None,
        state_names: Sequence[str] | None = None,
    ):
        n, names = check_states(n_states, state_names)
        is_operator = isinstance(getattr(transition, "value", transition), AbstractOperator)
        process = Structured if is_operator else Markov
        self._assemble(n, names, emissions, process(n, names, transition, initial))

    def _assemble(
        self, n: int, state_names: Any, emissions: Emissions, process: AbstractProcess
    ) -> None:
        self.n_states, self.state_names, self.process = n, state_names, process
        is_sized = isinstance(emissions, Streams) and self.stream_digits(0) is not None
        self.streams = emissions if is_sized else Streams.of(emissions, n, state_names)  # pyright: ignore[reportAttributeAccessIssue]
        names = [parameter.name for parameter in parameters_of((self.streams, self.process))]
        if len(set(names)) < len(names):
            raise ValueError(f"Two parameters would be named {max(names, key=names.count)!r}.")

    @property
    def emissions(self) -> Any:
        """The family, or the families by column."""
        return self.streams.families[0] if self.streams.names == (VALUES,) else self.streams

    @property
    def transition(self) -> Float[Array, "states states"]:
        return self.process.transition_value()

    @property
    def initial(self) -> Float[Array, " states"]:
        return self.process.initial_value()

    def stream_digits(self, stream: int) -> Digits | None:
        """The part of the state that a stream depends on, if that is not all of it."""
        return None

    @property
    def _seen(self) -> Seen:
        return tuple(map(self.stream_digits, range(len(self.streams))))

    def stream_states(self, stream: int) -> np.ndarray | None:
        """The same, as the state of the stream's family in each of the model's."""
        digits = self.stream_digits(stream)
        return None if digits is None else digits.parts

    def by_stream(self, per_state: Any) -> list[Any]:
        """A last axis of the model's states, added up into those of each stream's family."""
        return [per_state if digits is None else digits.fold(per_state) for digits in self._seen]

    @property
    def reported_states(self) -> np.ndarray | None:
        return None if self.process.reported is None else self.process.reported.parts

    def reported_moves(self, counts: Any) -> Any:
        return self.process.reported_moves(counts)

    @property
    def event_ndim(self) -> int | None:
        return self.streams.families[0].event_ndim

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        spare, table = self._spare_columns(table), lags.with_lead_in(table, self.process)
        streams, observations, encoded = self.streams.encode(
            table, spare, self.n_states, self.state_names
        )
        process, moves, heads = self.process.encode(table)
        model = replace(self, streams=streams, process=process)
        encoded |= lags.in_data(table, streams, process, spare, observations)
        return model, self.sequences(table, observations, encoded | moves, heads)

    def _spare_columns(self, table: Table) -> list[str]:
        if VALUES in table.columns:
            return []
        options = [table.options.get(name) for name in ("time", "weights", "known_states")]
        taken = {name for name in options if isinstance(name, str)}
        taken.update(as_list(table.options.get("sequence")))
        taken.update(self.inputs)
        return [name for name in table.columns if name not in taken and not is_id(name)]

    def chain(self, data: Sequences, key: Key = None) -> Chain:
        first, moves, densities = self._engine_params(
            data.dtype, data.batch is not None, data.heads, key
        )
        varying = [p for p in parameters_of(self.streams) if p.effects] if data.covariates else []
        encoded = {
            p.name: p.rows(data.covariates[p.name], 1 + data.is_padded, data.dtype, key)
            for p in varying
        }
        rows = data.observations, encoded, data.covariates.get(KNOWN_STATES)
        scores = LogDensities(self._seen, self.process.reported)
        return data.chain(
            Term(as_weights, Weights(first, is_log=True), batched_params=first.ndim == 2),
            self.process.term(moves, data, key),
            Term(scores, densities, rows, batched_rows=data.is_padded),
            first.shape[-1],
        )

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def _engine_params(
        self, dtype: np.dtype, is_batch: bool, heads: Covariates, key: Key
    ) -> PyTree:
        process, streams = at_least(dtype, (self.process, self.streams))
        zeros = None if process.is_dense else jnp.zeros(self.n_states, dtype)
        return (
            process.log_first(heads, is_batch, key),
            process.moves(),
            (streams.for_engine(), zeros),
        )

    def counts(self, gradient: Chain) -> Counts:
        """δ, Γ and P reach the engine as logarithms, so its gradients hold the expected counts."""
        first = jnp.atleast_2d(gradient.initial.params.values).sum(0)
        return self.process.counts(first, gradient.transition.params, gradient.emissions.params[1])

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        self.streams.for_engine()  # raises if a value is lacking
        if any(family.event_ndim is None for family in self.streams.families):
            raise ValueError("A LogDensity only scores rows, so its model cannot be simulated.")
        varying = [parameter for parameter in parameters_of(self.streams) if parameter.effects]
        spare = self._spare_columns(table)
        table, own_lags = lags.for_simulation(table, self.streams, self.process, spare)
        encoded = {p.name: p.encode(table, p.read(table), table.is_real)[1] for p in varying}
        _, moves, heads = self.process.encode(table)
        shapes = [
            (*table.shape, *[next(family.walk()).length() or 1] * (family.event_ndim or 0))
            for family in self.streams.families
        ]
        return self, self.sequences(
            table,
            tuple(np.full(shape, np.nan) for shape in shapes),
            encoded | moves | own_lags,
            heads,
        )

    def _drawn(self, key: PRNGKeyArray, data: Sequences, states: Array) -> feedback.Drawn:
        reported = renamed(states, self.reported_states)
        seen = [renamed(reported, self.stream_states(k)) for k in range(len(self.streams))]
        if lags.OWN_LAGS not in data.covariates:
            each = [
                np.array(_draw(family, jax.random.fold_in(key, k), data, seen[k]))
                for k, family in enumerate(self.streams.families)
            ]
            return feedback.Drawn(states, each, {})
        if not self.feeds_back:
            raise ValueError(
                f"A {type(self).__name__} that reads its own observations cannot be simulated."
            )
        return feedback.draw(self.streams, self.process, key, data, seen)

    def steered(self, key: PRNGKeyArray, data: Sequences, path: Array) -> Array:
        return self._drawn(key, data, path).states if feedback.steers(self.process, data) else path

    def _by_column(self, arrays: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        """From an array for each stream."""
        columns = {}
        for (name, family), x in zip(self.streams.items(), arrays, strict=True):
            names = family.columns_read(name)
            is_split = len(names) > 1 and x.ndim > 1
            columns |= dict(zip(names, x.T, strict=True)) if is_split else {names[0]: x}
        return columns

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        pairs = zip(self.streams.families, self._drawn(key, data, states).observations, strict=True)
        return self._by_column(family.decode(x) for family, x in pairs)

    def with_observations(self, data: Sequences, key: PRNGKeyArray, states: Array) -> Sequences:
        drawn = self._drawn(key, data, states)
        pairs = zip(data.observations, drawn.observations, strict=True)
        values = tuple(np.where(np.isnan(old), np.nan, new) for old, new in pairs)
        covariates = data.covariates | drawn.covariates
        return dataclasses.replace(data, observations=values, covariates=covariates)

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        def as_numbers(family: AbstractDistribution, x: np.ndarray) -> np.ndarray:
            if family.event_ndim is None:  # its rows are a network's inputs
                (inputs,) = data.covariates[parameters_of(family)[0].name]
                return inputs + to_rank(x, inputs.ndim)
            values = family.decode(np.nan_to_num(x))
            return np.where(np.isnan(x), np.nan, values) if values.dtype.kind in "biuf" else x

        return self._by_column(map(as_numbers, self.streams.families, data.observations))

    def as_written(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        written = dict(columns)
        for name, family in self.streams.items():
            if name in columns and family.decode(np.zeros(1)).dtype.kind not in "biuf":
                labels = family.decode(np.nan_to_num(columns[name])).astype(object)
                written[name] = np.where(np.isnan(columns[name]), np.array(None), labels)
        return written

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        tails, each = {}, stream_tails(self.streams.families, data, self._seen)
        for (name, family), own in zip(self.streams.items(), each, strict=True):
            if not family.event_ndim:
                tails[name] = own
                continue
            for k, column in enumerate(entry_names(name, family, own.at[0].shape[-1])):
                before, at = jax.tree.map(lambda x, k=k: x[..., k], own[:2])
                tails[column] = StreamTails(before, at, own.others)
        return tails

    def predicted_from(self, name: str) -> list[Parameter]:
        return self.process.moving if name in LONG_RUN else super().predicted_from(name)

    def covariates_for(self, name: str, table: Table) -> tuple[dict[str, Any], Any]:
        encoded, is_given = super().covariates_for(name, table)
        if name == "periodic" and (np.size(table.lengths) > 1 or not np.all(is_given)):
            raise ValueError("A cycle must be one sequence of rows that have all their covariates.")
        return encoded, is_given

    def predicted(self, name: str, encoded: dict[str, Any], shape: tuple[int, ...]) -> Any:
        if name not in LONG_RUN:
            return super().predicted(name, encoded, shape)
        n_rows = math.prod(shape)
        flat = jax.tree.map(lambda x: x.reshape(n_rows, *x.shape[len(shape) :]), encoded)
        probs = self.process.long_run(flat, n_rows, name == "periodic")
        return jnp.broadcast_to(probs, (n_rows, self.n_states)).reshape(*shape, -1)

    def covariates_in_use(self, data: Sequences) -> Covariates:
        in_use = self.process.covariates_in_use(data)
        for stream, family in enumerate(self.streams.families):
            for p in parameters_of(family):
                if p.effects:
                    in_use[p.name] = tuple(
                        x[data.observed(stream)] for x in data.covariates[p.name]
                    )
        return in_use

    def precomputed(self, data: Sequences) -> Sequences:
        pairs = zip(self.streams.families, data.observations, strict=True)
        with np.errstate(all="ignore"):
            prepared = [(x, with_known(family, data.covariates).prepared(x)) for family, x in pairs]
        return dataclasses.replace(data, observations=tuple(prepared))


@jax.jit
def _draw(family: AbstractDistribution, key: PRNGKeyArray, data: Sequences, states: Array) -> Array:
    return at_rows(family, data, states).draw(key, states.shape)
