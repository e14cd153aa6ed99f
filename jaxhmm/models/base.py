"""What every model can do, given that it can read data and describe itself as a chain."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import VALUES, DataOptions, Sequences, Table, annotations, read_table
from jaxhmm.host import namespace, to_rank
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.api import smooth_chain
from jaxhmm.kernels.chain import Chain, Term, the_row
from jaxhmm.kernels.jobs import Forward, ForwardResult, SmoothResult, Summary
from jaxhmm.kernels.paths import NO_STATE, SampleStates, Viterbi, ViterbiResult
from jaxhmm.kernels.plan import Schedule
from jaxhmm.kernels.solve import solve
from jaxhmm.parameters import Parameter, map_parameters, names, parameters_of
from jaxhmm.parameters.parameter import Key
from jaxhmm.precision import in_precision_of


class Counts(NamedTuple):
    """How often, given the data, the path is expected to use each state and move."""

    first: Float[Array, " states"]
    moves: Any
    visits: Float[Array, " states"]
    rows: Float[Array, "rows states"] | None = None
    """Only EM has these."""


class StreamTails(NamedTuple):
    """Logarithms `[rows, states]` at one stream's observations."""

    before: tuple[Array, Array]
    """Of Pr(X < x) and Pr(X ≥ x); NaN where it is missing."""
    at: tuple[Array, Array]
    """Of Pr(X ≤ x) and Pr(X > x)."""
    others: Array | float
    """Of the density of all else that is known of the row."""


class Simulation(NamedTuple):
    states: np.ndarray
    observations: Any
    """An array, or for named streams a dict of columns."""


class AbstractModel(eqx.Module):
    """The methods take data in any form, and the keywords of `jh.DataOptions`.

    A `key` switches on the dropout of any networks in the model.
    """

    n_states: eqx.AbstractVar[int]
    state_names: eqx.AbstractVar[tuple[str, ...] | None]

    # What a model defines

    @property
    @abc.abstractmethod
    def event_ndim(self) -> int | None:
        """The axes of one row of data that come as a bare array; None if any will do."""

    @abc.abstractmethod
    def encode(self, table: Table) -> tuple[Self, Sequences]:
        """The model with the levels, knots and sizes that it still lacked, and its data."""

    @abc.abstractmethod
    def chain(self, data: Sequences, key: Key = None) -> Chain:
        """The model and the data as the engine takes them."""

    @abc.abstractmethod
    def covariates_in_use(self, data: Sequences) -> dict[str, tuple[np.ndarray, ...]]:
        """By parameter, each effect's covariates in the rows of packed data where it is used."""

    @abc.abstractmethod
    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        """`encode` for packed rows that have covariates but no observations yet."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        """Random observations in packed rows, by column, as users write them."""

    @abc.abstractmethod
    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        """For each stream that has a CDF, by its name."""

    @property
    def has_extra_term(self) -> bool:
        return False

    def extra_log_likelihood(self, data: Sequences) -> Array | None:
        """A term outside the sum over sequences."""
        return None

    def precomputed(self, data: Sequences) -> Sequences:
        """Packed data with all the work done that does not depend on the parameters."""
        return data

    # What users call

    def log_likelihood(
        self,
        data: Any,
        *,
        schedule: Schedule = "auto",
        key: Key = None,
        **options: Unpack[DataOptions],
    ) -> Float[Array, "*batch"]:
        """The log-probability of the data: the total, or with `lengths` that of each sequence."""

        def kernel(model: AbstractModel, data: Sequences, key: Key) -> Array:
            chain, extra = model.chain(data, key), model.extra_log_likelihood(data)
            if extra is not None and data.is_padded:
                raise ValueError("This model has only a total log-likelihood: pass no lengths.")
            value = derivatives.log_likelihood(chain, schedule, total=not data.is_padded)
            return value if extra is None else value + extra

        return self.on_data(kernel, data, options, key)[0]

    def forward(
        self,
        data: Any,
        *,
        schedule: Schedule = "auto",
        key: Key = None,
        **options: Unpack[DataOptions],
    ) -> ForwardResult:
        """Filter: the probability of each state given the rows so far."""
        kernel = functools.partial(derivatives.run, Forward(), schedule)
        result, restore = self._on_chain(kernel, data, options, key)
        return result._replace(probs=restore(result.probs, 0.0))

    def smooth(
        self,
        data: Any,
        *,
        summary: Summary | None = None,
        schedule: Schedule = "auto",
        key: Key = None,
        **options: Unpack[DataOptions],
    ) -> SmoothResult:
        """The probability of each state given all rows, and the expected transitions.

        `summary` is a function of one row's probabilities, whose results then take their place.
        """
        kernel = functools.partial(smooth_chain, schedule=schedule, pairs=False, summary=summary)
        result, restore = self._on_chain(kernel, data, options, key)
        probs, summaries = jax.tree.map(lambda x: restore(x, 0.0), (result.probs, result.summary))
        return result._replace(probs=probs, summary=summaries)

    def viterbi(
        self,
        data: Any,
        *,
        schedule: Schedule = "auto",
        key: Key = None,
        **options: Unpack[DataOptions],
    ) -> ViterbiResult:
        """The most probable path of states."""
        kernel = functools.partial(derivatives.run, Viterbi(), schedule)
        result, restore = self._on_chain(kernel, data, options, key)
        return result._replace(states=restore(result.states, NO_STATE))

    def simulate(self, data: Any, *, seed: int = 0, **options: Unpack[DataOptions]) -> Simulation:
        """Draw states and observations: for this many rows, or for each row of these covariates."""
        if isinstance(data, int | np.integer):
            data = np.zeros(data)
        table = read_table(data, options, None).on_host().packed()
        model, sequences = self.encode_unobserved(table)
        states, columns = in_precision_of(
            np.zeros(0), _simulate, model, sequences.in_float64(), seed
        )
        columns = {name: table.restore(x, 0) for name, x in columns.items()}
        return Simulation(table.restore(np.array(states), NO_STATE), columns.get(VALUES, columns))

    def prepare(self, data: Any, **options: Unpack[DataOptions]) -> Sequences:
        """Read and check data once, into a pytree of numbers that the methods take under `jit`.

        Results for its rows come in the order of the sequences, with any inserted rows.
        """
        return self.encode(read_table(data, options, self.event_ndim))[1]

    def predict(self, name: str, data: Any, **options: Unpack[DataOptions]) -> Any:
        """A parameter's value at each row's covariates, `[rows, states, ...]`.

        For `"transition"` that is the matrix that leads into the row. It is NaN where a covariate
        is missing.
        """
        names.check_known("parameter", name, self.parameters)
        table, parameter = read_table(data, options, self.event_ndim), self.parameters[name]
        reads = parameter.read(table)
        is_given = table.is_real
        for column in (x for read in reads for x in read.values.values()):
            is_given = is_given & ~table.any_in_row(column != column)
        encoded = parameter.encode(table, reads, is_given)[1]
        like = encoded[0] if encoded else np.zeros(0)
        at_rows = functools.partial(Parameter.at_rows, shape=table.shape)
        values = in_precision_of(like, at_rows, parameter, encoded)
        values = namespace(values, is_given).where(to_rank(is_given, values.ndim), values, np.nan)
        return table.restore(values, np.nan)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in parameters_of(self)}

    @property
    def inputs(self) -> list[str]:
        """The columns that its parameters read."""
        return [name for p in parameters_of(self) for effect in p.effects for name in effect.inputs]

    @property
    def networks(self) -> dict[str, Any]:
        """The Equinox modules in the model, by the name of the parameter that each computes."""
        return {name: p.network.module for name, p in self.parameters.items() if p.network}

    @property
    def coefficients(self) -> dict[str, Any]:
        """What is estimated, on the link scale, but for the weights of networks."""
        each = [names.coefficients(p, self.state_names) for p in parameters_of(self)]
        return {name: value for own in each for name, value in own.items()}

    def with_coefficients(self, values: Mapping[str, Any]) -> Self:
        """A copy with some of `coefficients` changed."""
        known = self.coefficients
        for name in values:
            names.check_known("coefficient", name, known)
        return map_parameters(lambda p: names.with_coefficients(p, values, self.state_names), self)

    @property
    def has_priors(self) -> bool:
        return any(parameter.spec.rules.prior for parameter in parameters_of(self))

    def log_prior(self) -> Any:
        """The sum of the log-densities of the parameters' priors."""
        return sum(parameter.log_prior() for parameter in parameters_of(self))

    # What the rest of the library calls

    def on_data(
        self, kernel: Callable[..., Any], data: Any, options: Mapping[str, Any], *others: Any
    ) -> tuple[Any, Callable[[Any, Any], Any]]:
        """Call `kernel(model, sequences, *others)`. Also give the way back to the input's rows."""
        if isinstance(data, Sequences):
            if options:
                raise TypeError(f"Pass {', '.join(options)} to prepare, not with its result.")
            model, restore = self, lambda values, _: values
        else:
            table = read_table(data, options, self.event_ndim)
            (model, data), restore = self.encode(table), table.restore
        return in_precision_of(data.widest, kernel, model, data, *others), restore

    def _on_chain(self, kernel: Callable[[Chain], Any], data: Any, options: Any, key: Key) -> Any:
        return self.on_data(lambda model, *rest: kernel(model.chain(*rest)), data, options, key)

    def sequences(self, table: Table, observations: Any, covariates: Any, heads: Any) -> Sequences:
        """Encoded columns, with what the options say of states and weights."""
        known = annotations.known_states(table, self.n_states, self.state_names)
        covariates = covariates if known is None else covariates | {KNOWN_STATES: known}
        shape = table.n_steps, table.lengths, table.offsets
        return Sequences(observations, covariates, heads, *shape, annotations.weights(table))


KNOWN_STATES = "known states"


def _simulate(model: AbstractModel, data: Sequences, seed: int) -> tuple[Array, dict[str, Any]]:
    """With nothing observed, a path from the posterior is a path of the chain itself."""
    first, second = jax.random.split(jax.random.key(seed))
    noise = Term(the_row, rows=jax.random.uniform(first, (data.n_rows,)), padding=0.0)
    states = solve(SampleStates(), "auto", dataclasses.replace(model.chain(data), noise=noise))
    if (states == NO_STATE).any():
        raise ValueError("No path of states is possible for so many rows under this model.")
    return states, collections.OrderedDict(model.draw(second, data, states))  # JAX sorts dicts


def check_states(n_states: Any, state_names: Sequence[str] | None) -> tuple[int, Any]:
    if not isinstance(n_states, int | np.integer) or n_states < 1:
        raise ValueError(f"n_states must be a whole number from 1 up, not {n_states!r}.")
    if state_names is None:
        return int(n_states), None
    named = () if isinstance(state_names, str) else tuple(state_names)
    if not len(set(named)) == len(named) == n_states or not all(isinstance(x, str) for x in named):
        raise ValueError(f"state_names must be {n_states} different strings, not {state_names!r}.")
    return int(n_states), tuple(map(str, named))


def at_least(dtype: np.dtype, tree: Any) -> Any:
    """Real numbers in the data's precision, or in their own if that is higher."""
    return jax.tree.map(
        lambda x: x.astype(jnp.promote_types(x.dtype, dtype)) if eqx.is_inexact_array(x) else x,
        tree,
    )
