"""Draws from the posterior of any model, by NumPyro's NUTS on the forward likelihood."""

from jaxhmm.bayes.posterior import Posterior
from jaxhmm.bayes.sampling import sample_posterior

__all__ = ["Posterior", "sample_posterior"]
