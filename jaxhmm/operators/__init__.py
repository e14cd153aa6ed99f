"""The transition matrix as something to apply."""

from jaxhmm.operators.base import AbstractOperator
from jaxhmm.operators.dense import Dense

__all__ = ["AbstractOperator", "Dense"]
