"""A state that is several digits, of which something depends on only a few."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxhmm.host import namespace


@dataclasses.dataclass(frozen=True)
class Digits:
    """Whole states are numbered as by `np.ravel_multi_index`, and parts likewise."""

    shape: tuple[int, ...]
    kept: tuple[int, ...]
    """The digits that make the part, in rising order."""

    @property
    def size(self) -> int:
        """How many parts there are."""
        return math.prod(self.shape[digit] for digit in self.kept)

    @property
    def parts(self) -> np.ndarray:
        """That of each whole state."""
        return self.spread(np.arange(self.size, dtype=np.int32), 0)

    def spread(self, values: Any, axis: int) -> Any:
        """From an axis of parts, or one of length 1, to one of whole states."""
        xp, before, after = namespace(values), values.shape[:axis], values.shape[axis + 1 :]
        sizes = [n if digit in self.kept else 1 for digit, n in enumerate(self.shape)]
        split = xp.broadcast_to(values, (*before, self.size, *after)).reshape(
            *before, *sizes, *after
        )
        return xp.broadcast_to(split, (*before, *self.shape, *after)).reshape(*before, -1, *after)

    def fold(self, values: Any) -> Any:
        """Add up a last axis of whole states into one of parts."""
        first_axes, n = values.shape[:-1], len(self.shape)
        others = tuple(digit - n for digit in range(n) if digit not in self.kept)
        return values.reshape(*first_axes, *self.shape).sum(others).reshape(*first_axes, self.size)
