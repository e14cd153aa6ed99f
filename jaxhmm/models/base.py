"""What every model can do, given that it can read data and describe itself as a chain."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import VALUES, DataOptions, Sequences, Table, annotations, read_table
from jaxhmm.host import Frozen, namespace, to_rank
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.api import smooth_chain
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.jobs import Forward, ForwardResult, SmoothResult, Summary
from jaxhmm.kernels.paths import NO_STATE, Viterbi, ViterbiResult
from jaxhmm.kernels.plan import Schedule
from jaxhmm.limits import check_count
from jaxhmm.models import simulation
from jaxhmm.models.reporting import Folding, fold, renamed
from jaxhmm.models.simulation import Replicates, Simulation
from jaxhmm.parameters import Parameter, map_parameters, names, parameters_of
from jaxhmm.parameters.parameter import Key
from jaxhmm.parameters.quantities import Quantities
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


class AbstractModel(eqx.Module):
    """The methods take data in any form, and the keywords of `jh.DataOptions`.

    Where one takes a `key`, that switches on the dropout of any networks in the model.
    """

    n_states: eqx.AbstractVar[int]
    state_names: eqx.AbstractVar[tuple[str, ...] | None]

    merges_sequences: ClassVar[bool] = False
    derives_from_observations: ClassVar[bool] = False
    """Whether `derived` depends on more of the data than their covariates."""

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

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        """Users' data as rows that are steps of the chain."""
        return read_table(data, options, self.event_ndim)

    @property
    def reported_states(self) -> np.ndarray | None:
        """If the chain has more states than the user's, the one that each stands for."""
        return None

    def reported_moves(self, counts: Any) -> Any:
        """The expected moves of such a chain, as `[..., N, N]`; None if it cannot tell."""
        return None

    def doubt(self, data: Sequences) -> str | None:
        """Why a fit to packed data that ends at these values must not count as converged."""
        return None

    def enlarged(self, data: Sequences) -> Self | None:
        """If a bound on its states, which it chose, moves the fit: the model with a higher one."""
        return None

    def covering(self, data: Sequences) -> Self:
        """If its states end at a bound: the model with one that also suits these replicates."""
        return self

    def with_guesses(self, data: Sequences) -> Self:
        """With start values from packed data in the place of those that were left out."""
        return self

    def distinct(self, data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
        """Packed data sets with their equal sequences as one, if the model `merges_sequences`."""
        return data, ends

    def derived(self, data: Sequences) -> list[Quantities]:
        """What a fit to these packed data reports beside the parameters. They may be traced."""
        return []

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        """The observations in packed rows as numbers, with NaN for the missing."""
        raise NotImplementedError(f"{type(self).__name__} cannot list its observations.")

    def data_signature(self, data: Sequences) -> list[float]:
        """Numbers that must agree, like the observations, for two likelihoods to be comparable."""
        return []

    def restarts(self, data: Sequences) -> np.ndarray:
        """The packed rows in which an unbroken series of steps begins."""
        return data.offsets

    def as_written(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those columns with labels in the place of their numbers."""
        return columns

    def unobserved(self, data: Sequences) -> Sequences:
        """The same packed rows with every observation missing."""
        blank = jax.tree.map(lambda x: np.full(x.shape, np.nan), data.observations)
        covariates = {name: x for name, x in data.covariates.items() if name != KNOWN_STATES}
        return dataclasses.replace(data, observations=blank, covariates=covariates)

    def steered(self, key: PRNGKeyArray, data: Sequences, path: Array) -> Array:
        """If the moves depend on the observations, the path that goes with this key's draws."""
        return path

    def with_observations(self, data: Sequences, key: PRNGKeyArray, states: Array) -> Sequences:
        """Packed data with each observation that they have drawn anew, given the chain's states."""
        raise NotImplementedError(f"{type(self).__name__} cannot replicate its data.")

    @property
    def replicates_in_place(self) -> bool:
        """Whether a replicate is all told by new observations in the data's own rows."""
        return not self.derives_from_observations

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        """Data sets like these packed ones in their covariates and their missing values.

        It is called with float64 enabled.
        """
        data, (first, second) = simulation.one_by_one(data), jax.random.split(key)
        many = simulation.copies(data, count)
        path = simulation.draw_path(self.chain(self.unobserved(many)), first)
        path = self.steered(second, many, path)
        many = self.with_observations(many, second, path)
        states = renamed(np.array(path), self.reported_states)
        if KNOWN_STATES in many.covariates:
            known = simulation.revealed(many.covariates[KNOWN_STATES], states)
            many = dataclasses.replace(many, covariates=many.covariates | {KNOWN_STATES: known})
        return Replicates(many, len(data.lengths) * np.arange(count + 1), states)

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

        def kernel(model: AbstractModel, data: Sequences, key: Key) -> ForwardResult:
            own = derivatives.run(Forward(), schedule, model.chain(data, key))
            return own._replace(probs=fold(own.probs, model.reported_states, model.n_states))

        result, restore = self.on_data(kernel, data, options, key)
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

        def kernel(model: AbstractModel, data: Sequences, key: Key) -> SmoothResult:
            chain, states = model.chain(data, key), model.reported_states
            if states is None:
                return smooth_chain(chain, schedule, False, summary)
            folding = Folding(Frozen.of(states), model.n_states, summary)
            own = smooth_chain(chain, schedule, False, folding)
            own = own._replace(transition_counts=model.reported_moves(own.transition_counts))
            return own if summary else own._replace(probs=own.summary, summary=None)

        result, restore = self.on_data(kernel, data, options, key)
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

        def kernel(model: AbstractModel, data: Sequences, key: Key) -> ViterbiResult:
            own = derivatives.run(Viterbi(), schedule, model.chain(data, key))
            return own._replace(states=renamed(own.states, model.reported_states))

        result, restore = self.on_data(kernel, data, options, key)
        return result._replace(states=restore(result.states, NO_STATE))

    def simulate(
        self,
        data: Any,
        *,
        replicates: int | None = None,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> Simulation:
        """Draw states and observations: for this many rows, or for each row of these covariates.

        With `replicates`, each array has a first axis of them.
        """
        data, count = simulation.asked_for(data, replicates)
        table = self.read(data, options).on_host().packed()
        model, sequences = self.encode_unobserved(table)
        many = simulation.copies(sequences.in_float64(), count)
        states, columns = in_precision_of(
            np.zeros(0), _simulate, model, many, check_count("seed", seed, 0)
        )
        restore = functools.partial(simulation.observed_by_replicate, table, count=replicates)
        columns = {name: restore(x, fill=0) for name, x in columns.items()}
        states = simulation.by_replicate(table, np.array(states), replicates, NO_STATE)
        return Simulation(states, columns.get(VALUES, columns))

    def prepare(self, data: Any, **options: Unpack[DataOptions]) -> Sequences:
        """Read and check data once, into a pytree of numbers that the methods take under `jit`.

        Results for its rows come in the order of the sequences, with any inserted rows.
        """
        return self.encode(self.read(data, options))[1]

    def predict(self, name: str, data: Any, **options: Unpack[DataOptions]) -> Any:
        """A parameter's value at each row's covariates, `[rows, states, ...]`.

        For `"transition"` that is the matrix that leads into the row. It is NaN where a covariate
        is missing. An `HMM` also has `"stationary"`, the distribution of the state if a row's
        covariates held for ever, and `"periodic"`, that if the rows were one cycle that repeats.
        """
        table = read_table(data, options, self.event_ndim)
        encoded, is_given = self.covariates_for(name, table)
        like = next(iter(jax.tree.leaves(encoded)), np.zeros(0))
        values = in_precision_of(
            like, lambda model, own: model.predicted(name, own, table.shape), self, encoded
        )
        return in_input_rows(values, is_given, table)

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
    def has_networks(self) -> bool:
        return any(parameter.network for parameter in parameters_of(self))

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

    def draw_states(self, data: Sequences, key: PRNGKeyArray) -> Array:
        """The user's states along a path from the posterior of packed rows."""
        return renamed(simulation.draw_path(self.chain(data), key), self.reported_states)

    def predicted_from(self, name: str) -> list[Parameter]:
        """The parameters that a prediction reads."""
        names.check_known("parameter", name, self.parameters)
        return [self.parameters[name]]

    def predicted(self, name: str, encoded: dict[str, Any], shape: tuple[int, ...]) -> Any:
        """In rows of this shape, from the result of `covariates_for`."""
        return self.parameters[name].at_rows(encoded[name], shape)

    def covariates_for(self, name: str, table: Table) -> tuple[dict[str, Any], Any]:
        """A prediction's encoded covariates by parameter, and which rows have them all."""
        parameters = self.predicted_from(name)
        reads, is_given = {p.name: p.read(table) for p in parameters}, table.is_real
        for column in (x for own in reads.values() for read in own for x in read.values.values()):
            is_given = is_given & ~table.any_in_row(column != column)
        return {p.name: p.encode(table, reads[p.name], is_given)[1] for p in parameters}, is_given

    def on_data(
        self, kernel: Callable[..., Any], data: Any, options: Mapping[str, Any], *others: Any
    ) -> tuple[Any, Callable[[Any, Any], Any]]:
        """Call `kernel(model, sequences, *others)`. Also give the way back to the input's rows."""
        if isinstance(data, Sequences):
            if options:
                raise TypeError(f"Pass {', '.join(options)} to prepare, not with its result.")
            model, restore = self, lambda values, _: values
        else:
            table = self.read(data, options)
            (model, data), restore = self.encode(table), table.restore
        return in_precision_of(data.widest, kernel, model, data, *others), restore

    def sequences(self, table: Table, observations: Any, covariates: Any, heads: Any) -> Sequences:
        """Encoded columns, with what the options say of states and weights."""
        known = annotations.known_states(table, self.n_states, self.state_names)
        covariates = covariates if known is None else covariates | {KNOWN_STATES: known}
        shape = table.n_steps, table.lengths, table.offsets
        return Sequences(observations, covariates, heads, *shape, annotations.weights(table))


KNOWN_STATES = "known states"


def _simulate(model: AbstractModel, data: Sequences, seed: int) -> tuple[Array, dict[str, Any]]:
    first, second = jax.random.split(jax.random.key(seed))
    path = model.steered(second, data, simulation.draw_path(model.chain(data), first))
    columns = collections.OrderedDict(model.draw(second, data, path))  # JAX sorts plain dicts
    return renamed(path, model.reported_states), columns


def in_input_rows(values: Any, is_given: Any, table: Table) -> Any:
    """Predictions, with NaN in the rows that lack a covariate."""
    values = namespace(values, is_given).where(to_rank(is_given, values.ndim), values, np.nan)
    return table.restore(values, np.nan)


def check_states(n_states: Any, state_names: Sequence[str] | None) -> tuple[int, Any]:
    n_states = check_count("n_states", n_states)
    if state_names is None:
        return n_states, None
    named = () if isinstance(state_names, str) else tuple(state_names)
    if not len(set(named)) == len(named) == n_states or not all(isinstance(x, str) for x in named):
        raise ValueError(f"state_names must be {n_states} different strings, not {state_names!r}.")
    return n_states, tuple(map(str, named))


def at_least(dtype: np.dtype, tree: Any) -> Any:
    """Real numbers in the data's precision, or in their own if that is higher."""
    return jax.tree.map(
        lambda x: x.astype(jnp.promote_types(x.dtype, dtype)) if eqx.is_inexact_array(x) else x,
        tree,
    )
