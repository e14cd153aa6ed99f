"""Abundance from repeated counts, in which each animal may be missed."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.extents import largest_value
from jaxhmm.ecology.sites.abundance import AbstractAbundance, open_population
from jaxhmm.parameters.links import POSITIVE, PROBABILITY

LEAST_DETECTION = 0.01


class AbstractCounts(AbstractAbundance):
    by_visit: ClassVar[tuple[str, ...]] = ("detection",)

    def log_chances(self, p: Any, row: Any) -> tuple[Array, Array]:
        counted, missed = p.log_of("detection")
        return counted[None], jnp.where(jnp.isnan(row[self.observations[0]]), 0, missed)

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> Array:
        return jax.random.binomial(key, state.astype(float), p.detection)

    def _runs_away(self, data: Sequences) -> bool:
        """Towards infinite abundance, the likelihood is so flat that a search seems to converge."""
        is_estimated = self.parameters["detection"].is_estimated
        return is_estimated and largest_value(self, "detection", data) < LEAST_DETECTION

    def enlarged(self, data: Sequences) -> Self | None:
        return None if self._runs_away(data) else super().enlarged(data)

    def doubt(self, data: Sequences) -> str | None:
        if not self._runs_away(data):
            return super().doubt(data)
        return (
            f"Not converged: detection has fallen below {LEAST_DETECTION}, where the counts give "
            "only its product with abundance. Fix it, or give it a prior."
        )


class NMixture(AbstractCounts):
    """A closed population's abundance, from a table with a row for each visit to each site.

    Args:
        abundance: The mean of a site's number of animals, which is Poisson.
        detection: The probability that a visit counts an animal.
        max_abundance: The most animals at a site. By default it is raised until it does not matter.
        count: The column of the counts, empty for a visit that was not made.
        site: The column, or columns, that tell the sites apart.
    """

    def __init__(
        self,
        abundance: Any = None,
        detection: Any = None,
        *,
        max_abundance: int | None = None,
        count: str = "count",
        site: str | Sequence[str] = "site",
    ):
        self._describe(site, None, max_abundance)
        self.observations = (count,)
        self.own = (
            parameter("abundance", POSITIVE, abundance),
            parameter("detection", PROBABILITY, detection),
        )


class OpenNMixture(AbstractCounts):
    """Dail and Madsen's model of several seasons. The other arguments are those of `NMixture`.

    Args:
        abundance: In the first season.
        survival: The probability that an animal is still at its site in the next season.
        recruitment: The mean of the Poisson number that are new there. Both read the covariates of
            the season left.
        season: The column of the seasons: evenly spaced numbers, or an ordered categorical.
    """

    def __init__(
        self,
        abundance: Any = None,
        survival: Any = None,
        recruitment: Any = None,
        detection: Any = None,
        *,
        max_abundance: int | None = None,
        count: str = "count",
        site: str | Sequence[str] = "site",
        season: str = "year",
    ):
        self._describe(site, season, max_abundance)
        self.observations = (count,)
        self.own = (
            *open_population(abundance, survival, recruitment),
            parameter("detection", PROBABILITY, detection),
        )
