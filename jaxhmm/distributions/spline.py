"""A density of any smooth shape: a sum of cubic B-splines whose log-weights change smoothly."""

import dataclasses
import functools
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Table
from jaxhmm.data.penalised import MOST_KNOTS
from jaxhmm.data.splines import by_stiffness
from jaxhmm.data.table import title
from jaxhmm.distributions.base import AbstractDistribution, Natural, Tails
from jaxhmm.distributions.continuous import Shape
from jaxhmm.distributions.discrete import look_up
from jaxhmm.distributions.moments import Average
from jaxhmm.distributions.supports import REALS, Support
from jaxhmm.host import namespace, replace
from jaxhmm.parameters.links import Link, log, log_softmax
from jaxhmm.parameters.shrinkage import Shrinkage
from jaxhmm.precision import is_traced

FEWEST_BUMPS = 6
ORDER = 3  # of the log-weights' differences that are penalised; the smoothest shape is then normal
MARGIN = 0.1  # of the data's range, beyond it on each side
NARROWEST = 0.77  # a state's sd in cell widths; two bumps alone have up to 0.76
BISECTIONS = 52

# The four bumps that cover a cell, as polynomials in the place within it, highest power first.
BUMPS = np.array([[-1, 3, -3, 1], [3, -6, 0, 4], [-3, 3, 3, 1], [1, 0, 0, 0]]) / 6
AREAS = np.array([np.polyint(bump) for bump in BUMPS])


class Shapes(Link):
    """Coefficients of logits, which for a narrow state are large."""

    def longest_step(self, shape: tuple[int, ...]) -> Any:
        return 30.0


@functools.cache
def _shapes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """`[bumps, columns]` of log-weights, from the least rough, and their stiffness."""
    centred = (np.eye(size) - 1 / size)[:, 1:]
    differences = np.diff(centred, ORDER, axis=0)
    roughness, moments = differences.T @ differences, centred.T @ centred / size
    mixing, stiffness = by_stiffness(roughness, moments, ORDER - 1)
    return centred @ mixing, stiffness


@functools.cache
def _within_cells(size: int, power: int) -> np.ndarray:
    """`[bumps, cells]`: the integral of each bump times this power of the place within a cell."""
    integrals = BUMPS @ (1 / (power + np.arange(4, 0, -1)))
    return sum(own * np.eye(size, size - 3, -k) for k, own in enumerate(integrals))  # pyright: ignore[reportReturnType]


def _times(vectors: Any, matrix: np.ndarray) -> Any:
    """Unlike `@`, it has its full precision on a GPU."""
    return (vectors[..., None] * matrix.astype(vectors.dtype)).sum(-2)


class Spline(AbstractDistribution):
    """For a shape that no other family has. A fit estimates each state's smoothness.

    Args:
        k: The number of B-splines, spread evenly from `lower` to `upper`.
        lower: Where the density ends. By default that is a tenth of the data's range below them,
            but not below 0 unless the data are.
        upper: Likewise above.
    """

    coefficients = Natural(Shapes("identity"), axes=1)
    k: int = eqx.field(static=True)
    limits: tuple[Any, Any] = eqx.field(static=True)

    def __init__(self, k: int = 25, lower: float | None = None, upper: float | None = None):
        if not isinstance(k, int) or not FEWEST_BUMPS <= k <= MOST_KNOTS:
            raise ValueError(
                f"k must be a whole number from {FEWEST_BUMPS} to {MOST_KNOTS}, not {k!r}."
            )
        self.k, self.limits = k, _checked(lower, upper)
        super().__init__()

    def length(self) -> int:
        return self.k - 1

    def sized(
        self, n_states: int, names: tuple[str, ...] | None, length: int | None = None
    ) -> Self:
        new = super().sized(n_states, names, length)
        own = new.parameters["coefficients"]
        shrinkage = own.shrinkage or Shrinkage.unknown(_shapes(self.k)[1], n_states)
        return replace(new, parameters={"coefficients": replace(own, shrinkage=shrinkage)})

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        x, (lower, upper) = super().read(table, columns)[1], self.limits
        if lower is not None and upper is not None:
            return self, x
        if is_traced((x, table.lengths)):
            raise ValueError("Spline needs concrete data for its limits: use jh.initialize.")
        seen = np.asarray(x)[np.isfinite(x) & table.is_real]
        if not len(seen) or not np.ptp(seen):
            raise ValueError(f"{title(columns[0])} must vary for a Spline to find its limits.")
        margin, floor = MARGIN * np.ptp(seen), 0 if seen.min() >= 0 else -np.inf
        lower = max(seen.min() - margin, floor) if lower is None else lower
        upper = seen.max() + margin if upper is None else upper
        return replace(self, limits=_checked(lower, upper)), x

    @property
    def support(self) -> Support:  # pyright: ignore[reportIncompatibleVariableOverride]
        lower, upper = self.limits
        if lower is None or upper is None:
            return REALS
        return dataclasses.replace(
            REALS,
            description=f"numbers between its limits, lower={lower:g} and upper={upper:g}",
            contains=lambda x: (x >= lower) & (x <= upper),
            lower=lower,
            upper=upper,
            stand_in=(lower + upper) / 2,
        )

    @property
    def _cell_width(self) -> float:
        return (self.limits[1] - self.limits[0]) / (self.k - 3)

    def _locate(self, x: Any) -> tuple[Any, Any]:
        """The cell, and the place within it from 0 to 1."""
        xp, place = namespace(x), (x - self.limits[0]) / self._cell_width
        cell = xp.clip(xp.floor(place), 0, self.k - 4)
        return cell, xp.clip(place - cell, 0, 1)

    def derive(self) -> Any:
        """The logarithms of the bumps' heights, under which the area is 1 for cells of width 1."""
        log_areas = np.log(_within_cells(self.k, 0).sum(1)).astype(self.coefficients.dtype)
        logits = _times(self.coefficients, _shapes(self.k)[0].T) + log_areas
        return log_softmax(logits[..., None])[..., 0] - log_areas

    def features(self, x: Any) -> tuple[Any, ...]:
        cell, place = self._locate(x)
        return cell, *_polynomials(BUMPS, place)

    def _log_sum(self, cell: Array, factors: Any) -> Array:
        """Of the heights of a cell's four bumps, each times a factor."""
        logs = [look_up(self.constants, cell + k) for k in range(4)]
        peak = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
        return peak + log(
            sum(x * jnp.exp(own - peak) for x, own in zip(factors, logs, strict=True))
        )

    def log_density(self, x: Array, *features: Any) -> Array:
        return self._log_sum(features[0], features[1:]) - float(np.log(self._cell_width))

    def _masses(self) -> Any:
        """Of the cells."""
        return _times(namespace(self.constants).exp(self.constants), _within_cells(self.k, 0))

    def log_tails(self, x: Array) -> Tails:
        (cell, place), masses = self._locate(x), self._masses()
        earlier = np.tri(self.k - 3, k=-1).T
        before, after = (look_up(_times(masses, own), cell) for own in (earlier, earlier.T))
        # The bumps mirror each other, so the upper tail needs no subtraction.
        below = self._log_sum(cell, _polynomials(AREAS, place))
        above = self._log_sum(cell, _polynomials(AREAS, 1 - place)[::-1])
        return jnp.logaddexp(log(before), below), jnp.logaddexp(log(after), above)

    def draw(self, key: PRNGKeyArray, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        cell = jax.random.categorical(first, log(self._masses()), shape=shape)
        whole = self._log_sum(cell, AREAS.sum(1).tolist())
        wanted = whole + jnp.log(jax.random.uniform(second, shape))

        def halve(turn: Array, place: Array) -> Array:
            trial = place + 0.5 ** (turn + 1)
            is_short = self._log_sum(cell, _polynomials(AREAS, trial)) < wanted
            return jnp.where(is_short, trial, place)

        place = lax.fori_loop(0, BISECTIONS, halve, jnp.zeros_like(wanted))
        return jnp.clip(self.limits[0] + (cell + place) * self._cell_width, *self.limits)

    def _moment(self, power: int) -> Any:
        """Of the place in cell widths."""
        cells = np.arange(self.k - 3)
        terms = (
            math.comb(power, own) * cells ** (power - own) * _within_cells(self.k, own)
            for own in range(power + 1)
        )
        return (namespace(self.constants).exp(self.constants) * np.sum(list(terms), (0, 2))).sum(-1)

    def means(self) -> Any:
        return self.limits[0] + self._moment(1) * self._cell_width

    def doubt(self) -> str | None:
        """A state that would be narrower than a B-spline has no best coefficients."""
        for state in np.flatnonzero(self._moment(2) - self._moment(1) ** 2 < NARROWEST**2):
            return (
                f"Not converged: state {state} of {self.parameters['coefficients'].name} is too "
                f"narrow for B-splines that lie {self._cell_width:.3g} apart. Raise k, or "
                "transform the data so that the states have like widths."
            )
        return None

    def guess(self, x: Any, average: Average) -> dict[str, Any]:
        """Normal shapes."""
        mean, sd = average.mean_and_sd((x - self.limits[0]) / self._cell_width)
        z = (np.arange(self.k) - 1 - mean[..., None]) / np.maximum(sd, 1)[..., None]
        return {"coefficients": -0.5 * z**2 @ _shapes(self.k)[0] / self.k}

    def information(self) -> dict[str, Any]:
        shares = jnp.exp(self.constants) * _within_cells(self.k, 0).sum(1)
        columns = _shapes(self.k)[0]
        centred = columns - _times(shares, columns)[..., None, :]
        return {"coefficients": (shares[..., None] * centred**2).sum(-2)}


def _polynomials(table: np.ndarray, place: Any) -> list[Any]:
    """Those of the bumps or of their areas, which rounding must not make negative."""
    xp = namespace(place)
    return [xp.maximum(xp.polyval(xp.asarray(own, place.dtype), place), 0) for own in table]


def _checked(lower: Any, upper: Any) -> tuple[Any, Any]:
    limits = tuple(None if x is None else float(x) for x in (lower, upper))
    given = [x for x in limits if x is not None]
    if not np.isfinite(given).all() or (np.diff(given) <= 0).any():
        raise ValueError(f"Spline needs finite limits with lower under upper, not {limits}.")
    return limits[0], limits[1]
