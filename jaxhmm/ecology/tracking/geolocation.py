"""Where a tagged animal was, from what its tag measured and maps of the same quantities."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.ordering import as_list
from jaxhmm.distributions.special import log_complement, log_gamma
from jaxhmm.ecology.base import AbstractEcologicalModel, parameter
from jaxhmm.ecology.extents import largest_value
from jaxhmm.ecology.tracking.charts import Chart, Spread
from jaxhmm.host import Frozen, namespace, replace, special
from jaxhmm.idioms import stored
from jaxhmm.operators import SeparableStencil
from jaxhmm.parameters.links import POSITIVE

if TYPE_CHECKING:
    import pandas as pd

RELEASE = "cell of release"
MOST_REACH = 100  # cells
LOST_VARIANCE = 0.01  # the share of a step's that `max_step` may cut off


class Geolocation(AbstractEcologicalModel):
    """An animal that diffuses over the cells of a grid. The table has a row for each time step.

    Args:
        x, y: The centres of the cells along each axis, in projected coordinates.
        maps: By column of measurements, what it would be in each cell: `[y, x]`, or
            `[layers, y, x]` if that changes with time. Its error is normal.
        max_step: The farthest that the animal can go along an axis from one row to the next.
        land: `[y, x]`, True where it cannot be.
        up_to: The columns that lie anywhere from 0 up to their map, as a dive does to the seabed.
        diffusion: Half the variance of one step along each axis.
        sd: By column, that of its error.
        places: The two columns with the animal's x and y where they are known, as at its release
            and recapture, and empty elsewhere.
        layer: The column that says which layer of the maps holds in each row, counted from 0.
    """

    chart: Chart = eqx.field(static=True)
    maps: tuple[tuple[str, Frozen], ...] = eqx.field(static=True)
    up_to: tuple[str, ...] = eqx.field(static=True)
    reaches: tuple[int, ...] = eqx.field(static=True)
    """In cells, along x and y."""
    places: tuple[str, ...] = eqx.field(static=True)
    layer: str = eqx.field(static=True)
    n_states: int = eqx.field(static=True)
    observations: tuple[str, ...] = eqx.field(static=True)

    state_names: ClassVar[None] = None

    def __init__(
        self,
        x: Any,
        y: Any,
        maps: Mapping[str, Any],
        *,
        max_step: float,
        land: Any = None,
        up_to: str | Sequence[str] = (),
        diffusion: Any = None,
        sd: Mapping[str, Any] | None = None,
        places: Sequence[str] = ("x", "y"),
        layer: str = "day",
    ):
        self.chart = Chart.of(x, y, land)
        self.maps = tuple((name, self.chart.map(name, values)) for name, values in maps.items())
        self.up_to, self.places, self.layer = tuple(as_list(up_to)), tuple(places), layer
        self.n_states, self.observations = self.chart.land.host.size, (*maps, *places)
        for name in {*self.up_to, *(sd or {})} - maps.keys():
            raise ValueError(f"There is no map of {name!r}, only of {list(maps)}.")
        for name in self.up_to:
            if (dict(self.maps)[name].array <= 0).any():
                raise ValueError(f"The map of {name!r} must be positive wherever there is no land.")
        reaches = np.floor(max_step / np.abs(self.chart.widths) + 0.5)
        if not ((reaches >= 1) & (reaches <= MOST_REACH)).all():
            raise ValueError(
                f"max_step is {reaches[0]:g} cells along x and {reaches[1]:g} along y, but must be "
                f"from 1 to {MOST_REACH}."
            )
        self.reaches = tuple(map(int, reaches))
        self.own = (
            parameter("diffusion", POSITIVE, diffusion),
            *(parameter(f"{name}.sd", POSITIVE, (sd or {}).get(name)) for name in maps),
        )

    def positions(self, data: Any, **options: Unpack[DataOptions]) -> "pd.DataFrame":
        """For each row, the posterior means `x` and `y`, and the sds `sd_x` and `sd_y`."""
        import pandas as pd

        result = self.smooth(data, summary=Spread(self.chart), **options)
        if not np.isfinite(result.log_likelihood).all():
            raise ValueError("A track cannot reach its known places by steps up to max_step.")
        return pd.DataFrame(result.summary, columns=pd.Index(["x", "y", "sd_x", "sd_y"]))

    def initial(self, p: Any, row: Any) -> Array:
        is_sea = ~self.chart.land.load().ravel()
        is_release = jnp.arange(self.n_states) == row[RELEASE]
        return jnp.where(row[RELEASE] < 0, is_sea / is_sea.sum(), is_release)

    def transition(self, p: Any, row: Any) -> SeparableStencil:
        pairs = zip(self.chart.widths, self.reaches, strict=True)
        along_x, along_y = (_log_steps(2 * p.diffusion / width**2, reach) for width, reach in pairs)
        land = self.chart.land.host
        return SeparableStencil([along_y, along_x], land.shape, forbidden=land, log=True)

    def _mapped(self, name: str, row: Any) -> Array:
        values = stored(jnp.asarray(dict(self.maps)[name].array))
        return values if values.ndim == 1 else values[row[self.layer].astype(int)]

    def log_density(self, p: Any, row: Any) -> Array:
        cell = self.chart.cell(*(row[name] for name in self.places))
        logs = jnp.where(jnp.isnan(cell) | (jnp.arange(self.n_states) == cell), 0, -jnp.inf)
        for name, _ in self.maps:
            family = _log_up_to if name in self.up_to else norm.logpdf
            own = family(jnp.nan_to_num(row[name]), self._mapped(name, row), p[f"{name}.sd"])
            logs += jnp.where(jnp.isnan(row[name]), 0, own)
        return logs

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> dict[str, Array]:
        drawn = dict(zip(self.places, self.chart.centre(state), strict=True))
        for k, (name, _) in enumerate(self.maps):
            first, second = jax.random.split(jax.random.fold_in(key, k))
            share = jax.random.uniform(first) if name in self.up_to else 1
            error = p[f"{name}.sd"] * jax.random.normal(second)
            drawn[name] = share * self._mapped(name, row)[state] + error
        return drawn

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        x, y = (np.asarray(table.numbers(name)) for name in self.places)
        self.chart.check_places(table, x, y)
        for name, values in self.maps:
            if len(values.shape) == 2:
                self._check_layers(table, name, values.shape[0])
        release = np.nan_to_num(self.chart.cell(x, y), nan=-1)
        return super().encode(replace(table, computed=dict(table.computed) | {RELEASE: release}))

    def _check_layers(self, table: Table, name: str, count: int) -> None:
        layers = np.asarray(table.numbers(self.layer))
        is_wrong = ~np.isin(layers, np.arange(count)) & ~np.isnan(layers) & table.is_real
        if is_wrong.any():
            raise ValueError(
                f"The map of {name!r} has the layers 0 to {count - 1}, but column {self.layer!r} "
                f"has {layers[is_wrong][0]:g} at {table.first_place(is_wrong)}."
            )

    def with_stand_ins(self, table: Table) -> Table:
        """A simulation keeps the place of release, if there is one."""
        unknown = {x: np.full(table.shape, np.nan) for x in self.places if x not in table.columns}
        zeros = {name: np.zeros(table.shape) for name, _ in self.maps}
        return replace(table, computed=dict(table.computed) | unknown | zeros)

    def guesses(self, data: Sequences) -> dict[str, Any]:
        max_step = np.abs(np.multiply(self.reaches, self.chart.widths)).min()
        is_sea = ~self.chart.land.host.ravel()
        sds = {f"{name}.sd": 0.2 * values.array[..., is_sea].std() for name, values in self.maps}
        return sds | {"diffusion": (max_step / 5) ** 2 / 2}

    def doubt(self, data: Sequences) -> str | None:
        diffusion = largest_value(self, "diffusion", data)
        for width, reach in zip(self.chart.widths, self.reaches, strict=True):
            variance = np.float64(2 * diffusion / width**2)
            kept = np.exp(_log_steps(variance, reach)) @ np.arange(-reach, reach + 1) ** 2
            if kept < (1 - LOST_VARIANCE) * variance:
                return (
                    "Not converged: max_step cuts short the steps, whose sd is "
                    f"{np.sqrt(2 * diffusion):.3g}. Raise it to four times that or more."
                )
        return None


def _log_steps(variance: Any, reach: int) -> Any:
    """Of the moves from `-reach` to `reach` cells: the difference of two Poisson numbers of hops.

    Unlike a sampled Gaussian, that has the right variance even if steps are shorter than a cell.
    """
    net, back = abs(np.arange(-reach, reach + 1.0))[:, None], np.arange(reach**2 // 4 + 16.0)
    ways = -log_gamma(back + 1) - log_gamma(net + back + 1)
    log_sum = special(variance).logsumexp
    logs = log_sum(ways + (net + 2 * back) * namespace(variance).log(variance / 2), 1)
    return logs - log_sum(logs)


def _log_up_to(x: Array, limit: Array, sd: Array) -> Array:
    """The density of a uniform number from 0 to the limit, plus a normal error."""
    below_limit, below_zero = log_ndtr((limit - x) / sd), log_ndtr(-x / sd)
    return below_limit + log_complement(below_zero - below_limit) - jnp.log(limit)
