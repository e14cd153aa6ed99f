"""Formulas, known columns and constraints, against NumPy."""

import pickle
import re

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, softmax

import jaxhmm as jh
from tests import oracles


@pytest.fixture
def table(rng):
    n = 24
    return pd.DataFrame(
        {
            "id": np.repeat(["a", "b", "c"], [15, 1, 8]),
            "y": rng.normal(size=n),
            "hits": rng.integers(4, size=n),
            "tries": rng.integers(4, 9, size=n),
            "turn": rng.uniform(-3, 3, n),
            "home": rng.uniform(-3, 3, n),
            "temp °C": rng.normal(size=n),
            "hour": np.arange(n) % 24,
            "soil": np.resize(["sand", "clay", "peat"], n),
            "effort": rng.uniform(1, 2, n),
            "male": np.repeat([True, False, False], [15, 1, 8]),
        }
    )


def scrambled(model, table, rng, **options):
    model = jh.initialize(model, table, sequence="id", **options)
    return model.with_coefficients({name: rng.normal(0, 0.5) for name in model.coefficients})


def read(model, template):
    return np.array([model.coefficients.get(template.format(k), 0) for k in range(2)])


MODEL = jh.HMM(
    2,
    {
        "y": jh.Normal({1: "~ `temp °C` * soil"}, "~ cosinor(hour, 24) + offset(log(effort))"),
        "hits": jh.Binomial(jh.column("tries"), jh.param(formula="~ 0 + effort", link="cloglog")),
        "turn": jh.VonMises(jh.towards("home")),
    },
    transition={(0, 1): "~ `temp °C`", (1, 0): "~ hour"},
    initial="~ male",
)


def by_hand(model, rows):
    c = model.coefficients
    column = {name: rows[name].to_numpy()[:, None] for name in rows}
    temp, angle = column["temp °C"], 2 * np.pi * column["hour"] / 24
    mean = read(model, "y.mean[{}]") + temp * read(model, "y.mean[{}]: temp °C")
    for level in ("peat", "sand"):
        slopes = (
            read(model, f"y.mean[{{}}]: soil[T.{level}]"),
            read(model, f"y.mean[{{}}]: temp °C:soil[T.{level}]"),
        )
        mean = mean + (column["soil"] == level) * (slopes[0] + temp * slopes[1])
    log_sd = read(model, "y.sd[{}]") + np.log(column["effort"])
    for name, wave in (("cos", np.cos(angle)), ("sin", np.sin(angle))):
        log_sd += wave * read(model, f"y.sd[{{}}]: cosinor(hour, 24)[{name}]")
    prob = 1 - np.exp(-np.exp(column["effort"] * read(model, "hits.prob[{}]: effort")))
    heading = np.angle(
        1 + read(model, "turn.mean[{}]: towards(home)") * np.exp(1j * column["home"])
    )
    logs = np.nan_to_num(stats.norm.logpdf(column["y"], mean, np.exp(log_sd)))
    logs += stats.binom.logpmf(column["hits"], column["tries"], prob)
    logs += stats.vonmises.logpdf(
        column["turn"], np.exp(read(model, "turn.concentration[{}]")), heading
    )
    logits = np.zeros((len(rows), 2, 2))
    logits[:, 0, 1] = c["transition[0, 1]"] + c["transition[0, 1]: temp °C"] * temp[:, 0]
    logits[:, 1, 0] = c["transition[1, 0]"] + c["transition[1, 0]: hour"] * column["hour"][:, 0]
    second = expit(c["initial[1]"] + c["initial[1]: male"] * rows["male"].iloc[0])
    return oracles.log_space([1 - second, second], softmax(logits, -1)[1:], logs)


@pytest.mark.usefixtures("x64")
def test_covariates_everywhere(rng, table):
    table.loc[3, "y"] = np.nan
    model = scrambled(MODEL, table, rng)
    assert list(model.emissions) == ["y", "hits", "turn"]
    expected = [by_hand(model, rows) for _, rows in table.groupby("id")]
    total = sum(own.log_likelihood for own in expected)
    assert_allclose(model.log_likelihood(table, sequence="id"), total, rtol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(model)).log_likelihood(table, sequence="id"), total)
    assert_allclose(
        model.smooth(table, sequence="id").probs,
        np.concatenate([e.smoothed for e in expected]),
        atol=1e-12,
    )

    free, frozen = jh.partition(model)
    theta, rebuild = ravel_pytree(free)
    data = model.prepare(table, sequence="id")

    def oracle(theta):
        moved = jax.device_get(eqx.combine(rebuild(theta), frozen))
        return sum(by_hand(moved, rows).log_likelihood for _, rows in table.groupby("id"))

    ours = jax.jit(
        jax.grad(lambda theta, data: eqx.combine(rebuild(theta), frozen).log_likelihood(data))
    )
    assert_allclose(ours(theta, data), oracles.central_differences(oracle, theta), atol=1e-6)


def test_a_stationary_start_reads_each_first_row(rng, table):
    model = scrambled(jh.HMM(2, {"y": jh.Normal()}, "~ effort", "stationary"), table, rng)
    total = 0
    for _, rows in table.groupby("id"):
        matrices = model.predict("transition", rows)
        leave = matrices[0, 0, 1], matrices[0, 1, 0]
        logs = model.emissions["y"].log_prob(rows[["y"]].to_numpy())
        total += oracles.log_space(leave[::-1] / np.sum(leave), matrices[1:], logs).log_likelihood
    assert_allclose(model.log_likelihood(table, sequence="id"), total, rtol=1e-12)


def test_prediction_reuses_levels_and_knots(rng, table):
    formula = (
        "~ bs(effort, df=4) + scale(y) + poly(hour, 2) + C(tries) + cyclic(hour, 24, 3) + soil"
    )
    model = scrambled(jh.HMM(2, {"hits": jh.Poisson(formula)}), table, rng)
    whole = model.predict("hits.rate", table, sequence="id")
    assert_allclose(model.predict("hits.rate", table.iloc[[4]].drop(columns="hits")), whole[[4]])
    with pytest.raises(ValueError, match="'soil' has the level 'rock' at row 1"):
        model.predict("hits.rate", table.iloc[:2].assign(soil=["sand", "rock"]))


def test_a_cyclic_spline_joins_at_its_period(rng, table):
    model = scrambled(jh.HMM(2, {"y": jh.Normal("~ cyclic(hour, 24, 5)")}), table, rng)
    late, midnight, next_day = model.predict("y.mean", {"hour": [23, 0, 24 - 1e-9]})
    assert_allclose(midnight, next_day)
    assert np.abs(late - midnight).min() > 1e-3


def test_lags_stay_within_a_sequence(rng, table):
    model = scrambled(jh.HMM(1, {"y": jh.Normal("~ lag(y, 2)")}), table, rng)
    level, slope, log_sd = model.coefficients.values()
    mean = level + slope * table.groupby("id")["y"].shift(2)
    expected = np.nansum(stats.norm.logpdf(table["y"], mean, np.exp(log_sd)))
    assert_allclose(model.log_likelihood(table, sequence="id"), expected)


def test_prediction_is_nan_without_a_covariate(rng, table):
    model = scrambled(jh.HMM(1, {"y": jh.Normal("~ lag(y)")}, "~ hour"), table, rng)
    assert_array_equal(
        np.flatnonzero(np.isnan(model.predict("y.mean", table, sequence="id"))), [0, 15, 16]
    )


def test_columns_may_be_named_like_contrasts_and_constants():
    data = {"y": [1.0, 2, 4], "Treatment": [0, 1, 1], "pi": [3, 1, 2], "soil": ["a", "b", "a"]}
    model = jh.initialize(jh.HMM(1, {"y": jh.Normal("~ Treatment + log(pi) + C(soil, Sum)")}), data)
    model = model.with_coefficients(
        {"y.mean[0]": 0, "y.mean[0]: Treatment": 1, "y.mean[0]: log(pi)": 1}
    )
    assert_allclose(model.predict("y.mean", data)[:, 0], np.log(data["pi"]) + data["Treatment"])


def test_a_wide_link_gives_no_probability_above_one():
    data = {"y": [1, 1], "x": [0.0, 5]}
    model = jh.initialize(
        jh.HMM(1, {"y": jh.Bernoulli(jh.param(0.5, formula="~ x", link="log"))}), data
    )
    assert np.isnan(model.with_coefficients({"y.prob[0]: x": 1}).log_likelihood(data))


def test_a_level_that_is_never_used_has_no_coefficient(table):
    table.loc[[0, 15, 16], "soil"] = "first rows only"
    table.loc[0, "effort"] = np.nan
    model = jh.initialize(jh.HMM(2, {"y": jh.Normal()}, "~ soil + effort"), table, sequence="id")
    assert not any("first" in name for name in model.coefficients)


def test_padded_and_traced_columns(rng, table):
    model = scrambled(jh.HMM(2, {"y": jh.Normal("~ effort")}, "~ hour"), table, rng)
    parts = [rows[["y", "effort", "hour"]].astype(float) for _, rows in table.groupby("id")]
    padded = {
        name: np.stack([np.pad(p[name], (0, 15 - len(p)), constant_values=np.nan) for p in parts])
        for name in parts[0]
    }
    lengths, total = np.array([15, 1, 8]), model.log_likelihood(table, sequence="id")
    assert_allclose(model.log_likelihood(parts), total)
    assert_allclose(model.log_likelihood(padded, lengths=lengths).sum(), total)
    traced = jax.jit(jax.value_and_grad(lambda m, x, n: m.log_likelihood(x, lengths=n).sum()))
    value, gradient = traced(model, padded, lengths)
    assert_allclose(value, total, rtol=1e-5)
    assert np.isfinite(ravel_pytree(gradient)[0]).all()
    padded["effort"][0, 3] = np.nan
    assert np.isnan(traced(model, padded, lengths)[0])


def test_known_and_partly_known_states():
    model = jh.HMM(
        3,
        jh.Normal([0, 1, 2], 1),
        np.full((3, 3), 0.2) + 0.4 * np.eye(3),
        [0.2, 0.3, 0.5],
        ["a", "b", "c"],
    )
    x = np.array([0.1, 2, 1, 0.5])
    allowed = np.array([[1, 1, 1], [1, 0, 0], [0, 1, 1], [0, 0, 1]], bool)
    logs = np.where(allowed, stats.norm.logpdf(x[:, None], [0, 1, 2]), -np.inf)
    expected = oracles.enumerate_paths(model.initial, model.transition, logs).log_likelihood
    for known in (allowed, [None, "a", {"b", "c"}, 2], [np.nan, 0, [1, 2], "c"]):
        assert_allclose(model.log_likelihood(x, known_states=known), expected)
    frame = pd.DataFrame({"x": x, "seen": ["", "a", "b|c", "c "]})
    assert_allclose(model.log_likelihood(frame, known_states="seen"), expected)
    with pytest.raises(ValueError, match="known_states has 'd' at row 1"):
        model.log_likelihood(x, known_states=[None, "d", None, None])


def test_constraints_hold_at_any_coefficients(rng):
    matrix = np.array([[0.7, 0.2, 0.1], [0, 0.6, 0.4], [0, 0, 1]])
    model = jh.HMM(
        3,
        {
            "a": jh.Normal(jh.param([0, 1, 2], increasing=True), jh.param(1, tied=[0, 0, 1])),
            "b": jh.Gamma(
                jh.param([1, 2, 3], fixed=[False, True, False]), jh.param(2, bounds=(1, 3))
            ),
            "c": jh.Bernoulli([0, 0.5, 0.5]),
        },
        jh.param(matrix, fixed=matrix == 0.1),
        [1, 0, 0],
    )
    assert_allclose(model.transition, matrix)
    assert len(model.coefficients) == 3 + 2 + 2 + 3 + 2 + 2
    moved = model.with_coefficients({name: rng.normal(0, 3) for name in model.coefficients})
    a, b, c = moved.emissions.values()
    assert (np.diff(a.mean) > 0).all()
    assert a.sd[0] == a.sd[1] != a.sd[2]
    assert ((b.sd > 1) & (b.sd < 3)).all()
    assert_allclose([b.mean[1], c.prob[0], moved.transition[0, 2]], [2, 0, 0.1])
    assert_array_equal(moved.transition == 0, matrix == 0)
    assert_allclose(moved.transition.sum(1), 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jh.Normal("y ~ x"), "A formula starts with '~'"),
        (lambda: jh.Normal("~ cc(hour, df=4)"), "Use cyclic(x, period, df)"),
        (lambda: jh.Normal("~ spline(x)"), "spline is none of the functions"),
        (lambda: jh.Normal("~ I(x - np.mean(x))"), "Use center(x)"),
        (lambda: jh.HMM(2, jh.Normal(), jh.param(tied=[[0, 1], [2, 0]])), "all the same labels"),
        (lambda: jh.ZeroInflated(jh.Censored(jh.Normal(), 0)), "Censor the inflated family"),
        (lambda: jh.Mixture([jh.ZeroInflated(jh.Gamma()), jh.Normal()]), "as a whole"),
        (
            lambda: jh.HMM(2, {"y": jh.Normal("~ lag(x)")}).prepare({"y": [1, 2], "x": [None, 1]}),
            "missing at row 1",
        ),
        (
            lambda: jh.HMM(2, jh.Normal(), initial=jh.column(["a", "b"])).prepare(
                {"y": [1], "a": [0.9], "b": [0.6]}
            ),
            "do not sum to 1",
        ),
        (
            lambda: jh.HMM(2, jh.Normal(0, 1), np.eye(2), jh.column("a")).log_likelihood(
                {"y": [1], "a": [0.9]}
            ),
            "needs 2 values",
        ),
        (lambda: jh.Normal("~ x +"), "cannot be read"),
        (lambda: jh.HMM(2, jh.Normal({2: "~ x"})), "has no entry 2"),
        (lambda: jh.HMM(2, jh.Normal(), {(0, 0): "~ x"}), "the reference of its row"),
        (lambda: jh.HMM(2, jh.Normal(jh.param([1, 0], increasing=True))), "must rise"),
        (lambda: jh.HMM(2, jh.Normal(jh.param([1, 0], tied=True))), "given different values"),
        (lambda: jh.HMM(2, jh.Normal(jh.param(0, fixed=[True]))), "fixed has the shape [1]"),
        (lambda: jh.Gamma(jh.param(5, bounds=(1, 2))), "must be between 1 and 2"),
        (lambda: jh.Binomial(None), "trials must be one number, or jh.column"),
        (lambda: jh.MultivariateNormal(cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: jh.MultivariateNormal(cov=[[1, 0.5], [0, 1]]), "positive definite"),
        (lambda: jh.HMM(2, jh.Normal(), state_names=["a", "a"]), "2 different strings"),
        (lambda: jh.HMM(2, jh.Normal(), "~ x").transition, "model.predict('transition', data)"),
        (lambda: jh.HMM(1, jh.Normal(0, 1)).with_coefficients({"men[0]": 1}), "'mean[0]'"),
    ],
)
def test_refusals_name_the_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        build()
