"""Telling whether two fits are to the same observations, without keeping them."""

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.models import AbstractModel
from jaxhmm.models.base import KNOWN_STATES

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """A number between 1 and 2 that any change to a value changes entirely; 0 for the missing."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64) + _MIXER
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(32))) * _MIXER
    return np.where(np.isnan(values), 0, 1 + bits / 2.0**64)


def fingerprint(model: AbstractModel, data: Sequences) -> np.ndarray:
    """A weighted sum for each observed column, so neither names nor the order of rows count."""
    columns = [
        x for own in model.observed_columns(data).values() for x in own.reshape(len(own), -1).T
    ]
    if KNOWN_STATES in data.covariates:
        is_known = (data.covariates[KNOWN_STATES] < 0).any(1)
        if is_known.any():  # by their observations, since the states' numbers are arbitrary
            columns.append(np.where(is_known, np.sort(np.nan_to_num(columns), 0)[-1], np.nan))
    weights = 1.0 if data.weights is None else np.repeat(data.weights, data.lengths)
    sums = np.sort([(_scrambled(x) * weights).sum() for x in columns])
    return np.concatenate([sums, model.data_signature(data)])


def are_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-13, atol=0)
