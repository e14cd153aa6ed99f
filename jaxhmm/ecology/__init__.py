"""The standard models of ecology, each a way to build δ, Γ and P. Fit them with `jh.fit`."""

from jaxhmm.ecology.base import AbstractEcologicalModel
from jaxhmm.ecology.demography.joint import Joint
from jaxhmm.ecology.demography.leslie import Leslie
from jaxhmm.ecology.marked.cormack_jolly_seber import CormackJollySeber
from jaxhmm.ecology.marked.inp import read_inp
from jaxhmm.ecology.marked.jolly_seber import JollySeber
from jaxhmm.ecology.marked.multistate import Multievent, Multistate
from jaxhmm.ecology.marked.recapture import time_of_death
from jaxhmm.ecology.marked.spatial import OpenSCR
from jaxhmm.ecology.sites.community import MultiSpeciesOccupancy
from jaxhmm.ecology.sites.cooccurrence import CoOccurrence, LogLinearCoOccurrence
from jaxhmm.ecology.sites.counts import NMixture, OpenNMixture
from jaxhmm.ecology.sites.distance import OpenDistanceSampling
from jaxhmm.ecology.sites.occupancy import DynamicOccupancy, Occupancy
from jaxhmm.ecology.tracking.geolocation import Geolocation
from jaxhmm.ecology.tracking.movement import StepAndTurn
from jaxhmm.ecology.tracking.tracks import simulate_tracks, steps_and_turns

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
