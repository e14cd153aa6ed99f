"""Abundance from counts in bands of distance, where far animals are more often missed."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import Sequences
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.sites.abundance import AbstractAbundance, open_population
from jaxhmm.parameters.links import POSITIVE, PROBABILITY, log
from jaxhmm.parameters.quantities import Quantities


class OpenDistanceSampling(AbstractAbundance):
    """An open population, as in `OpenNMixture`, that is counted in bands of distance.

    Animals are spread evenly, and one at the distance x is seen with the probability
    `exp(-x² / (2 scale²))`. Abundance is that within the last of the `breaks`.

    Args:
        bins: The columns of the counts, from the nearest band on.
        breaks: The edges of the bands, one more than there are bands.
        transect: Whether distances are from a line or from a point.
    """

    breaks: tuple[float, ...] = eqx.field(static=True)
    transect: str = eqx.field(static=True)

    by_visit: ClassVar[tuple[str, ...]] = ("scale",)

    def __init__(
        self,
        abundance: Any = None,
        survival: Any = None,
        recruitment: Any = None,
        scale: Any = None,
        *,
        bins: Sequence[str],
        breaks: Sequence[float],
        transect: Literal["line", "point"] = "line",
        max_abundance: int | None = None,
        site: str | Sequence[str] = "site",
        season: str = "year",
    ):
        self._describe(site, season, max_abundance)
        self.observations, self.breaks = tuple(bins), tuple(map(float, breaks))
        if isinstance(bins, str) or not len(set(bins)) == len(bins) == len(breaks) - 1 > 0:
            raise ValueError(f"bins must name a column for each band between the breaks {breaks}.")
        if not (np.diff(self.breaks) > 0).all() or not 0 <= breaks[0] < breaks[-1] < np.inf:
            raise ValueError(f"breaks must be finite distances that rise, not {breaks}.")
        if transect not in ("line", "point"):
            raise ValueError(f'transect must be "line" or "point", not {transect!r}.')
        self.transect = transect
        process = open_population(abundance, survival, recruitment)
        self.own = (*process, parameter("scale", POSITIVE, scale))

    def band_chances(self, scale: Float[Array, " visits"]) -> Float[Array, "bands visits"]:
        """The probability that an animal is in a band and seen."""
        near, far = self.breaks[0], self.breaks[-1]
        edges = jnp.array(self.breaks)[:, None] / (np.sqrt(2).item() * scale)
        if self.transect == "line":
            beyond = np.sqrt(np.pi / 2).item() * scale * erfc(edges) / (far - near)
        else:
            beyond = 2 * scale**2 * jnp.exp(-(edges**2)) / (far**2 - near**2)
        return beyond[:-1] - beyond[1:]

    def log_chances(self, p: Any, row: Any) -> tuple[Array, Array]:
        chances = self.band_chances(p.scale)
        is_missing = jnp.isnan(jnp.stack([row[name] for name in self.observations]))
        return log(chances), log(jnp.maximum(1 - jnp.where(is_missing, 0, chances).sum(0), 0))

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> dict[str, Array]:
        chances = self.band_chances(p.scale).T
        with_missed = jnp.concatenate([chances, 1 - chances.sum(1, keepdims=True)], 1)
        counts = jax.random.multinomial(key, jnp.full(len(chances), state, float), with_missed)
        return dict(zip(self.observations, counts.T[:-1], strict=True))

    def guesses(self, data: Sequences) -> dict[str, Any]:
        return super().guesses(data) | {"scale": self.breaks[-1] / 2}

    def derived(self, data: Sequences) -> list[Quantities]:
        scale = self.parameters["scale"]
        if scale.effects:
            return super().derived(data)
        seen = PROBABILITY.to_real(self.band_chances(jnp.ravel(scale.value)).sum(0))
        return [*super().derived(data), Quantities(["detection"], PROBABILITY, seen)]
