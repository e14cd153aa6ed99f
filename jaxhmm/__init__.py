"""Fast, exact and differentiable hidden Markov models in JAX."""

from jaxhmm.distributions import Gamma, Normal, Poisson
from jaxhmm.fitting import Fit, fit, initialize
from jaxhmm.kernels.api import backward, forward, log_likelihood, sample_states, smooth, viterbi
from jaxhmm.kernels.arrays import Logits
from jaxhmm.kernels.online import FilterState, forward_online
from jaxhmm.models import HMM
from jaxhmm.parameters import fixed, param, partition

__version__ = "0.1.0.dev0"

__all__ = [
    "HMM",
    "FilterState",
    "Fit",
    "Gamma",
    "Logits",
    "Normal",
    "Poisson",
    "backward",
    "fit",
    "fixed",
    "forward",
    "forward_online",
    "initialize",
    "log_likelihood",
    "param",
    "partition",
    "sample_states",
    "smooth",
    "viterbi",
]
