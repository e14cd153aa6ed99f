"""A population's stages: their parameters, their counts, and how many animals each may hold."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.data import Sequences, Table
from jaxhmm.data.ordering import as_list
from jaxhmm.distributions.supports import COUNTS
from jaxhmm.ecology.base import parameter
from jaxhmm.limits import check_count, check_size
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import Link

MOST_PRODUCTS = 2**24  # in a step: the states times the largest number in a stage
MARGIN = 4  # standard deviations above the largest count
GROWTH = 1.3
NEGLIGIBLE = 1e-5  # the expected number of rows in which a stage is at its bound


def names(stages: Sequence[str], counted: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of all stages, and of those that are counted."""
    if isinstance(stages, str) or not 2 <= len(set(map(str, stages))) == len(stages):
        raise ValueError(f"stages must be two or more different names, not {stages!r}.")
    every, chosen = tuple(map(str, stages)), as_list(stages if counted is None else counted)
    if not chosen or not set(chosen) <= set(every):
        raise ValueError(f"counted must name some of the stages {list(every)}, not {counted!r}.")
    return every, tuple(stage for stage in every if stage in chosen)


def parameters(name: str, link: Link, given: Any, stages: tuple[str, ...]) -> list[Parameter]:
    if isinstance(given, list | tuple) or getattr(given, "ndim", 0):
        if len(given) != len(stages):
            raise ValueError(
                f"{name} needs one entry for each of {list(stages)}, not {len(given)}."
            )
        given = dict(zip(stages, given, strict=True))
    if not isinstance(given, Mapping):
        given = dict.fromkeys(stages, given)
    for stage in given.keys() - set(stages):
        raise ValueError(f"{name} is for the stages {list(stages)}, and not for {stage!r}.")
    own = [parameter(f"{name}[{stage}]", link, given.get(stage)) for stage in stages]
    if any(x.spec.rules.tied is not False for x in own):
        raise ValueError(f"Each stage has its own {name}. To share one, use ecology.Joint.")
    return own


def largest_counts(table: Table, stages: Sequence[str], counted: Sequence[str]) -> dict[str, float]:
    """For a stage that is not counted, the largest of the others'."""
    largest = {}
    for stage in counted:
        counts = table.numbers(stage)
        if counts.shape != table.shape:
            raise ValueError(f"Column {stage!r} needs one count a row.")
        if (is_bad := ~COUNTS.contains(counts) & ~np.isnan(counts)).any():
            raise ValueError(
                f"Column {stage!r} has {counts[is_bad][0]:g} at {table.first_place(is_bad)}, which "
                "is no count."
            )
        largest[stage] = float(np.nan_to_num(counts).max())
    return {stage: largest.get(stage, max(largest.values())) for stage in stages}


@dataclasses.dataclass(frozen=True)
class Bounds:
    largest: tuple[int, ...] = ()
    """Empty until the data have been seen."""
    can_grow: bool = True

    @classmethod
    def given(cls, largest: Any, n_stages: int) -> Self:
        if largest is None:
            return cls()
        each = [largest] * n_stages if np.ndim(largest) == 0 else list(largest)
        if len(each) != n_stages:
            raise ValueError(
                f"bounds needs a number for each of {n_stages} stages, not {len(each)}."
            )
        return cls(tuple(check_count("A bound", x) for x in each), can_grow=False)._checked()

    @classmethod
    def around(cls, sizes: Any) -> Self:
        return cls(tuple(math.ceil(x + MARGIN * math.sqrt(x + 1)) for x in sizes))._checked()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(x + 1 for x in self.largest)

    @property
    def _products(self) -> int:
        return math.prod(self.shape) * max(self.shape)

    def _checked(self) -> Self:
        what = f"products in a step, with up to {list(self.largest)} animals by stage"
        check_size(what, self._products, MOST_PRODUCTS, "This model suits small populations.")
        return self

    def exceeded(self, largest: dict[str, float], counted: Sequence[str]) -> dict[str, int]:
        """The bounds that are below their stages' largest counts."""
        bounds = dict(zip(largest, self.largest, strict=True))
        return {stage: bounds[stage] for stage in counted if largest[stage] > bounds[stage]}

    def at_least(self, other: Self) -> Self:
        largest = tuple(map(max, self.largest, other.largest or self.largest))
        return dataclasses.replace(self, largest=largest)._checked()

    def raised(self, is_crowded: np.ndarray) -> Self | None:
        """None if they need not grow, or cannot."""
        grown = np.where(is_crowded, np.ceil(GROWTH * np.array(self.largest)), self.largest)
        larger = type(self)(tuple(grown.astype(int).tolist()))
        can = self.can_grow and larger._products <= MOST_PRODUCTS
        return larger if can and is_crowded.any() else None

    def numbers(self) -> list[Array]:
        return [jnp.arange(size, dtype=float) for size in self.shape]

    def _marginals(self, probs: Array) -> list[Array]:
        axes, joint = set(range(len(self.shape))), probs.reshape(self.shape)
        return [joint.sum(tuple(axes - {axis})) for axis in sorted(axes)]

    def means(self, probs: Float[Array, " states"]) -> Float[Array, " stages"]:
        return jnp.stack([x @ jnp.arange(len(x), dtype=x.dtype) for x in self._marginals(probs)])

    def at_the_top(self, probs: Float[Array, " states"]) -> Float[Array, " stages"]:
        return jnp.stack([x[-1] for x in self._marginals(probs)])

    @staticmethod
    def crowded(at_the_top: Float[np.ndarray, "rows stages"]) -> np.ndarray:
        return at_the_top.sum(0) > NEGLIGIBLE


def grow(
    rng: np.random.Generator,
    data: Sequences,
    first: Float[np.ndarray, "sequences stages"],
    survival: Float[np.ndarray, "rows stages"],
    fecundity: Float[np.ndarray, "rows breeders"],
) -> Int[np.ndarray, "rows stages"]:
    """Random numbers by stage in packed rows."""
    numbers = np.zeros(survival.shape, int)
    numbers[data.offsets] = rng.poisson(first)
    for step in range(data.n_steps - 1):
        rows = data.offsets[data.lengths > step + 1] + step
        survivors = rng.binomial(numbers[rows], survival[rows])
        numbers[rows + 1, 1:] = survivors[:, :-1]
        numbers[rows + 1, -1] += survivors[:, -1]
        numbers[rows + 1, 0] = rng.poisson((fecundity[rows] * numbers[rows + 1, 1:]).sum(1))
    return numbers
