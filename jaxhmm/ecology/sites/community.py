"""The occupancy of many species, some of which were never detected."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.special import log_gamma, times_log
from jaxhmm.ecology.base import parameter, side_log_likelihoods
from jaxhmm.ecology.sites.detections import AbstractDetectionModel, as_table, yes_and_no
from jaxhmm.ecology.sites.diversity import diversity
from jaxhmm.ecology.sites.occupancy import colonisation_and_extinction
from jaxhmm.ecology.sites.survey_table import Survey
from jaxhmm.ecology.sites.surveys import survey_columns
from jaxhmm.host import replace
from jaxhmm.limits import check_count, check_size
from jaxhmm.models.row_functions import DENSITY
from jaxhmm.models.simulation import Replicates
from jaxhmm.parameters.links import POSITIVE, PROBABILITY, SIMPLEX
from jaxhmm.parameters.quantities import Quantities

ENDS_SITE = "ends site"
MOST_GUILDS = 32


class MultiSpeciesOccupancy(AbstractDetectionModel):
    """A community's occupancy, from a table with a row for each species on each visit.

    Each species belongs to one of a few hidden guilds, which share their parameters. A sequence is
    one species at all sites in turn, and the chain's states are each guild's absent and present.

    Args:
        n_guilds: Choose it by AIC. With too few, rare species are missed and richness is too low.
        occupancy, colonisation, extinction, detection: `[n_guilds]`, as in `DynamicOccupancy`.
        guilds: `[n_guilds]`, the shares of the community's species in each.
        undetected: How many of its species were never detected.
        species: The column of their names.
        season: The column of the seasons, if there are several.
    """

    n_guilds: int = eqx.field(static=True)

    by_visit: ClassVar[tuple[str, ...]] = ("detection",)
    derives_from_observations: ClassVar[bool] = True

    def __init__(
        self,
        n_guilds: int = 2,
        occupancy: Any = None,
        colonisation: Any = None,
        extinction: Any = None,
        detection: Any = None,
        guilds: Any = None,
        undetected: Any = None,
        *,
        detected: str = "detected",
        species: str = "species",
        site: str | Sequence[str] = "site",
        season: str | None = None,
    ):
        self.n_guilds = check_count("n_guilds", n_guilds)
        check_size("guilds", n_guilds, MOST_GUILDS)
        self.n_states, self.state_names = 2, ("absent", "present")
        self.observations, self.columns = (detected,), survey_columns(site, season, species)
        rates = {"colonisation": colonisation, "extinction": extinction}
        if season is None and any(given is not None for given in rates.values()):
            raise ValueError("colonisation and extinction need season, the column of the seasons.")
        by_guild = {"occupancy": occupancy, **(rates if season else {}), "detection": detection}
        of_community = (
            parameter("guilds", SIMPLEX, guilds, (n_guilds,)),
            parameter("undetected", POSITIVE, undetected),
        )
        if any(own.effects for own in of_community):
            raise ValueError("guilds and undetected are of the whole community, and cannot vary.")
        self.own = (
            *(parameter(name, PROBABILITY, x, (n_guilds,)) for name, x in by_guild.items()),
            *of_community,
        )

    @property
    def reported_states(self) -> np.ndarray:
        return np.tile([0, 1], self.n_guilds)

    # δ, Γ and P

    def initial(self, p: Any, row: Any) -> Array:
        return jnp.ravel(p.guilds[:, None] * _at_a_new_site(p))

    def transition(self, p: Any, row: Any) -> Array:
        blocks = jnp.stack([_at_a_new_site(p)] * 2, 1)
        if self.columns.season is not None:
            in_time = jnp.moveaxis(colonisation_and_extinction(p), -1, 0)
            blocks = jnp.where(row[ENDS_SITE] == 1, blocks, in_time)
        return jax.scipy.linalg.block_diag(*blocks)

    def outcomes(self, p: Any) -> Array:
        found, missed = yes_and_no(p, "detection")
        by_guild = jnp.moveaxis(as_table([[1, 0], [missed, found]]), -1, 0)
        return by_guild.reshape(2 * self.n_guilds, 2, -1)

    @property
    def has_extra_term(self) -> bool:
        return True

    def extra_log_likelihood(self, data: Sequences) -> Array:
        """Of the species never detected, and of the ways to choose the others from them all."""
        first, (name,) = _first_species(data), self.observations
        never = self.with_columns(first, {name: 0 * first.covariates[DENSITY][0][name]})
        log_never = side_log_likelihoods(self.chain(never)).sum()
        seen, unseen = _n_detected(data), jnp.asarray(self.undetected, data.dtype)
        ways = log_gamma(seen + unseen + 1) - log_gamma(seen + 1) - log_gamma(unseen + 1)
        return ways + times_log(unseen, log_never)

    # The data

    def rows_used(self, table: Table, usual: dict[str, Any]) -> dict[str, Any]:
        ends_site = table.computed[ENDS_SITE]
        within_sites = dict.fromkeys(("colonisation", "extinction"), ~ends_site)
        return usual | within_sites | {"occupancy": np.roll(ends_site, 1)}

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        for option in "weights", "known_states":
            if table.options.get(option) is not None:
                raise ValueError(f"A community takes no {option}.")
        if table.options.get("missing_covariates") in ("previous", "interpolate"):
            raise ValueError(
                "A community's covariates are not filled in: that would mix its sites."
            )
        assert isinstance(table, Survey)
        n_seasons = len(table.seasons)
        ends_site = table.position % n_seasons == n_seasons - 1
        table = replace(table, computed=dict(table.computed) | {ENDS_SITE: ends_site})
        model, data = super().encode(table)
        model._check_alike(table, data)

        # The move to a new site draws the occupancy of the row that it enters.
        columns, varying = data.covariates["transition"]
        ahead = {x: jax.tree.map(table.next_rows, varying[x]) for x in varying if x == "occupancy"}
        in_rows = data.covariates | {"transition": (columns, varying | ahead)}
        weights = model._were_detected(data).astype(float)
        return model, dataclasses.replace(data, covariates=in_rows, weights=weights)

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        if table.visits is None:
            raise ValueError("A community has no forecast. Pass simulate the rows to come.")
        model, data = super().encode_unobserved(table)
        return model, dataclasses.replace(data, weights=None)

    def _were_detected(self, data: Sequences) -> np.ndarray:
        (detections,) = self.observed_columns(data).values()
        return (detections == 1).reshape(len(data.lengths), -1).any(1)

    def _check_alike(self, table: Table, data: Sequences) -> None:
        """A species that was never detected has no rows, so all must have the same ones."""
        (detections,) = self.observed_columns(data).values()
        varying = [data.covariates[part][1] for part in (DENSITY, "transition")]
        for rows in np.isnan(detections), *jax.tree.leaves(varying):
            by_species = rows.reshape(len(data.lengths), data.n_steps, -1)
            differs = ~np.isclose(by_species, by_species[0], atol=0).all(-1)
            if differs.any():
                raise ValueError(
                    f"Every species needs the same visits and covariates, with 0 where it was not "
                    f"detected, but they differ from those of {(table.labels or [0])[0]!r} at "
                    f"{table.first_place(differs)}."
                )

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        """Whole communities, less the species that are never detected."""
        richness = round(float(_n_detected(data) + self.undetected))
        community = dataclasses.replace(data.select(np.zeros(richness, int)), weights=None)
        many, ends, states = super().replicate(key, community, count)
        kept = np.flatnonzero(self._were_detected(many))
        states = states.reshape(-1, data.n_steps)[kept].ravel()
        return Replicates(many.select(kept), np.searchsorted(kept, ends), states)

    def guesses(self, data: Sequences) -> dict[str, Any]:
        rising = (1 + np.arange(self.n_guilds)) / (1 + self.n_guilds)
        unseen = 0.1 * float(_n_detected(data)) + 1
        rates = {"colonisation": 0.3 * rising, "extinction": 0.3}
        return rates | {"occupancy": rising**2, "detection": 0.6 * rising, "undetected": unseen}

    def derived(self, data: Sequences) -> list[Quantities]:
        species = _first_species(data).map_rows(lambda x: x[: data.n_steps])
        probs, seen = self.projected(species), _n_detected(data)
        richness, present = seen + self.undetected, probs[..., 1::2].mean(0)
        quantities = [
            *super().derived(data),
            Quantities(["richness"], POSITIVE, jnp.log(richness)[None]),
        ]
        for (name, order), values in diversity(richness, self.guilds, present).items():
            quantities.append(self.by_season(name, POSITIVE, values, of=order))
        if self.columns.season is not None:
            moves = self.projected_moves(species, probs).mean(0)
            changes = moves[:, ::2, 1::2].sum((1, 2)) + moves[:, 1::2, ::2].sum((1, 2))
            either = changes + moves[:, 1::2, 1::2].sum((1, 2))
            quantities.append(self.by_season("turnover", PROBABILITY, changes / either))
        return quantities


def _at_a_new_site(p: Any) -> Array:
    """`[guilds, 2]`"""
    present, absent = yes_and_no(p, "occupancy")
    return jnp.stack([absent, present], -1)


def _n_detected(data: Sequences) -> Array:
    weights = 1 if data.weights is None else data.weights
    return jnp.where(data.lengths > 0, weights, 0).sum().astype(data.dtype)


def _first_species(data: Sequences) -> Sequences:
    """It keeps the others' rows, as the data may be traced."""
    if data.batch is None:
        return dataclasses.replace(data, weights=None)
    heads, lengths, offsets = jax.tree.map(
        lambda x: x[:1], (data.heads, data.lengths, data.offsets)
    )
    return dataclasses.replace(data, heads=heads, lengths=lengths, offsets=offsets, weights=None)
