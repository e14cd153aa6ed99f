"""Where the starts of a search ended."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = "x+v^sD*"


def start_values(
    values: ArrayLike, endings: Sequence[str], best: float, ax: "Axes | None" = None
) -> "Axes":
    """Draw how far each start ended from the `best` value, with a marker for each way to end."""
    ax, gaps = style.axes_or_new(ax), np.asarray(values, float) - best
    order = np.argsort(-np.where(np.isfinite(gaps), gaps, -np.inf), kind="stable")
    gaps, kinds, entries = gaps[order], np.array(endings)[order], []
    ax.axhline(0, color=style.PALE, zorder=1)
    for k, ending in enumerate(dict.fromkeys(kinds.tolist())):
        ranks = np.flatnonzero(kinds == ending)
        is_sound = ending == "converged"
        marker, colour = ("o", style.INK) if is_sound else (MARKERS[k % len(MARKERS)], style.GREY)
        (points,) = ax.plot(ranks + 1, gaps[ranks], marker, color=colour, markersize=4)
        entries.append((points, f"{ending} ({len(ranks)})"))
    ax.set_yscale("symlog", linthresh=1)
    drawn = np.r_[0, gaps[np.isfinite(gaps)]]
    ax.set_ylim(min(-1.2, 2 * drawn.min()), max(0.3, 2 * drawn.max()))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    style.add_legend(ax, entries)
    return style.label_axes(ax, "start, from the best", f"log-likelihood\nfrom {best:.2f}")
