"""Cutting a chain into a part for each device, and joining their results."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, PyTree

from jaxhmm.host import to_rank
from jaxhmm.kernels.chain import Axes, Chain
from jaxhmm.kernels.meshes import AXIS, Aligned, Sharded, cut_along, rows_each

Cut = Callable[[Axes], tuple[int, int] | None]
"""Gives the axis along which an array is cut, and each device's share of it."""


def _resized(x: Array, axis: int, size: int, mode: str = "constant") -> Array:
    missing = size - x.shape[axis]
    if missing <= 0:
        return lax.slice_in_dim(x, 0, size, axis=axis)
    return jnp.pad(x, [(0, missing * (k == axis)) for k in range(x.ndim)], mode)


def _each_array(function: Callable[[Axes, Array], Array], axes: PyTree, tree: PyTree) -> PyTree:
    """`axes` may describe a whole branch of the tree at once."""
    return jax.tree.map(
        lambda own, part: jax.tree.map(lambda x: function(own, x), part), axes, tree
    )


def _on_parts(
    function: Callable[[Chain], PyTree], chain: Chain, result_axes: PyTree, mesh: Mesh, cut: Cut
) -> PyTree:
    """Call a function on each device's part. Its results that are not cut must agree on all."""

    def spec(axes: Axes) -> Any:
        where = cut(axes)
        return cut_along(where and where[0])

    def padded(axes: Axes, x: Array) -> Array:
        if not (where := cut(axes)):
            return x
        # Sequences of no rows still evaluate their params, so those must be valid.
        is_sequences = axes.sequences and where[0] == 0
        return _resized(x, where[0], where[1] * mesh.size, "edge" if is_sequences else "constant")

    def trimmed(axes: Axes, x: Array) -> Array:
        if not (where := cut(axes)):
            return x
        is_sequences = axes.sequences and where[0] == 0
        return _resized(x, where[0], chain.n_sequences if is_sequences else axes.rows or 0)

    in_specs, out_specs = jax.tree.map(spec, ((chain.axes(),), result_axes))
    on_parts = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return _each_array(trimmed, result_axes, on_parts(_each_array(padded, chain.axes(), chain)))


def by_sequences(
    function: Callable[[Chain], PyTree], chain: Chain, result_axes: PyTree, schedule: Sharded
) -> PyTree:
    """Give each device an equal number of sequences."""
    mesh, is_packed = schedule.mesh, chain.offsets is not None
    share = -(-chain.n_sequences // mesh.size)
    span = chain.emissions.n_rows // mesh.size if isinstance(schedule, Aligned) else 0

    def cut(axes: Axes) -> tuple[int, int] | None:
        if axes.sequences:
            return 0, share
        return (0, span) if span and axes.rows is not None else None

    def on_part(part: Chain) -> PyTree:
        device, part = lax.axis_index(AXIS), dataclasses.replace(part, batch=share)
        if share * mesh.size > chain.n_sequences:
            is_real = device * share + jnp.arange(share) < chain.n_sequences
            part = dataclasses.replace(part, lengths=jnp.where(is_real, part.sequence_lengths(), 0))
        if part.offsets is not None:
            part = dataclasses.replace(part, offsets=part.offsets - device * span)

        def joined(axes: Axes, x: Array) -> Array:
            if cut(axes):
                return x
            if is_packed and axes.rows is not None:
                x = jnp.where(to_rank(_answers_for(part, len(x)), x.ndim), x, jnp.zeros_like(x))
            return lax.psum(x, AXIS).astype(x.dtype)

        return _each_array(joined, result_axes, function(part))

    return _on_parts(on_part, chain, result_axes, mesh, cut)


def _answers_for(part: Chain, n_rows: int) -> Bool[Array, " rows"]:
    """The packed rows of a device's sequences. The first device also takes those of nobody's."""
    assert part.offsets is not None
    ends = part.offsets + part.sequence_lengths()
    owners = jnp.zeros(n_rows + 1, jnp.int32).at[part.offsets].add(1).at[ends].add(-1).cumsum()[:-1]
    return (owners > 0) | ((lax.psum(owners, AXIS) == 0) & (lax.axis_index(AXIS) == 0))


def in_time(
    function: Callable[[Chain], PyTree], chain: Chain, result_axes: PyTree, mesh: Mesh
) -> PyTree:
    """Give each device a run of every sequence's rows. `function` must follow `plans_in_time`.

    A part has one more row, which is never visited. It stands for the next device's first, so that
    the last real row has a move out of it and is not taken for the sequence's end.
    """
    share = rows_each(chain.n_steps, mesh)

    def cut(axes: Axes) -> tuple[int, int] | None:
        return None if axes.rows is None else (int(axes.sequences), share)

    def with_rows(n_rows: int, axes: PyTree, tree: PyTree) -> PyTree:
        def resized(own: Axes, x: Array) -> Array:
            return _resized(x, int(own.sequences), n_rows) if own.rows == chain.n_steps else x

        return _each_array(resized, axes, tree)

    def on_part(part: Chain) -> PyTree:
        lengths = part.sequence_lengths() - lax.axis_index(AXIS) * share
        part = with_rows(share + 1, chain.axes(), part)
        part = dataclasses.replace(part, n_steps=share + 1, lengths=lengths)
        return with_rows(share, result_axes, function(part))

    return _on_parts(on_part, chain, result_axes, mesh, cut)
