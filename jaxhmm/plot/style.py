"""What all pictures share: axes, the states' colours, and users' names as plain text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhmm.host import optional_module

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
STATE_COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#F0E442",
    "#000000",
)
INK, GREY, PALE, ALARM = "#222222", "#888888", "#DDDDDD", "#B2182B"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MOST_LEGEND_ENTRIES = 12


def axes_or_new(ax: "Axes | None", width: float = 6.4) -> "Axes":
    if ax is not None:
        return ax
    pyplot = optional_module("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(width, 3.6), layout="constrained")[1]


def state_colours(n_states: int) -> list[Any]:
    """More states than the palette has run along a scale, which is also safe."""
    if n_states <= len(STATE_COLOURS):
        return list(STATE_COLOURS[:n_states])
    viridis = optional_module("matplotlib", "plot").colormaps["viridis"]
    return list(map(tuple, viridis(np.linspace(0, 0.95, n_states))))


def state_labels(n_states: int, names: Sequence[str] | None) -> list[str]:
    return list(names or (f"state {state}" for state in range(n_states)))


def label_axes(ax: "Axes", x: str, y: str) -> "Axes":
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    return ax


def add_legend(ax: "Axes", entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Of artists and their names, beside the axes. Of too many, it shows an even choice."""
    if not entries:
        return
    shown = np.linspace(0, len(entries) - 1, min(len(entries), MOST_LEGEND_ENTRIES))
    artists, labels = zip(*(entries[round(k)] for k in shown), strict=True)
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # The names go in afterwards, as matplotlib would drop one that starts with an underscore.
    legend = ax.legend(artists, [" "] * len(labels), **place | options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)


def name_ticks(ax: "Axes", labels: Sequence[Any]) -> None:
    """At 0, 1, … along x."""
    texts = [str(label) for label in labels]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_crowded = sum(map(len, texts)) > 40
    ax.set_xticks(range(len(texts)), texts, **PLAIN, **(slant if is_crowded else {}))
