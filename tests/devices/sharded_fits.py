"""Fits on four devices. `test_processes.py` runs this file in a process that has them."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.optimizers import multistart
from tests.devices.data import MODEL, WITH_COVARIATE, observations, tracks


@pytest.fixture
def spread(monkeypatch):
    """For each turn of a search, over how many devices its rows and its lanes were cut."""
    seen, advance = set(), multistart.advance

    def spy(objective, *others):
        result = advance(objective, *others)
        rows = jax.tree.leaves(getattr(objective, "likelihood", objective).datasets.rows)[0]
        seen.add(tuple(len(x) // len(x.addressable_data(0)) for x in (rows, result[0].point)))
        return result

    monkeypatch.setattr(multistart, "advance", spy)
    return seen


def assert_same(ours, theirs):
    assert ours.converged
    assert_allclose(ours.log_likelihood, theirs.log_likelihood, rtol=0, atol=1e-6)
    assert_allclose(*(list(fit.model.coefficients.values()) for fit in (ours, theirs)), atol=1e-3)


def test_starts(rng, spread):
    x = observations(rng, 500)
    ours = jh.fit(MODEL, x, starts=7, devices=jax.devices())
    assert spread == {(1, 4)}
    theirs = jh.fit(MODEL, x, starts=7)
    assert_same(ours, theirs)
    assert_allclose(ours.start_log_likelihoods, theirs.start_log_likelihoods, rtol=0, atol=1e-5)


def test_independent_fits(rng, spread):
    data = [observations(rng, n) for n in (500, 300, 400, 450, 350)]
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("x", "y"))):
        fits = jh.fit_each(MODEL, data, starts=1, devices=mesh)
    assert spread == {(1, 4)}
    for ours, x in zip(fits, data, strict=True):
        assert_same(ours, jh.fit(MODEL, x, starts=1))


@pytest.mark.parametrize("lengths", [[1001], [90, 400, 1, 30, 200, 120]], ids=["time", "sequences"])
def test_data(rng, spread, lengths):
    table, options = tracks(rng, lengths), {"sequence": "id", "starts": 1}
    ours = jh.fit(WITH_COVARIATE, table, devices=jax.devices(), **options)
    assert spread == {(4, 1)}
    theirs = jh.fit(WITH_COVARIATE, table, **options)
    assert_same(ours, theirs)
    assert_array_equal(ours.viterbi(), theirs.viterbi())


def test_em_with_a_device_that_has_no_sequence(rng, spread):
    data = [observations(rng, n) for n in (100, 300)]
    ours = jh.fit(MODEL, data, method="em", starts=1, devices=jax.devices()[1:])
    assert spread == {(3, 1)}
    assert_same(ours, jh.fit(MODEL, data, starts=1))


def test_minibatches_are_refused():
    with pytest.raises(ValueError, match="Minibatches run on one device"):
        jh.fit(MODEL, np.arange(9.0), method=optax.adam(0.1), devices=jax.devices())
