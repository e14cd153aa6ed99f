"""Which dtype a call computes in, and whether it answers in NumPy or JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

Result = TypeVar("Result")


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(values: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array unless it holds tracers."""
    if isinstance(values, jax.Array):
        return values
    try:
        return np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)


def float_dtype(data: Any) -> np.dtype:
    """The data's own precision, at least float32, as far as JAX allows at this point."""
    if jnp.issubdtype(data.dtype, jnp.floating) and data.dtype.itemsize <= 4:
        return np.dtype(np.float32)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def cast_to(dtype: Any, tree: PyTree) -> PyTree:
    """All the real numbers of a pytree in one dtype."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def in_precision_of(data: Any, compute: Callable[..., Result], *arguments: PyTree) -> Result:
    """Call `compute` on the arguments so that nobody loses digits unawares.

    Unless something is traced, host data may use float64 whatever JAX's setting, and get NumPy
    arrays back.
    """
    on_host = not isinstance(data, jax.Array)
    if is_traced(arguments) or not (on_host or data.dtype == np.float64):
        return compute(*arguments)
    # JAX remembers its float32 copy of an array that a `jit` closed over, by the array's identity.
    arguments = jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, arguments)
    with jax.enable_x64(True), jax.core.eval_context():
        result = compute(*arguments)
    return jax.device_get(result) if on_host else result
