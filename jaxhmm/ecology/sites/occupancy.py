"""Whether a species is at a site, when a visit can miss it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.distributions.supports import BINARY, Support
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.sites.detections import AbstractDetectionModel, as_table, yes_and_no
from jaxhmm.ecology.sites.surveys import over_sites, survey_columns
from jaxhmm.parameters.links import PROBABILITY
from jaxhmm.parameters.quantities import Quantities

WITH_CERTAINTY = dataclasses.replace(
    BINARY, description="0, 1 or 2", contains=lambda x: np.isin(x, (0, 1, 2))
)
OPTIONAL = ("false_positive", "certainty")


class AbstractOccupancy(AbstractDetectionModel):
    errors: tuple[str, ...] = eqx.field(static=True)
    """Those of the optional parameters that it has."""

    by_visit: ClassVar[tuple[str, ...]] = ("detection", *OPTIONAL)

    def _describe(self, detected: str, **given: Any) -> None:
        """An optional probability of 0 is left out."""
        absent = [name for name in OPTIONAL if np.array_equal(given[name], 0)]
        self.own = tuple(parameter(x, PROBABILITY, given[x]) for x in given if x not in absent)
        self.n_states, self.state_names = 2, ("unoccupied", "occupied")
        self.observations, self.errors = (detected,), tuple(x for x in OPTIONAL if x not in absent)

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        return WITH_CERTAINTY if "certainty" in self.errors else BINARY

    def initial(self, p: Any, row: Any) -> Array:
        occupied, unoccupied = yes_and_no(p, "occupancy")
        return jnp.array([unoccupied, occupied])

    def outcomes(self, p: Any) -> Array:
        found, missed = yes_and_no(p, "detection")
        false, quiet = (
            yes_and_no(p, "false_positive") if "false_positive" in self.errors else (0, 1)
        )
        if "certainty" not in self.errors:
            return as_table([[quiet, false], [missed * quiet, found + missed * false]])
        sure, unsure = yes_and_no(p, "certainty")
        if_occupied = [missed * quiet, found * unsure + missed * false, found * sure]
        return as_table([[quiet, false, 0], if_occupied])

    def guesses(self, data: Sequences) -> dict[str, Any]:
        return {"false_positive": 0.05, "colonisation": 0.2, "extinction": 0.2}


class Occupancy(AbstractOccupancy):
    """Occupancy in a single season, from a table with a row for each visit to each site.

    Args:
        occupancy: The probability that a site is occupied.
        detection: That a visit to an occupied site detects the species.
        false_positive: That a visit that does not detect it reports it. None estimates it.
        certainty: That a true detection is beyond doubt, and so recorded as 2 and not as 1.
        detected: The column of 0 and 1, empty for a visit that was not made.
        site: The column, or columns, that tell the sites apart.
    """

    def __init__(
        self,
        occupancy: Any = None,
        detection: Any = None,
        *,
        false_positive: Any = 0,
        certainty: Any = 0,
        detected: str = "detected",
        site: str | Sequence[str] = "site",
    ):
        self.columns = survey_columns(site)
        errors = {"false_positive": false_positive, "certainty": certainty}
        self._describe(detected, occupancy=occupancy, detection=detection, **errors)

    def transition(self, p: Any, row: Any) -> Array:
        return jnp.eye(2)

    def derived(self, data: Sequences) -> list[Quantities]:
        sites = over_sites(data, self.projected(data))
        mean = self.by_season("mean_occupancy", PROBABILITY, sites[:, 1] / sites.sum(1))
        return [*super().derived(data), mean]


class DynamicOccupancy(AbstractOccupancy):
    """Occupancy over several seasons. The other arguments are those of `Occupancy`.

    Args:
        occupancy: In the first season.
        colonisation: The probability that an unoccupied site is occupied in the next season.
        extinction: That an occupied site is not. Both read the covariates of the season left.
        season: The column of the seasons: evenly spaced numbers, or an ordered categorical.
    """

    def __init__(
        self,
        occupancy: Any = None,
        colonisation: Any = None,
        extinction: Any = None,
        detection: Any = None,
        *,
        false_positive: Any = 0,
        certainty: Any = 0,
        detected: str = "detected",
        site: str | Sequence[str] = "site",
        season: str = "year",
    ):
        self.columns = survey_columns(site, season)
        process = {"occupancy": occupancy, "colonisation": colonisation, "extinction": extinction}
        errors = {"false_positive": false_positive, "certainty": certainty}
        self._describe(detected, **process, detection=detection, **errors)

    def transition(self, p: Any, row: Any) -> Array:
        return colonisation_and_extinction(p)

    def derived(self, data: Sequences) -> list[Quantities]:
        probs = self.projected(data)
        sites = over_sites(data, probs)
        colonised = over_sites(data, self.projected_moves(data, probs))[:, 0, 1]
        return [
            *super().derived(data),
            self.by_season("mean_occupancy", PROBABILITY, sites[:, 1] / sites.sum(1)),
            self.by_season("turnover", PROBABILITY, colonised / sites[1:, 1]),
        ]


def colonisation_and_extinction(p: Any) -> Array:
    """Γ of the states unoccupied and occupied."""
    gained, still_empty = yes_and_no(p, "colonisation")
    lost, kept = yes_and_no(p, "extinction")
    return as_table([[still_empty, gained], [lost, kept]])
