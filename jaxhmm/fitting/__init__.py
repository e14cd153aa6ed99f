"""Maximum likelihood, and the result that it gives."""

from jaxhmm.fitting.each import Fits, fit_each
from jaxhmm.fitting.fit import fit, initialize
from jaxhmm.fitting.minibatch import Minibatch
from jaxhmm.fitting.results.comparison import compare, pool
from jaxhmm.fitting.results.result import Fit

__all__ = ["Fit", "Fits", "Minibatch", "compare", "fit", "fit_each", "initialize", "pool"]
