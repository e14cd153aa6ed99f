"""Abundance and births, from first captures as well as recaptures."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import safe_log
from jaxhmm.data import DataOptions, Sequences, Table, read_table
from jaxhmm.ecology.base import host_generator, parameter
from jaxhmm.ecology.marked.groups import Groups
from jaxhmm.ecology.marked.histories import HISTORY, MISSED, Histories, as_strings
from jaxhmm.ecology.marked.history_table import HistoryTable, as_rows
from jaxhmm.ecology.marked.open_population import (
    CELL,
    AbstractOpenPopulation,
    DesignTable,
    animal_weights,
)
from jaxhmm.ecology.marked.recapture import DEAD
from jaxhmm.ecology.marked.study import Study
from jaxhmm.host import namespace, replace
from jaxhmm.kernels.chain import Term
from jaxhmm.kernels.rowwise import PerRow, density_term, varying_transition_term
from jaxhmm.kernels.transitions import as_weights
from jaxhmm.limits import check_count
from jaxhmm.models.base import KNOWN_STATES, at_least
from jaxhmm.models.simulation import Replicates, Simulation, check_simulated_rows
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import POSITIVE, PROBABILITY
from jaxhmm.parameters.quantities import Quantities, logits

ALIVE = 1


class JollySeber(AbstractOpenPopulation):
    """The Jolly-Seber model in its POPAN form. A fit also reports births and abundance.

    Formulas read the data's factors, which divide the animals into groups, the columns of
    `occasions`, and `time` and `Time`.

    Args:
        survival: Over one unit of time.
        detection: Of a living animal, on every occasion.
        entry: Those that enter in an interval, as a multiple of those alive on the first occasion.
        unseen: How many are never caught; by default one number for each group.

    The other arguments are those of `CormackJollySeber`.
    """

    groups: Groups = eqx.field(static=True)
    missed: tuple[int, ...] = eqx.field(static=True)
    """The occasions without a search."""

    n_states: ClassVar[int] = 3  # pyright: ignore[reportIncompatibleVariableOverride]
    state_names: ClassVar[tuple[str, ...]] = ("waiting", "alive", DEAD)  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        survival: Any = None,
        detection: Any = None,
        entry: Any = None,
        unseen: Any = None,
        *,
        intervals: Sequence[float] | None = None,
        first_time: float = 1,
        occasions: Any = None,
    ):
        self.own = (
            parameter("survival", PROBABILITY, survival),
            parameter("detection", PROBABILITY, detection),
            parameter("entry", POSITIVE, entry),
            parameter("unseen", POSITIVE, unseen, None),
        )
        self.study = Study.of(intervals, first_time, occasions)
        self.n_occasions, self.designs, self.groups, self.missed = 0, (), Groups(), ()

    def first(self, data: Sequences) -> Term:
        enters, waits = self.entering()
        by_group = jnp.stack([waits[:, 0], enters[:, 0], jnp.zeros_like(enters[:, 0])], -1)
        probs = by_group[data.heads["group"].astype(int)]
        return Term(as_weights, probs if data.batch else probs[0], batched_params=bool(data.batch))

    def moves(self, data: Sequences) -> Term:
        enters, waits = self.entering()
        # No move leaves the last occasion, so any probabilities will do there.
        by_interval = enters[:, 1:], waits[:, 1:], self.survivals()
        by_cell = tuple(jnp.pad(x, [(0, 0), (0, 1)]).ravel() for x in by_interval)
        per_row = PerRow(_transition, by_cell, data.covariates[CELL])
        return varying_transition_term(per_row, data.dtype)[0]

    def densities(self, data: Sequences) -> Term:
        rows = data.observations[0], data.covariates[CELL], data.covariates.get(KNOWN_STATES)
        return density_term(PerRow(_log_density, self._detections().ravel(), rows), data.dtype)[0]

    def extra_log_likelihood(self, data: Sequences) -> Array:
        """For those never seen, and for the ways to share out the superpopulation."""
        model, by_first_capture = at_least(data.dtype, self), self._first_captures(data)
        seen, unseen = by_first_capture.sum(1), model.values("unseen")
        ways = gammaln(seen + unseen + 1) - gammaln(unseen + 1)
        ways -= gammaln(by_first_capture + 1).sum(1)
        return (ways + unseen * model.log_unseen(len(seen), data.dtype)).sum().astype(data.dtype)

    def derived(self, data: Sequences) -> list[Quantities]:
        probs, times = self.entry_probs(), self.study.columns(self.n_occasions)["time"]
        sizes = self._first_captures(data).sum(1) + self.values("unseen")
        entries = sizes[:, None] * probs
        abundance = self.alive(entries, self._losses(data))
        labels = self.groups.labels
        return [
            *super().derived(data),
            Quantities(labels("superpopulation"), POSITIVE, jnp.log(sizes)),
            Quantities(labels("entry_prob", times), PROBABILITY, logits(jnp.log(probs)).ravel()),
            Quantities(labels("births", times[:-1]), POSITIVE, jnp.log(entries[:, 1:]).ravel()),
            Quantities(labels("abundance", times), POSITIVE, jnp.log(abundance).ravel()),
        ]

    def _detections(self) -> Float[Array, "groups occasions"]:
        values = self.values("detection")
        zeros = jnp.zeros((len(values), self.n_occasions), values.dtype)
        return zeros.at[:, self._searched].set(values)

    @property
    def _searched(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.n_occasions), self.missed).astype(np.int32)

    def _tally(self, data: Sequences, occasions: Any, weights: Any) -> Array:
        """On the host if the data are, since each replicate's size would be compiled for."""
        cells = (data.heads["group"] * self.n_occasions + occasions).astype(int)
        size = self.groups.count * self.n_occasions
        if namespace(cells, weights) is np:
            return jnp.reshape(np.bincount(cells, weights, size), (-1, self.n_occasions))
        return jnp.bincount(cells, weights, length=size).reshape(-1, self.n_occasions)

    def _first_captures(self, data: Sequences) -> Float[Array, "groups occasions"]:
        return self._tally(data, data.heads["first"], animal_weights(data))

    def _losses(self, data: Sequences) -> Float[Array, "groups occasions"]:
        last = data.lengths - 1 + (data.lengths == 0)
        return self._tally(data, last, animal_weights(data) * (last < self.n_occasions - 1))

    def guesses(self, data: Sequences) -> dict[str, Any]:
        seen = np.bincount(data.heads["group"].astype(int), data.weights, self.groups.count)
        return {"unseen": 1 + (seen if self.parameters["unseen"].layout.shape else seen.mean()) / 3}

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        histories = Histories.read(data, options, ("1",))
        return as_rows(histories, self.study, self.inputs, from_first_capture=False)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        assert isinstance(table, HistoryTable)
        events, occasions = table.numbers(HISTORY), table.occasions()
        missed = tuple(np.unique(occasions[np.isnan(events)]).tolist())
        if (is_odd := np.isin(occasions, missed) & ~np.isnan(events)).any():
            raise ValueError(
                f"Others have '.' on the occasion of {table.first_place(is_odd)}. The animals that "
                "were never seen have no such record, so it must be missed for all or for none."
            )
        model = self if self.designs else self._laid_out(table, table.input_shape[1], missed)
        if (table.input_shape[1], missed) != (model.n_occasions, model.missed):
            raise ValueError(
                f"The model is for {model.n_occasions} occasions, of which "
                f"{[k + 1 for k in model.missed]} were missed, and these data are not."
            )
        groups = model.groups.of_rows(table)
        cells = (groups * model.n_occasions + occasions).astype(float)
        heads = {"group": table.first_rows(groups).astype(float)}
        return model, _with_first_captures(model.sequences(table, (events,), {CELL: cells}, heads))

    def _laid_out(self, animals: Table, n_occasions: int, missed: tuple[int, ...]) -> Self:
        by_occasion = self.study.columns(n_occasions)
        groups = Groups.learned(self.own, animals, by_occasion.keys())
        own = (*self.own[:-1], _by_group(self.parameters["unseen"], groups.count))
        model = replace(self, own=own, n_occasions=n_occasions, groups=groups, missed=missed)
        group = groups.columns(), groups.count
        searched = {name: cells[model._searched] for name, cells in by_occasion.items()}
        moves = DesignTable.of(group=group, occasion=(by_occasion, n_occasions - 1))
        searches = DesignTable.of(group=group, search=(searched, len(model._searched)))
        tables = {"survival": moves, "entry": moves, "detection": searches}
        return model.with_designs(tables | {"unseen": DesignTable.of(group=group)})

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        return {HISTORY: data.observations[0]}

    def data_signature(self, data: Sequences) -> list[float]:
        """The likelihood is that of each group's first captures, so other groups are other data."""
        counts = np.asarray(self._first_captures(data), np.float64)
        return [*np.sort(counts.sum(1)), *np.sort(counts, None)]

    def never_seen(self, groups: np.ndarray) -> Sequences:
        events = np.zeros((len(groups), self.n_occasions))
        return self.whole_histories(groups, events, {"group": groups.astype(float)})

    def detect(self, key: PRNGKeyArray, data: Sequences, states: Array) -> np.ndarray:
        cells = data.covariates[CELL].astype(int)
        is_caught = (states == ALIVE) & jax.random.bernoulli(key, self._detections().ravel()[cells])
        return np.where(np.isin(cells % self.n_occasions, self.missed), np.nan, is_caught)

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        """Superpopulations of the estimated sizes. Captures end in a loss as often as they did."""
        sizes = np.rint(self._first_captures(data).sum(1) + self.values("unseen")).astype(int)
        first, second = jax.random.split(key)
        many, ends, states = self.populations(first, [np.repeat(range(len(sizes)), sizes)] * count)
        captures = (data.observations[0] > 0) * np.repeat(animal_weights(data), data.lengths)
        losses = np.ravel(self._losses(data))
        totals = np.bincount(data.covariates[CELL].astype(int), captures, len(losses))
        shares = (losses / np.where(totals > 0, totals, 1))[many.covariates[CELL].astype(int)]
        is_lost = host_generator(second).random(many.n_rows) < shares
        is_lost = (is_lost & (many.observations[0] > 0)).reshape(-1, self.n_occasions)
        is_followed = np.cumsum(is_lost, 1) - is_lost == 0
        many = many.take(np.arange(len(is_lost)), 0, is_followed.sum(1))
        return Replicates(_with_first_captures(many), ends, states[is_followed.ravel()])

    def simulate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, data: Any, *, replicates: None = None, seed: int = 0, **options: Unpack[DataOptions]
    ) -> Simulation:
        """The histories of those seen, out of this many animals, or of a table with their groups.

        The model must have `intervals`, or have seen data, to know its number of occasions.
        """
        if isinstance(data, int | np.integer):
            check_simulated_rows(check_count("The superpopulation", data))
            data = {HISTORY: np.zeros(data)}
        animals, n_occasions = read_table(data, {"sequence": None}), self.study.n_occasions
        if not self.designs and n_occasions is None:
            raise ValueError("To simulate, give the model intervals, one fewer than its occasions.")
        model = self if self.designs else self._laid_out(animals, n_occasions or 0, ())
        counts = Histories.of_animals(np.zeros(0), animals, options).counts
        groups = np.repeat(
            model.groups.of_rows(animals), 1 if counts is None else counts.astype(int)
        )
        seen, states = model.one_population(jax.random.key(seed), groups, replicates)
        events = np.nan_to_num(seen.observations[0], nan=MISSED).astype(int)
        members = seen.heads["group"].astype(int)
        columns = {name: cells[members] for name, cells in model.groups.columns().items()}
        histories = as_strings(events.reshape(-1, model.n_occasions), ("1",))
        return Simulation(states, {HISTORY: histories, **columns})


def _by_group(unseen: Parameter, n_groups: int) -> Parameter:
    """One number that is given stands for each group."""
    if n_groups == 1 or unseen.spec.rules.formulas or unseen.effects:
        return unseen.sized(())
    if unseen.given_shape == ():
        unseen = replace(unseen, held=unseen.held + np.zeros(n_groups))
    return unseen.sized((n_groups,))


def _with_first_captures(data: Sequences) -> Sequences:
    captures = np.flatnonzero(data.observations[0] > 0)
    first = captures[np.searchsorted(captures, data.offsets)] - data.offsets
    return dataclasses.replace(data, heads=data.heads | {"first": first.astype(float)})


def _transition(by_cell: tuple[Array, ...], cell: Array) -> Array:
    enters, waits, survives = (x[cell.astype(int)] for x in by_cell)
    return jnp.array([[waits, enters, 0], [0, survives, 1 - survives], [0, 0, 1]])


def _log_density(by_cell: Array, row: PyTree) -> Array:
    event, cell, known = row
    caught = jnp.array([0, by_cell[cell.astype(int)], 0])
    logs = jnp.where(jnp.isnan(event), 0, safe_log(jnp.where(event > 0, caught, 1 - caught)))
    return logs if known is None else logs + known
