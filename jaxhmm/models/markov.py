"""The hidden process of a basic model: an initial distribution and a transition matrix."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxhmm.arithmetic import Weights, safe_log, softmax_weights
from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.streams import Covariates
from jaxhmm.host import replace
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.stationary import log_stationary, reached_from_all
from jaxhmm.kernels.transitions import refuse_scipy
from jaxhmm.limits import check_size
from jaxhmm.models.base import Counts, Key
from jaxhmm.models.process import AbstractProcess
from jaxhmm.operators import Dense
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.links import SIMPLEX
from jaxhmm.parameters.predictor import Predictor
from jaxhmm.precision import in_precision_of

MOST_DENSE_STATES = 4096


class Markov(AbstractProcess):
    """Its subclasses differ in what the transition parameter stands for."""

    transition: Parameter
    initial: Parameter | None
    """None if the chain starts from its stationary distribution."""

    def __init__(self, n: int, names: tuple[str, ...] | None, transition: Any, initial: Any):
        remedy = "Give an operator such as jh.Sparse."
        check_size("states of a dense transition matrix", n, MOST_DENSE_STATES, remedy)
        refuse_scipy(transition)
        self.transition = Parameter.described("transition", SIMPLEX, transition, 2).sized(
            (n, n), names
        )
        self.initial = initial_parameter(n, names, initial)
        if self.initial is None and not reached_from_all(self.transition.allowed).any():
            raise ValueError(
                'initial="stationary" needs one stationary distribution, but the zeros in '
                "transition make several groups of states that are never left. "
                "Give initial, or leave it out to estimate it."
            )

    def named(self, prefix: str) -> Self:
        return map_parameters(lambda parameter: parameter.named(prefix + parameter.name), self)

    @property
    def plain_transition(self) -> Parameter | None:
        return self.transition

    @property
    def always_forgets(self) -> bool:
        allowed = self.transition.allowed
        return self.is_dense and bool(reached_from_all(allowed).all() and allowed.diagonal().any())

    @property
    def of_first_rows(self) -> list[Parameter]:
        return [self.starting]

    @property
    def moving(self) -> list[Parameter]:
        return [self.transition]

    @property
    def starting(self) -> Parameter:
        """The parameter that the first distribution follows from."""
        return self.transition if self.initial is None else self.initial

    def transition_value(self) -> Any:
        return self.transition.value

    def initial_value(self) -> Any:
        return self.stationary() if self.initial is None else self.initial.value

    def stationary(self) -> Any:
        return stationary_of(self.transition.working)

    def long_run(self, encoded: Covariates, n_rows: int, is_cycle: bool) -> Array:
        if not self.transition.effects:
            return _stationary(self.transition.working)[None]
        logs = self.transition.working_at(encoded["transition"])
        if not is_cycle:
            return _stationary(logs)
        times = functools.partial(jnp.matmul, precision="highest")
        so_far = lax.associative_scan(times, jnp.exp(logs))
        return times(_stationary(safe_log(so_far[-1])), so_far)

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        return {"transition": matrices} if self.is_dense else {}

    def encode(self, table: Table) -> tuple[Self, Covariates, Covariates]:
        moves, initial, rows, heads = self.transition, self.initial, {}, {}
        if moves.effects:
            used = table.is_real & ((table.position > 0) | (initial is None))
            moves, encoded = moves.encode(table, moves.read(table), used)
            rows["transition"] = tuple(map(table.next_rows, encoded))
            if initial is None:
                heads["transition"] = tuple(map(table.first_rows, encoded))
        if initial is not None and initial.effects:
            used = table.is_real & (table.position == 0)
            initial, encoded = initial.encode(table, initial.read(table), used)
            heads["initial"] = tuple(map(table.first_rows, encoded))
        return replace(self, transition=moves, initial=initial), rows, heads

    def covariates_in_use(self, data: Sequences) -> Covariates:
        in_use = {name: tuple(x[data.lengths > 0] for x in own) for name, own in data.heads.items()}
        if self.transition.effects:
            in_use["transition"] = tuple(x[data.continues()] for x in data.covariates["transition"])
        return in_use

    def log_first(self, heads: Covariates, is_batch: bool, key: Key) -> Array:
        source = self.starting
        logs = source.working_at(heads[source.name], key) if source.effects else source.working
        logs = logs[0] if source.effects and not is_batch else logs
        return _log_stationary(logs) if self.initial is None else logs

    def moves(self) -> PyTree:
        moves = self.transition.for_engine()
        if isinstance(moves, Predictor):
            return moves, jnp.zeros_like(moves.base)
        return moves.working

    def term(self, moves: PyTree, data: Sequences, key: Key) -> Term:
        if not self.transition.effects:
            return Term(_constant_matrix, moves)
        rows = self.transition.rows(
            data.covariates["transition"], 1 + data.is_padded, data.dtype, key
        )
        return Term(_matrix_of_row, moves, rows, batched_rows=data.is_padded, padding=0.0)

    def counts(self, first: Array, moves: PyTree, visits: Array | None) -> Counts:
        moves = moves[1] if self.transition.effects else moves
        return Counts(first, moves, first + moves.sum(0))

    def information(self, counts: Counts) -> dict[str, Array]:
        """The complete-data information on each logit: how often it would be used at this value."""
        moves, initial, information = self.transition, self.initial, {"transition": counts.moves}
        if self.is_dense and not moves.effects:
            # A stationary start draws on the transitions too, which matters if they are few.
            leaving = counts.moves.sum(1) + (counts.first if initial is None else 0)
            information["transition"] = leaving[:, None] * moves.value
        if initial is not None:
            information["initial"] = (
                counts.first if initial.effects else counts.first.sum() * initial.value
            )
        return information

    def closed_forms(self, counts: Counts) -> dict[str, Array]:
        """The values that maximise EM's objective, for the parameters that have such a form."""
        if self.initial is None:
            return {}
        pairs = [(self.initial, counts.first)] + [
            (p, counts.moves) for p in parameters_of(self.plain_transition)
        ]
        tiny = jnp.finfo(counts.first.dtype).tiny
        return {p.name: jnp.maximum(used, tiny) for p, used in pairs if p.is_unconstrained}


def initial_parameter(n: int, names: tuple[str, ...] | None, initial: Any) -> Parameter | None:
    if not isinstance(initial, str) or initial.lstrip().startswith("~"):
        return Parameter.described("initial", SIMPLEX, initial).sized((n,), names)
    if initial != "stationary":
        raise ValueError(
            f'initial must be probabilities, a formula or "stationary", not {initial!r}.'
        )
    return None


def _log_stationary(log_matrices: Array) -> Array:
    return jnp.vectorize(log_stationary, signature="(n,n)->(n)")(log_matrices)


def stationary_of(log_matrices: Any) -> Any:
    return in_precision_of(log_matrices, _stationary, log_matrices)


@jax.jit
def _stationary(log_matrices: Array) -> Array:
    return jnp.exp(_log_stationary(log_matrices))


def _constant_matrix(logs: Array, _: None) -> Dense:
    return Dense(Weights(logs, is_log=True))


def _matrix_of_row(params: tuple[Predictor, Array], rows: PyTree) -> Dense:
    predictor, zeros = params  # the gradient of these zeros counts the moves
    if predictor.spec.has_held_entries:
        return Dense(Weights(predictor.at(rows) + zeros, is_log=True))
    return Dense(softmax_weights(predictor.eta(rows), zeros))
