"""Chains whose state is the number of animals at a site, up to a bound."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.table import end_to_end
from jaxhmm.distributions.special import log_gamma, times_log
from jaxhmm.distributions.supports import COUNTS, Support
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.extents import largest_value
from jaxhmm.ecology.sites.survey_table import Survey
from jaxhmm.ecology.sites.surveys import AbstractSurveyModel, over_sites, survey_columns
from jaxhmm.host import replace
from jaxhmm.kernels.jobs import SmoothResult
from jaxhmm.limits import check_count, check_size
from jaxhmm.operators import Banded
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.links import POSITIVE, PROBABILITY, log
from jaxhmm.parameters.quantities import Quantities
from jaxhmm.precision import in_precision_of, is_traced

MOST_CLOSED, MOST_OPEN = 2**14 - 1, 2**9 - 1  # animals; an open Γ is a product of full matrices
MEANS = ("abundance", "recruitment")
AT_BOUND = 1e-6
"""How many sites and seasons may be expected at the bound. The likelihood lacks about as much."""


class AbstractAbundance(AbstractSurveyModel):
    """Poisson abundance, to which in an open population survival and recruitment happen."""

    chooses_bound: bool = eqx.field(static=True)

    support: ClassVar[Support] = COUNTS

    def _describe(self, site: str | Sequence[str], season: str | None, bound: int | None) -> None:
        self.columns, self.state_names = survey_columns(site, season), None
        self.chooses_bound = bound is None
        self.n_states = 1 if bound is None else 1 + check_count("max_abundance", bound)
        check_size("animals at a site", self.max_abundance, self.limit, "Lower max_abundance.")

    @property
    def max_abundance(self) -> int:
        return self.n_states - 1

    @property
    def limit(self) -> int:
        return MOST_CLOSED if self.columns.season is None else MOST_OPEN

    # δ, Γ and P

    @abc.abstractmethod
    def log_chances(self, p: Any, row: Any) -> tuple[Array, Array]:
        """Of an animal being counted, `[columns, visits]`, and of it being in no count made."""

    def initial(self, p: Any, row: Any) -> Array:
        return self._poisson(p.abundance)

    def transition(self, p: Any, row: Any) -> Any:
        if self.columns.season is None:
            return Banded(jnp.ones(1), [0], self.n_states)
        before, after = jnp.indices((self.n_states, self.n_states))
        (survives, dies), deaths = p.log_of("survival"), jnp.maximum(before - after, 0)
        logs = (
            self._log_factorial(before) - self._log_factorial(after) - self._log_factorial(deaths)
        )
        logs += times_log(after, survives) + times_log(deaths, dies)
        survivors = jnp.exp(jnp.where(after <= before, logs, -jnp.inf))
        recruits = jnp.where(after >= before, self._poisson(p.recruitment)[after - before], 0)
        return jnp.matmul(survivors, recruits, precision="highest")

    def _log_factorial(self, numbers: Array) -> Array:
        return jnp.asarray(log_gamma(np.arange(self.n_states) + 1.0))[numbers.astype(int)]

    def _poisson(self, mean: Array) -> Array:
        numbers = jnp.arange(self.n_states)
        return jnp.exp(times_log(numbers, log(mean)) - mean - self._log_factorial(numbers))

    def log_density(self, p: Any, row: Any) -> Array:
        """Each visit's counts, and the animals left over, are multinomial."""
        counts = jnp.nan_to_num(jnp.stack([row[name] for name in self.observations]))
        counted, missed = self.log_chances(p, row)
        of_counts = times_log(counts, counted) - self._log_factorial(counts)
        animals, totals = jnp.arange(self.n_states)[:, None], counts.sum(0)
        others = jnp.maximum(animals - totals, 0)
        ways = self._log_factorial(animals) - self._log_factorial(others)
        logs = of_counts.sum() + (ways + times_log(others, missed)).sum(1)
        return jnp.where((animals >= totals).all(1), logs, -jnp.inf)

    # The bound

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        if table.options.get("known_states") is not None:
            raise ValueError("A model of abundance takes no known_states.")
        model, data = AbstractSurveyModel.encode(self._above_counts(table), table)
        if not self.chooses_bound or not model.has_values or is_traced(model):
            return model, data  # pyright: ignore[reportReturnType]
        covering = model._covering(data)
        if covering is None:
            raise ValueError(
                f"These values give sites more than the limit of {self.limit:,} animals."
            )
        return covering, data

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        model, data = super().encode_unobserved(table)
        must_hold, whole = not self.chooses_bound, data
        if not isinstance(table, Survey):  # the seasons to come, for a forecast
            lengths = np.array([len(self.columns.seasons) + table.n_steps])
            must_hold, whole = True, super().encode_unobserved(Table({}, **end_to_end(lengths)))[1]
        if must_hold and replace(model, n_states=self.n_states)._reaches_bound(whole):
            raise ValueError(
                f"These values give sites more than {self.max_abundance} animals. "
                "Raise max_abundance."
            )
        return model, data

    def prepare(self, data: Any, **options: Unpack[DataOptions]) -> Sequences:
        model, sequences = self.encode(self.read(data, options))
        if model.n_states != self.n_states:
            raise ValueError(
                f"These data need a max_abundance of {model.max_abundance}. Give that, or use the "
                "model that jh.initialize(model, data) returns."
            )
        return sequences

    def _above_counts(self, table: Table) -> Self:
        """With a first bound, which would do if half of the animals were seen."""
        totals = np.nansum([table.numbers(name) for name in self.observations], 0)
        most, allowed = totals.max(), self.limit if self.chooses_bound else self.max_abundance
        if most > allowed:
            assert table.visits is not None
            raise ValueError(
                f"{most:,.0f} animals were counted at {table.visits.place(totals.argmax())}, but "
                f"{'the limit' if self.chooses_bound else 'max_abundance'} is {allowed:,}."
            )
        return self._with_room_for(2 * most) if self.chooses_bound else self

    def _with_room_for(self, mean: float) -> Self:
        """With a power of two of states, so that few sizes are ever compiled."""
        wanted = 2 ** int(np.ceil(np.log2(mean + 5 * np.sqrt(mean) + 10)))
        if wanted <= self.n_states:
            return self
        return replace(self, n_states=min(wanted, self.limit + 1))

    def _reaches_bound(self, data: Sequences) -> bool:
        """Given the counts, or without them, as in a simulation or a total over the sites."""
        weights = 1 if data.weights is None else np.repeat(data.weights, data.lengths)
        given, alone = (
            in_precision_of(data.widest, _at_bound, self, own)
            for own in (data, self.unobserved(data))
        )
        expected = max(np.sum(weights * own.summary) for own in (given, alone))
        # Far enough beyond the bound, all the probabilities up to it round to 0.
        return bool(expected > AT_BOUND or np.isneginf(alone.log_likelihood).any())

    def _covering(self, data: Sequences) -> Self | None:
        """The model with a bound that it does not reach; None if that is past the limit."""
        mean = max(largest_value(self, p.name, data) for p in self.own if p.name in MEANS)
        if mean > self.limit:
            return None
        model, growth = self._with_room_for(mean), 4 if self.columns.season is None else 2
        while model._reaches_bound(data):
            if model.max_abundance >= self.limit:
                return None
            model = replace(model, n_states=min(growth * model.n_states, self.limit + 1))
        return model

    def enlarged(self, data: Sequences) -> Self | None:
        model = self._covering(data) if self.chooses_bound else None
        return None if model is None or model.n_states == self.n_states else model

    def doubt(self, data: Sequences) -> str | None:
        if not self._reaches_bound(data):
            return super().doubt(data)
        return (
            f"Not converged: the estimates depend on max_abundance, now {self.max_abundance:,}, "
            f"which may be up to {self.limit:,}. If they grow with it, the counts cannot tell "
            "abundance from detection."
        )

    def derived(self, data: Sequences) -> list[Quantities]:
        totals = over_sites(data, self.projected(data)) @ jnp.arange(self.n_states, dtype=float)
        return [*super().derived(data), self.by_season("total_abundance", POSITIVE, totals)]

    def guesses(self, data: Sequences) -> dict[str, Any]:
        counts = np.stack(list(self.observed_columns(data).values()))
        mean = 2 * np.nansum(counts) / np.isfinite(counts).any(0).sum() + 0.1
        return {"abundance": mean, "survival": 0.7, "recruitment": 0.3 * mean}


@jax.jit
def _at_bound(model: AbstractAbundance, data: Sequences) -> SmoothResult:
    return model.smooth(data, summary=_last)


def _last(probs: Array) -> Array:
    return probs[-1]


def open_population(abundance: Any, survival: Any, recruitment: Any) -> tuple[Parameter, ...]:
    return (
        parameter("abundance", POSITIVE, abundance),
        parameter("survival", PROBABILITY, survival),
        parameter("recruitment", POSITIVE, recruitment),
    )
