"""Density, survival and recruitment, from where marked animals are detected."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.marked.groups import Groups
from jaxhmm.ecology.marked.habitat import Habitat
from jaxhmm.ecology.marked.open_population import (
    CELL,
    AbstractOpenPopulation,
    DesignTable,
    animal_weights,
)
from jaxhmm.ecology.marked.roaming import Roaming
from jaxhmm.ecology.marked.study import Study
from jaxhmm.ecology.marked.trapping import DETECTIONS, Detector, Traps
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.rowwise import PerRow, varying_transition_term
from jaxhmm.kernels.transitions import as_weights
from jaxhmm.limits import check_count, check_size
from jaxhmm.models.base import KNOWN_STATES
from jaxhmm.models.simulation import Replicates, Simulation
from jaxhmm.parameters import fixed
from jaxhmm.parameters.effects import Learned
from jaxhmm.parameters.links import POSITIVE, PROBABILITY
from jaxhmm.parameters.quantities import Quantities

MOST_DENSITIES = 2**27  # animals × occasions × cells
WIDEST_CELL, NARROWEST_BUFFER = 1.5, 3.0  # in units of the scale of detection
STILL = 1e-3  # of the spacing; no step of this sd reaches another cell


class OpenSCR(AbstractOpenPopulation):
    """Open spatial capture-recapture, with activity centres that move between occasions.

    State 0 is waiting to enter, state k is alive in row k - 1 of `centres`, and the last is dead.
    A fit also reports density, abundance and recruits by occasion.

    Args:
        traps: A table with `x`, `y`, any covariates, and as `trap` the names that the data use.
        spacing: The side of a cell of the habitat, in the unit of `x` and `y`.
        buffer: The habitat is all within this distance of a trap.
        mask: In place of that, a table with the `x` and `y` of each cell and any covariates.
        detector: `"count"` records any number of detections. For each unit of effort,
            `"proximity"` records one at most at each trap, and `"multi"` one at most in all.
        effort: Such as the nights of an occasion: a number, or `[occasions, traps]`.
        density: Per unit of area, of all that are ever alive. Its formula reads the mask.
        encounter_rate: Per unit of effort, at a trap on the centre. It reads occasions and traps.
        scale: The sd of the half-normal curve by which that rate falls. It reads the same.
        movement: The sd of a centre's step along each axis in one unit of time; 0 for no moves.

    The other arguments are those of `JollySeber`.
    """

    traps: Traps = eqx.field(static=True)
    habitat: Habitat = eqx.field(static=True)

    state_names: ClassVar[None] = None  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        traps: Any,
        n_occasions: int,
        *,
        spacing: float,
        buffer: float | None = None,
        mask: Any = None,
        detector: Detector = "count",
        effort: Any = 1,
        density: Any = None,
        survival: Any = None,
        entry: Any = None,
        encounter_rate: Any = None,
        scale: Any = None,
        movement: Any = None,
        intervals: Sequence[float] | None = None,
        first_time: float = 1,
        occasions: Any = None,
    ):
        self.n_occasions, self.designs = check_count("n_occasions", n_occasions, 2), ()
        self.study = Study.of(intervals, first_time, occasions)
        self.traps = Traps.of(traps, detector, effort, self.n_occasions)
        self.habitat = Habitat.of(self.traps.places.array, mask, buffer, spacing)
        if isinstance(movement, int | float) and movement == 0:
            movement = fixed(STILL * spacing)
        self.own = (
            parameter("density", POSITIVE, density),
            parameter("survival", PROBABILITY, survival),
            parameter("entry", POSITIVE, entry),
            parameter("encounter_rate", POSITIVE, encounter_rate),
            parameter("scale", POSITIVE, scale),
            parameter("movement", POSITIVE, movement),
        )

    @property
    def n_states(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.habitat.size + 2

    @property
    def centres(self) -> Float[np.ndarray, "cells 2"]:
        return self.habitat.centres.array

    def first(self, data: Sequences) -> Term:
        enters, waits = self.entering()
        return Term(
            as_weights, jnp.concatenate([waits[:1], enters[0] * self._shares(), jnp.zeros(1)])
        )

    def moves(self, data: Sequences) -> Term:
        enters, waits = self.entering()
        sds = self.values("movement") * np.sqrt(self.study.intervals or 1).astype(data.dtype)
        by_interval = jax.vmap(lambda *own: Roaming.of(self.habitat, *own))(
            waits[1:], enters[1:, None] * self._shares(), self.survivals(), sds
        )
        per_row = PerRow(_of_interval, by_interval, data.covariates[CELL])
        return varying_transition_term(per_row, data.dtype)[0]

    def densities(self, data: Sequences) -> Term:
        counts, occasions = data.observations[0], data.covariates[CELL].astype(int)
        alive = self.traps.log_probs(self._log_rates(), jnp.asarray(counts, data.dtype), occasions)
        absent = jnp.where(counts.any(1, keepdims=True), -jnp.inf, 0)
        logs = jnp.concatenate([absent, alive, absent], 1) + data.covariates.get(KNOWN_STATES, 0)
        return Term(_learned_row, rows=Learned(logs), padding=0.0)

    def extra_log_likelihood(self, data: Sequences) -> Array:
        """The superpopulation is a Poisson process, and so are the animals that are seen."""
        size, seen = self._superpopulation(), animal_weights(data).sum()
        expected = -size * jnp.expm1(self.log_unseen(1, data.dtype)[0])
        return (seen * jnp.log(size) - expected - gammaln(seen + 1)).astype(data.dtype)

    def derived(self, data: Sequences) -> list[Quantities]:
        size, times, labels = self._superpopulation(), self._times, Groups().labels
        entries = size * self.entry_probs()
        logs = jnp.log(self.alive(entries, jnp.zeros_like(entries)))
        area = self.habitat.size * self.habitat.cell_area
        return [
            *super().derived(data),
            Quantities(labels("superpopulation"), POSITIVE, jnp.log(size)[None]),
            Quantities(labels("recruits", times[:-1]), POSITIVE, jnp.log(entries[1:])),
            Quantities(labels("abundance", times), POSITIVE, logs),
            Quantities(labels("alive_density", times), POSITIVE, logs - np.log(area)),
        ]

    def _superpopulation(self) -> Array:
        return self.values("density").sum() * self.habitat.cell_area

    def _shares(self) -> Float[Array, " cells"]:
        return self.values("density") / self.values("density").sum()

    def _log_rates(self) -> Float[Array, "occasions traps cells"]:
        rate, scale = (self.values(name)[..., None] for name in ("encounter_rate", "scale"))
        return jnp.log(rate) - self.traps.squared_distances(self.centres) / (2 * scale**2)

    @property
    def _times(self) -> list[Any]:
        return list(self.study.columns(self.n_occasions)["time"])

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        return self.traps.read(data, options, self._times)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        size = table.shape[0] * self.n_states
        check_size("animals × occasions × cells", size, MOST_DENSITIES, "Raise spacing.")
        rows = (table.numbers(DETECTIONS),), {CELL: table.position.astype(float)}
        return self._laid_out(), self.sequences(table, *rows, {})

    def _laid_out(self) -> Self:
        if self.designs:
            return self
        by_occasion, n_occasions = self.study.columns(self.n_occasions), self.n_occasions
        moves = DesignTable.of(occasion=(by_occasion, n_occasions - 1))
        traps = self.traps.columns(), self.traps.places.shape[0]
        searches = DesignTable.of(occasion=(by_occasion, n_occasions), trap=traps)
        tables = dict.fromkeys(["survival", "entry", "movement"], moves)
        tables |= dict.fromkeys(["encounter_rate", "scale"], searches)
        cells = DesignTable.of(cell=(self.habitat.columns(), self.habitat.size))
        return self.with_designs(tables | {"density": cells})

    def guesses(self, data: Sequences) -> dict[str, Any]:
        counts, places = data.observations[0], self.traps.places.array - self.centres.mean(0)
        counts = counts[counts.any(1)]
        totals = counts.sum(1)
        squares = counts @ (places**2).sum(1) - ((counts @ places) ** 2).sum(1) / totals
        spread = np.sqrt(max(0, squares.sum()) / max(1, 2 * (totals - 1).sum()))
        scale = max(spread, self.habitat.spacing)
        reach = np.exp(-self.traps.squared_distances(self.centres) / (2 * scale**2))
        covered = self.traps.effort.array.mean(0) @ reach
        rate = totals.mean() / covered.max()
        area = -np.expm1(-2 * rate * covered).sum() * self.habitat.cell_area
        density = float(animal_weights(data).sum()) / area
        step = scale / np.sqrt(np.mean(self.study.intervals or 1))
        return {"density": density, "encounter_rate": rate, "scale": scale, "movement": step}

    def doubt(self, data: Sequences) -> str | None:
        with jax.enable_x64(True):
            scales = np.asarray(self.values("scale"))
        if self.habitat.spacing > WIDEST_CELL * scales.min():
            return (
                f"Not converged: cells of side {self.habitat.spacing:g} are too coarse for the "
                f"scale {scales.min():.3g}. Lower spacing to that."
            )
        if (
            self.habitat.buffer is not None
            and self.habitat.buffer < NARROWEST_BUFFER * scales.max()
        ):
            return (
                f"Not converged: at the scale {scales.max():.3g}, animals beyond the buffer of "
                f"{self.habitat.buffer:g} could be detected. Raise it to 4 times that."
            )
        return None

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        return {DETECTIONS: data.observations[0]}

    def never_seen(self, groups: np.ndarray) -> Sequences:
        return self.whole_histories(groups, np.zeros((len(groups), *self.traps.effort.shape)), {})

    def detect(self, key: PRNGKeyArray, data: Sequences, states: Array) -> np.ndarray:
        rates = np.pad(np.exp(self._log_rates()), [(0, 0), (0, 0), (1, 1)])
        occasions = data.covariates[CELL].astype(int)
        return self.traps.draw(key, rates[occasions, :, np.asarray(states)], occasions)

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        first, second = jax.random.split(key)
        sizes = jax.random.poisson(first, self._superpopulation(), (count,))
        return self.populations(second, [np.zeros(size, int) for size in sizes.tolist()])

    def simulate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, data: int | None = None, *, replicates: None = None, seed: int = 0
    ) -> Simulation:
        """`[animals, occasions, traps]` counts of those seen, out of this many animals.

        By default their number is drawn, given the density.
        """
        model, (first, second) = self._laid_out(), jax.random.split(jax.random.key(seed))
        size = int(jax.random.poisson(first, model._superpopulation())) if data is None else data
        members = np.zeros(check_count("The superpopulation", size), int)
        seen, states = model.one_population(second, members, replicates)
        return Simulation(states, seen.observations[0].reshape(*states.shape, -1))


def _of_interval(by_interval: Roaming, occasion: Array) -> Roaming:
    return jax.tree.map(lambda x: x.at[occasion.astype(int)].get(mode="clip"), by_interval)


def _learned_row(_: None, row: Learned) -> Array:
    return row.values
