"""The standard models of ecology, each a way to build δ, Γ and P. Fit them with `jh.fit`."""

from jaxhmm.ecology.base import AbstractEcologicalModel
from jaxhmm.ecology.community import MultiSpeciesOccupancy
from jaxhmm.ecology.cooccurrence import CoOccurrence, LogLinearCoOccurrence
from jaxhmm.ecology.counts import NMixture, OpenNMixture
from jaxhmm.ecology.distance import OpenDistanceSampling
from jaxhmm.ecology.geolocation import Geolocation
from jaxhmm.ecology.movement import StepAndTurn
from jaxhmm.ecology.occupancy import DynamicOccupancy, Occupancy
from jaxhmm.ecology.tracks import simulate_tracks, steps_and_turns

__all__ = [
    "AbstractEcologicalModel",
    "CoOccurrence",
    "DynamicOccupancy",
    "Geolocation",
    "LogLinearCoOccurrence",
    "MultiSpeciesOccupancy",
    "NMixture",
    "Occupancy",
    "OpenDistanceSampling",
    "OpenNMixture",
    "StepAndTurn",
    "simulate_tracks",
    "steps_and_turns",
]
