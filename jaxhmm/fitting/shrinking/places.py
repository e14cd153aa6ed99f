"""Where in a model's vector the shrunk coefficients are, in the order of an `Arrow`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.limits import check_size
from jaxhmm.parameters.blocks import Block, blocks_of

MOST_SHARED = 1000
UNCOUPLED = 1e-5  # of the curvature; a thousand times the error of a product


class Places(NamedTuple):
    inner: np.ndarray
    """Of the coefficients that are integrated out."""
    outer: np.ndarray
    """Of the others."""
    shape: tuple[int, int]
    """The individuals, and how many of the inner coefficients each has to itself."""
    groups: np.ndarray
    """Which sd each inner coefficient has."""
    stiffness: np.ndarray
    is_random: np.ndarray
    """For each sd, whether it is a random effect's."""

    def precision(self, log_sds: np.ndarray) -> np.ndarray:
        return self.stiffness * np.exp(-2 * log_sds[self.groups])

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, values, len(self.is_random))


def placed_blocks(coordinates: Coordinates) -> list[Block]:
    """With their places in the vector for coefficients. The coordinates do not rescale those."""
    blocks = blocks_of(coordinates.model(np.arange(float(coordinates.size))))
    return [block._replace(coefficients=block.coefficients.astype(int)) for block in blocks]


def find_places(
    coordinates: Coordinates, times: Callable[[np.ndarray], np.ndarray], scales: np.ndarray
) -> Places:
    """`times` multiplies by the information, and `scales` are about the standard errors."""
    blocks, size = placed_blocks(coordinates), coordinates.size
    groups, stiffness, is_random = np.zeros(size, int), np.zeros(size), []
    for block in blocks:
        n_entries = block.coefficients.shape[1]
        groups[block.coefficients] = len(is_random) + np.arange(n_entries)
        stiffness[block.coefficients] = block.shrinkage.stiffness[:, None]
        is_random += [block.is_random] * n_entries

    uncoupled = (own for own in _groupings(blocks) if _is_uncoupled(own, times, scales))
    own = next(uncoupled, np.zeros((0, 0), int))
    check_size(
        "coefficients in a model with smooths or random effects",
        size - own.size,
        MOST_SHARED,
        "Only the effects of one column whose levels share no sequence do not count.",
    )
    inner = np.r_[own.ravel(), np.setdiff1d(np.flatnonzero(stiffness), own)]
    outer = np.flatnonzero(stiffness == 0)
    shape = own.shape[0], own.shape[1]
    return Places(inner, outer, shape, groups[inner], stiffness[inner], np.array(is_random))


def _groupings(blocks: list[Block]) -> list[np.ndarray]:
    """For each column with random effects, their places by level; the largest first."""
    by_column: dict[Any, list[np.ndarray]] = {}
    for block in blocks:
        if block.is_random:
            key = block.term, block.effect.levels
            by_column.setdefault(key, []).append(block.coefficients)
    return sorted(map(np.hstack, by_column.values()), key=np.size, reverse=True)


def _is_uncoupled(
    own: np.ndarray, times: Callable[[np.ndarray], np.ndarray], scales: np.ndarray
) -> bool:
    """Whether each level's gradient answers only to its own effects, as an animal's does.

    A year's does not if a sequence spans two. Asking the likelihood serves for every model.
    """
    rng, direction = np.random.default_rng(0), np.zeros(len(scales))
    direction[own] = scales[own] * rng.uniform(0.5, 1, own.shape)
    factors, stretched = rng.uniform(-1, 1, (len(own), 1)), np.zeros(len(scales))
    stretched[own] = factors * direction[own]
    gaps = times(stretched)[own] - factors * times(direction)[own]
    return bool((np.abs(gaps) * scales[own] < UNCOUPLED).all())
