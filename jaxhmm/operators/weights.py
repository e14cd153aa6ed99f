"""Checking an operator's values, and treating them as distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxhmm.arithmetic import Log, Weights, safe_log, zero_if_impossible
from jaxhmm.host import namespace
from jaxhmm.operators.pattern import Pattern
from jaxhmm.precision import as_array

LARGEST_ROW_SUM = 1.01  # leaves room for rounding and for finite differences


def real_array(name: str, values: Any) -> Any:
    array = as_array(values)
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(float)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def weights_in(tree: PyTree) -> tuple[list[Weights], Any]:
    """Flatten a pytree to its `Weights`. A bare array is taken for probabilities."""
    nodes, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Weights))
    return [node if isinstance(node, Weights) else Weights(node) for node in nodes], structure


def probabilities(weights: Weights) -> Any:
    return namespace(weights.values).exp(weights.values) if weights.is_log else weights.values


def logarithms(weights: Weights) -> Any:
    if weights.is_log:
        return weights.values
    with np.errstate(divide="ignore"):
        return (np.log if namespace(weights.values) is np else safe_log)(weights.values)


def without_false_zeros(weights: Weights, dtype: np.dtype) -> Weights:
    """The weights as logarithms if, as probabilities, some would round to 0 in this dtype."""
    array = weights.values
    if weights.is_log or not isinstance(array, np.ndarray) or array.dtype == dtype:
        return weights
    is_lost = ((array > 0) & (array < np.finfo(dtype).tiny)).any()
    return Weights(logarithms(weights), is_log=True) if is_lost else weights


def row_labels(shape: tuple[int, ...], n_axes: int = 1) -> Int[np.ndarray, "..."]:
    """Number the distributions in an array whose last `n_axes` axes hold one of them."""
    rows = shape[: len(shape) - n_axes]
    return np.broadcast_to(np.arange(np.prod(rows, dtype=int)).reshape(rows + (1,) * n_axes), shape)


def check_rows(name: str, weights: Weights, labels: np.ndarray) -> None:
    """Refuse values on the host that are no probabilities."""
    if not isinstance(weights.values, np.ndarray):
        return
    values = probabilities(weights)
    if (values < 0).any():
        raise ValueError(f"{name} has negative values. Pass probabilities, or set log=True.")
    totals = np.bincount(labels.ravel(), values.ravel())
    if (totals > LARGEST_ROW_SUM).any():
        row = np.argmax(totals > LARGEST_ROW_SUM)
        state = f"state {row}" if len(totals) > 1 else "a state"
        raise ValueError(
            f"{name}: the probabilities of the moves out of {state} sum to {totals[row]:.4g}, "
            "which is more than 1."
        )


def log_totals(logs: Array, labels: np.ndarray) -> Array:
    """For each entry, the logarithm of the sum of all that share its label."""
    flat, n_rows = labels.ravel(), int(labels.max()) + 1
    if np.array_equal(flat, np.arange(n_rows).repeat(len(flat) // n_rows)):  # no need to scatter
        by_row = logs.reshape(n_rows, -1)
        return jnp.broadcast_to(Log().sum(by_row, -1)[:, None], by_row.shape).reshape(logs.shape)
    rows = Pattern(flat.astype(np.int32)).load()
    peaks = jax.ops.segment_max(lax.stop_gradient(logs).ravel(), rows, n_rows)
    shifts = zero_if_impossible(peaks)
    sums = jax.ops.segment_sum(jnp.exp(logs.ravel() - shifts[rows]), rows, n_rows)
    return (shifts + safe_log(sums))[rows].reshape(logs.shape)
