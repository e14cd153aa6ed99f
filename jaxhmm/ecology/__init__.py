"""The standard models of ecology, each a way to build δ, Γ and P. Fit them with `jh.fit`."""

from jaxhmm.ecology.base import AbstractEcologicalModel

__all__ = ["AbstractEcologicalModel"]
