"""The transition matrix as something to apply."""

from jaxhmm.operators.base import AbstractOperator, AbstractStep
from jaxhmm.operators.dense import Dense
from jaxhmm.operators.grids import Banded, SeparableStencil, Stencil
from jaxhmm.operators.kronecker import Kronecker
from jaxhmm.operators.pattern import Pattern
from jaxhmm.operators.sparse import Sparse

__all__ = [
    "AbstractOperator",
    "AbstractStep",
    "Banded",
    "Dense",
    "Kronecker",
    "Pattern",
    "SeparableStencil",
    "Sparse",
    "Stencil",
]
