"""How a model holds its parameters: unconstrained inside, natural outside."""

from jaxhmm.parameters.description import Param, column, fixed, network, param, towards
from jaxhmm.parameters.parameter import Parameter
from jaxhmm.parameters.trees import map_parameters, parameters_of, partition

__all__ = [
    "Param",
    "Parameter",
    "column",
    "fixed",
    "map_parameters",
    "network",
    "param",
    "parameters_of",
    "partition",
    "towards",
]
