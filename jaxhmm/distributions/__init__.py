"""The densities of the observations in each state."""

from jaxhmm.distributions import supports
from jaxhmm.distributions.adapters import LogDensity, NumPyro
from jaxhmm.distributions.base import AbstractDistribution, Natural
from jaxhmm.distributions.circular import VonMises, WrappedCauchy
from jaxhmm.distributions.continuous import (
    Beta,
    Exponential,
    Gamma,
    Logistic,
    LogNormal,
    Normal,
    StudentT,
    Weibull,
)
from jaxhmm.distributions.discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Categorical,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from jaxhmm.distributions.limits import Censored, Truncated
from jaxhmm.distributions.mixtures import Mixture, OneInflated, ZeroInflated
from jaxhmm.distributions.multivariate import Dirichlet, Multinomial, MultivariateNormal
from jaxhmm.distributions.spline import Spline

__all__ = [
    "AbstractDistribution",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Censored",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "Geometric",
    "LogDensity",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "Natural",
    "NegativeBinomial",
    "Normal",
    "NumPyro",
    "OneInflated",
    "Poisson",
    "Spline",
    "StudentT",
    "Truncated",
    "VonMises",
    "Weibull",
    "WrappedCauchy",
    "ZeroInflated",
    "supports",
]
