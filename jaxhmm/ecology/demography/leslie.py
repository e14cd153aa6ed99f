"""Counts of a population whose stages follow a Leslie matrix, animal by animal."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.ecology.base import AbstractEcologicalModel, host_generator, time_unit
from jaxhmm.ecology.demography import stages as by_stage
from jaxhmm.ecology.demography.ageing import Ageing, log_binomial, log_poisson
from jaxhmm.ecology.demography.censuses import Censuses
from jaxhmm.ecology.demography.stages import Bounds
from jaxhmm.host import replace
from jaxhmm.kernels.paths import ViterbiResult
from jaxhmm.kernels.plan import Schedule
from jaxhmm.models.base import Key
from jaxhmm.models.patterns import expanded
from jaxhmm.models.row_functions import DENSITY
from jaxhmm.models.simulation import (
    Replicates,
    Simulation,
    asked_for,
    by_replicate,
    copies,
    one_by_one,
)
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import POSITIVE, PROBABILITY
from jaxhmm.parameters.quantities import Quantities, logits
from jaxhmm.precision import is_traced

GUESSED_DETECTION = 0.7
SQUARINGS = 40


class Leslie(AbstractEcologicalModel):
    """A row is a census just after breeding, so the first stage is the newborn.

    In each step an animal dies or reaches the next stage; the last stage keeps its survivors. Then
    each has a Poisson number of young. A parameter is given as a dict or a list by stage, or once
    for each stage to have its own. It is named like `survival[adult]`.

    Args:
        stages: Their names from young to old, which are those of the columns of counts.
        survival: Of each stage, with the covariates of the census that is left.
        fecundity: Of each stage but the first: the young of an animal that has just reached it.
        initial_size: The mean of each stage's Poisson number at the first census.
        detection: If given, a count is binomial; `"~ 1"` estimates a constant. By default it is
            Poisson, with the true number as its mean.
        counted: The stages that have a column, if not all do.
        bounds: The largest number in each stage. By default they grow until they do not matter.
    """

    stages: tuple[str, ...] = eqx.field(static=True)
    observations: tuple[str, ...] = eqx.field(static=True)
    is_binomial: bool = eqx.field(static=True)
    bounds: Bounds = eqx.field(static=True)
    censuses: Censuses = eqx.field(static=True)

    state_names: ClassVar[None] = None  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        stages: Sequence[str],
        survival: Any = None,
        fecundity: Any = None,
        initial_size: Any = None,
        detection: Any = None,
        *,
        counted: str | Sequence[str] | None = None,
        bounds: int | Sequence[int] | None = None,
    ):
        self.stages, self.observations = by_stage.names(stages, counted)
        self.is_binomial, self.bounds = detection is not None, Bounds.given(bounds, len(stages))
        self.censuses = Censuses()
        seen = self.observations if self.is_binomial else ()
        self.own = (
            *by_stage.parameters("survival", PROBABILITY, survival, self.stages),
            *by_stage.parameters("fecundity", POSITIVE, fecundity, self.stages[1:]),
            *by_stage.parameters("initial_size", POSITIVE, initial_size, self.stages),
            *by_stage.parameters("detection", PROBABILITY, detection, seen),
        )

    @property
    def n_states(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return math.prod(self.bounds.shape)

    @property
    def first_time(self) -> Any:
        """That at which `Time` is 0; None until it is known."""
        return next(iter(self.censuses.times), None)

    @property
    def time_unit(self) -> float:
        return time_unit(self.censuses.times)

    def initial(self, p: Any, row: Any) -> Array:
        means = [p[f"initial_size[{stage}]"] for stage in self.stages]
        return jnp.exp(_joint(list(map(log_poisson, self.bounds.numbers(), means))))

    def transition(self, p: Any, row: Any) -> Ageing:
        survivals = [p.log_of(f"survival[{stage}]") for stage in self.stages]
        fecundities = jnp.stack([p[f"fecundity[{stage}]"] for stage in self.stages[1:]])
        return Ageing.of(self.bounds.shape, survivals, fecundities)

    def log_density(self, p: Any, row: Any) -> Array:
        def of_stage(stage: str, numbers: Array) -> Array:
            if stage not in self.observations:
                return jnp.zeros_like(numbers)
            count = jnp.nan_to_num(row[stage])
            if self.is_binomial:
                logs = log_binomial(count, numbers, p.log_of(f"detection[{stage}]"))
            else:
                logs = log_poisson(count, numbers)
            return jnp.where(jnp.isnan(row[stage]), 0, logs)

        return _joint(list(map(of_stage, self.stages, self.bounds.numbers())))

    @property
    def _vital_rates(self) -> list[Parameter]:
        return [p for p in self.own if p.name.startswith(("survival", "fecundity"))]

    def matrix(self) -> Float[Array, "stages stages"]:
        """The Leslie matrix, whose product with the numbers gives those expected a step later."""
        values, last = {p.name: p.value for p in self._vital_rates}, len(self.stages) - 1
        reached = np.eye(last + 1)[:, np.minimum(np.arange(1, last + 2), last)]
        ageing = jnp.stack([values[f"survival[{stage}]"] for stage in self.stages]) * reached
        young = jnp.stack([values[f"fecundity[{stage}]"] for stage in self.stages[1:]])
        return ageing.at[0].set(young @ ageing[1:])

    def derived(self, data: Sequences) -> list[Quantities]:
        """With constant rates, the matrix's dominant eigenvalue and its eigenvector."""
        if any(p.effects for p in self._vital_rates):
            return super().derived(data)
        matrix = self.matrix()
        # With the identity added, the powers converge even if the stages only cycle.
        power = jax.lax.fori_loop(0, SQUARINGS, _squared, matrix + jnp.eye(len(matrix)))
        shares, labels = power.sum(1), [f"stable_share[{stage}]" for stage in self.stages]
        return [
            *super().derived(data),
            Quantities(["growth_rate"], POSITIVE, jnp.log((matrix @ shares).sum())[None]),
            Quantities(labels, PROBABILITY, logits(jnp.log(shares))),
        ]

    def abundance(self, data: Any, **options: Unpack[DataOptions]) -> Float[Array, "rows stages"]:
        """The posterior mean of the number in each stage."""
        table = self.read(data, options)
        model, rows = self.encode(table)
        while (larger := model.enlarged(rows)) is not None:
            model = larger
        return table.restore(model.smooth(rows, summary=model.bounds.means).summary, np.nan)

    def numbers(self, states: np.ndarray) -> np.ndarray:
        """Decoded states as the number in each stage, along a new last axis."""
        return np.stack(np.unravel_index(states, self.bounds.shape), -1)

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        return self.censuses.read(data, options, self.inputs)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        """Bounds that it chose for other data are raised until they suit these."""
        model, data = self._encode_within_bounds(table)
        were_chosen = self.bounds.largest and self.bounds.can_grow
        if not were_chosen or not model.has_values or is_traced(model):
            return model, data
        while (is_crowded := model._crowded(data)).any():
            larger = model.bounds.raised(is_crowded)
            if larger is None:
                raise ValueError(
                    f"At these values the numbers reach the bounds {list(model.bounds.largest)}, "
                    f"and higher ones pass the limit of {by_stage.MOST_PRODUCTS:,} products a step."
                )
            model = replace(model, bounds=larger)
        return model, data

    def on_data(
        self, kernel: Callable[..., Any], data: Any, options: Mapping[str, Any], *others: Any
    ) -> tuple[Any, Callable[[Any, Any], Any]]:
        """The first bounds suit a fit's start. Given values need them raised, as `encode` does."""
        model = self
        if not self.bounds.largest and not isinstance(data, Sequences):
            model = self._encode_within_bounds(self.read(data, options))[0]
        return AbstractEcologicalModel.on_data(model, kernel, data, options, *others)

    def _encode_within_bounds(self, table: Table) -> tuple[Self, Sequences]:
        largest = by_stage.largest_counts(table, self.stages, self.observations)
        bounds = self.bounds
        if not bounds.largest or (bounds.can_grow and bounds.exceeded(largest, self.observations)):
            bounds = self._bounds_for(table).at_least(bounds)
        for stage, bound in bounds.exceeded(largest, self.observations).items():
            raise ValueError(f"Column {stage!r} has {largest[stage]:g}, above the bound {bound}.")
        model = replace(self, bounds=bounds, censuses=self.censuses.learned(table, self.inputs))
        return AbstractEcologicalModel.encode(model, table)  # pyright: ignore[reportReturnType]

    def prepare(self, data: Any, **options: Unpack[DataOptions]) -> Sequences:
        model, sequences = self.encode(self.read(data, options))
        if self.bounds.largest not in ((), model.bounds.largest):
            raise ValueError(
                f"These data need the bounds {list(model.bounds.largest)}, under which the states "
                "have other numbers. Use the model that jh.initialize(model, data) returns."
            )
        return sequences

    def viterbi(
        self, data: Any, *, schedule: Schedule = "auto", key: Key = None, **options: Any
    ) -> ViterbiResult:
        if not isinstance(data, Sequences):
            self.prepare(data, **options)  # `numbers` could not read the states of other bounds
        return super().viterbi(data, schedule=schedule, key=key, **options)

    def _bounds_for(self, table: Table) -> Bounds:
        largest = by_stage.largest_counts(table, self.stages, self.observations)
        return Bounds.around([x / self._detection(stage) for stage, x in largest.items()])

    def _detection(self, stage: str) -> float:
        own = self.parameters.get(f"detection[{stage}]")
        if own is None or own.coefficients is None or own.effects:
            return GUESSED_DETECTION if self.is_binomial else 1.0
        return max(float(own.value), 1e-3)

    def guesses(self, data: Sequences) -> dict[str, Any]:
        columns = self.observed_columns(data).items()
        means = {
            name: 1 + np.nansum(x) / max(1, np.sum(x == x)) / self._detection(name)
            for name, x in columns
        }
        sizes = [means.get(stage, max(means.values())) for stage in self.stages]
        survival, fecundity = sum(sizes[1:]) / sum(sizes), sizes[0] / sum(sizes[1:])
        each = {"survival": survival, "fecundity": fecundity, "detection": GUESSED_DETECTION}
        usual = {f"{name}[{stage}]": x for name, x in each.items() for stage in self.stages}
        return usual | {f"initial_size[{s}]": x for s, x in zip(self.stages, sizes, strict=True)}

    def _crowded(self, data: Sequences) -> np.ndarray:
        return self.bounds.crowded(self.smooth(data, summary=self.bounds.at_the_top).summary)

    def enlarged(self, data: Sequences) -> Self | None:
        larger = self.bounds.raised(self._crowded(data))
        return None if larger is None else replace(self, bounds=larger)

    def doubt(self, data: Sequences) -> str | None:
        crowded = list(itertools.compress(self.stages, self._crowded(data)))
        if not crowded:
            return None
        return (
            f"Not converged: the numbers of {crowded} reach their bounds in "
            f"{list(self.bounds.largest)}. Raise bounds; if that does not end, the counts do not "
            "tell abundance from detection."
        )

    def covering(self, data: Sequences) -> Self:
        columns = Table(self.observed_columns(data), data.n_rows)
        larger = np.maximum(self._bounds_for(columns).largest, self.bounds.largest)
        return replace(self, bounds=Bounds.given(larger, len(self.stages)))

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        """No bound holds these populations. Their states are the numbers, `[rows, stages]`."""
        data, rng = one_by_one(data), host_generator(key)
        many = copies(data, count)
        rates = [self._rates(many, kind) for kind in ("initial_size", "survival", "fecundity")]
        numbers = by_stage.grow(rng, many, *rates)
        counted = numbers[:, [self.stages.index(stage) for stage in self.observations]]
        if self.is_binomial:
            counts = rng.binomial(counted, self._rates(many, "detection"))
        else:
            counts = rng.poisson(counted)
        many = self.with_drawn(many, dict(zip(self.observations, counts.T, strict=True)))
        return Replicates(many, len(data.lengths) * np.arange(count + 1), numbers)

    def _rates(self, data: Sequences, kind: str) -> Float[np.ndarray, "rows stages"]:
        in_rows = data.covariates["transition"][1] | data.covariates[DENSITY][1]
        encoded = data.heads["first"][1] | in_rows
        shape = data.lengths.shape if kind == "initial_size" else (data.n_rows,)
        own = [p for p in self.own if p.name.startswith(kind)]
        return np.stack([p.at_rows(expanded(encoded.get(p.name, ())), shape) for p in own], -1)

    def simulate(
        self,
        data: Any,
        *,
        replicates: int | None = None,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> Simulation:
        """For this many censuses, or each row of a table. The states are the numbers by stage."""
        data, count = asked_for(data, replicates)
        table = self.read(data, options)
        zeros = dict.fromkeys(self.observations, np.zeros(table.shape))
        model, rows = self._encode_within_bounds(
            replace(table, computed={**table.computed, **zeros})
        )
        with jax.enable_x64(True):
            many, _, numbers = model.replicate(
                jax.random.key(seed), dataclasses.replace(rows, weights=None), count
            )
        restore = functools.partial(by_replicate, table, count=replicates, fill=0)
        return Simulation(
            restore(numbers), {name: restore(x) for name, x in model.observed_columns(many).items()}
        )

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        raise ValueError(
            "A Leslie model has no forecasts: its bounds suit only the years it has seen."
        )


def _joint(logs: list[Array]) -> Array:
    """Of independent stages, for each state."""
    return functools.reduce(lambda x, y: (x[:, None] + y).ravel(), logs)


def _squared(_: Array, matrix: Array) -> Array:
    return matrix @ matrix / (matrix @ matrix).sum()
