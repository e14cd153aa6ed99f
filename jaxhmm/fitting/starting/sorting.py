"""Ways to sort rows into states. They take turns, since each finds states that the others miss.

Each takes standardised features `[starts, features, rows]` and gives labels `[starts, rows]`.
"""

import numpy as np

WINDOW = 16  # rows over which a local level or spread is taken
KMEANS_ROUNDS = 6


def _nearest(x: np.ndarray, centres: np.ndarray) -> np.ndarray:
    scores = centres @ x - 0.5 * (centres**2).sum(-1, keepdims=True)
    labels, best = np.zeros(scores[:, 0].shape, np.int32), scores[:, 0]
    for k in range(1, scores.shape[1]):  # `argmax` is slow over a short axis
        labels[scores[:, k] > best] = k
        best = np.maximum(best, scores[:, k])
    return labels


def one_hot(labels: np.ndarray, n: int) -> np.ndarray:
    """`[starts, states, rows]`"""
    return (labels[:, None] == np.arange(n)[:, None]).astype(np.float32)


def by_clusters(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """k-means from the seeds of k-means++, which finds rare states far from the others."""
    starts, n_rows = np.arange(len(x)), x.shape[-1]
    centres, distances = [x[starts, :, rng.integers(n_rows, size=len(x))]], np.inf
    for _ in range(n - 1):
        distances = np.minimum(distances, ((x - centres[-1][..., None]) ** 2).sum(1))
        cumulative = np.cumsum(distances + 1e-30, -1)
        drawn = (cumulative < rng.random((len(x), 1), np.float32) * cumulative[:, -1:]).sum(-1)
        centres.append(x[starts, :, drawn])
    centres = np.stack(centres, 1)
    for _ in range(KMEANS_ROUNDS):
        members = one_hot(_nearest(x, centres), n)
        sizes = members.sum(-1, keepdims=True)
        centres = np.where(sizes > 0, members @ x.mT / np.maximum(sizes, 1), centres)
    return _nearest(x, centres)


def _cut(feature: np.ndarray, n: int, evenness: float, rng: np.random.Generator) -> np.ndarray:
    feature = feature + np.linspace(0, 1e-6, feature.shape[-1])  # so that ties leave no state empty
    shares = rng.dirichlet(np.full(n, evenness), len(feature)).cumsum(-1)[:, :-1]
    places = np.minimum(shares * feature.shape[-1], feature.shape[-1] - 1).astype(int)
    edges = np.take_along_axis(np.sort(feature, -1), places, -1)
    return (feature[:, None] > edges[..., None]).sum(1)


def _local_mean(x: np.ndarray) -> np.ndarray:
    sums, rows = np.cumsum(np.pad(x, ((0, 0), (0, 0), (1, 0))), -1), np.arange(x.shape[-1])
    first, end = np.maximum(rows - WINDOW // 2, 0), np.minimum(rows + WINDOW // 2, len(rows))
    return (sums[..., end] - sums[..., first]) / (end - first).astype(x.dtype)


def by_quantiles(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Of one feature, which is the first half of the time."""
    chosen = rng.integers(x.shape[1], size=len(x)) * rng.integers(2, size=len(x))
    return _cut(x[np.arange(len(x)), chosen], n, 3.0, rng)


def by_spread(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """For states that share a mean."""
    deviations = np.abs(x - np.median(x, -1, keepdims=True)).sum(1, keepdims=True)
    return _cut(_local_mean(deviations)[:, 0], n, 5.0, rng)


def by_level(x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """For persistent states that single rows hardly tell apart."""
    return by_clusters(_local_mean(x), n, rng)


FOR_MEASUREMENTS = (
    by_clusters,
    by_quantiles,
    by_spread,
    by_clusters,
    by_quantiles,
    by_level,
    by_clusters,
    by_quantiles,
)
FOR_LABELS = (by_level, by_clusters, by_level, by_quantiles)
