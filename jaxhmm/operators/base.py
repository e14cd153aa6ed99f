"""What users and the engine ask of a transition operator."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxhmm.arithmetic import (
    AbstractArithmetic,
    AbstractScaled,
    Log,
    Message,
    Weights,
    zero_if_impossible,
)
from jaxhmm.host import namespace
from jaxhmm.idioms import MANY_STATES, SLAB, stored
from jaxhmm.operators import weights
from jaxhmm.precision import in_precision_of


class Moves(NamedTuple):
    """A list of moves. Those that repeat add up."""

    sources: Int[np.ndarray, " moves"]
    targets: Int[np.ndarray, " moves"]
    weights: Float[Array, " moves"]


def _one_or_all(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


class AbstractOperator(eqx.Module):
    """One step's transition probabilities, in whatever structure suits them.

    Its leaves are its values and nothing else: arrays of probabilities, or `Weights`. The rest
    belongs in static fields, with arrays wrapped in a `Pattern`.

    To build an operator out of others, subclass this. To write its products, subclass
    `AbstractStep`.
    """

    if TYPE_CHECKING:  # a checker would take the abstract variable for the first field

        @property
        def n_states(self) -> int: ...

    else:
        n_states: eqx.AbstractVar[int]

    @abc.abstractmethod
    def lay_out(self, arithmetic: AbstractArithmetic) -> "AbstractStep":
        """The operator as the recursions apply it, with all that can be done beforehand done.

        By now each value is an array in the arithmetic's encoding, with a last axis of lanes. That
        has length 1 if all lanes share the value.
        """

    def row_labels(self) -> list[Int[np.ndarray, "..."]]:
        """For each array of values, numbers that are equal where entries form one distribution."""
        return [weights.row_labels(w.values.shape) for w in weights.weights_in(self)[0]]

    @property
    def values(self) -> Any:
        """The probabilities: an array, or a tuple if the operator holds several."""
        return _one_or_all([weights.probabilities(w) for w in weights.weights_in(self)[0]])

    def with_values(self, values: Any, *, log: bool = False) -> Self:
        """The same structure with other probabilities, or their logarithms, shaped as `values`."""
        new = [Weights(array, log) for array in self._like_values("values", values)]
        operator = jax.tree.unflatten(weights.weights_in(self)[1], new)
        operator.check()
        return operator

    def logits(self) -> Any:
        """Finite numbers, shaped as `values`, from which `with_logits` gives this operator."""
        logs = [weights.logarithms(w) for w in weights.weights_in(self)[0]]
        return _one_or_all([namespace(x).where(x == -np.inf, 0, x) for x in logs])

    def with_logits(self, logits: Any) -> Self:
        """A valid operator from any real numbers, by a softmax over each distribution.

        Its zeros are this operator's, and so is the sum of each row, up to 1.
        """
        old, structure = weights.weights_in(self)

        def softmax(logits: Array, old: Array, labels: np.ndarray) -> Weights:
            logits = jnp.where(old == -jnp.inf, -jnp.inf, logits)
            total = jnp.minimum(weights.log_totals(jnp.asarray(old, logits.dtype), labels), 0)
            shares = logits - zero_if_impossible(weights.log_totals(logits, labels))
            return Weights(shares + lax.stop_gradient(total), is_log=True)

        def compute(new: list[Array], old: list[Array]) -> list[Weights]:
            return list(map(softmax, new, old, self.row_labels()))

        new = self._like_values("logits", logits)
        logs = [weights.logarithms(w) for w in old]
        return jax.tree.unflatten(structure, in_precision_of(new[0], compute, new, logs))

    def check(self) -> None:
        """Refuse values on the host that are negative, or that sum to more than 1."""
        each = weights.weights_in(self)[0]
        if any(isinstance(w.values, np.ndarray) for w in each):
            for one, labels in zip(each, self.row_labels(), strict=True):
                weights.check_rows(type(self).__name__, one, labels)

    def _like_values(self, name: str, given: Any) -> list[Any]:
        shapes = [list(w.values.shape) for w in weights.weights_in(self)[0]]
        arrays = [weights.real_array(name, x) for x in (given if len(shapes) > 1 else [given])]
        if (found := [list(x.shape) for x in arrays]) != shapes:
            raise ValueError(
                f"{name} has the shape {_one_or_all(found)}; expected {_one_or_all(shapes)}."
            )
        return arrays


class AbstractStep(AbstractOperator):
    """An operator that can be applied as it stands. It needs `apply` and `transpose`.

    In these methods each value is an array in the arithmetic's encoding, with a last axis of lanes.
    """

    def lay_out(self, arithmetic: AbstractArithmetic) -> "AbstractStep":
        return self

    @abc.abstractmethod
    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        """Move a message, `[..., states, lanes]`, one step forwards: the row vector times Γ.

        Combine numbers only through the arithmetic, so that the same code serves every kernel.
        """

    @abc.abstractmethod
    def transpose(self, arithmetic: AbstractArithmetic) -> "AbstractStep":
        """The operator that moves messages backwards."""

    def into(self, arithmetic: AbstractArithmetic, states: Int[Array, " lanes"]) -> Message:
        """The weight of moving from each state into each lane's given state."""
        is_given = jnp.arange(self.n_states)[:, None] == states
        one = jnp.asarray(arithmetic.one, jax.tree.leaves(self)[0].dtype)
        given = jnp.where(is_given, one, arithmetic.zero)
        return self.transpose(arithmetic).apply(arithmetic, given)

    def count(self, arithmetic: AbstractArithmetic, before: Array, after: Array) -> Self:
        """How often each value is expected to be used, with a last axis of sequences.

        `before` and `after` are `[steps, states, sequences, chunks]`. Here the operator's values
        have a first axis of steps and last axes of sequences and chunks; each may have length 1.
        """
        *_, sequences, chunks = before.shape

        def as_lanes(x: Array) -> Array:
            x = jnp.broadcast_to(x, (*x.shape[:-2], sequences, chunks))
            return lax.collapse(x, x.ndim - 2)

        def add_step(total: Self, row: PyTree) -> tuple[Self, None]:
            step = first if row[0] is None else row[0].per_state()
            return jax.tree.map(jnp.add, total, step.count_once(arithmetic, *row[1:])), None

        steps, *messages = jax.tree.map(as_lanes, (self, before, after))
        varies = len(jax.tree.leaves(steps)[0]) > 1
        first, add_up = jax.vjp(type(self).per_state, jax.tree.map(lambda x: x[0], steps))
        is_worth_unrolling = (
            isinstance(arithmetic, AbstractScaled) and first.n_states >= MANY_STATES
        )
        total, _ = lax.scan(
            add_step,
            jax.tree.map(jnp.zeros_like, first),
            (steps if varies else None, *messages),
            unroll=SLAB if is_worth_unrolling else 1,
        )
        (counts,) = add_up(stored(total))
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], sequences, chunks).sum(-1), counts)

    def count_once(self, arithmetic: AbstractArithmetic, before: Message, after: Message) -> Self:
        """One step's counts in each lane: the derivative of its mass by each value's logarithm."""

        def mass(step: Self) -> Array:
            joint = arithmetic.times(step.apply(arithmetic, before), after)
            return arithmetic.to_linear(joint).sum()

        return jax.tree.map(arithmetic.by_logarithm, self, jax.grad(mass)(self))

    def per_state(self) -> Self:
        """The same operator with a copy of each shared value for every state, if that is possible.

        Its counts can be added up over several steps at once, and over the states only then.
        """
        return self

    def moves(self) -> Moves:
        """Every move, given values in one lane. Only `stationary` needs it."""
        raise TypeError(
            f"{type(self).__name__} needs the method `moves` for a stationary distribution."
        )


def encode(arithmetic: AbstractArithmetic, operator: AbstractOperator, varies: bool) -> Any:
    """Encode and lay out an operator that has lanes, and if it `varies` a first axis of steps."""
    return _lay_out(arithmetic, arithmetic.encode(operator), varies)


def transpose(arithmetic: AbstractArithmetic, step: AbstractStep, varies: bool) -> AbstractStep:
    def one(step: AbstractStep) -> AbstractStep:
        return step.transpose(arithmetic)

    return jax.vmap(one)(step) if varies else one(step)


def counts_of_values(operator: AbstractOperator, counts: AbstractStep, varies: bool) -> PyTree:
    """Share out the counts of a laid-out operator to the values that it was made of."""
    if isinstance(operator, AbstractStep):
        return counts
    like = jax.tree.leaves(counts)[0]

    def widen(x: Array) -> Array:
        shape = (len(like), *x.shape[1:-1]) if varies else x.shape[:-1]
        return jnp.broadcast_to(x, (*shape, like.shape[-1]))

    logs = jax.tree.map(widen, Log().encode(operator))
    return jax.vjp(lambda logs: _lay_out(Log(), logs, varies), logs)[1](counts)[0]


def _lay_out(arithmetic: AbstractArithmetic, operator: AbstractOperator, varies: bool) -> Any:
    if varies and not isinstance(operator, AbstractStep):
        return jax.vmap(lambda one: one.lay_out(arithmetic))(operator)
    return operator.lay_out(arithmetic)
