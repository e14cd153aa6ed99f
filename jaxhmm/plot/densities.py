"""The states' densities over a histogram."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GRID = 400
MOST_BINS = 80
MOST_MARKED = 40  # whole numbers; the probabilities of more are drawn as a curve
BULK = (0.005, 0.995)
REACH = 0.5  # of the bulk's width; values farther out would squeeze it into a few bins
HEADROOM = 1.6  # of the histogram's height; a density may be infinite


class Bins(NamedTuple):
    """Where a histogram is counted, and where densities are drawn."""

    edges: np.ndarray
    grid: np.ndarray
    is_discrete: bool
    log: bool

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        count: int | None,
        is_discrete: bool,
        log: bool,
        span: tuple[float, float] | None = None,
    ) -> "Bins":
        """For finite values, over their own range by default."""
        if log and (is_discrete or values.min() <= 0):
            raise ValueError("A logarithmic axis needs continuous values that are all positive.")
        scaled = np.log10(values) if log else values
        lower, upper = span or _span(scaled)
        count = count or int(np.clip(2.5 * len(values) ** (1 / 3), 10, MOST_BINS))
        if is_discrete:
            lower, upper = np.floor(lower), np.ceil(upper)
            size = upper - lower + 1
            width = 1 if size <= MOST_MARKED else np.ceil(size / count)
            grid = np.arange(lower, upper + 1, np.ceil(size / GRID))
            return cls(np.arange(lower, upper + width + 0.5, width) - 0.5, grid, True, False)
        if lower == upper:
            lower, upper = lower - (abs(lower) or 1) / 2, upper + (abs(upper) or 1) / 2
        # The grid avoids the ends, where a value may have a probability of its own.
        fine = np.linspace(lower, upper, 2 * GRID + 1)[1::2]
        edges = np.linspace(lower, upper, count + 1)
        if not log:
            return cls(edges, fine, False, False)
        edges = 10**edges
        edges[[0, -1]] *= 1 - 1e-12, 1 + 1e-12  # so that rounding loses no extreme
        return cls(edges, 10**fine, False, True)


def _span(values: np.ndarray) -> tuple[float, float]:
    lower, upper = np.quantile(values, BULK)
    reach = REACH * (upper - lower) or np.inf
    return max(values.min(), lower - reach), min(values.max(), upper + reach)


def state_densities(
    bins: Bins,
    shares: np.ndarray,
    densities: np.ndarray,
    ax: "Axes | None" = None,
    *,
    state_names: Sequence[str] | None = None,
    categories: Sequence[Any] | None = None,
) -> "Axes":
    """Draw each bin's share of the observations, and densities `[grid, states]` with their sum.

    Each state's density must already be weighted by its share of the rows.
    """
    ax, n_states = style.axes_or_new(ax), densities.shape[1]
    widths = np.diff(np.log10(bins.edges) if bins.log else bins.edges)
    if bins.log:
        densities = densities * bins.grid[:, None] * np.log(10)
        ax.set_xscale("log")
    heights, total = shares / widths, densities.sum(1)
    entries: list[tuple[Any, str]] = [
        (ax.stairs(heights, bins.edges, fill=True, color=style.PALE), "observed")
    ]
    is_marked = categories or (bins.is_discrete and len(bins.grid) <= MOST_MARKED)
    look: dict[str, Any] = {
        "marker": "o" if is_marked else "",
        "ms": 4,
        "linestyle": "" if categories else "-",
    }
    colours, labels = style.state_colours(n_states), style.state_labels(n_states, state_names)
    for curve, colour, label in zip(densities.T, colours, labels, strict=True):
        entries.append((ax.plot(bins.grid, curve, color=colour, **look)[0], label))
    look = {"marker": "_", "ms": 14, "linestyle": ""} if categories else {"linestyle": "--"}
    (line,) = ax.plot(bins.grid, total, color=style.INK, linewidth=1, **look)
    style.add_legend(ax, [*entries, (line, "total")])
    ax.set_ylim(0, 1.05 * np.clip(np.nanmax(total), heights.max(), HEADROOM * heights.max()))
    if categories:
        style.name_ticks(ax, categories)
    elif bins.is_discrete:
        ax.locator_params("x", integer=True)
    density = "density per decade" if bins.log else "density"
    ax.set_ylabel("probability" if bins.is_discrete else density)
    return ax
