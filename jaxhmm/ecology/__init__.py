"""The standard models of ecology, each a way to build δ, Γ and P. Fit them with `jh.fit`."""

from jaxhmm.ecology.base import AbstractEcologicalModel
from jaxhmm.ecology.community import MultiSpeciesOccupancy
from jaxhmm.ecology.cooccurrence import CoOccurrence, LogLinearCoOccurrence
from jaxhmm.ecology.cormack_jolly_seber import CormackJollySeber
from jaxhmm.ecology.counts import NMixture, OpenNMixture
from jaxhmm.ecology.distance import OpenDistanceSampling
from jaxhmm.ecology.geolocation import Geolocation
from jaxhmm.ecology.inp import read_inp
from jaxhmm.ecology.joint import Joint
from jaxhmm.ecology.jolly_seber import JollySeber
from jaxhmm.ecology.leslie import Leslie
from jaxhmm.ecology.movement import StepAndTurn
from jaxhmm.ecology.multistate import Multievent, Multistate
from jaxhmm.ecology.occupancy import DynamicOccupancy, Occupancy
from jaxhmm.ecology.recapture import time_of_death
from jaxhmm.ecology.spatial import OpenSCR
from jaxhmm.ecology.tracks import simulate_tracks, steps_and_turns

__all__ = [
    "AbstractEcologicalModel",
    "CoOccurrence",
    "CormackJollySeber",
    "DynamicOccupancy",
    "Geolocation",
    "Joint",
    "JollySeber",
    "Leslie",
    "LogLinearCoOccurrence",
    "MultiSpeciesOccupancy",
    "Multievent",
    "Multistate",
    "NMixture",
    "Occupancy",
    "OpenDistanceSampling",
    "OpenNMixture",
    "OpenSCR",
    "StepAndTurn",
    "read_inp",
    "simulate_tracks",
    "steps_and_turns",
    "time_of_death",
]
