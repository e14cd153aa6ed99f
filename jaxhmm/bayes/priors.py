"""Default priors, and the Jacobians that carry users' priors over to the coefficients.

The functions take standardised parameters. docs/bayes.md states the priors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.fitting.coordinates import Scale
from jaxhmm.host import namespace, replace
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.effects import AbstractSlopes
from jaxhmm.parameters.layout import Kind
from jaxhmm.parameters.links import ANGLE, LOGITS, SIMPLEX, Covariance, Link, log, softplus
from jaxhmm.parameters.shrinkage import AbstractShrunk

WIDTH = 2.5  # on a logarithm or a logit, or in units of the data
TURNS = 4  # over which the prior of an angle, which is not wrapped, is flat
FLAT = 0.1  # information on a logarithm, below which the estimate says nothing of its size
LOGIT_WIDTH = 1.5  # about the posterior sd of the logit of a probability that no data support


class Normal(NamedTuple):
    centre: Any
    width: Any

    def log_density(self, x: Any) -> Any:
        return -0.5 * ((x - self.centre) / self.width) ** 2


class Default(NamedTuple):
    """Where one parameter's default prior lies."""

    own: Normal
    """Of its entries. Where their prior is uniform, the width only guides the sampler."""
    slopes: tuple[Normal, ...]


def _is_half_bounded(link: Link) -> bool:
    return bool(np.isfinite(link.lower) != np.isfinite(link.upper))


def _is_uniform(link: Link) -> bool:
    return link == LOGITS or bool(np.isfinite(link.upper - link.lower))


def _has_units(link: Link, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries change in proportion to the data's units. Logarithms only shift."""
    return np.broadcast_to(np.isinf(link.longest_step(shape)), shape)


def _unbounded(link: Link, eta: Any) -> Any:
    """The link scale; but with one bound, the logarithm of the distance from it."""
    if not _is_half_bounded(link) or link.name == "log":
        return eta
    bound = link.lower if np.isfinite(link.lower) else link.upper
    return log(namespace(eta).abs(link.from_real(eta) - bound))


def _unit(information: np.ndarray, n_observations: float, axes: Any) -> np.ndarray:
    """The standard error that one observation would leave, in the entry that is least known."""
    least = np.min(information, axes, where=information > 0, initial=np.inf, keepdims=True)
    return np.where(least < np.inf, np.sqrt(n_observations / least), 1.0)


def default_for(
    fitted: Parameter, information: Parameter, scales: tuple[Scale, ...], n_observations: float
) -> Default:
    """`information` holds the likelihood's curvature in the place of each coefficient."""
    triples = zip(fitted.effects, information.effects, scales, strict=True)
    slopes = [
        _for_slopes(fitted.link, effect, known.slopes, scale, n_observations)
        for effect, known, scale in triples
        if isinstance(effect, AbstractSlopes) and isinstance(known, AbstractSlopes)
    ]
    return Default(_for_entries(fitted, information, n_observations), tuple(slopes))


def _for_entries(fitted: Parameter, information: Parameter, n_observations: float) -> Normal:
    link, layout, states = fitted.link, fitted.layout, tuple(range(fitted.spec.state_axes))
    if link == ANGLE:
        return Normal(np.mean(fitted.eta), WIDTH)
    if _is_uniform(link) or not layout.n_free:
        return Normal(0.0, LOGIT_WIDTH)
    is_free = layout.kinds == Kind.FREE
    known = np.where(is_free, information.coefficients[layout.slots], 0)
    if fitted.spec.rules.increasing:  # the first state's coefficient moves all, the others gaps
        known = np.broadcast_to(known[:1], known.shape)
    counts = is_free & ((known > FLAT) | (link.name != "log"))
    values = _unbounded(link, fitted.eta)
    has_any = counts.any(states, keepdims=True)
    lowest, highest = (
        np.where(has_any, extreme(values, states, where=counts, initial=start, keepdims=True), 0)
        for extreme, start in ((np.min, np.inf), (np.max, -np.inf))
    )
    in_units = WIDTH * np.hypot(_unit(known, n_observations, states), highest - lowest)
    on_logs = np.hypot(WIDTH, highest - lowest)
    return Normal(
        (lowest + highest) / 2, np.where(_has_units(link, layout.shape), in_units, on_logs)
    )


def _for_slopes(
    link: Link, effect: AbstractSlopes, information: np.ndarray, scale: Scale, n_observations: float
) -> Normal:
    if link != ANGLE and (_has_units(link, (1,)).all() or link.name == "softplus"):
        unit = _unit(information / effect.mean_square, n_observations, None)
        return Normal(0.0, WIDTH * np.hypot(unit, np.abs(effect.slopes).max(initial=0)))
    if not _is_half_bounded(link) or scale.unit is None:
        return Normal(0.0, WIDTH)
    # Without an intercept the slopes carry the level, which shifts with the units.
    level = np.linalg.solve(scale.whitener, scale.unit)[:, None]
    return Normal(level * np.median((level * effect.slopes).sum(0)), WIDTH)


def log_density(parameter: Parameter, default: Default) -> Any:
    """Of the coefficients, but for a constant and for the user's own log-prior."""
    is_given, total = parameter.spec.rules.prior is not None, 0.0
    if parameter.layout.n_free:
        plain, shares = replace(parameter, effects=()), parameter.layout.shares
        if is_given and not parameter.effects and parameter.link != ANGLE:
            entries = _log_jacobians(plain)
        else:
            entries = _log_defaults(plain, default.own)
        total += jnp.where(shares > 0, shares * entries, 0).sum()
    if parameter.spec.rules.increasing:
        total += parameter.coefficients.reshape(parameter.layout.shape)[1:].sum()
    for effect, normal in zip(parameter.slope_effects, default.slopes, strict=True):
        if not is_given or isinstance(effect, AbstractShrunk):  # which a user's prior is not of
            total += normal.log_density(effect.slopes).sum()
    return total


def _free_eta(parameter: Parameter) -> Any:
    """Structural zeros are infinite on the link scale, where they would spoil the gradient."""
    return jnp.where(parameter.layout.shares > 0, parameter.eta, 0)


def _log_jacobians(parameter: Parameter) -> Any:
    """Terms, one for each entry, of the logarithm of the Jacobian of the natural value."""
    link, eta = parameter.link, _free_eta(parameter)
    if link == SIMPLEX:
        return parameter.working
    if isinstance(link, Covariance):
        # A residual variance scales its own entry and those below it.
        return 2 * np.diag(link.cells(eta.shape[-1]).sum(0)) * eta
    return jnp.log(jnp.abs(jax.jvp(link.from_real, (eta,), (jnp.ones_like(eta),))[1]))


def _log_defaults(parameter: Parameter, normal: Normal) -> Any:
    link, eta = parameter.link, _free_eta(parameter)
    if link == ANGLE:  # soft edges keep a chain from drifting off; wrapped, it is exactly uniform
        turned = eta - normal.centre
        return -softplus(turned - np.pi * TURNS) - softplus(-turned - np.pi * TURNS)
    if link == LOGITS:
        return -softplus(eta) - softplus(-eta)
    if _is_uniform(link):
        return _log_jacobians(parameter)
    values = _unbounded(link, eta)
    if values is eta:
        return normal.log_density(eta)
    return normal.log_density(values) - values + _log_jacobians(parameter)


def widths(parameter: Parameter, default: Default) -> Parameter:
    """The parameter with about the default's sd in the place of each coefficient."""
    layout, normals = parameter.layout, list(default.slopes)
    own = np.array(np.broadcast_to(default.own.width, layout.shape), float)
    if parameter.link.name == "softplus":
        own *= np.maximum(1, parameter.eta)
    if parameter.spec.rules.increasing:
        own[1:] = LOGIT_WIDTH
    with_own = replace(parameter, coefficients=layout.average(own))
    return with_own.with_slopes(lambda e: np.broadcast_to(normals.pop(0).width, e.slopes.shape))
