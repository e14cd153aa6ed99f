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
    by_mean, ranks = np.argsort(fitted.emissions.means(), kind="stable"), state_ranks(given)

    def allowed(order: np.ndarray) -> bool:
        return all(parameter.allows(order) for parameter in parameters_of(fitted))

    # A swap and a rotation generate every permutation.
    states = np.arange(fitted.n_states)
    exchangeable = allowed(np.roll(states, 1)) and allowed(np.r_[states[1::-1], states[2:]])
    order = by_mean if exchangeable or ranks is None else by_mean[ranks]
    if not allowed(order):
        return fitted
    return jax.tree.map(
        lambda p: p if p.is_fixed else p.reordered(order), fitted, is_leaf=is_parameter
    )
