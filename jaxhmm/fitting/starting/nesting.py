"""Starting a model from the fit of a smaller one."""

from typing import Any

import jax
import numpy as np

from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.host import replace
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.effects import AbstractSlopes
from jaxhmm.parameters.links import REAL, SIMPLEX, Link

LOWEST_LOGIT = -20.0  # what the smaller model put on the boundary, the larger may need


def seeds_from(
    smaller: AbstractModel, model: AbstractModel, coordinates: Coordinates
) -> list[AbstractModel]:
    """The model at the other's values. With more states, one such for each state that may split."""
    n_old, n_new = smaller.n_states, model.n_states
    can_split = isinstance(model, HMM) and model.stream_digits(0) is None
    if type(smaller) is type(model) and not any(p.spec.state_axes for p in parameters_of(model)):
        n_old = n_new = 1  # the states may end at another bound, which no parameter knows of
    if n_old > n_new or (n_old < n_new and not can_split):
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
    olds, first = smaller.parameters, next(p for p in parameters_of(model) if p.is_estimated)

    def carry(parameter: Parameter) -> Parameter:
        old = olds.get(parameter.name)
        if old is None or not parameter.is_estimated or old.link != parameter.link:
            return parameter
        if parameter.network or old.network:
            shapes = [jax.tree.map(np.shape, own.effects) for own in (old, parameter)]
            return replace(parameter, effects=old.effects) if shapes[0] == shapes[1] else parameter
        eta = _taken(old, source, old.eta)
        if eta.shape != parameter.layout.shape:
            return parameter
        if parameter.link == SIMPLEX:
            eta = eta - eta.max(-1, keepdims=True)
            if eta.ndim == parameter.spec.state_axes and len(source) > smaller.n_states:
                # Copies of a state share its probability.
                eta = eta - np.log(np.bincount(source)[source])
        if parameter.link.is_probability:
            eta = np.clip(eta, LOWEST_LOGIT, -LOWEST_LOGIT)
        if parameter is first and len(source) > smaller.n_states:
            eta = _parted(eta, source, parameter.link)
        new = template.parameters[parameter.name].anchored(True).with_eta(eta)
        if not np.isfinite(new.coefficients).all():
            return parameter
        return new.with_slopes(lambda effect: _slopes(effect, new, old, source))

    with np.errstate(all="ignore"):
        return map_parameters(carry, model)


def _taken(old: Parameter, source: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Unless a state splits, a parameter need not have an entry for each."""
    return entries if len(source) == len(set(source)) else old.in_order(source, entries)


def _parted(eta: np.ndarray, source: np.ndarray, link: Link) -> np.ndarray:
    """Copies of a state must differ a little, or they would never part."""
    earlier = np.array([(source[:k] == state).sum() for k, state in enumerate(source)])
    sides = earlier - (np.bincount(source)[source] - 1) / 2
    unit = (np.ptp(eta) / len(source) or 1) if link == REAL else 0.5
    flat = eta.reshape(len(source), -1).copy()
    flat[:, 0] += 0.5 * unit * sides
    return flat.reshape(eta.shape)


def _slopes(
    effect: AbstractSlopes, new: Parameter, old: Parameter, source: np.ndarray
) -> np.ndarray:
    dense = np.zeros((len(effect.columns), *effect.layout.shape))
    for other in old.slope_effects:
        for column, slopes in zip(other.columns, other.layout.expand(other.slopes), strict=True):
            if column in effect.columns:
                dense[effect.columns.index(column)] += _taken(old, source, slopes)
    return effect.layout.average(new.layout.relative(dense))
