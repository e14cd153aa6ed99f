"""Ways to build δ, Γ and P from parameters."""

from jaxhmm.models.base import AbstractModel
from jaxhmm.models.continuous import ContinuousTimeHMM
from jaxhmm.models.coupled import CoupledHMM
from jaxhmm.models.custom import CustomHMM
from jaxhmm.models.hierarchical import HierarchicalHMM
from jaxhmm.models.higher_order import HigherOrderHMM
from jaxhmm.models.hmm import HMM
from jaxhmm.models.mixed import MixedHMM
from jaxhmm.models.semi_markov import SemiMarkovHMM

__all__ = [
    "HMM",
    "AbstractModel",
    "ContinuousTimeHMM",
    "CoupledHMM",
    "CustomHMM",
    "HierarchicalHMM",
    "HigherOrderHMM",
    "MixedHMM",
    "SemiMarkovHMM",
]
