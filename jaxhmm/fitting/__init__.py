"""Maximum likelihood, and the result that it gives."""

from jaxhmm.fitting.fit import fit
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.starts import initialize

__all__ = ["Fit", "fit", "initialize"]
