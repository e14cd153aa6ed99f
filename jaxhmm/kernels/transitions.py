"""The forms in which users give one step's probabilities, and a constant operator as a term."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Weights, log_softmax
from jaxhmm.kernels.chain import Term
from jaxhmm.operators import AbstractOperator, Dense
from jaxhmm.operators.weights import real_array, weights_in, without_false_zeros
from jaxhmm.precision import as_array


class Logits(eqx.Module):
    """Probabilities given by their logits: the softmax over the last axis. `-inf` forbids an entry.

    Use it for a network's output. Taking the softmax yourself would round a very negative logit to
    a probability of 0, which the kernels would take for a forbidden move.
    """

    values: Any = eqx.field(converter=as_array)


def as_weights(values: Array | Logits | Weights, _: None = None) -> Weights:
    if isinstance(values, Logits):
        return Weights(log_softmax(values.values), is_log=True)
    return values if isinstance(values, Weights) else Weights(values)


def refuse_scipy(transition: Any) -> None:
    if hasattr(transition, "tocsr"):
        raise TypeError("Pass a SciPy sparse matrix as jh.Sparse.from_scipy(matrix).")


def as_operator(given: Any, dtype: np.dtype) -> AbstractOperator:
    """An operator or one matrix, without lanes, as an operator whose values are all `Weights`."""
    refuse_scipy(given)
    if not isinstance(given, AbstractOperator):
        values = real_array("transition", getattr(given, "values", given))
        if values.ndim != 2 or values.shape[0] != values.shape[1]:
            raise ValueError(
                f"transition has the shape {list(values.shape)}; expected an operator or [N, N]."
            )
        if isinstance(given, Logits):
            given = Weights(log_softmax(jnp.asarray(values)[..., None])[..., 0], is_log=True)
        given = Dense(given if isinstance(given, Weights) else values)
    each, structure = weights_in(given)
    if not all(jnp.issubdtype(jnp.result_type(w.values), jnp.floating) for w in each):
        raise TypeError(
            f"Every leaf of {type(given).__name__} must hold real numbers. "
            "Put sizes, indices and masks in static fields, with arrays as jh.Pattern(array)."
        )
    each = [Weights(as_array(w.values), w.is_log) for w in each]
    return jax.tree.unflatten(structure, [without_false_zeros(w, dtype) for w in each])


def n_values(operator: AbstractOperator) -> int | None:
    """A `Term`'s field of this name."""
    return None if isinstance(operator, Dense) else sum(x.size for x in jax.tree.leaves(operator))


def _the_operator(operator: AbstractOperator, _: None) -> AbstractOperator:
    return operator


def operator_term(operator: Any, dtype: np.dtype) -> Term:
    """A chain's constant `transition`. Its params are the operator, whose leaves are its values."""
    operator = as_operator(operator, dtype)
    return Term(_the_operator, operator, n_values=n_values(operator))
