"""What follows a fit, against NumPy, SciPy and enumeration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxhmm as jh
from tests import oracles

TRUTH = jh.HMM(2, jh.Normal([0, 3], [1, 1.5]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
PLAIN = jh.HMM(2, jh.Normal(), initial=jh.fixed([0.5, 0.5]))


@pytest.fixture(scope="module")
def x():
    return TRUTH.simulate(240, seed=1).observations


@pytest.fixture(scope="module")
def fit(x):
    return jh.fit(PLAIN, x, starts=1)


@pytest.fixture(scope="module")
def table():
    """Two animals, interleaved, whose moves follow the hour."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": ["b", "a"] * 240, "hour": np.arange(480) // 2 % 24, "y": 0.0})
    for _, rows in table.groupby("id"):
        state = 0
        for row, hour in rows["hour"].items():
            state ^= rng.random() < (0.2 if state else special.expit(2 * np.cos(hour / 3.82) - 2))
            table.loc[row, "y"] = rng.normal(4 * state)
    return table.assign(y=table["y"].mask(table.index % 50 == 7))


@pytest.fixture(scope="module")
def daily(table):
    model = jh.HMM(2, {"y": jh.Normal()}, {(0, 1): "~ cosinor(hour, 24)"}, jh.fixed([0.8, 0.2]))
    return jh.fit(model, table, sequence="id", starts=1)


def posterior(model, x):
    logs = np.nan_to_num(stats.norm.logpdf(x[:, None], model.emissions.mean, model.emissions.sd))
    return model.initial, model.transition, logs


def test_profile_limits_are_where_a_constrained_fit_has_lost_enough(fit, x):
    def best_with(stay):
        def misfit(theta):
            back = special.expit(theta[4])
            logs = stats.norm.logpdf(x[:, None], theta[:2], np.exp(theta[2:4]))
            message, total = np.full(2, 0.5), 0
            for row in np.exp(logs):
                total += np.log(message @ row)
                message = message * row / (message @ row) @ [[stay, 1 - stay], [back, 1 - back]]
            return -total

        return -optimize.minimize(misfit, [0, 3, 0, 0.4, -1.4], tol=1e-4).fun

    profile = fit.profile("transition[0, 0]")
    drops = [fit.log_likelihood - best_with(limit) for limit in profile[1:3]]
    assert_allclose(drops, stats.chi2.ppf(0.95, 1) / 2, atol=5e-3)
    assert profile.curve["log_likelihood"].max() == pytest.approx(fit.log_likelihood)
    dwell = fit.profile("value", lambda model: 1 / model.transition[0, 1])
    assert_allclose(dwell[:3], 1 / (1 - np.array(profile[:3])), rtol=2e-3)
    with pytest.raises(ValueError, match=r"no estimate 'mean'. The nearest are \['mean\[1"):
        fit.profile("mean")


def test_a_move_that_never_occurs_has_a_profile_interval(rng):
    fit = jh.fit(PLAIN, rng.normal(np.repeat([0, 20], 120)), starts=1)
    assert fit.estimates().loc["transition[1, 0]", "note"] == "boundary"
    upper = -np.expm1(-stats.chi2.ppf(0.95, 1) / 2 / 119)
    assert_allclose(fit.profile("transition[1, 0]")[1:3], [0, upper], rtol=5e-3)


def test_the_bootstrap_of_one_state_is_the_sampling_distribution(rng):
    x = np.r_[rng.normal(5, 2, 50), np.full(30, np.nan)]
    bootstrap = jh.fit(jh.HMM(1, jh.Normal()), x, starts=1).bootstrap(400)
    values, (mean, sd) = bootstrap.values(), (np.nanmean(x), np.nanstd(x))
    assert (len(values), bootstrap.n_failed) == (400, 0)
    assert stats.kstest(values["mean[0]"], stats.norm(mean, sd / 50**0.5).cdf).pvalue > 0.01
    assert stats.kstest(50 * (values["sd[0]"] / sd) ** 2, stats.chi2(49).cdf).pvalue > 0.01
    table = bootstrap.estimates(lambda model: model.emissions.sd[0] ** 2, level=0.8)
    limits = sd**2 / 50 * stats.chi2.ppf([0.1, 0.9], 49)
    assert_allclose(table.loc["value", ["estimate", "lower", "upper"]], [sd**2, *limits], rtol=0.04)


def test_the_bootstrap_redraws_known_states(x):
    states = TRUTH.simulate(240, seed=1).states
    fit = jh.fit(PLAIN, x, known_states=states, starts=1)
    row = fit.bootstrap(400).estimates().loc["transition[0, 1]"]
    binomial = np.sqrt(row["estimate"] * (1 - row["estimate"]) / np.sum(states[:-1] == 0))
    assert row["se"] == pytest.approx(binomial, rel=0.15)


def test_decoding_against_enumeration(fit):
    rows = np.array([0.3, 1.6, np.nan, 1.9, 1.2])
    exact = oracles.enumerate_paths(*posterior(fit.model, rows))
    assert_array_equal(fit.local_decoding(rows), exact.smoothed.argmax(1))
    paths = fit.sample_states(rows, replicates=20_000)
    shares = np.bincount(paths @ 2 ** np.arange(5)[::-1], minlength=32) / len(paths)
    assert_allclose(shares, exact.weights, atol=0.01)
    assert_allclose(fit.time_in_states(rows)["expected"], exact.smoothed.mean(0))
    assert_allclose(fit.score(rows), exact.log_likelihood)


def test_stays_end_with_their_sequence(daily):
    new = {"id": list("uvuvuvuv"), "y": [0, 5, 5, 5, 5, 5, -1, 5], "hour": [1] * 8}
    stays = daily.relabel(names=["rest", "move"]).dwell_times(new)
    assert stays.to_numpy().tolist() == [
        ["u", 0, "rest", 1, True],
        ["u", 1, "move", 2, False],
        ["u", 3, "rest", 1, True],
        ["v", 0, "move", 4, True],
    ]
    assert_allclose(daily.time_in_states(new, weights=[3, 1])["viterbi"], [6 / 16, 10 / 16])
    assert daily.sample_states(new, replicates=3).shape == (3, 8)


@pytest.mark.parametrize("has_data", [True, False])
def test_relabelling_takes_formulas_and_fixed_values_along(daily, table, has_data):
    new = (daily if has_data else daily.without_data()).relabel([1, 0], names=["<b>", "low"])
    assert_array_equal(new.viterbi(table), 1 - daily.viterbi())
    assert_allclose(new.model.initial, [0.2, 0.8])
    old, renamed = daily.estimates(), new.estimates()
    term = ": cosinor(hour, 24)[cos]"
    rows = {"y.sd[0]": "y.sd[low]", f"transition[0, 1]{term}": f"transition[low, <b>]{term}"}
    assert_allclose(renamed.loc[list(rows.values())].iloc[:, :4], old.loc[list(rows)].iloc[:, :4])
    grid = {"hour": [0, 9]}
    assert_allclose(new.predict("stationary", grid), np.flip(daily.predict("stationary", grid), -1))
    assert "<b>" in repr(new)
    assert "<b>" not in new._repr_html_()
    assert "&lt;b&gt;" in new._repr_html_()
    with pytest.raises(ValueError, match="each of the states"):
        new.relabel(["low", "low"])


def test_relabelling_moves_known_states_and_columns(x):
    columns = {"x": x, "near": np.full(240, 1.0), "far": np.full(240, 1.5)}
    model = jh.HMM(2, {"x": jh.Normal(sd=jh.column(["near", "far"]))})
    fit = jh.fit(model, columns, known_states=[1] * 9 + [None] * 231, starts=1)
    assert_allclose(fit.relabel([1, 0]).state_probs(), fit.state_probs()[:, ::-1], atol=1e-12)
    assert_allclose(fit.relabel([1, 0]).score(columns), fit.score(columns))


def test_bands_follow_from_the_coefficients_by_the_delta_method(daily):
    def logit_at_six(model):
        own = model.coefficients
        return own["transition[0, 1]"] + own["transition[0, 1]: cosinor(hour, 24)[sin]"]

    band = daily.predict("transition", {"hour": [6, np.nan]})
    row = daily.estimates(logit_at_six).loc["value", ["estimate", "lower", "upper"]]
    assert_allclose(np.array(band)[[0, 2, 3], 0, 0, 1], special.expit(row.astype(float)))
    assert np.isnan(band.estimate[1]).all()
    sd = daily.predict("y.sd", {"id": ["a", "b"]})
    assert_allclose(np.array(sd)[:, 0, 1], daily.estimates().loc["y.sd[1]"][:4].astype(float))


def test_lags_and_weights_stay_with_their_sequences(rng):
    table = {
        "bird": np.repeat(["a", "b", "c"], 9),
        "z": rng.normal(size=27),
        "y": rng.normal(size=27),
    }
    model = jh.HMM(1, {"y": jh.Normal("~ lag(z)")})
    fit = jh.fit(model, table, sequence="bird", weights=[2, 0, 1], starts=1)
    assert list(np.flatnonzero(np.isnan(fit.predict("y.mean", table).estimate))) == [0, 9, 18]
    with pytest.raises(ValueError, match="sequences have weights"):
        fit.simulate()


def test_long_run_distributions(daily):
    day = {"hour": np.arange(24)}
    matrices, shares = daily.model.predict("transition", day), [np.array([1.0, 0])]
    for matrix in np.tile(matrices, (20, 1, 1)):
        shares.append(shares[-1] @ matrix)
    band = daily.predict("periodic", day)
    assert_allclose(band.estimate, shares[-24:])
    assert ((band.lower > 0) & (band.lower < band.estimate) & (band.upper < 1)).all()
    frozen = np.linalg.matrix_power(matrices, 2000)[:, 0]
    assert_allclose(daily.model.predict("stationary", day), frozen)
    with pytest.raises(ValueError, match="all their covariates"):
        daily.predict("periodic", {"hour": [0, np.nan]})


def test_a_forecast_is_the_filter_carried_on(fit, x):
    model, forecast = fit.model, fit.forecast(steps=3, replicates=20_000)
    exact = oracles.log_space(*posterior(model, np.r_[x, [np.nan] * 3])).filtered[-3:]
    assert_allclose(forecast.states, exact)
    ends = forecast.observations(level=0.8)["x"].to_numpy()
    cdfs = stats.norm.cdf(ends[..., None], model.emissions.mean, model.emissions.sd)
    assert_allclose((cdfs * exact[:, None]).sum(-1), [[0.1, 0.5, 0.9]] * 3, atol=0.01)


def test_a_forecast_takes_covariates_from_rows_without_observations(daily, table):
    future = pd.DataFrame({"id": "a", "hour": [0, 1]})
    forecast = daily.forecast(pd.concat([table, future]), replicates=10)
    first, second = daily.model.predict("transition", future)
    now = daily.state_probs()[-1]
    assert_allclose(forecast.states.loc["a"], [now @ first, now @ first @ second])
    assert forecast.draws["y"].shape == (10, 2)
    with pytest.raises(ValueError, match=r"needs \['hour'\] in the rows to come"):
        daily.forecast(steps=2)


def test_simulation_keeps_the_covariates_and_the_gaps(daily, table):
    states, columns = daily.simulate(replicates=200)
    assert_array_equal(np.isnan(columns["y"]), np.tile(table["y"].isna(), (200, 1)))
    assert_allclose(np.nanmean(columns["y"][states == 1]), daily.model.emissions["y"].mean[1], 0.01)
    for own in (states, daily.simulate(table.drop(columns="y"), replicates=200).states):
        at_midnight = np.flatnonzero(table["hour"] == 0)[2:]
        leaves = own[:, at_midnight][own[:, at_midnight - 2] == 0].mean()
        assert_allclose(leaves, daily.model.predict("transition", {"hour": [0]})[0, 0, 1], 0.06)


def test_checks_pass_the_right_model_and_catch_a_wrong_one(fit, x):
    quantiles, acf = fit.check(), fit.check("acf")
    assert_allclose(quantiles["observed"], np.quantile(x, quantiles.loc["x"].index))
    centred = x - x.mean()
    assert_allclose(acf["observed"]["x", 2], np.mean(centred[2:] * centred[:-2]) / x.var())
    assert min(quantiles["p"].min(), acf["p"][:3].min()) > 0.02
    wrong = jh.fit(jh.HMM(1, jh.Normal()), x, starts=1)
    assert wrong.check("acf")["p"]["x", 1] == 2 / 201
    row = wrong.check(lambda x: {"mean": x.mean()}, replicates=4000).loc["mean"]
    assert_allclose(
        row[["lower", "upper"]], stats.norm.interval(0.95, x.mean(), stats.sem(x)), 0.02
    )


def test_residuals_of_long_data_are_those_of_each_row(x, rng):
    fit, long = jh.fit(jh.HMM(1, jh.Normal()), x, starts=1), rng.normal(size=70_000)
    mean, sd = fit.model.emissions.mean, fit.model.emissions.sd
    assert_allclose(fit.pseudo_residuals(long)["x"], (long - mean) / sd, atol=1e-9)


def test_comparison(fit, x, daily, table):
    one = jh.fit(jh.HMM(1, {"other name": jh.Normal()}), {"other name": x}, starts=1)
    compared = jh.compare({"one": one, "two": fit.without_data()})
    assert list(compared.index) == ["two", "one"]
    aic = 4 - 2 * stats.norm.logpdf(x, x.mean(), x.std()).sum()
    assert_allclose(compared["difference"], [0, aic - fit.aic])
    assert_allclose(compared["weight"].iloc[1], special.expit((fit.aic - aic) / 2), rtol=1e-5)
    held_out = jh.compare([daily], held_out=table[::2])["held_out"][0]
    assert_allclose(held_out + daily.score(table[1::2]), daily.log_likelihood)
    known = [np.where(np.arange(240) == row, 0, -1) for row in (3, 4)]
    with pytest.raises(ValueError, match="different observations"):
        jh.compare([jh.fit(PLAIN, x, known_states=own, starts=1) for own in known])
    for other in (x[1:], 2 * x, np.r_[x[:-1], x[-1] + 1e-9]):
        with pytest.raises(ValueError, match="different observations"):
            jh.compare([fit, jh.fit(PLAIN, other, starts=1)])


def test_pooling_by_rubins_rules(x, rng):
    imputed = [np.r_[x[:200], rng.choice(x, 40)] for _ in range(5)]
    fits = [jh.fit(jh.HMM(1, jh.Normal()), own, starts=1) for own in imputed]
    means, within = np.mean(imputed, 1), np.var(imputed, 1).mean() / 240
    between = 1.2 * means.var(ddof=1)
    error, df = np.sqrt(within + between), 4 * (1 + within / between) ** 2
    expected = [means.mean(), error, *stats.t.interval(0.95, df, means.mean(), error), df]
    assert_allclose(jh.pool(fits).loc["mean[0]"][:5].astype(float), expected, rtol=1e-4)
    model = jh.HMM(1, {"x": jh.Normal("~ scale(z)")})
    fits = [jh.fit(model, {"x": x, "z": rng.normal(size=240)}, starts=1) for _ in range(2)]
    with pytest.raises(ValueError, match="knots or scales"):
        jh.pool(fits)
