"""The sets of values that families can give."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Support:
    description: str
    contains: Callable[[Any], Any]
    """False for NaN."""
    lower: float = -np.inf
    upper: float = np.inf
    is_discrete: bool = False
    stand_in: float = 1.0
    """A value inside, which takes the place of the missing so that no NaN reaches a gradient."""


def _is_count(x: Any) -> Any:
    return (x >= 0) & (x < np.inf) & (x == x.round())


REALS = Support("finite numbers", lambda x: abs(x) < np.inf)
POSITIVE_REALS = Support("positive numbers", lambda x: (x > 0) & (x < np.inf), 0)
PROPORTIONS = Support("numbers between 0 and 1", lambda x: (x > 0) & (x < 1), 0, 1, stand_in=0.5)
ANGLES = Support("angles in radians, from -2π to 2π", lambda x: abs(x) < 6.29, -np.pi, np.pi)
COUNTS = Support("whole numbers from 0 up", _is_count, 0, is_discrete=True, stand_in=0.0)
BINARY = Support("0 or 1", lambda x: (x == 0) | (x == 1), 0, 1, is_discrete=True, stand_in=0.0)
