"""Small parts of long data, on which starts are drawn and screened."""

import dataclasses
import itertools

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.data.table import end_to_end

MOST_EXTREME_STREAMS = 4


def extreme_rows(data: Sequences) -> list[int]:
    """Where the first streams are lowest and highest, for a rare state may be there."""
    rows = []
    for x in data.observations[:MOST_EXTREME_STREAMS]:
        x = x.reshape(len(x), -1)[:, 0]
        rows += [np.argmax(x == np.fmin.reduce(x)), np.argmax(x == np.fmax.reduce(x))]
    return rows


def window_rows(
    n_rows: int, size: int, width: int, musts: list[int], rng: np.random.Generator
) -> np.ndarray:
    """About `size` rows in runs of `width`, among them those that must be."""
    if n_rows <= size:
        return np.arange(n_rows)
    needed = np.unique(np.array(musts, int) // width)
    drawn = rng.choice(n_rows // width, size // width, replace=False)
    chosen = np.r_[needed, drawn[~np.isin(drawn, needed)]][: max(len(needed), size // width)]
    rows = (width * np.sort(chosen)[:, None] + np.arange(width)).ravel()
    return rows[rows < n_rows]


def start_rows(
    data: Sequences, ends: np.ndarray, size: int, width: int, rng: np.random.Generator
) -> np.ndarray:
    """`[rows, datasets]`: rows that have an observation. A short data set's are repeated."""
    is_observed, bounds = data.any_observed(), data.row_bounds()[ends]
    samples = []
    for first, end in itertools.pairwise(bounds):
        musts = (
            extreme_rows(data.map_rows(lambda x, rows=slice(first, end): x[rows]))
            if end - first > size
            else []
        )
        observed = None if is_observed[first:end].all() else np.flatnonzero(is_observed[first:end])
        if observed is None:
            samples.append(first + window_rows(end - first, size, width, musts, rng))
        else:
            places = list(np.minimum(np.searchsorted(observed, musts), len(observed) - 1))
            samples.append(first + observed[window_rows(len(observed), size, width, places, rng)])
    longest = max(map(len, samples))
    return np.stack([np.resize(rows, longest) for rows in samples], 1)


def subsample(
    data: Sequences, size: int, width: int, can_join: bool, rng: np.random.Generator
) -> Sequences | None:
    """About `size` observed rows: whole sequences if they are short, or else windows end to end."""
    share = size / np.count_nonzero(data.any_observed())
    extremes, n_sequences = extreme_rows(data), len(data.lengths)
    if data.n_steps <= size // 16:
        drawn = rng.choice(n_sequences, int(share * n_sequences), replace=False)
        return data.select(np.union1d(drawn, np.searchsorted(data.offsets, extremes, "right") - 1))
    if not can_join or (data.weights is not None and np.ptp(data.weights)):
        return None
    rows = window_rows(data.n_rows, int(share * data.n_rows), width, [0, *extremes], rng)
    first = data.take(np.zeros(1, int), 0, np.ones(1, int))
    joined = data.map_rows(lambda x: x[rows])
    return dataclasses.replace(
        joined, heads=first.heads, weights=first.weights, **end_to_end(np.array([len(rows)]))
    )
