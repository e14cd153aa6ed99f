"""Starting a model from the fit of a smaller one."""

from typing import Any

import jax
import numpy as np

from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.host import replace
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.effects import AbstractSlopes
from jaxhmm.parameters.links import REAL, SIMPLEX

LOWEST_LOGIT = -20.0  # what the smaller model put on the boundary, the larger may need


def seeds_from(
    smaller: AbstractModel, model: AbstractModel, coordinates: Coordinates
) -> list[AbstractModel]:
    """The model at the other's values. With more states, one such for each state that may split."""
    n_old, n_new = smaller.n_states, model.n_states
    if n_old > n_new or (n_old < n_new and not isinstance(model, HMM)):
        raise ValueError(f"init has {n_old} states, so it cannot start a model with {n_new}.")
    if not smaller.parameters.keys() & model.parameters.keys() - {"transition", "initial"}:
        raise ValueError(
            f"init shares no parameter with the model: it has {list(smaller.parameters)}, and the "
            f"model {list(model.parameters)}."
        )
    extras = np.arange(n_new - n_old)
    sources = [
        np.r_[:n_old, (first + extras) % n_old] for first in range(n_old if len(extras) else 1)
    ]
    return [_seed(smaller, model, coordinates.template, source) for source in sources]


def _seed(smaller: Any, model: Any, template: AbstractModel, source: np.ndarray) -> AbstractModel:
    """State k of the model takes the values of the smaller one's state `source[k]`."""
    olds, copies = smaller.parameters, np.bincount(source)[source]
    # Copies of a state must differ a little, or they would never part.
    sides = (
        np.array([(source[:k] == state).sum() for k, state in enumerate(source)]) - (copies - 1) / 2
    )
    parted = next(p.name for p in parameters_of(model) if p.is_estimated)

    def carry(parameter: Parameter) -> Parameter:
        old, axes = olds.get(parameter.name), parameter.spec.state_axes
        if old is None or not parameter.is_estimated or old.link != parameter.link:
            return parameter
        if parameter.network or old.network:
            shapes = [jax.tree.map(np.shape, own.effects) for own in (old, parameter)]
            return replace(parameter, effects=old.effects) if shapes[0] == shapes[1] else parameter
        index = np.ix_(*[source] * axes)
        eta = old.eta[index]
        if eta.shape != parameter.layout.shape:
            return parameter
        if parameter.link == SIMPLEX:
            eta = np.maximum(eta - eta.max(-1, keepdims=True), LOWEST_LOGIT)
            eta = eta - np.log(copies) if eta.ndim == axes else eta
        if parameter.name == parted and sides.any():
            unit = np.ptp(eta) / len(source) or 1 if parameter.link == REAL else 0.5
            eta = eta + 0.5 * unit * (
                sides.reshape(-1, *[1] * (eta.ndim - 1))
                * (np.arange(eta[0].size) == 0).reshape(eta[0].shape)
            )
        filled = template.parameters[parameter.name].anchored(True)
        new = filled.with_eta(
            np.clip(eta, -1e300, 1e300)
            if not parameter.link.is_probability
            else np.clip(eta, LOWEST_LOGIT, -LOWEST_LOGIT)
        )
        return (
            new.with_slopes(lambda effect: _slopes(effect, new, old, index))
            if np.isfinite(new.coefficients).all()
            else parameter
        )

    with np.errstate(all="ignore"):
        return map_parameters(carry, model)


def _slopes(
    effect: AbstractSlopes, new: Parameter, old: Parameter, index: tuple[Any, ...]
) -> np.ndarray:
    dense = np.zeros((len(effect.columns), *effect.layout.shape))
    for other in old.slope_effects:
        for column, slopes in zip(other.columns, other.layout.expand(other.slopes), strict=True):
            if column in effect.columns:
                dense[effect.columns.index(column)] += slopes[index]
    return effect.layout.average(new.layout.relative(dense))
