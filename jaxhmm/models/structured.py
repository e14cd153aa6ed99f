"""A hidden process whose transitions are an operator, with its values as the parameters."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxhmm.data import Sequences
from jaxhmm.distributions.streams import Covariates
from jaxhmm.host import Frozen, namespace
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.stationary import log_stationary_of, stationary
from jaxhmm.kernels.transitions import operator_term
from jaxhmm.models.base import Counts, Key
from jaxhmm.models.markov import Markov, initial_parameter
from jaxhmm.operators import AbstractOperator
from jaxhmm.operators.weights import logarithms, weights_in
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import Rules, as_param
from jaxhmm.parameters.layout import Kind, Layout
from jaxhmm.parameters.links import LOGITS
from jaxhmm.parameters.spec import Spec
from jaxhmm.precision import is_traced


class Structured(Markov):
    """The transition parameter holds the logits of all the operator's values, end to end."""

    operator: AbstractOperator
    """As it was given. It keeps the zeros, and each row's sum."""
    is_fixed: bool = eqx.field(static=True)

    @property
    def can_reorder(self) -> bool:
        return False

    def __init__(self, n: int, names: tuple[str, ...] | None, transition: Any, initial: Any):
        given = as_param(transition)
        self.operator, self.is_fixed = given.value, bool(given.rules.fixed.array.all())
        if (
            dataclasses.replace(given.rules, fixed=Frozen.of(False), prior=None) != Rules()
            or given.rules.fixed.shape
        ):
            raise ValueError(
                "An operator is estimated whole or fixed whole. To compute its values from "
                "parameters or covariates, use jh.CustomHMM."
            )
        if self.operator.n_states != n:
            raise ValueError(
                f"transition has {self.operator.n_states:,} states, but n_states is {n:,}."
            )
        self.initial = initial_parameter(n, names, initial)
        logs = [logarithms(own) for own in weights_in(self.operator)[0]]
        if self.is_fixed or is_traced(logs):
            is_free = np.zeros(sum(x.size for x in logs), bool)
            logits = is_free.astype(float)
        else:
            pairs = map(_relative_to_largest, logs, self.operator.row_labels())
            logits, is_free = map(np.concatenate, zip(*pairs, strict=True))
        layout = Layout(Frozen.of(np.where(is_free, Kind.FREE, Kind.ZERO).astype(np.int8)))
        spec = Spec("transition", LOGITS, LOGITS, given.rules, 0, layout)
        self.transition = Parameter(logits[is_free], None, (), spec)

    @property
    def plain_transition(self) -> None:
        return None

    def transition_value(self) -> AbstractOperator:
        each, operator = weights_in(self.operator)[0], self.operator
        if not self.transition.layout.n_free:
            logs = [logarithms(own) for own in each]
            logs = lax.stop_gradient(logs) if self.is_fixed and is_traced(logs) else logs
            return operator.with_values(logs if len(logs) > 1 else logs[0], log=True)
        eta, ends = self.transition.eta, np.cumsum([own.values.size for own in each])
        parts = namespace(eta).split(eta, ends[:-1])
        logits = [part.reshape(own.values.shape) for part, own in zip(parts, each, strict=True)]
        return operator.with_logits(logits if len(logits) > 1 else logits[0])

    def stationary(self) -> Any:
        return stationary(self.transition_value())

    def long_run(self, encoded: Covariates, n_rows: int, is_cycle: bool) -> Array:
        return jnp.exp(log_stationary_of(self.transition_value()))[None]

    def log_first(self, heads: Covariates, is_batch: bool, key: Key) -> Array:
        if self.initial is None:
            return log_stationary_of(self.transition_value())
        return super().log_first(heads, is_batch, key)

    def moves(self) -> PyTree:
        return self.transition_value()

    def term(self, moves: PyTree, data: Sequences, key: Key) -> Term:
        return operator_term(moves, data.dtype)

    def counts(self, first: Array, moves: PyTree, visits: Array | None) -> Counts:
        assert visits is not None
        return Counts(first, jnp.concatenate([x.ravel() for x in jax.tree.leaves(moves)]), visits)


def _relative_to_largest(logs: Any, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flat logits with each row's largest value as its reference, and which of them are free."""
    logs, labels = np.asarray(logs, np.float64).ravel(), labels.ravel()
    order = np.lexsort((-logs, labels))
    rows, firsts = np.unique(labels[order], return_index=True)
    references = order[firsts][np.searchsorted(rows, labels)]
    is_free = (logs > -np.inf) & (references != np.arange(len(logs)))
    return np.where(is_free, logs, 0) - np.where(is_free, logs[references], 0), is_free
