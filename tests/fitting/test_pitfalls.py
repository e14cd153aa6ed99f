"""Fits that could end with a wrong model, or with a wrong verdict on it."""

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests.fitting.test_fit import MODEL, X, simulate
from tests.models.test_custom import gaussian

STATES, _ = simulate(120)
U = np.random.default_rng(1).normal(size=120)
SLOPED = jh.HMM(2, {"y": jh.Normal("~ u")})


@pytest.mark.parametrize(
    "family",
    [
        jh.Normal(jh.param([3, 0], formula={0: "~ offset(u)"})),
        jh.Normal([3, 0], jh.column(["a", "b"])),
    ],
    ids=["offset", "columns"],
)
def test_states_that_read_different_columns_are_not_swapped(family):
    data = {"y": X, "u": U - U.mean(), "a": np.tile([0.5, 2], 60), "b": np.tile([2, 0.5], 60)}
    fit = jh.fit(jh.HMM(2, {"y": family}), data, starts=1)
    assert_allclose(fit.model.log_likelihood(data), fit.log_likelihood)


def test_a_covariates_units_and_outliers_do_not_feign_convergence():
    table = pd.DataFrame({"y": X + U, "u": U})
    plain = jh.fit(SLOPED, table, starts=1)
    for scale in (1e6, 1e-6):
        scaled = jh.fit(SLOPED, table.assign(u=scale * (U + 5)), starts=1)
        assert_allclose(scaled.log_likelihood, plain.log_likelihood, rtol=0, atol=1e-5)
    wild = jh.fit(SLOPED, table.assign(u=np.where(np.arange(120) == 5, 1e7, U)), starts=1)
    assert_allclose(max(wild.model.coefficients[f"y.mean[{k}]: u"] for k in (0, 1)), 1, atol=0.3)
    both = pd.concat([table.assign(g=0), table.assign(g=1, u=1e6 * U)])
    each = jh.fit_each(SLOPED, both, by="g", starts=1).table["log_likelihood"]
    assert_allclose(each, plain.log_likelihood, rtol=0, atol=1e-5)


def test_a_custom_model_from_far_off_and_from_another_fit():
    fit = jh.fit(gaussian([0, 1.0]), 1e6 * X, starts=2)
    again = jh.fit(gaussian([0, 1.0]), 1e6 * X, starts=1, init=fit)
    assert_allclose([again.history[0], again.log_likelihood], fit.log_likelihood, rtol=0, atol=1e-4)
    near = gaussian([1e8, 1e8 + 3])
    assert_allclose(near.log_likelihood(X + 1e8), gaussian([0, 3.0]).log_likelihood(X), rtol=1e-7)


def test_minibatches_of_a_custom_model_in_large_units():
    method = jh.Minibatch(optax.adam(0.05), steps=300)
    fit = jh.fit(gaussian([1e6, 2e6]), 1e6 * X, method=method, starts=1)
    assert fit.converged
    assert_allclose(fit.model.mean / 1e6, [0, 3], atol=0.2)


def test_a_network_starts_from_another_fit():
    model = jh.HMM(2, {"y": jh.Normal(jh.network(eqx.nn.Linear(1, 2, key=jax.random.key(0)), "u"))})
    fit = jh.fit(model, {"y": X, "u": U})
    assert_allclose(
        jh.fit(model, {"y": X, "u": U}, init=fit).history[0], fit.log_likelihood, atol=1e-6
    )


def test_a_bound_holds_a_state_open(rng):
    fit = jh.fit(
        jh.HMM(2, jh.Normal(sd=jh.param(bounds=(1e-3, None)))),
        np.r_[np.full(50, 5), rng.normal(size=50)],
        starts=1,
    )
    assert fit.converged
    assert_allclose(fit.model.emissions.sd[1], 1e-3, rtol=1e-4)


def test_zero_inflation_without_zeros_ends_at_the_boundary():
    x = np.exp(X / 2)
    inflated, plain = (
        jh.fit(jh.HMM(2, f), x, starts=1) for f in (jh.ZeroInflated(jh.Gamma()), jh.Gamma())
    )
    assert inflated.converged
    assert_allclose(inflated.log_likelihood, plain.log_likelihood, rtol=0, atol=1e-5)


def test_a_checkpoint_knows_its_density_and_its_optimiser(tmp_path):
    def fit(model, name, method="lbfgs"):
        return jh.fit(model, X, starts=1, method=method, checkpoint=tmp_path / name)

    fit(MODEL, "model")
    with pytest.raises(ValueError, match="another fit"):
        fit(jh.HMM(2, jh.Truncated(jh.Normal(), lower=-3.5)), "model")
    fit(MODEL, "optimiser", jh.Minibatch(optax.adam(0.05), steps=60))
    with pytest.raises(ValueError, match="another fit"):
        fit(MODEL, "optimiser", jh.Minibatch(optax.adam(0.1), steps=60))


def test_a_prior_counts_each_estimated_value_once():
    sd = jh.param(2, tied=True, prior=lambda sd: -sd)
    moves = jh.param([[0.9, 0.1], [0, 1]], prior=np.log)
    with np.errstate(divide="ignore"):
        assert_allclose(jh.HMM(2, jh.Normal(0, sd), moves).log_prior(), np.log(0.09) - 2, rtol=1e-6)
