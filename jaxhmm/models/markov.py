"""The hidden process of a basic model: an initial distribution and a transition matrix."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.arithmetic import Weights
from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.streams import Covariates
from jaxhmm.host import replace
from jaxhmm.kernels.arrays import as_weights
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.stationary import log_stationary, reached_from_all
from jaxhmm.models.base import Counts, Key
from jaxhmm.operators import Dense
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import SIMPLEX
from jaxhmm.parameters.predictor import Predictor
from jaxhmm.precision import in_precision_of

MOST_DENSE_STATES = 4096


class Markov(eqx.Module):
    transition: Parameter
    initial: Parameter | None
    """None if the chain starts from its stationary distribution."""
    is_dense: ClassVar[bool] = True

    def __init__(self, n: int, names: tuple[str, ...] | None, transition: Any, initial: Any):
        if n > MOST_DENSE_STATES:
            raise ValueError(
                f"A dense transition matrix takes up to {MOST_DENSE_STATES:,} states, not {n:,}. "
                "Give an operator such as jh.Sparse."
            )
        self.transition = Parameter.described("transition", SIMPLEX, transition, 2).sized(
            (n, n), names
        )
        if not starts_stationary(initial):
            self.initial = Parameter.described("initial", SIMPLEX, initial).sized((n,), names)
        elif not reached_from_all(self.transition.allowed).any():
            raise ValueError(
                'initial="stationary" needs one stationary distribution, but the zeros in '
                "transition make several groups of states that are never left. "
                "Give initial, or leave it out to estimate it."
            )
        else:
            self.initial = None

    def initial_value(self) -> Any:
        if self.initial is not None:
            return self.initial.value
        return stationary_of(self.transition.working)

    def transition_value(self) -> Any:
        return self.transition.value

    @property
    def always_forgets(self) -> bool:
        """Whether every state leads to every other, and not only in step with a period."""
        allowed = self.transition.allowed
        return bool(reached_from_all(allowed).all() and allowed.diagonal().any())

    def encode(self, table: Table) -> tuple[Self, Covariates, Covariates]:
        """The process once it has seen data, the covariates of its moves, and of its first rows."""
        new, rows, heads = self, {}, {}
        if self.transition.effects:
            used = table.is_real & ((table.position > 0) | (self.initial is None))
            parameter, encoded = self.transition.encode(table, self.transition.read(table), used)
            new, rows["transition"] = (
                replace(new, transition=parameter),
                tuple(map(table.next_rows, encoded)),
            )
            if self.initial is None:
                heads["transition"] = tuple(map(table.first_rows, encoded))
        if self.initial is not None and self.initial.effects:
            used = table.is_real & (table.position == 0)
            parameter, encoded = self.initial.encode(table, self.initial.read(table), used)
            new, heads["initial"] = (
                replace(new, initial=parameter),
                tuple(map(table.first_rows, encoded)),
            )
        return new, rows, heads

    def covariates_in_use(self, data: Sequences) -> Covariates:
        in_use = {name: tuple(x[data.lengths > 0] for x in own) for name, own in data.heads.items()}
        if self.transition.effects:
            continues = np.ones(data.n_rows, bool)
            continues[data.offsets + data.lengths - 1] = False
            in_use["transition"] = tuple(x[continues] for x in data.covariates["transition"])
        return in_use

    def params(self, heads: Covariates, is_batch: bool, key: Key) -> tuple[Weights, PyTree]:
        """What the engine needs for δ and for Γ."""
        moves = self.transition.for_engine()
        source = self.transition if self.initial is None else self.initial
        if source.effects:
            first = source.working_at(heads[source.name], key)
            first = first if is_batch else first[0]
        else:
            first = source.working
        if self.initial is None:
            first = _log_stationary(first)
        if isinstance(moves, Predictor):
            return Weights(first, is_log=True), (moves, jnp.zeros(moves.base.shape, first.dtype))
        return Weights(first, is_log=True), moves.working

    def terms(self, params: tuple[Weights, PyTree], data: Sequences, key: Key) -> tuple[Term, Term]:
        first, moves = params
        initial = Term(as_weights, first, batched_params=first.values.ndim == 2)
        if not self.transition.effects:
            return initial, Term(_constant_matrix, moves)
        rows = self.transition.rows(data.covariates["transition"], data, key)
        return initial, Term(_matrix_of_row, moves, rows, batched_rows=data.is_padded, padding=0.0)

    def counts(self, first: Weights, moves: PyTree) -> Counts:
        """From the gradients of `params`. They are logarithms, so those are the expected counts."""
        starts = first.values.reshape(-1, first.values.shape[-1]).sum(0)
        return Counts(starts, moves[1] if self.transition.effects else moves)

    def visits(self, counts: Counts) -> Array:
        return counts.first + counts.moves.sum(0)

    def information(self, counts: Counts) -> dict[str, Array]:
        """The complete-data information on each logit: how often it would be used at this value."""
        # A stationary start draws on the transitions too, which matters if they are few.
        leaving = counts.moves.sum(1) + (counts.first if self.initial is None else 0)
        moves, initial = self.transition, self.initial
        information = {
            "transition": counts.moves if moves.effects else leaving[:, None] * moves.value
        }
        if initial is not None:
            information["initial"] = (
                counts.first if initial.effects else counts.first.sum() * initial.value
            )
        return information

    def closed_forms(self, counts: Counts) -> dict[str, Array]:
        """The values that maximise EM's objective, for the parameters that have such a form."""
        if self.initial is None:
            return {}
        pairs = (self.transition, counts.moves), (self.initial, counts.first)
        tiny = jnp.finfo(counts.first.dtype).tiny
        return {p.name: jnp.maximum(used, tiny) for p, used in pairs if p.is_unconstrained}

    def guesses(self, moves: Callable[[], np.ndarray]) -> dict[str, np.ndarray]:
        return {"transition": moves()}


def starts_stationary(initial: Any) -> bool:
    if not isinstance(initial, str) or initial.lstrip().startswith("~"):
        return False
    if initial != "stationary":
        raise ValueError(
            f'initial must be probabilities, a formula or "stationary", not {initial!r}.'
        )
    return True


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
    return Dense(Weights(predictor.at(rows) + zeros, is_log=True))
