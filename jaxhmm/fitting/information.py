"""The complete-data information, as the curvature that preconditions a search.

It comes free with the gradient. Divided by it, a plain gradient step is close to a step of EM: it
does not depend on the data's units, and it moves a small probability by a factor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.host import namespace
from jaxhmm.models import HMM
from jaxhmm.models.base import Counts
from jaxhmm.optimizers.objective import Vector
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.effects import AbstractSlopes
from jaxhmm.parameters.links import SIMPLEX

FEWEST_COUNTS = 1e-10
"""A probability that is expected to be used less often than this stops falling."""
REVIVED_COUNTS = 0.1
FADING_FROM = 3.0


def complete_data_information(
    coordinates: Coordinates, model: HMM, counts: Counts, observed_shares: Array
) -> Vector:
    """The diagonal, given what share of the rows each stream has."""
    visits, entries = counts.visits, model.process.information(counts)
    families, each = coordinates.typical(model.streams.families), model.by_stream(jnp.abs(visits))
    for family, own, share in zip(families, each, observed_shares, strict=True):
        entries |= family.informations(own * share + FEWEST_COUNTS)

    def on_link(parameter: Parameter) -> Array:
        own, usual, link = entries[parameter.name], parameter.spec.usual, parameter.link
        own = jnp.broadcast_to(jnp.abs(own), parameter.layout.shape)
        if link == usual:
            return own
        eta = parameter.eta + parameter.shift(coordinates.means(parameter))
        slope = jax.jvp(lambda x: usual.to_real(link.from_real(x)), (eta,), (jnp.ones_like(eta),))[
            1
        ]
        return own * slope**2

    def of_own(parameter: Parameter) -> Array:
        own = on_link(parameter)
        if not parameter.spec.rules.increasing:
            return parameter.layout.total(own)
        gaps = jnp.diff(parameter.eta, axis=0, prepend=parameter.eta[:1] - 1)
        return (jax.lax.cumsum(own, 0, reverse=True) * gaps**2).ravel()

    def of_slopes(parameter: Parameter, effect: AbstractSlopes) -> Array:
        return effect.layout.total(on_link(parameter)) * effect.mean_square

    return coordinates.per_coefficient(model, of_own, of_slopes, visits.sum())


def data_units(coordinates: Coordinates, model: HMM) -> np.ndarray:
    """1, but for coordinates on an unbounded scale about one observation's standard error."""
    entries = {}
    families, each = coordinates.typical(model.streams.families), np.ones(model.n_states)
    for family, visits in zip(families, model.by_stream(each), strict=True):
        entries |= family.informations(np.ones_like(visits))

    def unit(parameter: Parameter, layout: Any) -> Any:
        if parameter.name not in entries or parameter.link != parameter.spec.usual:
            return 1.0
        return layout.average(
            np.broadcast_to(np.asarray(entries[parameter.name]) ** -0.5, layout.shape)
        )

    units = coordinates.per_coefficient(
        model, lambda p: unit(p, p.layout), lambda p, e: unit(p, e.layout), 1.0
    )
    return np.where(np.isinf(longest_steps(coordinates)) & np.isfinite(units), units, 1)


def longest_steps(coordinates: Coordinates) -> np.ndarray:
    def longest(parameter: Parameter, layout: Any) -> np.ndarray:
        return layout.average(
            np.broadcast_to(parameter.link.longest_step(layout.shape), layout.shape)
        )

    def of_own(parameter: Parameter) -> np.ndarray:
        steps = longest(parameter, parameter.layout).copy()
        if parameter.spec.rules.increasing:  # all but the first state's are logarithms of gaps
            steps[len(steps) // parameter.layout.shape[0] :] = 1.0
        return steps

    return coordinates.per_coefficient(
        coordinates.template, of_own, lambda p, e: longest(p, e.layout), 1.0
    )


class BoundaryKinds(NamedTuple):
    """Flags for each coordinate."""

    is_logit: Any
    """Of a row of probabilities without a reference."""
    is_bounded: Any
    """On any other link that has a boundary."""
    is_probability: Any


def boundary_kinds(coordinates: Coordinates) -> BoundaryKinds:
    def flagged(is_so: Any) -> np.ndarray:
        return coordinates.per_coefficient(coordinates.template, is_so, lambda *_: False, False) > 0

    is_logit = flagged(lambda p: p.link == SIMPLEX and not p.layout.anchored)
    is_bounded = flagged(lambda p: p.link.has_boundary and not p.spec.rules.increasing)
    is_interval = flagged(lambda p: np.isfinite(p.link.upper - p.link.lower))
    return BoundaryKinds(is_logit, is_bounded & ~is_logit, is_interval)


def escape(point: Vector, gradient: Vector, information: Vector, kinds: BoundaryKinds) -> Vector:
    """A jump away from the boundary, for what sits near it against the pull of the data.

    At a maximum, a probability is the share of the counts that it gets. If it gets more but is
    tiny, its logit's gradient is tiny too, and only a jump brings it back.
    """
    inward = jnp.where(kinds.is_logit, 1, -jnp.sign(point) * kinds.is_bounded)
    is_stuck = (inward * gradient > 0.01 * information) & (information < REVIVED_COUNTS)
    longest = jnp.where(kinds.is_logit, jnp.inf, jnp.abs(point))
    jump = jnp.minimum(jnp.log(REVIVED_COUNTS / information), longest)
    return jnp.where(is_stuck & (information > 0), inward * jump, 0)


def fading(point: Any, is_probability: Any) -> Any:
    """About how the information on a probability's logit falls towards either boundary."""
    xp = namespace(point)
    return xp.where(is_probability, xp.exp(xp.minimum(0, FADING_FROM - abs(point))), 1)
