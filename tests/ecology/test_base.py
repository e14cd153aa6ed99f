import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from jaxhmm.data import Table
from jaxhmm.data.duplicates import merge_duplicates
from jaxhmm.data.table import end_to_end
from jaxhmm.ecology.base import AbstractEcologicalModel, occasion_columns, parameter
from jaxhmm.fitting.coordinates import filled
from jaxhmm.parameters.links import PROBABILITY

SITES, SEASONS, VISITS = 30, 3, 2


class Fading(AbstractEcologicalModel):
    """Sites that start occupied, and are visited twice a season."""

    n_states: int = eqx.field(static=True, default=2)
    state_names: tuple[str, ...] = eqx.field(static=True, default=("occupied", "empty"))
    observations: tuple[str, ...] = eqx.field(static=True, default=("y",))
    by_visit = ("detection",)

    def __init__(self, extinction, detection):
        self.own = (
            parameter("extinction", PROBABILITY, extinction),
            parameter("detection", PROBABILITY, detection),
        )

    def initial(self, p, row):
        return jnp.array([1.0, 0.0])

    def transition(self, p, row):
        return jnp.array([[1 - p.extinction, p.extinction], [0, 1]])

    def log_density(self, p, row):
        chances = jnp.where(row.y == 1, p.detection, jnp.where(row.y == 0, 1 - p.detection, 1))
        return jnp.array([jnp.log(chances).sum(), jnp.where((row.y == 1).any(), -jnp.inf, 0)])


def tables(y, wind):
    visits = Table({"wind": wind.ravel()}, **end_to_end(np.full(SITES, SEASONS * VISITS)))
    time = occasion_columns(np.tile(np.arange(SEASONS), SITES), [2001, 2002, 2003])
    computed = time | {"y": y.reshape(-1, VISITS)}
    return Table({}, **end_to_end(np.full(SITES, SEASONS)), computed=computed, visits=visits)


@pytest.fixture
def y(rng):
    return rng.choice([0, 1, np.nan], (SITES, SEASONS, VISITS), p=[0.6, 0.3, 0.1])


def test_moves_read_the_occasion_left_and_detection_each_visit(y, rng):
    wind = np.where(np.isnan(y), np.nan, rng.normal(size=y.shape))
    model, data = Fading("~ time", "~ wind").encode(tables(y, wind))
    model = filled(model)
    values = {"extinction": -1, "extinction: time[T.2002]": 2, "detection: wind": 0.7}
    assert set(model.coefficients) == {*values, "detection"}

    seen = np.nanprod(np.where(y == 1, expit(0.7 * wind), expit(-0.7 * wind)), -1)
    unseen, (first, second) = ~(y == 1).any(-1), expit([-1, 1])
    last = second * unseen[:, 2] + (1 - second) * seen[:, 2]
    each = seen[:, 0] * (first * unseen[:, 1:].all(1) + (1 - first) * seen[:, 1] * last)
    assert model.with_coefficients(values).log_likelihood(data) == pytest.approx(np.log(each).sum())
    assert model.covariates_in_use(data)["detection"][0].shape == (np.sum(y == y), 1)


def test_identical_sequences_merge_within_their_data_set(y, rng):
    y = y[rng.integers(3, size=SITES)]
    model, data = Fading(0.3, 0.6).encode(tables(y, y))
    data = dataclasses.replace(data, weights=rng.random(SITES))
    merged, ends = merge_duplicates(data, np.array([0, 12, SITES]))
    kinds = [len(pd.DataFrame(x.reshape(len(x), -1)).drop_duplicates()) for x in (y[:12], y[12:])]
    assert np.diff(ends).tolist() == kinds
    assert merged.weights[: ends[1]].sum() == pytest.approx(data.weights[:12].sum())
    assert model.log_likelihood(merged) == pytest.approx(model.log_likelihood(data))
