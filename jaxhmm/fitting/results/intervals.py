"""Intervals that are symmetric on a link scale, and so stay inside each quantity's range."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxhmm.host import special
from jaxhmm.parameters.quantities import Quantities

if TYPE_CHECKING:
    import pandas as pd

NEAR_LIMIT = 5.0  # on a bounded link


class Band(NamedTuple):
    """Arrays of one shape, on the natural scale. An estimate with no error has NaN in the rest."""

    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Estimated(NamedTuple):
    quantities: Quantities
    errors: Any
    """On their link scale; NaN where the likelihood does not tell."""

    def band(self, reach: Any) -> Band:
        """Out to this many standard errors."""
        own, values = self.quantities, self.quantities.values
        with jax.enable_x64(True), np.errstate(all="ignore"):
            slopes = np.abs(_slopes(Quantities((), own.link, values)))
            errors = np.where(self.errors == 0, 0, slopes * self.errors)
            ends = [own.natural(values + side * reach * self.errors) for side in (-1, 1)]
            return Band(own.natural(values), errors, *ends)

    def notes(self) -> np.ndarray:
        own = self.quantities
        is_at_limit = own.link.has_boundary & (np.abs(own.values) > NEAR_LIMIT)
        reasons = np.where(is_at_limit, "boundary", "not identifiable")
        return np.where(np.isnan(self.errors), reasons, "")


@jax.jit
def _slopes(own: Quantities) -> Any:
    return jax.grad(lambda values: own.natural(values).sum())(own.values)


def tails(level: float) -> np.ndarray:
    """The probabilities below the two ends of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}.")
    return np.array([1 - level, 1 + level]) / 2


def normal_reach(level: float) -> float:
    return special().ndtri(tails(level)[1])


def as_table(groups: Sequence[Quantities], columns: Sequence[dict[Any, Any]]) -> "pd.DataFrame":
    """A row for each quantity, from each group's columns."""
    import pandas as pd

    joined = {name: np.concatenate([own[name] for own in columns]) for name in columns[0]}
    return pd.DataFrame(joined, pd.Index([label for group in groups for label in group.labels]))


def wald_table(estimated: Sequence[Estimated], level: float) -> "pd.DataFrame":
    reach = normal_reach(level)
    columns = [own.band(reach)._asdict() | {"note": own.notes()} for own in estimated]
    return as_table([own.quantities for own in estimated], columns)
