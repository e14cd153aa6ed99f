"""The standard models of ecology, each a way to build δ, Γ and P. Fit them with `jh.fit`."""

from jaxhmm.ecology.base import AbstractEcologicalModel
from jaxhmm.ecology.movement import StepAndTurn
from jaxhmm.ecology.tracks import simulate_tracks, steps_and_turns

__all__ = ["AbstractEcologicalModel", "StepAndTurn", "simulate_tracks", "steps_and_turns"]
