"""Random effects and smooths, against closed forms, quadrature and known truths."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.polynomial.hermite_e import hermegauss
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from scipy.interpolate import CubicSpline
from statsmodels.tools.numdiff import approx_hess

import jaxhmm as jh
from jaxhmm import ecology


def path(rng, leave, is_first):
    """Two states, where `leave[t, i]` is the probability of leaving state i into row t."""
    states = rng.integers(2, size=len(leave))
    for t in np.flatnonzero(~is_first):
        states[t] = states[t - 1] ^ (rng.random() < leave[t, states[t - 1]])
    return states


def normal_log_density(y, mean, cov):
    return stats.multivariate_normal(
        mean, stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
    ).logpdf(y)


def errors_of(negative_log_likelihood, point):
    return np.sqrt(np.linalg.inv(approx_hess(point, negative_log_likelihood)).diagonal())


# With one state and normal data the Laplace approximation is exact.

LINEAR = jh.HMM(1, {"y": jh.Normal("~ x + re(id)")})


@pytest.fixture(scope="module")
def short_records():
    """So few rows for each that the joint mode would be far off."""
    rng, ids = np.random.default_rng(1), np.repeat(np.arange(40), [2, 3, 3, 4] * 10)
    x = rng.normal(size=len(ids))
    y = 1 + 0.5 * x + 0.8 * rng.normal(size=40)[ids] + rng.normal(size=len(ids))
    return pd.DataFrame({"id": [f"ID{k}" for k in ids], "x": x, "y": y})


@pytest.fixture(scope="module")
def linear(short_records):
    return jh.fit(LINEAR, short_records, sequence="id", starts=1)


def test_a_linear_mixed_model_is_that_of_statsmodels(linear, short_records):
    peer = smf.mixedlm("y ~ x", short_records, groups="id").fit(reml=False, gtol=1e-9)
    wanted = np.r_[peer.fe_params, np.sqrt([peer.cov_re.iloc[0, 0], peer.scale])]
    table = linear.estimates().loc[
        ["y.mean[0]", "y.mean[0]: x", "y.mean[0]: sd of re(id)", "y.sd[0]"]
    ]
    assert linear.converged
    assert linear.n_params == 4
    assert_allclose(linear.log_likelihood, peer.llf, atol=1e-5)
    assert_allclose(table.estimate, wanted, atol=1e-3)
    predicted = linear.random_effects().estimate
    for level, effect in peer.random_effects.items():
        assert_allclose(predicted[f"y.mean[0]: re(id)[{level}]"], effect.item(), atol=1e-3)

    x, y, ids = (short_records[name].to_numpy() for name in ("x", "y", "id"))

    def negative(p):
        cov = p[2] ** 2 * (ids[:, None] == ids) + p[3] ** 2 * np.eye(len(y))
        return -normal_log_density(y, p[0] + p[1] * x, cov)

    assert_allclose(table.se, errors_of(negative, wanted), rtol=5e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_units_do_not_matter(linear, short_records, scale):
    rescaled = short_records.assign(y=scale * short_records.y).sample(frac=1, random_state=0)
    fit = jh.fit(LINEAR, rescaled, sequence="id", starts=1)
    shift = len(rescaled) * np.log(scale)
    assert_allclose(fit.log_likelihood + shift, linear.log_likelihood, atol=1e-5)
    assert_allclose(fit.estimates().se / scale, linear.estimates().se, rtol=5e-3)


def test_equal_individuals_leave_the_sd_on_its_boundary(short_records):
    centred = short_records.y - short_records.groupby("id").y.transform("mean")
    table = short_records.assign(y=centred)
    fit, peer = jh.fit(LINEAR, table, sequence="id", starts=1), smf.ols("y ~ x", table).fit()
    estimates = fit.estimates()
    assert fit.converged
    assert_allclose(fit.log_likelihood, peer.llf, atol=1e-5)
    assert estimates.note["y.mean[0]: sd of re(id)"] == "boundary"
    assert_allclose(estimates.se["y.mean[0]: x"], peer.bse["x"] * np.sqrt(118 / 120), rtol=5e-3)


def test_a_new_individual_has_no_effect(linear):
    means = linear.model.predict("y.mean", {"id": ["ID3", "stranger"], "x": [0, 0]}, sequence=None)
    own = linear.model.coefficients
    assert_allclose(means[:, 0], own["y.mean[0]"] + np.array([own["y.mean[0]: re(id)[ID3]"], 0]))


def test_a_smooth_beside_crossed_effects_has_the_exact_marginal_likelihood():
    rng, ids, years = np.random.default_rng(2), np.repeat(np.arange(20), 8), np.tile(range(8), 20)
    x = rng.gamma(4, size=160)
    y = np.sin(x) + rng.normal(size=20)[ids] + rng.normal(size=8)[years] + rng.normal(0, 0.4, 160)
    model = jh.HMM(1, {"y": jh.Normal("~ s(x, k=7) + re(id) + re(year)")})
    fit = jh.fit(model, {"id": ids, "year": years, "x": x, "y": y}, sequence="id", starts=1)

    # A curve is its heights at the knots, with the integral of its squared curvature as a penalty.
    knots = np.quantile(x, np.linspace(0, 1, 7))
    curves = CubicSpline(knots, np.eye(7), bc_type="natural")
    grid = np.linspace(knots[0], knots[-1], 200_001)
    basis, roughness = curves(x), curves(grid, 2).T @ curves(grid, 2) / len(grid)
    line = np.c_[np.ones(160), x]
    bends = basis - line @ np.linalg.lstsq(line, basis)[0]
    kernels = [bends @ np.linalg.pinv(roughness, 1e-9) @ bends.T, ids[:, None] == ids]
    kernels = np.array([*kernels, years[:, None] == years, np.eye(160)])

    def negative(p):
        cov = np.tensordot(np.exp(2 * p[2:]), kernels, 1)
        return -normal_log_density(y, line @ p[:2], cov)

    best = optimize.minimize(negative, np.zeros(6))
    assert fit.converged
    assert_allclose(fit.history[-1], -best.fun, atol=0.02)
    sds = ["y.mean[0]: sd of re(id)", "y.mean[0]: sd of re(year)", "y.sd[0]"]
    assert_allclose(fit.estimates().estimate[sds], np.exp(best.x[3:]), rtol=5e-3)

    variances = np.exp(2 * best.x[2:])
    rest = np.tensordot(variances[1:], kernels[1:], 1)
    weighted = np.linalg.solve(rest, basis).T
    hat = basis @ np.linalg.solve(weighted @ basis + roughness / variances[0], weighted)
    assert_allclose(fit.n_params, np.trace(hat) + 3, atol=0.01)
    assert_allclose(fit.log_likelihood, normal_log_density(y, hat @ y, rest), atol=0.02)


# Two states, two streams and several trips of each animal.

N_ANIMALS, N_TRIPS, N_STEPS = 60, 2, 150


@pytest.fixture(scope="module")
def animals():
    rng = np.random.default_rng(3)
    ids, trips, steps = (x.ravel() for x in np.indices((N_ANIMALS, N_TRIPS, N_STEPS)))
    effects = 0.6 * rng.normal(size=N_ANIMALS)
    leave = special.expit(np.c_[-1.5 + effects[ids], np.full(len(ids), -1.0)])
    states = path(rng, leave, steps == 0)
    columns = {"y": rng.normal(3.0 * states), "n": rng.poisson(1 + 2 * states)}
    table = pd.DataFrame({"id": ids, "trip": trips, **columns})
    model = jh.HMM(
        2,
        {"y": jh.Normal([0, 3], jh.fixed(1.0)), "n": jh.Poisson(jh.param([1, 3]))},
        {(0, 1): "~ re(id)"},
        jh.fixed([0.5, 0.5]),
    )
    return jh.fit(model, table, sequence=["id", "trip"], starts=1), table, effects, states


def test_an_animals_effect_is_integrated_out_as_by_quadrature(animals):
    fit, table, effects, _ = animals
    y, n = (table[name].to_numpy().reshape(N_ANIMALS, N_TRIPS, N_STEPS, 1) for name in "yn")
    nodes, weights = hermegauss(80)

    def by_quadrature(p):
        densities = stats.norm.pdf(y, p[:2]) * stats.poisson.pmf(n, p[2:4])
        up, down = special.expit(p[4] + p[6] * nodes)[:, None, None], special.expit(p[5])
        second, total = 0.5, 0.0
        for t in range(N_STEPS):
            joint = (1 - second) * densities[:, :, t, 0], second * densities[:, :, t, 1]
            total = total + np.log(sum(joint))
            second = (joint[0] * up + joint[1] * (1 - down)) / sum(joint)
        return special.logsumexp(total.sum(-1), 0, weights[:, None] / weights.sum()).sum()

    estimates = fit.estimates()
    point, errors = estimates.estimate.to_numpy(), estimates.se.to_numpy()
    assert estimates.index[-1] == "transition[0, 1]: sd of re(id)"
    assert fit.converged
    assert fit.n_params == len(point) == 7
    assert_allclose(fit.log_likelihood, by_quadrature(point), atol=0.005 * N_ANIMALS)
    steps = 0.1 * np.diag(errors)
    slopes = [(by_quadrature(point + step) - by_quadrature(point - step)) / 0.2 for step in steps]
    assert_allclose(slopes, 0, atol=0.03)  # in standard errors

    assert abs(point[-1] - 0.6) < 2 * errors[-1] < 0.15
    predicted = fit.random_effects()
    assert np.corrcoef(predicted.estimate, effects)[0, 1] > 0.9
    assert ((predicted.lower < effects) & (effects < predicted.upper)).mean() > 0.88


def test_a_fit_with_random_effects_decodes_and_simulates(animals):
    fit, table, effects, states = animals
    assert (fit.viterbi() == states).mean() > 0.95
    assert stats.kstest(fit.pseudo_residuals().y, "norm").pvalue > 0.01
    shares = fit.simulate(seed=1).states.reshape(N_ANIMALS, -1).mean(1)
    assert np.corrcoef(shares, effects)[0, 1] > 0.8
    assert "transition[0, 1]: sd of re(id)" in repr(fit)
    swapped = fit.relabel([1, 0])
    assert_array_equal(swapped.viterbi(table), 1 - fit.viterbi())
    assert "transition[1, 0]: sd of re(id)" in repr(swapped)


@pytest.mark.usefixtures("optimised")
def test_a_known_curve_is_recovered_and_a_straight_one_costs_little():
    rng, hours = np.random.default_rng(4), np.arange(4000) * 0.37 % 24
    x = rng.uniform(-1, 1, 4000)

    def daily(hours):
        return special.expit(-2.5 + 2.5 * np.exp(2 * np.cos(2 * np.pi * (hours - 2) / 24) - 2))

    states = path(rng, np.c_[daily(hours), special.expit(x - 1)], np.arange(4000) == 0)
    table = {"hour": hours, "x": x, "y": rng.normal(3.0 * states)}
    transition = {(0, 1): "~ s(hour, period=24)", (1, 0): "~ s(x, df=5)"}
    fit = jh.fit(jh.HMM(2, {"y": jh.Normal()}, transition), table, starts=2)
    wiggly, straight = fit.effective_df.values()
    assert fit.converged
    assert 3 < wiggly < 8
    assert 1 <= straight < 2.5
    assert_allclose(fit.aic, 2 * (7 + wiggly + straight) - 2 * fit.model.log_likelihood(table))
    grid = np.arange(25.0)
    band = fit.predict("transition", {"hour": grid, "x": 0 * grid})
    estimate, error = band.estimate[:, 0, 1], band.se[:, 0, 1]
    assert_allclose(estimate[0], estimate[-1])
    assert (np.abs(estimate - daily(grid)) < 3 * error).all()
    assert error.max() < np.ptp(daily(grid)) / 8


def test_a_rough_approximation_says_how_far_off_it_is(rng):
    hits = rng.random((300, 3)) < special.expit(2 * rng.normal(size=(300, 1)))
    table = {"id": np.repeat(range(300), 3), "y": hits.ravel()}
    fit = jh.fit(jh.HMM(1, {"y": jh.Bernoulli("~ re(id)")}), table, sequence="id", starts=1)
    (nodes, weights), (mean, sd) = hermegauss(80), fit.estimates().estimate
    each = stats.bernoulli.pmf(hits[..., None], special.expit(mean + sd * nodes)).prod(1)
    error = fit.log_likelihood - np.log(each @ weights / weights.sum()).sum()
    assert f"about {-error:.1f} too low" in fit.message


def test_an_approximation_that_breaks_down_is_no_fit(reference):
    birds = reference.table("dipper")
    table = {"id": birds.id, "ch": birds.filter(regex="^y").astype(str).agg("".join, axis=1)}
    with pytest.warns(RuntimeWarning, match="Laplace approximation fails"):
        fit = jh.fit(ecology.CormackJollySeber(detection="~ re(id)"), table, starts=1)
    assert np.isnan(fit.aic)


def test_what_is_not_supported_is_refused(linear, short_records):
    options = {"data": short_records, "sequence": "id"}
    calls = [
        lambda: jh.fit(LINEAR, method="em", **options),
        lambda: jh.fit(LINEAR, method=optax.adam(0.1), **options),
        lambda: jh.fit(LINEAR, dtype="float32", **options),
        lambda: jh.fit_each(LINEAR, short_records.assign(site=1), by="site", sequence="id"),
        lambda: linear.bootstrap(3),
        lambda: linear.profile("y.sd[0]"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"fitted only by jh\.fit"):
            call()
    with pytest.raises(ValueError, match=r"re\(id\) takes no weights"):
        jh.fit(LINEAR, weights=np.full(40, 2), **options)


def test_a_custom_model_has_the_same_fit(linear, short_records):
    model = jh.CustomHMM(
        1,
        {"mean": "~ x + re(id)", "sd": jh.param(1.0, link="log")},
        lambda p, row: jnp.ones(1),
        lambda p, row: jnp.ones((1, 1)),
        lambda p, row: jax.scipy.stats.norm.logpdf(row["y"], p.mean, p.sd)[None],
        observations="y",
    )
    fit = jh.fit(model, short_records, sequence="id", starts=1)
    assert_allclose(fit.log_likelihood, linear.log_likelihood, atol=1e-5)
    assert_allclose(fit.estimates().se, linear.estimates().se, rtol=5e-3)


def test_saving_keeps_curves_effects_and_errors(short_records, tmp_path):
    streams = {"y": jh.Normal("~ s(x, k=4) + re(id)"), "z": jh.Spline(k=6)}
    table = short_records.assign(z=np.sin(np.arange(120)))
    fit = jh.fit(jh.HMM(1, streams), table, sequence="id", starts=1)
    fit.save(tmp_path / "fit")
    loaded = jh.load(tmp_path / "fit")
    assert repr(loaded) == repr(fit)
    assert loaded.score(table) == fit.score(table)
    pd.testing.assert_frame_equal(loaded.random_effects(), fit.random_effects())


def test_a_fitted_model_learns_the_levels_of_other_data(rng):
    ids = np.arange(200) // 10
    table = pd.DataFrame({"id": ids, "y": rng.normal(2 * rng.normal(size=20)[ids], 0.5)})
    model, options = jh.HMM(1, {"y": jh.Normal("~ re(id)")}), {"sequence": "id", "starts": 1}
    first = jh.fit(model, table[:100], **options)
    again, fresh = (jh.fit(own, table[100:], **options) for own in (first.model, model))
    assert again.log_likelihood == pytest.approx(fresh.log_likelihood, abs=1e-4)

    failed = dataclasses.replace(again, log_likelihood=np.nan, converged=False)
    assert jh.compare([failed, fresh])["weight"].to_dict() == {0: 0, 1: 1}


def test_a_trend_and_a_season_of_one_column():
    table = {"t": np.arange(40.0), "y": np.sin(np.arange(40))}
    model = jh.HMM(1, {"y": jh.Normal("~ s(t, k=3) + s(t, k=3, period=12)")})
    terms = {name.split(": ")[-1] for name in jh.initialize(model, table).coefficients}
    assert {"s(t)[1]", "s(t, period=12)[1]"} <= terms


def test_terms_that_would_be_ignored_or_counted_twice_are_refused():
    with pytest.raises(ValueError, match="its own linear term"):
        jh.Normal("~ x + s(x)")
    with pytest.raises(ValueError, match="A prior reaches neither"):
        jh.HMM(1, jh.Normal(jh.param("~ re(id)", prior=jh.Normal(0, 1))))
