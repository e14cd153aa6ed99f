"""Merging identical sequences, so that each is computed once."""

import dataclasses

import jax
import numpy as np

from jaxhmm.data.sequences import Sequences

MIXER = np.uint64(0x9E3779B97F4A7C15)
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


def merge_duplicates(data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
    """One of each kind of packed sequence in each data set, with the sum of the kind's weights.

    Data set d is the sequences from `ends[d]` up to `ends[d + 1]`; the new ends are returned.
    """
    n_sequences, lengths = len(data.lengths), data.lengths
    rows = _columns((data.observations, data.covariates))
    heads = _columns((data.heads, lengths, np.repeat(np.arange(len(ends) - 1), np.diff(ends))))
    position = np.arange(data.n_rows) - np.repeat(data.offsets, lengths)
    totals = np.r_[np.uint64(0), np.cumsum(_hashed(position.astype(np.uint64), rows))]
    hashes = _hashed(np.diff(totals[data.row_bounds()]), heads)
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    if len(firsts) > MOST_KEPT * n_sequences:
        return data, ends

    twins = firsts[kinds]
    if not _are_equal(heads, twins):  # two kinds share a hash
        return data, ends
    if not _are_equal(rows, position + np.repeat(data.offsets[twins], lengths)):
        return data, ends
    kept = np.sort(firsts)
    weights = np.bincount(twins, data.weights, n_sequences).astype(np.float64)[kept]
    return dataclasses.replace(data.select(kept), weights=weights), np.searchsorted(kept, ends)


def _are_equal(columns: list[np.ndarray], twins: np.ndarray) -> bool:
    return all(np.array_equal(_bits(column), _bits(column)[twins]) for column in columns)
