"""Parts of densities whose textbook form subtracts large, nearly equal numbers."""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

STIRLING_FROM = 15  # where the series below is exact in float64
STIRLING_SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def gamma_remainder(k: Array) -> Array:
    """`log Γ(k) - k log k + k`."""
    small, large = jnp.where(k < STIRLING_FROM, k, 1), jnp.where(k < STIRLING_FROM, 1, k)
    series = jnp.polyval(jnp.array(STIRLING_SERIES, k.dtype), large**-2) / large
    return jnp.where(
        k < STIRLING_FROM,
        gammaln(small) - small * jnp.log(small) + small,
        series - 0.5 * jnp.log(large / (2 * math.pi)),
    )


def deviance(excess: Array, log_ratio: Array) -> Array:
    """`r - 1 - log r`, given `r - 1` and `log r`."""
    if excess.dtype == jnp.float64:  # it has the digits to spare
        return excess - log_ratio
    v = excess / (2 + excess)  # log r = 2 artanh v
    series = excess * v - 2 * v**3 * (1 / 3 + v**2 * (1 / 5 + v**2 * (1 / 7 + v**2 / 9)))
    return jnp.where(jnp.abs(v) < 0.15, series, excess - log_ratio)
