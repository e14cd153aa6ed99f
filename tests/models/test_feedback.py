"""Autoregression: its likelihood against statsmodels, and simulations that feed themselves."""

import re

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxhmm as jh

SHARP = jh.fixed(1e-9)


def switching(rng, n_rows):
    states, y = np.zeros(n_rows, int), np.zeros(n_rows)
    for t in range(2, n_rows):
        leave = special.expit(y[t - 1] - 2) if states[t - 1] == 0 else 0.2
        k = states[t] = states[t - 1] ^ (rng.random() < leave)
        y[t] = rng.normal(3 * k + (0.6, -0.3)[k] * y[t - 1] + 0.1 * y[t - 2], (0.5, 1)[k])
    return y


def scrambled(model, table, rng, **options):
    model = jh.initialize(model, table, **options)
    return model.with_coefficients({name: 0.2 * rng.normal() for name in model.coefficients})


@pytest.fixture(scope="module")
def series():
    return switching(np.random.default_rng(0), 500)


@pytest.fixture(scope="module")
def fit(series):
    model = jh.HMM(2, {"y": jh.Normal("~ lag(y) + lag(y, 2)")}, initial="stationary")
    return jh.fit(model, {"y": series}, starts=1)


def test_the_fit_is_that_of_statsmodels(fit, series):
    lags = np.c_[series[1:-1], series[:-2]]
    peer = sm.tsa.MarkovRegression(series[2:], 2, exog=lags, switching_variance=True)
    peer = peer.fit([0.8, 0.2, 0, 3, 0.6, -0.3, 0.1, 0.1, 0.25, 1], gtol=1e-8, cov_type="approx")
    table = fit.estimates().filter(like="y.mean", axis=0)
    assert_allclose(fit.log_likelihood, peer.llf, atol=1e-6)
    assert_allclose(table.estimate, peer.params[2:8], atol=1e-4)
    assert_allclose(table.se, peer.bse[2:8], rtol=1e-3)
    assert_allclose(fit.state_probs()[2:], peer.smoothed_marginal_probabilities, atol=1e-3)
    assert fit.n_observations == 498


def test_the_bootstrap_agrees_with_the_hessian(fit):
    name, drawn = "y.mean[0]: lag(y, 1)", fit.bootstrap(40).estimates()
    wald = fit.estimates().loc[name]
    assert drawn.lower[name] < wald.estimate < drawn.upper[name]
    assert_allclose(drawn.se[name], wald.se, rtol=0.35)


def test_a_forecast_goes_on_from_the_last_values(fit, series):
    forecast, own = fit.forecast({"y": np.r_[series, np.nan, np.nan]}), fit.model.coefficients
    means = [
        own[f"y.mean[{k}]"] + sum(own[f"y.mean[{k}]: lag(y, {j})"] * series[-j] for j in (1, 2))
        for k in (0, 1)
    ]

    def cdf(x):
        return (
            stats.norm.cdf(x[:, None], means, fit.model.emissions["y"].sd) @ forecast.states.iloc[0]
        )

    assert stats.kstest(forecast.draws["y"][:, 0], cdf).pvalue > 0.01
    assert np.isfinite(forecast.draws["y"]).all()


def test_transitions_with_a_long_lag_condition_on_the_first_rows(rng, series):
    y = series[2:60]
    model = jh.HMM(2, {"y": jh.Normal()}, "~ lag(y, 2)", jh.fixed([0.3, 0.7]))
    model = scrambled(model, {"y": y}, rng)
    matrices = model.predict("transition", {"y": np.r_[y[0], y[0], y]})[2:]
    probs, family = np.array([0.3, 0.7]) @ matrices[1], model.emissions["y"]
    for t in range(2, len(y)):
        probs = probs @ matrices[t] * stats.norm.pdf(y[t], family.mean, family.sd)
    twice = {"id": np.repeat([0, 1], len(y)), "y": np.tile(y, 2)}
    assert_allclose(model.log_likelihood(twice, sequence="id"), 2 * np.log(probs.sum()))


@pytest.fixture(scope="module")
def tangle():
    """Every kind of feedback, on ragged sequences. Without noise, a draw is its own mean."""
    rng = np.random.default_rng(1)
    ids = np.repeat(range(5), [40, 1, 7, 3, 25])
    table = {name: rng.normal(size=len(ids)) for name in ("a", "b", "y", "x")}
    table |= {
        "id": ids,
        "act": rng.choice(["dive", "rest"], 76),
        "soil": rng.choice(list("pq"), 76),
    }
    mean = (
        "~ a + lag(y):x + soil:np.tanh(lag(y, 2)) + lag(act) + s(lag(b), k=4) + cosinor(lag(a), 3)"
    )
    streams = {
        "ab": jh.MultivariateNormal(
            "~ lag(a) + lag(b) + lag(y)", jh.fixed(1e-18 * np.eye(2)), ["a", "b"]
        ),
        "act": jh.Categorical("~ lag(act)"),
        "y": jh.Normal(mean + " + offset(lag(y) / 4)", SHARP),
    }
    return scrambled(jh.HMM(2, streams, "~ lag(y)"), table, rng, sequence="id"), table


def test_a_simulation_reads_its_own_output(tangle):
    model, table = tangle
    states, columns = model.simulate(table, replicates=2, sequence="id")
    drawn, states = table | {name: x[1] for name, x in columns.items()}, states[1]
    is_late = np.r_[False, False, table["id"][2:] == table["id"][:-2]]
    for name, wanted in (("y.mean", drawn["y"]), ("ab.mean", np.c_[drawn["a"], drawn["b"]])):
        means = model.predict(name, drawn, sequence="id")[np.arange(76), states]
        assert_allclose(means[is_late], wanted[is_late], atol=1e-7)
    assert_array_equal(drawn["y"][~is_late], table["y"][~is_late])
    assert not np.allclose(columns["y"][0], columns["y"][1])


@pytest.mark.usefixtures("x64")
def test_a_replicate_is_what_its_own_table_would_give(tangle):
    model, table = tangle
    table = table | {"b": np.where(np.arange(76) == 20, np.nan, table["b"])}
    data = model.prepare(table, sequence="id")
    many = model.replicate(jax.random.key(0), data, 2).data
    replicate = many.run_of_sequences(5, 10)
    columns = model.as_written(model.observed_columns(replicate))
    counted = model.observed_columns(data)
    assert np.isnan(columns["y"][21])
    merged = {
        name: np.where(np.isnan(x), table[name], columns[name]) for name, x in counted.items()
    }
    wanted = model.prepare(table | merged, sequence="id")
    in_use = [model.covariates_in_use(own) for own in (replicate, wanted)]
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-12), *in_use)
    assert not np.allclose(columns["y"][2:20], table["y"][2:20], atol=0.1)


def test_moves_follow_the_last_draw():
    model = jh.initialize(jh.HMM(2, {"y": jh.Normal([0, 1], 1)}, "~ lag(y)"), {"y": [0.0, 1, 2]})
    wanted = {0: (-1, 1.5), 1: (0.5, -1)}
    for k, (intercept, slope) in wanted.items():
        name = f"transition[{k}, {1 - k}]"
        model = model.with_coefficients({name: intercept, f"{name}: lag(y, 1)": slope})
    states, columns = model.simulate(20_000)
    y = columns["y"]
    for k in (0, 1):
        rows = np.flatnonzero(states[:-1] == k)
        peer = sm.Logit(states[rows + 1] != k, sm.add_constant(y[rows])).fit(disp=False)
        assert (abs(peer.params - wanted[k]) < 3 * peer.bse).all()
    assert stats.kstest(y - states, "norm").pvalue > 0.01


def test_a_stream_without_a_name_is_fed_back_too(rng):
    table = {"y": rng.normal(size=6)}
    model = jh.initialize(jh.HMM(1, jh.Normal("~ 0 + lag(y)", SHARP)), table)
    model = model.with_coefficients({"mean[0]: lag(y, 1)": 0.5})
    assert_allclose(
        model.simulate(table).observations, table["y"][0] / 2 ** np.arange(6), atol=1e-7
    )
    with pytest.raises(ValueError, match="explosive"):
        model.with_coefficients({"mean[0]: lag(y, 1)": 1e100}).simulate(table)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ bs(lag(y), df=3)", "its own output into 'bs("),
        ("~ I(np.cumsum(lag(y)))", "its own output into 'I(np.cumsum"),
        ("~ C(lag(y))", "cannot feed 'y' back as a factor"),
        ("~ re(lag(y))", "its own output into re(lag(y, 1))"),
        ("~ z", "needs its own 'z' of a row before that is drawn"),
    ],
)
def test_what_cannot_be_fed_back_is_named(formula, message):
    table = {"y": [0, 1, 2, 3, 4, 0], "z": [0, 1, 0, 1, 1, 0]}
    model = jh.initialize(jh.HMM(1, {"y": jh.Poisson(formula), "z": jh.Poisson()}), table)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.simulate(table)
