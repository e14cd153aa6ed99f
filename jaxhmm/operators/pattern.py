"""Indices and masks as part of an operator's structure."""

import hashlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.idioms import stored
from jaxhmm.precision import is_traced


class Pattern:
    """A constant array for a static field, which compares by its content.

    As it is no leaf of the operator, it never gets an axis of steps or lanes, nor a gradient.
    """

    def __init__(self, array: Any):
        if is_traced(array):
            raise TypeError("An operator's indices and mask cannot be traced; only its values can.")
        self.host = np.array(array, order="C")
        self.host.flags.writeable = False
        self._key = self.host.shape, self.host.dtype, hashlib.sha256(self.host.data).digest()

    def load(self) -> Array:
        """The array inside a computation. XLA would take seconds to fold constants through it."""
        return stored(jnp.asarray(self.host))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __repr__(self) -> str:
        return f"Pattern({self.host.dtype}{list(self.host.shape)})"
