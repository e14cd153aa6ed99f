"""Special functions in the forms that densities need."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxhmm.arithmetic import safe_log
from jaxhmm.host import namespace, special

STIRLING_FROM = 15  # where the series below is exact in float64
STIRLING_SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def log_gamma(x: Any) -> Any:
    return special(x).gammaln(x)


def _stirling_series(k: Any) -> Any:
    per_square = 1 / (k * k)
    return functools.reduce(lambda total, term: total * per_square + term, STIRLING_SERIES) / k


def gamma_remainder(k: Any) -> Any:
    """`log Γ(k) - k log k + k`, whose textbook form subtracts large, nearly equal numbers."""
    xp = namespace(k)
    small, large = xp.where(k < STIRLING_FROM, k, 1), xp.where(k < STIRLING_FROM, STIRLING_FROM, k)
    return xp.where(
        k < STIRLING_FROM,
        log_gamma(small) - small * xp.log(small) + small,
        _stirling_series(large) - 0.5 * xp.log(large / (2 * math.pi)),
    )


def log_rising(a: Array, k: Array | float) -> Array:
    """`log Γ(a + k) - log Γ(a) - k log a`, which stays accurate as `a` grows and it goes to 0."""
    return gamma_remainder(a + k) - gamma_remainder(a) + ((a + k) * jnp.log1p(k / a) - k)


def deviance(excess: Array, log_ratio: Array) -> Array:
    """`r - 1 - log r`, given `r - 1` and `log r`."""
    if excess.dtype == jnp.float64:  # it has the digits to spare
        return excess - log_ratio
    v = excess / (2 + excess)  # log r = 2 artanh v
    series = excess * v - 2 * v**3 * (1 / 3 + v**2 * (1 / 5 + v**2 * (1 / 7 + v**2 / 9)))
    return jnp.where(jnp.abs(v) < 0.15, series, excess - log_ratio)


def times_log(count: Array, log: Array) -> Array:
    """`count * log`, which is 0 for a count of 0 even if the logarithm is `-inf`."""
    return count * jnp.where(count == 0, 0, log)


def _integral(
    function: Callable[..., Array], density: Callable[..., Array]
) -> Callable[..., Array]:
    """Give `function(*shapes, x)` the derivatives in its shapes that JAX lacks, to any order.

    They are central differences of the fourth order, good to about 1e-11 in float64.
    """
    integral = jax.custom_jvp(function)

    def slope(at: tuple[Array, ...], k: int) -> Array:
        if k == len(at) - 1:
            return density(*at)
        step = jnp.finfo(at[k].dtype).eps ** 0.2 * jnp.minimum(at[k], jnp.sqrt(at[k]))
        nudges = jnp.array([1, -1, 2, -2], step.dtype)
        f = jax.vmap(lambda n: integral(*at[:k], at[k] + n * step, *at[k + 1 :]))(nudges)
        return (8 * (f[0] - f[1]) - (f[2] - f[3])) / (12 * step)

    @functools.partial(integral.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moved = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        changes = [slope(primals, k) * tangents[k] for k in moved]
        return integral(*primals), functools.reduce(jnp.add, changes)

    return integral


def _gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp((a - 1) * jnp.log(x) - x - log_gamma(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return jnp.exp((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - log_beta(a, b))


def log_beta(a: Array, b: Array) -> Array:
    """Unlike JAX's, it keeps all its digits, and can be differentiated at every point."""
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return log_gamma(small) - log_rising(large, small) - small * jnp.log(large)


_lower_gamma = _integral(lambda a, x: jax.scipy.special.gammainc(a, x), _gamma_density)
_upper_gamma = _integral(
    lambda a, x: jax.scipy.special.gammaincc(a, x), lambda a, x: -_gamma_density(a, x)
)
incomplete_beta = _integral(lambda a, b, x: jax.scipy.special.betainc(a, b, x), _beta_density)


def _both_tails(tail: Array, is_lower: Array) -> tuple[Array, Array]:
    own = safe_log(tail)
    other = jnp.where(tail >= 1, -jnp.inf, jnp.log1p(-jnp.where(tail >= 1, 0, tail)))
    return jnp.where(is_lower, own, other), jnp.where(is_lower, other, own)


def gamma_tails(shape: Array, x: Array) -> tuple[Array, Array]:
    """The logarithms of the lower and the upper tail, at a scale of 1.

    JAX sums a series for one of them, and subtracts for the other. Here that is done once, and
    where a series is not needed it gets a value at which it ends at once.
    """
    is_lower = (x < 1) | (x < shape)
    lower = _lower_gamma(shape, jnp.where(is_lower, x, 1e-9))
    upper = _upper_gamma(shape, jnp.where(is_lower, 1e4 * (1 + shape), x))
    return _both_tails(jnp.where(is_lower, lower, upper), is_lower)


def beta_tails(a: Array, b: Array, x: Array, complement: Array) -> tuple[Array, Array]:
    is_lower = x < (a + 1) / (a + b + 2)
    mirrored = (jnp.where(is_lower, *pair) for pair in ((a, b), (b, a), (x, complement)))
    return _both_tails(incomplete_beta(*mirrored), is_lower)


def log_complement(log_p: Array) -> Array:
    """`log(1 - p)`."""
    return safe_log(-jnp.expm1(log_p))
