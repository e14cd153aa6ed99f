"""Ways to build δ, Γ and P from parameters."""

from jaxhmm.models.base import AbstractModel
from jaxhmm.models.custom import CustomHMM
from jaxhmm.models.extensions.continuous import ContinuousTimeHMM
from jaxhmm.models.extensions.coupled import CoupledHMM
from jaxhmm.models.extensions.hierarchical import HierarchicalHMM
from jaxhmm.models.extensions.higher_order import HigherOrderHMM
from jaxhmm.models.extensions.mixed import MixedHMM
from jaxhmm.models.extensions.semi_markov import SemiMarkovHMM
from jaxhmm.models.hmm import HMM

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
