"""Refusing a request that cannot fit in memory, before any of it is taken."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.plan import Plan, row_size
from jaxhmm.limits import host_memory

BLOCK_ARRAYS = 3  # the fewest that any kernel holds at once


@functools.cache
def capacity() -> float:
    """The bytes that all devices have together, or infinity where that is unknown."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * jax.device_count()
    return host_memory() * jax.process_count()


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(np.shape(x)) * jnp.result_type(x).itemsize for x in jax.tree.leaves(tree))


def check_fits(chain: Chain, plan: Plan, result_shapes: Callable[[], PyTree]) -> None:
    """Compare a lower bound of what a job needs with the capacity, so that no refusal is false."""
    itemsize, n_values = np.dtype(chain.dtype).itemsize, chain.transition.n_values
    widest = chain.n_states + (n_values or chain.n_states**2)
    if BLOCK_ARRAYS * chain.n_sequences * chain.n_steps * widest * itemsize < capacity() / 2:
        return  # no need to trace anything
    given, results = _bytes(chain), _bytes(result_shapes())
    working = BLOCK_ARRAYS * plan.steps * plan.lanes * row_size(chain) * itemsize
    if (needed := given + results + working) > capacity():
        raise MemoryError(
            f"This call needs at least {needed / 1e9:,.1f} GB: {given / 1e9:,.1f} for its "
            f"arguments, {results / 1e9:,.1f} for its results and {working / 1e9:,.1f} to work in. "
            f"There are {capacity() / 1e9:,.1f} GB. jh.PerRow avoids an argument of the size "
            "[T, N], and smooth(..., summary=function) such a result."
        )
