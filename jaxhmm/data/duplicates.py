"""Merging identical sequences, so that each is computed once."""

import dataclasses

import jax
import numpy as np

from jaxhmm.data.sequences import Sequences

MIXER = np.uint64(0x9E3779B97F4A7C15)
GLIMPSE = 2**15
MOST_KEPT = 0.9  # of the sequences; if more differ, merging is not worth a copy of the data


def _columns(tree: object) -> list[np.ndarray]:
    arrays = [np.asarray(x) for x in jax.tree.leaves(tree)]
    return [column for x in arrays for column in x.reshape(len(x), -1).T]


def _bits(column: np.ndarray) -> np.ndarray:
    return column.astype(np.float64, copy=False).view(np.uint64)


def _hashed(hashes: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    for column in columns:
        hashes ^= _bits(column)
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= MIXER
    return hashes


def _positions(data: Sequences) -> np.ndarray:
    return np.arange(data.n_rows) - np.repeat(data.offsets, data.lengths)


def _twins(data: Sequences, heads: list[np.ndarray]) -> np.ndarray:
    """For each sequence, the first whose hash is the same."""
    rows = _hashed(_positions(data).view(np.uint64), _columns((data.observations, data.covariates)))
    totals = np.add.reduceat(rows, np.minimum(data.offsets, len(rows) - 1))
    _, firsts, kinds = np.unique(_hashed(totals, heads), return_index=True, return_inverse=True)
    return firsts[kinds]


def merge_duplicates(data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
    """One of each kind of packed sequence in each data set, with the sum of the kind's weights.

    Data set d is the sequences from `ends[d]` up to `ends[d + 1]`; the new ends are returned.
    """
    n_sequences = len(data.lengths)
    datasets = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
    heads = _columns((data.heads, data.lengths, datasets))
    if n_sequences > 4 * GLIMPSE:  # as with a measurement of each animal, none may be alike
        glimpse = _twins(data.run_of_sequences(0, GLIMPSE), [x[:GLIMPSE] for x in heads])
        if (glimpse == np.arange(GLIMPSE)).all():
            return data, ends
    twins = _twins(data, heads)
    kept = np.flatnonzero(twins == np.arange(n_sequences))
    if len(kept) > MOST_KEPT * n_sequences or not _are_equal(heads, twins):
        return data, ends
    rows = _positions(data) + np.repeat(data.offsets[twins], data.lengths)
    if not _are_equal(_columns((data.observations, data.covariates)), rows):
        return data, ends  # two kinds share a hash
    weights = np.bincount(twins, data.weights, n_sequences).astype(np.float64)[kept]
    return dataclasses.replace(data.select(kept), weights=weights), np.searchsorted(kept, ends)


def _are_equal(columns: list[np.ndarray], twins: np.ndarray) -> bool:
    return all(np.array_equal(_bits(column), _bits(column)[twins]) for column in columns)
