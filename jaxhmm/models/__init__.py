"""Ways to build δ, Γ and P from parameters."""

from jaxhmm.models.base import AbstractModel
from jaxhmm.models.custom import CustomHMM
from jaxhmm.models.hmm import HMM

__all__ = ["HMM", "AbstractModel", "CustomHMM"]
