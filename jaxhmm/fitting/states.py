"""Looking at a fitted model's states: whether one has collapsed, and how to number them."""

import jax
import numpy as np

from jaxhmm.fitting.starts import state_ranks
from jaxhmm.models import HMM
from jaxhmm.parameters.base import is_parameter, parameters_of

REACH = 8  # standard deviations, beyond which an observation no longer holds a state open
ROUNDING = 1e-12  # values this close, like 0.1 + 0.2 and 0.3, are one value


class CollapseCheck:
    """Finds states that sit on one observed value, where the likelihood grows without bound."""

    def __init__(self, model: HMM, values: np.ndarray):
        family = model.emissions
        can_collapse = family.spread is not None and not family.parameters[family.spread].is_fixed
        self._distinct = np.unique(values[~np.isnan(values)]) if can_collapse else None

    def __call__(self, model: HMM) -> dict[int, float]:
        """The collapsed states, with the value that each sits on."""
        distinct = self._distinct
        if distinct is None:
            return {}
        mean, sd = model.emissions.means(), model.emissions.sds()
        first = np.searchsorted(distinct, mean - REACH * sd)
        end = np.searchsorted(distinct, mean + REACH * sd, side="right")
        lowest, highest = distinct.take([first, end - 1], mode="clip")
        typical = np.abs(distinct[[len(distinct) // 4, len(distinct) * 3 // 4]]).mean()
        is_one_value = highest - lowest <= ROUNDING * (np.abs(mean) + typical)
        collapsed = (
            (end > first) & is_one_value & (np.abs(lowest - mean) <= sd / 2 + highest - lowest)
        )
        return {int(state): float(lowest[state]) for state in np.flatnonzero(collapsed)}


def numbered(fitted: HMM, given: HMM) -> HMM:
    """Sort exchangeable states by their means. Match others to the given means, where allowed."""
    means, ranks = fitted.emissions.means(), state_ranks(given)
    states, parameters = np.arange(fitted.n_states), parameters_of(fitted)

    def allowed(order: np.ndarray) -> bool:
        return all(parameter.allows(order) for parameter in parameters)

    groups, left = [], list(states)
    while left:
        swaps = [
            np.where(states == left[0], j, np.where(states == j, left[0], states)) for j in left
        ]
        groups.append(np.array([j for j, swap in zip(left, swaps, strict=True) if allowed(swap)]))
        left = [j for j in left if j not in groups[-1]]

    ranks = states if ranks is None or len(groups) == 1 else ranks
    order = np.argsort(means, kind="stable")[ranks]
    if not allowed(order):
        for group in groups:
            order[group[np.argsort(ranks[group])]] = group[np.argsort(means[group], kind="stable")]
    return jax.tree.map(
        lambda p: p if p.is_fixed else p.reordered(order), fitted, is_leaf=is_parameter
    )
