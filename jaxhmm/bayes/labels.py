"""Undoing label switching: each draw's states take the numbers of the fit's that they resemble."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxhmm.bayes.space import Space
from jaxhmm.fitting.results.uncertainty import model_at
from jaxhmm.parameters import Parameter, map_parameters, parameters_of
from jaxhmm.parameters.links import ANGLE, SIMPLEX

ROUNDS = 3
SAME = 1e-9  # relative, in the log-posterior


def relabelled(
    space: Space, fitted: np.ndarray, points: np.ndarray, log_density: Callable[[np.ndarray], float]
) -> np.ndarray:
    """Points `[draws, coefficients]`, reordered where that leaves the `log_density` as it is.

    Sorting the states by their means would itself switch those that differ in something else.
    """
    features = _features(space, np.vstack([fitted, points]))
    if features is None:
        return points
    orders, points = _nearest_orders(features[0], features[1:]), points.copy()
    for order in np.unique(orders, axis=0):
        if (order == np.arange(len(order))).all():
            continue
        chosen = np.flatnonzero((orders == order).all(1))
        first = points[chosen[0]]
        if np.isclose(log_density(_reordered(space, first, order)), log_density(first), SAME, SAME):
            points[chosen] = [_reordered(space, point, order) for point in points[chosen]]
    return points


def _reordered(space: Space, point: Any, order: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # an order that the constraints forbid gives NaN
        return space.point(map_parameters(lambda p: p.reordered(order), model_at(space, point)))


def _features(space: Space, points: np.ndarray) -> np.ndarray | None:
    """`[points, states, features]`: each state's own parameters, at typical covariates."""
    model, features = space.model(points), []
    parameters = [p for p in parameters_of(model) if p.spec.state_axes]
    if any(set(p.layout.shape[: p.spec.state_axes]) != {model.n_states} for p in parameters):
        return None  # its states are made of those of several chains
    for parameter in filter(_describes_states, parameters):
        typical = parameter.typical(space.means(parameter)).value
        values = np.broadcast_to(typical, (len(points), *parameter.layout.shape))
        features += [np.cos(values), np.sin(values)] if parameter.link == ANGLE else [values]
        for effect in parameter.unshrunk.slope_effects:
            features.append(np.moveaxis(effect.layout.expand(effect.slopes), 1, -1))
    flat = [x.reshape(len(points), model.n_states, -1) for x in features]
    return np.concatenate(flat, -1) if flat else None


def _describes_states(parameter: Parameter) -> bool:
    """Not δ or Γ. Where the data say little of those, they would sort the draws by chance."""
    is_initial = parameter.link == SIMPLEX and len(parameter.layout.shape) == 1
    is_by_state = parameter.spec.state_axes == 1 and not is_initial
    return is_by_state and parameter.is_estimated and not parameter.network


def _nearest_orders(fitted: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """`[draws, states]`. Distances count each feature by its spread among the relabelled draws."""
    from scipy.optimize import linear_sum_assignment

    centres, arranged, orders = fitted, drawn, np.zeros(0)
    for _ in range(ROUNDS):
        variances = arranged.var(0).mean(0)
        weights = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)
        costs = [(drawn - centre) ** 2 @ weights for centre in centres]
        orders = np.array([linear_sum_assignment(own)[1] for own in np.stack(costs, 1)])
        arranged = np.take_along_axis(drawn, orders[..., None], 1)
        centres = arranged.mean(0)
    return orders
