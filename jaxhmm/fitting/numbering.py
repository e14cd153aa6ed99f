"""The numbers of a fitted model's states, which the likelihood leaves open."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.objective import Penalty, log_prior
from jaxhmm.host import replace
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.layout import Kind
from jaxhmm.parameters.parameter import NoValueError


def _columns(values: Any, n_axes: int = 1) -> list[np.ndarray]:
    """One array with these first axes for each entry of an observation."""
    return list(np.moveaxis(np.reshape(values, (*np.shape(values)[:n_axes], -1)), -1, 0))


def given_ranks(model: HMM) -> np.ndarray | None:
    """The rank of each state's mean, if the user has given values that tell them apart."""
    for family in model.streams.families:
        try:
            plain = map_parameters(lambda p: replace(p, effects=()), family)
            means = next((x for x in _columns(plain.location()) if np.ptp(x)), None)
        except (NoValueError, NotImplementedError):
            continue
        if means is not None:
            return np.argsort(np.argsort(means, kind="stable"))
    return None


def _by_rising_means(families: Any, shape: tuple[int, int]) -> np.ndarray:
    """`[fits, states]`, by the streams' means, and where those are tied by their widths."""
    parts = [part for family in families for part in family.walk() if part.spread]
    pairs = [(f, f.location()) for f in families] + [(part, part.width()) for part in parts]
    keys = [np.broadcast_to(x, (*shape, *x.shape[x.ndim - own.event_ndim :])) for own, x in pairs]
    return np.lexsort([column for key in keys for column in _columns(key, 2)][::-1])


def is_exchangeable(model: AbstractModel) -> bool:
    return all(map(_is_symmetric, parameters_of(model)))


def _is_symmetric(parameter: Parameter) -> bool:
    """Whether it plainly treats all states alike."""
    has_zeros = np.isin(parameter.layout.kinds, (Kind.LOWEST, Kind.HIGHEST)).any()
    return not parameter.spec.state_axes or (parameter.is_unconstrained and not has_zeros)


def numbered(
    points: np.ndarray, given: Any, coordinates: Coordinates, penalty: Penalty | None
) -> np.ndarray:
    """Sort exchangeable states by their means. Match others to the given means, where allowed."""
    if not isinstance(given, HMM) or given.has_networks or not given.process.can_reorder:
        return points
    points, ranks = points.astype(np.float64), given_ranks(given)
    stack: Any = coordinates.model(points)
    with np.errstate(all="ignore"):
        orders = _by_rising_means(
            coordinates.typical(stack.streams.families), (len(points), given.n_states)
        )
        if penalty or not is_exchangeable(given):
            for k, point in enumerate(points):
                is_allowed = functools.partial(
                    _is_allowed, coordinates.finished(point), coordinates, penalty
                )
                orders[k] = _nearest_allowed(orders[k], ranks, bool(given.state_names), is_allowed)
        elif given.state_names and ranks is not None:
            orders = orders[:, ranks]
        for order in np.unique(orders, axis=0):
            chosen = (orders == order).all(1)
            if (order != np.arange(len(order))).any():
                reordered = _reordered(coordinates.finished(points[chosen]), order)
                points[chosen] = coordinates.vector(reordered, (chosen.sum(),))
    return points


def _reordered(model: AbstractModel, order: np.ndarray) -> AbstractModel:
    return map_parameters(lambda parameter: parameter.reordered(order), model)


def _nearest_allowed(
    rising: np.ndarray,
    ranks: np.ndarray | None,
    are_named: bool,
    is_allowed: Callable[[np.ndarray], bool],
) -> np.ndarray:
    states = np.arange(len(rising))
    groups, left = [], list(states)
    while left:
        first, *others = left
        swaps = [np.where(states == first, j, np.where(states == j, first, states)) for j in others]
        groups.append(np.array([first, *itertools.compress(others, map(is_allowed, swaps))]))
        left = [j for j in left if j not in groups[-1]]

    ranks = states if ranks is None or not (are_named or len(groups) > 1) else ranks
    order = rising[ranks]
    if not is_allowed(order):
        for group in groups:
            order[group[np.argsort(ranks[group])]] = rising[np.isin(rising, group)]
    return order


def _is_allowed(
    model: AbstractModel, coordinates: Coordinates, penalty: Penalty | None, order: np.ndarray
) -> bool:
    """Whether the constraints and priors read the same with the states in this order."""
    constrained = [p for p in parameters_of(model) if not _is_symmetric(p)]
    if not all(_can_reorder(p, order, coordinates.means(p)) for p in constrained):
        return False
    if not penalty and not model.has_priors:
        return True
    with jax.enable_x64(True):
        return bool(
            np.isclose(
                log_prior(_reordered(model, order), penalty), log_prior(model, penalty), 1e-10
            )
        )


def _can_reorder(parameter: Parameter, order: np.ndarray, means: tuple[Any, ...]) -> bool:
    # Made-up covariates, as real ones may average out where their rows do not.
    means = tuple(np.sqrt(2 + np.arange(len(own))) for own in means)

    def description(own: Parameter, order: np.ndarray) -> Iterator[np.ndarray]:
        yield from (own.in_order(order, x) for x in jax.tree.leaves(own.typical(means)))
        for effect in own.slope_effects:
            yield own.layout.relative(own.in_order(order, effect.layout.expand(effect.slopes)))

    wanted = description(parameter, order)
    reached = description(parameter.reordered(order), np.sort(order))
    return all(
        np.allclose(x, y, rtol=1e-9, atol=1e-12 * np.abs(x[np.isfinite(x)]).max(initial=0))
        for x, y in zip(wanted, reached, strict=True)
    )
