"""Results in the user's states, for a model whose chain runs on more."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.host import Frozen, namespace
from jaxhmm.kernels.jobs import Summary
from jaxhmm.kernels.paths import NO_STATE


def fold(values: Any, states: np.ndarray | None, n_states: int) -> Any:
    """Add up a last axis of the chain's states into the `n_states` that they stand for."""
    if states is None:
        return values
    if namespace(values) is np:
        return values @ (states[:, None] == np.arange(n_states)).astype(values.dtype)
    sums = jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), states, n_states)
    return jnp.moveaxis(sums, 0, -1)


def renamed(path: Any, states: np.ndarray | None) -> Any:
    """A path of the chain's states as one of those that they stand for."""
    if states is None:
        return path
    return namespace(path).asarray(np.concatenate([states, [NO_STATE]]), path.dtype)[path]


@dataclasses.dataclass(frozen=True)
class Folding:
    """A smoother's summary, so that no array of all the chain's states is stored."""

    states: Frozen
    n_states: int
    then: Summary | None

    def __call__(self, probs: Any) -> Any:
        folded = fold(probs, self.states.array, self.n_states)
        return folded if self.then is None else self.then(folded)
