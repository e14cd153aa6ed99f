"""The basic hidden Markov model."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax
from jaxtyping import Array, Float, PyTree

from jaxhmm.arithmetic import Weights
from jaxhmm.data import Sequences, read_sequences
from jaxhmm.distributions import AbstractDistribution
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.api import Lengths, smooth_chain
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.jobs import Forward, ForwardResult, SmoothResult
from jaxhmm.kernels.paths import Viterbi, ViterbiResult
from jaxhmm.kernels.plan import Schedule
from jaxhmm.kernels.stationary import log_stationary, reached_from_all
from jaxhmm.operators import Dense
from jaxhmm.parameters import Simplex
from jaxhmm.precision import float_dtype, in_precision_of, is_traced


class HMM(eqx.Module):
    """A hidden Markov model with `n_states` states.

    Values that are left out come from the data, by `jh.fit` or `jh.initialize`. Zeros in
    `transition` and `initial` are structural: they stay 0 and are not counted as parameters.

    Args:
        emissions: The distribution of an observation in each state, such as `jh.Normal()`.
        transition: `[N, N]`; entry `[i, j]` is the probability of moving from i to j.
        initial: `[N]`, the distribution of the state at each sequence's first row, or
            `"stationary"` for that which the transitions leave unchanged.

    The methods take one sequence, a list of sequences, or a padded `[B, T]` array with `lengths`.
    NaN marks a missing observation.
    """

    n_states: int = eqx.field(static=True)
    emissions: AbstractDistribution
    transition_parameter: Simplex
    initial_parameter: Simplex | None
    """None if the chain starts from its stationary distribution."""

    def __init__(
        self,
        n_states: int,
        emissions: AbstractDistribution,
        transition: Any = None,
        initial: Any = None,
    ):
        if not isinstance(n_states, int | np.integer) or n_states < 1:
            raise ValueError(f"n_states must be a whole number from 1 up, not {n_states!r}.")
        if not isinstance(emissions, AbstractDistribution):
            raise TypeError(
                f"emissions must be a distribution like jh.Normal(), not {emissions!r}."
            )
        n = self.n_states = int(n_states)
        sized = {name: p.for_states(n) for name, p in emissions.parameters.items()}
        self.emissions = eqx.tree_at(lambda family: family.parameters, emissions, sized)
        self.transition_parameter = Simplex.from_description("transition", (n, n), transition)
        if not isinstance(initial, str):
            self.initial_parameter = Simplex.from_description("initial", (n,), initial)
        elif initial != "stationary":
            raise ValueError(f'initial must be probabilities or "stationary", not {initial!r}.')
        elif not reached_from_all(self.transition_parameter.allowed).any():
            raise ValueError(
                'initial="stationary" needs one stationary distribution, but the zeros in '
                "transition make several groups of states that are never left. "
                "Give initial, or leave it out to estimate it."
            )
        else:
            self.initial_parameter = None

    @property
    def transition(self) -> Float[Array, "states states"]:
        return self.transition_parameter.value

    @property
    def initial(self) -> Float[Array, " states"]:
        if self.initial_parameter is not None:
            return self.initial_parameter.value
        logits = self.transition_parameter.logits
        return in_precision_of(logits, _stationary, logits)

    def log_likelihood(
        self, data: Any, *, lengths: Lengths = None, schedule: Schedule = "auto"
    ) -> Float[Array, "*batch"]:
        """The log-probability of the data: the total, or with `lengths` that of each sequence."""
        total = lengths is None
        kernel = functools.partial(derivatives.log_likelihood, schedule=schedule, total=total)
        return self._on_data(kernel, data, lengths)

    def forward(
        self, data: Any, *, lengths: Lengths = None, schedule: Schedule = "auto"
    ) -> ForwardResult:
        """Filter: the probability of each state given the rows so far."""
        return self._on_data(functools.partial(derivatives.run, Forward(), schedule), data, lengths)

    def smooth(
        self, data: Any, *, lengths: Lengths = None, schedule: Schedule = "auto"
    ) -> SmoothResult:
        """The probability of each state given all rows, and the expected transitions."""
        kernel = functools.partial(smooth_chain, schedule=schedule, pairs=False)
        return self._on_data(kernel, data, lengths)

    def viterbi(
        self, data: Any, *, lengths: Lengths = None, schedule: Schedule = "auto"
    ) -> ViterbiResult:
        """The most probable path of states."""
        return self._on_data(functools.partial(derivatives.run, Viterbi(), schedule), data, lengths)

    def chain(self, data: Sequences) -> Chain:
        """The model and the data as the engine takes them."""
        dtype = float_dtype(data.values)
        initial, transition, constants = self._engine_params(dtype)
        density = self.emissions.log_densities
        return Chain(
            Term(_log_weights, initial),
            Term(_log_matrix, transition),
            Term(density, constants, data.values, batched_rows=data.is_padded_batch),
            data.lengths,
            data.n_steps,
            self.n_states,
            dtype,
            data.batch,
            data.offsets,
        )

    def _on_data(self, kernel: Callable[[Chain], Any], data: Any, lengths: Lengths) -> Any:
        sequences = read_sequences(data, lengths)
        if isinstance(sequences.values, np.ndarray) and not is_traced(lengths):
            self.emissions.check_support(sequences)

        def compute(model: HMM, sequences: Sequences) -> Any:
            return kernel(model.chain(sequences))

        return in_precision_of(sequences.values, compute, self, sequences)

    @functools.partial(jax.jit, static_argnums=1)
    def _engine_params(self, dtype: np.dtype) -> tuple[Array, Array, PyTree]:
        model = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, dtype)), self)
        moves, initial = log_softmax(model.transition_parameter.logits), model.initial_parameter
        first = log_stationary(moves) if initial is None else log_softmax(initial.logits)
        return first, moves, model.emissions.constants()


@jax.jit
@functools.partial(jnp.vectorize, signature="(n,n)->(n)")
def _stationary(logits: Array) -> Array:
    return jnp.exp(log_stationary(log_softmax(logits)))


def _log_weights(logs: Array, _: None) -> Weights:
    return Weights(logs, is_log=True)


def _log_matrix(logs: Array, _: None) -> Dense:
    return Dense(Weights(logs, is_log=True))
