"""Two species at the same sites, each of which may affect the other."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.nn import softmax
from jaxtyping import Array

from jaxhmm.data import Sequences
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.sites.detections import AbstractDetectionModel, as_table, yes_and_no
from jaxhmm.ecology.sites.surveys import over_sites, survey_columns
from jaxhmm.models.base import check_states
from jaxhmm.parameters.links import POSITIVE, PROBABILITY, REAL, SIMPLEX
from jaxhmm.parameters.quantities import Quantities

NEITHER, A, B, BOTH = range(4)
RATES = ("colonisation", "extinction")
MOVES = {
    "colonisation[both]": (NEITHER, BOTH),
    "colonisation[{a} | no {b}]": (NEITHER, A),
    "colonisation[{b} | no {a}]": (NEITHER, B),
    "colonisation[{a} | {b}]": (B, BOTH),
    "colonisation[{b} | {a}]": (A, BOTH),
    "extinction[both]": (BOTH, NEITHER),
    "extinction[{a} | no {b}]": (A, NEITHER),
    "extinction[{b} | no {a}]": (B, NEITHER),
    "extinction[{a} | {b}]": (BOTH, B),
    "extinction[{b} | {a}]": (BOTH, A),
    "replacement[{a} by {b}]": (A, B),
    "replacement[{b} by {a}]": (B, A),
}


class AbstractTwoSpecies(AbstractDetectionModel):
    """The states, and a visit's outcomes, are neither, the first alone, the second and both."""

    def _describe(self, species: Sequence[str], site: str | Sequence[str], season: Any) -> None:
        if isinstance(species, str) or len(species) != 2:
            raise ValueError(f"species must name two columns of detections, not {species!r}.")
        self.n_states, self.state_names = check_states(4, ("neither", *species, "both"))
        self.observations, self.columns = tuple(species), survey_columns(site, season)

    @property
    def moves(self) -> dict[str, tuple[int, int]]:
        a, b = self.observations
        return {name.format(a=a, b=b): move for name, move in MOVES.items()}

    def derived(self, data: Sequences) -> list[Quantities]:
        probs, (a, b) = self.projected(data), self.observations
        sites = over_sites(data, probs)
        shares = (sites / sites.sum(1, keepdims=True)).T
        means = {a: shares[A] + shares[BOTH], b: shares[B] + shares[BOTH], "both": shares[BOTH]}
        by_chance = (probs[..., A] + probs[..., BOTH]) * (probs[..., B] + probs[..., BOTH])
        factors = sites[:, BOTH] / over_sites(data, by_chance)
        quantities = [
            *super().derived(data),
            *(self.by_season("mean_occupancy", PROBABILITY, x, of=k) for k, x in means.items()),
            self.by_season("interaction_factor", POSITIVE, factors),
        ]
        if self.columns.season is None:
            return quantities
        counts = over_sites(data, self.projected_moves(data, probs)).sum(0)
        rates = (counts / counts.sum(1, keepdims=True))[*np.transpose(list(MOVES.values()))]
        return [*quantities, Quantities(list(self.moves), PROBABILITY, PROBABILITY.to_real(rates))]


class CoOccurrence(AbstractTwoSpecies):
    """Two species' occupancy, with a probability for every state, move and outcome of a visit.

    Args:
        species: The two columns of detections, of A and of B. They also name the states.
        occupancy: `[4]`, of the states neither, A, B and both in the first season.
        change: `[4, 4]`, of the moves to the next season. A dict of formulas may also have the keys
            `"colonisation"`, `"extinction"` and `"replacement"`, and those of `moves`.
        detection_a, detection_b: The probability that a visit detects the one that is alone.
        detection_both: `[4]`, of detecting neither, only A, only B and both where both are.
        site: The column, or columns, that tell the sites apart.
        season: The column of the seasons, or None if there is only one.
    """

    by_visit: ClassVar[tuple[str, ...]] = ("detection_a", "detection_b", "detection_both")

    def __init__(
        self,
        species: Sequence[str],
        occupancy: Any = None,
        change: Any = None,
        detection_a: Any = None,
        detection_b: Any = None,
        detection_both: Any = None,
        *,
        site: str | Sequence[str] = "site",
        season: str | None = "year",
    ):
        self._describe(species, site, season)
        if season is None and change is not None:
            raise ValueError("change needs season, the column of the seasons.")
        states = self.state_names
        between = parameter("change", SIMPLEX, self._by_move(change), (4, 4), 2, states)
        self.own = (
            parameter("occupancy", SIMPLEX, occupancy, (4,), 1, states),
            *([] if season is None else [between]),
            parameter("detection_a", PROBABILITY, detection_a),
            parameter("detection_b", PROBABILITY, detection_b),
            parameter("detection_both", SIMPLEX, detection_both, (4,), 1, states),
        )

    def _by_move(self, change: Any) -> Any:
        """With pairs of states for the moves' names. A move's own formula overrides its kind's."""
        if not isinstance(change, Mapping):
            return change
        formulas, used = {}, set()
        for name, move in self.moves.items():
            for key in change.keys() & {name.partition("[")[0], name}:
                formulas[move] = change.get(name, change[key])
                used.add(key)
        return formulas | {key: text for key, text in change.items() if key not in used}

    def initial(self, p: Any, row: Any) -> Array:
        return p.occupancy

    def transition(self, p: Any, row: Any) -> Array:
        return jnp.eye(4) if self.columns.season is None else p.change

    def outcomes(self, p: Any) -> Array:
        (a, not_a), (b, not_b) = yes_and_no(p, "detection_a"), yes_and_no(p, "detection_b")
        return as_table([[1, 0, 0, 0], [not_a, a, 0, 0], [not_b, 0, b, 0], [*p.detection_both.T]])

    def guesses(self, data: Sequences) -> dict[str, Any]:
        return {"change": 0.1 + 0.6 * np.eye(4)}


class LogLinearCoOccurrence(AbstractTwoSpecies):
    """Two species' occupancy as each one's own log-odds, and what the other adds to them.

    Each is detected, colonises and dies out independently of the other, given the state. The other
    arguments are those of `CoOccurrence`.

    Args:
        occupancy_a, occupancy_b: In the first season, where the other is absent.
        interaction: What the other's presence adds to the log-odds of either.
        dynamics: With a `season`: `colonisation_a` and `extinction_a` where B was absent;
            `b_on_colonisation_a` and `b_on_extinction_a`, which B's presence adds to their
            log-odds; and the same with a and b exchanged.
    """

    by_visit: ClassVar[tuple[str, ...]] = ("detection_a", "detection_b")

    def __init__(
        self,
        species: Sequence[str],
        occupancy_a: Any = None,
        occupancy_b: Any = None,
        interaction: Any = None,
        detection_a: Any = None,
        detection_b: Any = None,
        *,
        site: str | Sequence[str] = "site",
        season: str | None = "year",
        **dynamics: Any,
    ):
        self._describe(species, site, season)
        links = {}
        for own, other in () if season is None else ("ab", "ba"):
            for rate in RATES:
                links |= {f"{rate}_{own}": PROBABILITY, f"{other}_on_{rate}_{own}": REAL}
        for name in dynamics.keys() - links.keys():
            raise TypeError(f"{name} is none of the parameters between seasons, {list(links)}.")
        self.own = (
            parameter("occupancy_a", PROBABILITY, occupancy_a),
            parameter("occupancy_b", PROBABILITY, occupancy_b),
            parameter("interaction", REAL, interaction),
            *(parameter(name, link, dynamics.get(name)) for name, link in links.items()),
            parameter("detection_a", PROBABILITY, detection_a),
            parameter("detection_b", PROBABILITY, detection_b),
        )

    def initial(self, p: Any, row: Any) -> Array:
        (a, not_a), (b, not_b) = p.log_of("occupancy_a"), p.log_of("occupancy_b")
        return softmax(jnp.array([not_a + not_b, a + not_b, not_a + b, a + b + p.interaction]))

    def transition(self, p: Any, row: Any) -> Array:
        if self.columns.season is None:
            return jnp.eye(4)
        a, b = _fates(p, "a", "b"), _fates(p, "b", "a").swapaxes(0, 1)
        return (b[..., :, None] * a[..., None, :]).reshape(4, 4)

    def outcomes(self, p: Any) -> Array:
        (a, not_a), (b, not_b) = yes_and_no(p, "detection_a"), yes_and_no(p, "detection_b")
        if_both = [not_a * not_b, a * not_b, not_a * b, a * b]
        return as_table([[1, 0, 0, 0], [not_a, a, 0, 0], [not_b, 0, b, 0], if_both])


def _fates(p: Any, own: str, other: str) -> Array:
    """`[i, j, k]`: of its presence being k, if that of the other was i and its own j."""
    (gained, still_empty), (lost, kept) = (p.log_of(f"{x}_{own}") for x in RATES)
    on_gain, on_loss = (p[f"{other}_on_{x}_{own}"] for x in RATES)
    alone = [[still_empty, gained], [lost, kept]]
    beside = [[still_empty, gained + on_gain], [lost + on_loss, kept]]
    return softmax(jnp.array([alone, beside]))
