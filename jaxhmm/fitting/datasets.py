"""One data set or many, padded so that others of like size share a compilation."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from jaxhmm.data import Sequences
from jaxhmm.fitting.hosts import from_each_host, spans_hosts
from jaxhmm.kernels.meshes import rows_each, sharding
from jaxhmm.kernels.plan import check_rows

ALIGNMENT = 64  # bytes; XLA on a CPU reads an array that is so aligned without copying it


def bucket(size: Any, per_octave: int = 1) -> int:
    """Round up to one of a few sizes between each two powers of two."""
    step = max(1, (1 << (int(size) - 1).bit_length()) // (2 * per_octave))
    return max(1, -(-int(size) // step) * step)


def _padded(rows: Any, n_rows: int, dtype: np.dtype, where: Any, repeats: bool) -> Array:
    """On the device. Padding that is never written takes no memory."""
    shape = (n_rows, *rows.shape[1:])
    room = np.zeros(math.prod(shape) + ALIGNMENT, dtype)
    start = -room.ctypes.data % ALIGNMENT // room.itemsize
    padded = room[start : start + math.prod(shape)].reshape(shape)
    padded[: len(rows)] = rows
    if repeats:
        padded[len(rows) :] = rows[0]
    return jax.device_put(padded, where, may_alias=True)


def _sequences(data: Sequences, ends: np.ndarray, width: int, dtype: np.dtype) -> PyTree:
    """The heads, lengths, offsets and weights of runs of sequences, each `[runs, width, ...]`."""
    index = ends[:-1, None] + np.arange(width)
    is_real, index = index < ends[1:, None], np.minimum(index, ends[1:, None] - 1)
    heads, weights = jax.tree.map(lambda x: np.asarray(x, dtype)[index], (data.heads, data.weights))
    offsets = data.offsets[index] - data.row_bounds()[ends[:-1], None]
    lengths, offsets = (
        np.where(is_real, x, 0).astype(np.int32) for x in (data.lengths[index], offsets)
    )
    return heads, lengths, offsets, weights


def _aligned(data: Sequences, dtype: np.dtype, mesh: Mesh) -> tuple[PyTree, PyTree, int, int]:
    """The rows, sequences, span and steps of all hosts' data, laid out as `Aligned` expects.

    Each of this host's devices gets a run of its sequences, with about as many rows as the others.
    """
    places = np.flatnonzero(
        [device.process_index == jax.process_index() for device in mesh.devices]
    )
    middles = data.offsets + data.lengths / 2
    ends = np.searchsorted(middles, np.linspace(0, data.n_rows + 0.25, len(places) + 1))
    bounds = data.row_bounds()[ends]
    sizes = np.array([np.diff(bounds).max(), np.diff(ends).max(), data.n_steps])
    span, width, n_steps = (bucket(x, per_octave=8) for x in from_each_host(mesh, sizes).max(0))
    check_rows(mesh.size * span)

    def rows(x: Any) -> Array:
        runs = np.full((len(places), span, *x.shape[1:]), x[0], dtype)
        for run, (first, end) in zip(runs, itertools.pairwise(bounds), strict=True):
            run[: end - first] = x[first:end]
        return joined(runs.reshape(len(places) * span, *x.shape[1:]), 0)

    def joined(own: np.ndarray, axis: int) -> Array:
        return jax.make_array_from_process_local_data(sharding(mesh, axis), own)

    heads, lengths, offsets, weights = _sequences(data, ends, width, dtype)
    sequences = jax.tree.map(
        lambda x: joined(x.reshape(1, len(places) * width, *x.shape[2:]), 1),
        (heads, lengths, offsets + (span * places[:, None]).astype(np.int32), weights),
    )
    return (
        jax.tree.map(rows, (data.observations, data.covariates)),
        sequences,
        mesh.size * span,
        n_steps,
    )


class Datasets(eqx.Module):
    rows: PyTree
    """The observations and covariates of all, end to end."""
    first_rows: Int[np.ndarray | Array, " datasets"]
    sequences: PyTree
    """The heads, lengths, offsets and weights, each `[datasets, sequences, ...]`."""
    span: int = eqx.field(static=True)
    """No data set has more rows."""
    n_steps: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)
    """The devices that each hold a part of the rows, if there is one data set."""

    def __init__(
        self,
        data: Sequences,
        ends: np.ndarray,
        dtype: np.dtype,
        span: int = 1,
        mesh: Mesh | None = None,
        has_networks: bool = False,
    ):
        """Data set d is the packed sequences from `ends[d]` up to `ends[d + 1]`.

        Networks run on the padding too, so for them it repeats a real row.
        """
        self.first_rows, self.mesh = data.row_bounds()[ends[:-1]].astype(np.int32), mesh
        if mesh is not None and (len(data.lengths) > 1 or spans_hosts(mesh)):
            self.rows, self.sequences, self.span, self.n_steps = _aligned(data, dtype, mesh)
            return
        longest = np.diff(np.r_[self.first_rows, data.n_rows]).max()
        self.span = (
            bucket(max(span, longest))
            if mesh is None
            else mesh.size * rows_each(int(longest), mesh)
        )
        n_rows = self.span if len(ends) == 2 else bucket(self.first_rows[-1] + self.span)
        where = None if mesh is None else sharding(mesh, 0)
        self.rows = jax.tree.map(
            lambda x: _padded(x, n_rows, dtype, where, has_networks),
            (data.observations, data.covariates),
        )
        self.sequences = _sequences(data, ends, bucket(np.diff(ends).max(), per_octave=4), dtype)
        # Among very many sequences, the padding of each costs more than a compilation.
        longest = bucket(data.n_steps, 4 if self.n_sequences > 2**15 else 1)
        self.n_steps = self.span if self.n_sequences == 1 else longest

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
