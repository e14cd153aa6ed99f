"""The densities of the observations in each state."""

from jaxhmm.distributions.base import AbstractDistribution
from jaxhmm.distributions.families import Gamma, Normal, Poisson

__all__ = ["AbstractDistribution", "Gamma", "Normal", "Poisson"]
