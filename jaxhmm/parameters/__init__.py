"""How a model holds its parameters: unconstrained inside, natural outside."""

from jaxhmm.parameters.base import AbstractParameter, Param, fixed, param, partition
from jaxhmm.parameters.per_state import POSITIVE, REAL, Link, PerState
from jaxhmm.parameters.simplex import Simplex

__all__ = [
    "POSITIVE",
    "REAL",
    "AbstractParameter",
    "Link",
    "Param",
    "PerState",
    "Simplex",
    "fixed",
    "param",
    "partition",
]
