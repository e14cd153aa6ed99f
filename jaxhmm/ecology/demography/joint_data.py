"""The data of several models as one set of sequences, so that a fit treats them like any other."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.data import Sequences, Table
from jaxhmm.data.table import end_to_end
from jaxhmm.fitting.datasets import bucket
from jaxhmm.host import STATIC

OWNERS = "owners"
NO_DECODING = (
    "A joint model has no states of its own. Use those of fit.model.part(name), with its data."
)


class Extent(NamedTuple):
    """What one model has at most in a data set."""

    n_sequences: int
    n_rows: int
    n_steps: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Owners:
    """The model of each sequence. Within a data set, each model's sequences are together."""

    numbers: Any
    streams: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    """Model k has the streams from `streams[k]` up to `streams[k + 1]`."""
    extents: tuple[Extent, ...] = dataclasses.field(metadata=STATIC)


@dataclasses.dataclass(frozen=True)
class JointTable(Table):
    parts: tuple[Table, ...] = ()

    def without_columns(self) -> Table:
        return dataclasses.replace(super().without_columns(), parts=())

    def restore(self, values: Any, fill: float) -> Any:
        raise ValueError(NO_DECODING)


def _spread(trees: Sequence[Any], sizes: Sequence[int], fill: float) -> list[Any]:
    """Each tree's arrays in their own place among those of all."""
    ends = np.cumsum(sizes)

    def padded(x: np.ndarray, k: int) -> np.ndarray:
        widths = [(ends[k] - sizes[k], ends[-1] - ends[k]), *[(0, 0)] * (x.ndim - 1)]
        return np.pad(np.asarray(x, np.float64), widths, constant_values=fill)

    return [jax.tree.map(lambda x, k=k: padded(x, k), tree) for k, tree in enumerate(trees)]


def joined(parts: Sequence[Sequences]) -> Sequences:
    """Packed data end to end. In the rows of the others, a model has no observations."""
    n_rows, counts = [x.n_rows for x in parts], [len(x.lengths) for x in parts]
    observations = _spread([x.observations for x in parts], n_rows, np.nan)
    covariates = _spread([x.covariates for x in parts], n_rows, 0)
    heads = _spread([x.heads for x in parts], counts, 0)
    streams = tuple(np.cumsum([0, *map(len, observations)]).tolist())
    owners = Owners(np.repeat(np.arange(len(parts), dtype=float), counts), streams, ())
    weights = [np.ones(len(x.lengths)) if x.weights is None else x.weights for x in parts]
    data = Sequences(
        sum(observations, ()),
        {"parts": covariates},
        {"parts": heads, OWNERS: owners},
        **end_to_end(np.concatenate([x.lengths for x in parts])),
        weights=np.concatenate(weights),
    )
    return measured(data, np.array([0, sum(counts)]))


def measured(data: Sequences, ends: np.ndarray) -> Sequences:
    """With the extents of the data sets that have these ends."""
    owners, extents = data.heads[OWNERS], []
    for k in range(len(owners.streams) - 1):
        is_own = owners.numbers == k
        counts, rows = (np.add.reduceat(x * is_own, ends[:-1]).max() for x in (1, data.lengths))
        extents.append(Extent(bucket(counts, 4), bucket(rows, 4), int(data.lengths[is_own].max())))
    owners = dataclasses.replace(owners, extents=tuple(extents))
    return dataclasses.replace(data, heads=data.heads | {OWNERS: owners})


def _columns_of(data: Sequences, k: int) -> Sequences:
    streams = data.heads[OWNERS].streams
    return dataclasses.replace(
        data,
        observations=data.observations[streams[k] : streams[k + 1]],
        covariates=data.covariates["parts"][k],
        heads=data.heads["parts"][k],
    )


def part_on_host(data: Sequences, k: int) -> Sequences:
    return _columns_of(data, k).select(np.flatnonzero(data.heads[OWNERS].numbers == k))


def padded_part(data: Sequences, k: int) -> Sequences:
    """One model's share of one data set, which may be traced. Empty sequences fill its extent."""
    owners, own = data.heads[OWNERS], _columns_of(data, k)
    extent, lengths = owners.extents[k], jnp.where(owners.numbers == k, data.lengths, 0)
    first, count = jnp.argmax(lengths > 0), jnp.count_nonzero(lengths)
    places = jnp.arange(extent.n_sequences)
    sequences = first + jnp.minimum(places, count - 1)
    lengths = jnp.where(places < count, lengths[sequences], 0)
    offsets = jnp.asarray(data.offsets)[sequences]
    rows = offsets[0] + jnp.minimum(jnp.arange(extent.n_rows), lengths.sum() - 1)
    heads, weights = jax.tree.map(lambda x: jnp.asarray(x)[sequences], (own.heads, own.weights))
    return dataclasses.replace(
        own.map_rows(lambda x: jnp.asarray(x)[rows]),
        heads=heads,
        n_steps=extent.n_steps,
        lengths=lengths,
        offsets=offsets - offsets[0],
        weights=weights,
    )
