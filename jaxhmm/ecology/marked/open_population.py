"""What the models share in which animals enter, and some are never seen."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.cells import as_label
from jaxhmm.data.duplicates import merge_duplicates
from jaxhmm.data.table import end_to_end
from jaxhmm.ecology.base import guessed, side_log_likelihoods
from jaxhmm.ecology.levels import by_level
from jaxhmm.ecology.marked.study import Study
from jaxhmm.host import Frozen, replace
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.models import AbstractModel, simulation
from jaxhmm.models.base import Key, StreamTails, at_least
from jaxhmm.models.rows import NOT_LAID_OUT
from jaxhmm.models.simulation import Replicates
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.quantities import Quantities
from jaxhmm.precision import cast_to

CELL = "cell"
"""The name of a row's group and occasion as one number, `group * occasions + occasion`."""


@dataclasses.dataclass(frozen=True)
class DesignTable(Table):
    """Every combination of some small tables' rows. The last table's change fastest."""

    axes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, **tables: tuple[Mapping[str, Any], int]) -> Self:
        """From each table's columns, and how many of its first rows to take."""
        sizes, columns = [size for _, size in tables.values()], {}
        rows = np.indices(sizes).reshape(len(sizes), -1)
        for (own, _), index in zip(tables.values(), rows, strict=True):
            for name in own.keys() & columns.keys():
                raise ValueError(f"The {' and '.join(tables)}s both have a column {name!r}.")
            columns |= {name: cells[index] for name, cells in own.items()}
        return cls(columns, rows.shape[1], axes=tuple(zip(tables, sizes, strict=True)))

    def place(self, index: Any) -> str:
        places = np.unravel_index(index, [size for _, size in self.axes])
        return ", ".join(f"{name} {k + 1}" for (name, _), k in zip(self.axes, places, strict=True))


class AbstractOpenPopulation(AbstractModel):
    """Each animal of a superpopulation waits to enter, lives, and dies.

    The unseen have no covariates of their own, so the parameters vary only by what the model knows:
    groups, occasions, traps. It keeps their design matrices.
    """

    own: tuple[Parameter, ...]
    study: Study = eqx.field(static=True)
    n_occasions: int = eqx.field(static=True)
    """0 until it is known."""
    designs: tuple[tuple[str, tuple[int, ...], tuple[Frozen, ...]], ...] = eqx.field(static=True)
    """Each parameter's name, the shape of its values, and its covariates."""

    merges_sequences: ClassVar[bool] = True
    derives_from_observations: ClassVar[bool] = True

    @abc.abstractmethod
    def first(self, data: Sequences) -> Term: ...

    @abc.abstractmethod
    def moves(self, data: Sequences) -> Term: ...

    @abc.abstractmethod
    def densities(self, data: Sequences) -> Term: ...

    @abc.abstractmethod
    def never_seen(self, groups: np.ndarray) -> Sequences:
        """Whole histories without a detection, for animals of these groups."""

    @abc.abstractmethod
    def detect(self, key: PRNGKeyArray, data: Sequences, states: Array) -> np.ndarray:
        """Random observations in packed rows."""

    @abc.abstractmethod
    def guesses(self, data: Sequences) -> dict[str, Any]: ...

    def chain(self, data: Sequences, key: Key = None) -> Chain:
        model = at_least(data.dtype, self)
        return data.chain(
            model.first(data), model.moves(data), model.densities(data), self.n_states
        )

    def with_designs(self, tables: Mapping[str, DesignTable]) -> Self:
        own, designs = [], []
        for parameter in self.own:
            table = tables[parameter.name]
            parameter, encoded = parameter.encode(table, parameter.read(table), table.is_real)
            shape = tuple(size for _, size in table.axes)
            own.append(parameter)
            designs.append((parameter.name, shape, tuple(map(Frozen.of, encoded))))
        return replace(self, own=tuple(own), designs=tuple(designs))

    def values(self, name: str) -> Array:
        """A parameter on its natural scale, with the axes of its `DesignTable`."""
        if not self.designs:
            raise ValueError(NOT_LAID_OUT)
        shape, encoded = next(design[1:] for design in self.designs if design[0] == name)
        parameter = self.parameters[name]
        if not parameter.effects:
            return jnp.broadcast_to(parameter.value, shape)
        rows = tuple(x.array for x in encoded)
        return jnp.reshape(parameter.at_rows(rows, rows[0].shape[:1]), shape)

    def survivals(self) -> Float[Array, "... intervals"]:
        values = self.values("survival")
        return values if self.study.intervals is None else values ** np.array(self.study.intervals)

    def entry_probs(self) -> Float[Array, "... occasions"]:
        """The share of the superpopulation that is first alive on each occasion."""
        ratios = self.values("entry")
        weights = jnp.concatenate([jnp.ones_like(ratios[..., :1]), ratios], -1)
        return weights / weights.sum(-1, keepdims=True)

    def entering(self) -> tuple[Array, Array]:
        """By occasion, the probabilities that an animal still waiting enters, and that it waits."""
        probs = self.entry_probs()
        left = lax.cumsum(probs, probs.ndim - 1, reverse=True)
        later = jnp.concatenate([left[..., 1:], jnp.zeros_like(left[..., :1])], -1)
        return probs / left, later / left

    def alive(self, entries: Array, losses: Array) -> Float[Array, "... occasions"]:
        """The expected number alive, from those that enter and are removed on each occasion."""
        steps = losses[..., :-1], self.survivals(), entries[..., 1:]
        later = lax.scan(_next_size, entries[..., 0], tuple(x.T for x in steps))[1]
        return jnp.concatenate([entries[..., :1], later.T], -1)

    def log_unseen(self, n_groups: int, dtype: np.dtype) -> Float[Array, " groups"]:
        """The log-probability of never being seen."""
        data = cast_to(dtype, self.never_seen(np.arange(n_groups)))
        return side_log_likelihoods(self.chain(data))

    def whole_histories(
        self, groups: np.ndarray, observations: np.ndarray, heads: Any
    ) -> Sequences:
        """From the `[animals, occasions, ...]` observations of animals of these groups."""
        cells = groups[:, None] * self.n_occasions + np.arange(self.n_occasions, dtype=float)
        shape = end_to_end(np.full(len(groups), self.n_occasions))
        rows = observations.reshape(-1, *observations.shape[2:])
        return Sequences((rows,), {CELL: cells.ravel()}, heads, **shape)

    def populations(self, key: PRNGKeyArray, groups: list[np.ndarray]) -> Replicates:
        """The animals that are seen, in superpopulations with members of these groups."""
        first, second = jax.random.split(key)
        per_animal = self.never_seen(np.zeros(1, int)).observations[0].size
        simulation.check_simulated_rows(per_animal * sum(map(len, groups)))
        data = self.never_seen(np.concatenate(groups))
        nothing = Term(_unobserved, np.zeros(self.n_states), data.covariates[CELL], padding=0.0)
        chain = data.chain(self.first(data), self.moves(data), nothing, self.n_states)
        path = simulation.draw_path(chain, first)
        drawn = self.detect(second, data, path)
        seen = np.flatnonzero((drawn > 0).reshape(len(data.lengths), -1).any(1))
        ends = np.searchsorted(seen, np.cumsum([0, *map(len, groups)]))
        if not np.diff(ends).all():
            raise ValueError("No animal was seen in a simulated population.")
        states = np.reshape(path, (-1, self.n_occasions))[seen].ravel()
        data = dataclasses.replace(data, observations=(drawn,)).select(seen)
        return Replicates(data, ends, states)

    def one_population(
        self, key: PRNGKeyArray, groups: np.ndarray, replicates: int | None
    ) -> tuple[Sequences, np.ndarray]:
        """The animals that are seen, and their states by occasion."""
        if replicates is not None:
            raise ValueError("Each replicate has other animals, so simulate one for each seed.")
        with jax.enable_x64(True):
            seen, _, states = self.populations(key, [groups])
        return seen, states.reshape(-1, self.n_occasions)

    @property
    def first_time(self) -> Any:
        """That at which `Time` is 0."""
        return as_label(self.study.first_time)

    @property
    def event_ndim(self) -> None:
        return None

    @property
    def has_extra_term(self) -> bool:
        return True

    def covariates_in_use(self, data: Sequences) -> dict[str, tuple[np.ndarray, ...]]:
        return {name: tuple(x.array for x in own) for name, _, own in self.designs if own}

    def with_guesses(self, data: Sequences) -> Self:
        usual = {"survival": self.study.per_unit(0.65), "entry": 0.4}
        return guessed(self, usual | self.guesses(data))

    def distinct(self, data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
        return merge_duplicates(data, ends)

    def derived(self, data: Sequences) -> list[Quantities]:
        return [x for parameter in self.own for x in by_level(parameter, None)]

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        raise self._refusal("forecasts")

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        raise self._refusal("draws for given animals")

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        raise self._refusal("residuals")

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"A {type(self).__name__} has no {what}: which animals are in its data depends on what "
            "was observed. Simulate whole populations instead."
        )


def _unobserved(zeros: Array, rows: Array) -> Array:
    return zeros + 0 * rows[:, None]


def _next_size(present: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
    lost, survival, born = step
    size = (present - lost) * survival + born
    return size, size


def animal_weights(data: Sequences) -> Array:
    """How many animals each sequence stands for. One that is padding has no rows."""
    return (data.lengths.reshape(-1) > 0) * (1.0 if data.weights is None else data.weights)
