"""Stays whose lengths need not be geometric."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.arithmetic import Log, Weights, log_softmax, safe_log, zero_if_impossible
from jaxhmm.data import Sequences
from jaxhmm.distributions import AbstractDistribution, Poisson
from jaxhmm.host import replace
from jaxhmm.kernels.stationary import log_stationary
from jaxhmm.limits import check_count, check_size
from jaxhmm.models.base import Counts, check_states
from jaxhmm.models.digits import Digits
from jaxhmm.models.extensions.expansion import AbstractExpansion, Columns
from jaxhmm.models.extensions.matrices import off_diagonal
from jaxhmm.models.hmm import HMM, Emissions
from jaxhmm.models.markov import initial_parameter
from jaxhmm.operators.ageing import Ageing
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.links import PROBABILITY, SIMPLEX
from jaxhmm.precision import is_traced

SHORTEST, LONGEST = 32, 4096  # of the expansions that a model chooses itself
MOST_STATES = 2**16
NEGLIGIBLE_TAIL = 1e-9
NEGLIGIBLE_CHANGE = 1e-4  # in the log-likelihood, and as a share of a mean stay


def log_hazards(family: AbstractDistribution, ages: int) -> tuple[Array, Array]:
    """`[states, ages]`: the log-probabilities that a stay of each age ends, and that it goes on."""
    dtype = jnp.result_type(*jax.tree.leaves(family))
    masses = family.log_mass(jnp.arange(ages + 2, dtype=dtype)[:, None])
    # Where the rest is too small to tell from rounding, the masses' own decay extends them.
    rest, smallest = 1 - jnp.exp(masses[:ages]).sum(0), jnp.finfo(dtype).eps ** 0.5
    decay = jnp.minimum(masses[-1] - zero_if_impossible(masses[-2]), -smallest)
    extended = jnp.minimum(masses[ages] - jnp.log(-jnp.expm1(decay)), jnp.log(smallest))
    tail = jnp.where(rest > smallest, safe_log(jnp.maximum(rest, 0)), extended)

    def younger(longer: Array, mass: Array) -> tuple[Array, tuple[Array, Array]]:
        alive = Log().add([mass, longer])
        leave = jnp.where(alive == -jnp.inf, 0, mass - zero_if_impossible(alive))
        return alive, (leave, longer - zero_if_impossible(alive))

    leave, stay = lax.scan(younger, tail, masses[:ages], reverse=True)[1]
    return leave.T, stay.T


class SemiMarkov(AbstractExpansion):
    dwell: Any
    """A family of counts, or the hazards as a parameter."""
    transition: Parameter
    initial: Parameter | None
    shape: tuple[int, int] = eqx.field(static=True)
    """The states, and the ages that are told apart."""
    is_stationary: bool = eqx.field(static=True)

    @property
    def reported(self) -> Digits:
        return Digits(self.shape, (0,))

    @property
    def moving(self) -> list[Parameter]:
        return [*parameters_of(self.dwell), self.transition]

    @property
    def starting(self) -> list[Parameter]:
        return parameters_of(self.initial)

    @property
    def n_values(self) -> int:
        return self.shape[0] * (2 * self.shape[1] + self.shape[0])

    @property
    def is_free(self) -> bool:
        return not isinstance(self.dwell, AbstractDistribution)

    def hazards(self) -> tuple[Array, Array]:
        return self.dwell.working if self.is_free else log_hazards(self.dwell, self.shape[1])

    def operator(self, columns: Columns) -> Ageing:
        leave, stay = self.hazards()
        stay, leave, jump = (
            Weights(x, is_log=True) for x in (stay, leave, self.transition.working)
        )
        return Ageing(stay=stay, leave=leave, jump=jump, shape=self.shape)

    def log_initial(self, columns: Columns) -> Array:
        assert self.initial is not None
        older = (0, 0), (0, self.shape[1] - 1)
        return jnp.pad(self.initial.working[:, None], older, constant_values=-jnp.inf).ravel()

    def log_visits(self) -> Array:
        """`[states, ages]`: how many rows a stay is expected to spend at each age."""
        leave, stay = self.hazards()
        reached = jnp.cumsum(jnp.pad(stay[:, :-1], ((0, 0), (1, 0))), 1)
        return reached.at[:, -1].add(-leave[:, -1])

    def log_stationary(self) -> Array:
        logs = log_stationary(self.transition.working)[:, None] + self.log_visits()
        return log_softmax(logs.reshape(-1, 1))[:, 0]

    def transition_value(self) -> Any:
        return self.transition.value

    def is_counted(self, parameter: Parameter) -> bool:
        return parameter is self.transition or parameter is self.dwell

    def information(self, counts: Counts) -> dict[str, Array]:
        own = super().information(counts)
        if self.is_free:
            ends, goes_on = counts.moves[self.dwell.name]
            spread = ends * goes_on / (ends + goes_on + jnp.finfo(ends.dtype).tiny)
            if not self.dwell.effects:
                spread = (ends + goes_on) * jnp.exp(sum(self.dwell.working))
            return own | {self.dwell.name: spread}
        stays = counts.moves["transition"].sum(1) + self.reported.fold(counts.first)
        return own | map_parameters(lambda p: replace(p, effects=()), self.dwell).informations(
            stays
        )

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        ends = 1 - np.diagonal(matrices, 0, 1, 2)
        if self.is_free:
            return {"transition": matrices, self.dwell.name: ends[..., None]}
        lengths = np.round(np.array([0.3, 1, 1.7])[:, None, None] * (1 / ends - 1))
        return {"transition": matrices} | self.dwell.estimates(lengths, np.ones(lengths.shape))

    def reported_moves(self, counts: Any) -> Any:
        stay, _, jump = counts
        return jump + stay.sum(-1, keepdims=True) * jnp.eye(self.shape[0], dtype=jump.dtype)


class SemiMarkovHMM(HMM):
    """An HMM in which each state has its own distribution for the length of a stay.

    Args:
        dwell: A family of counts, for the rows of a stay after its first: `jh.Poisson()` by
            default. Or `"free"`, or any parameter `[N, longest]`, for the probability that a stay
            ends after each of its rows.
        transition: `[N, N]` with a diagonal of 0: where a stay that ends leads.
        initial: That of a stay which begins in the first row; or `"stationary"`.
        longest: Stays that have lasted this many rows end at a constant rate. By default a fit
            raises it until that no longer matters.
    """

    process: SemiMarkov
    chooses_longest: bool = eqx.field(static=True)

    def __init__(
        self,
        n_states: int,
        emissions: Emissions,
        dwell: Any = None,
        transition: Any = None,
        initial: Any = None,
        *,
        longest: int | None = None,
        state_names: Sequence[str] | None = None,
    ):
        n, names = check_states(check_count("n_states", n_states, 2), state_names)
        if longest is not None:
            check_size("states", n * check_count("longest", longest), MOST_STATES, "Lower longest.")
        check_size("moves", n * n, MOST_STATES, "Use fewer states.")
        dwell, ages = _dwell(Poisson() if dwell is None else dwell, n, names, longest)
        first = initial_parameter(n, names, initial)
        jumps = off_diagonal("transition", SIMPLEX, transition, n, names)
        process = SemiMarkov(
            dwell=dwell,
            transition=jumps,
            initial=first,
            shape=(n, ages),
            is_stationary=first is None,
        )
        self._assemble(n, names, emissions, process)
        self.chooses_longest = longest is None and not self.process.is_free

    @property
    def dwell(self) -> Any:
        """The family, or the hazards."""
        return self.process.dwell.value if self.process.is_free else self.process.dwell

    @property
    def longest(self) -> int:
        return self.process.shape[1]

    @property
    def mean_dwell(self) -> Any:
        """The expected number of rows of a stay in each state."""
        return self.process.in_own_precision(_mean_dwell)

    def _with_longest(self, ages: int) -> Self:
        return replace(self, process=replace(self.process, shape=(self.n_states, ages)))

    def doubt(self, data: Sequences) -> str | None:
        if not self.chooses_longest:
            return None
        both, padded = (self, self._with_longest(2 * self.longest)), _of_a_common_size(data)
        means = [map_parameters(lambda p: replace(p, effects=()), own).mean_dwell for own in both]
        if np.allclose(means[0], means[1], NEGLIGIBLE_CHANGE):
            if data.n_steps <= self.longest and not self.process.is_stationary:
                return None
            if np.ptp([own.log_likelihood(padded) for own in both]) < NEGLIGIBLE_CHANGE:
                return None
        return (
            f"Not converged: stays of more than {self.longest:,} rows matter to the fit. "
            "Pass longest, to say from where on they may end at a constant rate."
        )

    def enlarged(self, data: Sequences) -> Self | None:
        can_grow = self.longest < min(LONGEST, MOST_STATES // (2 * self.n_states))
        return self._with_longest(2 * self.longest) if can_grow and self.doubt(data) else None


@jax.jit
def _mean_dwell(process: SemiMarkov) -> Array:
    return jnp.exp(process.log_visits()).sum(1)


def _of_a_common_size(data: Sequences) -> Sequences:
    """With unused rows, so that the data sets of `fit_each` share a few compilations."""
    n_rows, n_steps = (1 << (size - 1).bit_length() for size in (data.n_rows, data.n_steps))
    rows = data.in_float64().map_rows(lambda x: np.resize(x, (n_rows, *x.shape[1:])))
    return dataclasses.replace(rows, n_steps=n_steps)


def _dwell(
    given: Any, n: int, names: tuple[str, ...] | None, longest: int | None
) -> tuple[Any, int]:
    """The family or the hazards, and how many ages to tell apart."""
    if not isinstance(given, AbstractDistribution):
        is_bare = isinstance(given, str) and given == "free"
        hazards = Parameter.described("dwell.hazard", PROBABILITY, None if is_bare else given)
        ages = longest or (hazards.given_shape or (None,))[-1]
        if ages is None:
            raise ValueError("Free dwell times need longest: how many rows have their own hazard.")
        return hazards.sized((n, ages), names), ages
    family = given.sized(n, names).named("dwell.")
    parameters = parameters_of(family)
    if (
        not family.support.is_discrete
        or family.event_ndim
        or not all(p.spec.layout for p in parameters)
    ):
        raise ValueError(
            f"dwell must be a family of counts, such as jh.Poisson(), not {type(given).__name__}."
        )
    if longest or is_traced(family) or any(p.coefficients is None for p in parameters):
        return family, longest or SHORTEST
    plain, ages = map_parameters(lambda p: replace(p, effects=()), family), SHORTEST
    while ages < LONGEST and (1 - plain.cdf(np.float64(ages - 1))).max() > NEGLIGIBLE_TAIL:
        ages *= 2
    return family, ages
