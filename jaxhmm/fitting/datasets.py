"""One data set or many, padded so that others of like size share a compilation."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxhmm.data import Sequences

ALIGNMENT = 64  # bytes; XLA on a CPU reads an array that is so aligned without copying it


def bucket(size: Any, per_octave: int = 1) -> int:
    """Round up to one of a few sizes between each two powers of two."""
    step = max(1, (1 << (int(size) - 1).bit_length()) // (2 * per_octave))
    return max(1, -(-int(size) // step) * step)


def _padded(rows: Any, n_rows: int, dtype: np.dtype) -> Array:
    """On the device. Padding that is never written takes no memory."""
    shape = (n_rows, *rows.shape[1:])
    room = np.zeros(math.prod(shape) + ALIGNMENT, dtype)
    start = -room.ctypes.data % ALIGNMENT // room.itemsize
    padded = room[start : start + math.prod(shape)].reshape(shape)
    padded[: len(rows)] = rows
    return jax.device_put(padded, may_alias=True)


class Datasets(eqx.Module):
    rows: PyTree
    """The observations and covariates of all, end to end."""
    first_rows: Int[np.ndarray | Array, " datasets"]
    sequences: PyTree
    """The heads, lengths, offsets and weights, each `[datasets, sequences, ...]`."""
    span: int = eqx.field(static=True)
    """No data set has more rows."""
    n_steps: int = eqx.field(static=True)

    def __init__(self, data: Sequences, ends: np.ndarray, dtype: np.dtype, span: int = 1):
        """Data set d is the packed sequences from `ends[d]` up to `ends[d + 1]`."""
        self.first_rows = data.row_bounds()[ends[:-1]].astype(np.int32)
        self.span = bucket(max(span, np.diff(np.r_[self.first_rows, data.n_rows]).max()))
        n_rows = self.span if len(ends) == 2 else bucket(self.first_rows[-1] + self.span)
        self.rows = jax.tree.map(
            lambda x: _padded(x, n_rows, dtype), (data.observations, data.covariates)
        )

        index = ends[:-1, None] + np.arange(bucket(np.diff(ends).max(), per_octave=4))
        is_real, index = index < ends[1:, None], np.minimum(index, ends[1:, None] - 1)
        heads, weights = jax.tree.map(
            lambda x: np.asarray(x, dtype)[index], (data.heads, data.weights)
        )
        offsets = data.offsets[index] - self.first_rows[:, None]
        lengths, offsets = (
            np.where(is_real, x, 0).astype(np.int32) for x in (data.lengths[index], offsets)
        )
        self.sequences = heads, lengths, offsets, weights
        self.n_steps = self.span if index.shape[1] == 1 else bucket(data.n_steps)

    @property
    def n_sequences(self) -> int:
        return self.sequences[1].shape[1]

    def select(self, dataset: Int[Array, ""] | int) -> Sequences:
        rows = self.rows
        if len(self.first_rows) == 1:
            dataset = 0  # so that lanes share it
        else:
            first = self.first_rows[dataset]
            rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, self.span), rows)
        heads, lengths, offsets, weights = jax.tree.map(lambda x: x[dataset], self.sequences)
        if self.n_sequences == 1:
            lengths, offsets = lengths[0], None
        return Sequences(rows[0], rows[1], heads, self.n_steps, lengths, offsets, weights)
