"""What the pictures draw, read back from their artists."""

import dataclasses
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from jaxhmm import plot
from jaxhmm.plot.style import STATE_COLOURS

NAMES = ["_rest", r"$\broken{$"]  # which matplotlib would drop from a legend, and fail to parse


def simulated():
    rng, n = np.random.default_rng(0), 400
    states, depth = np.arange(n) // 25 % 2, rng.normal(size=n)
    table = {
        "animal": np.repeat(["a", "b"], n // 2),
        "depth": depth,
        "soil": rng.choice(["clay", "$_$"], n),
        "x": 5 * states + depth + rng.normal(size=n),
        "step": rng.gamma(4, 1 + 2 * states) * (rng.random(n) > 0.2),
        "kind": np.where(rng.random(n) < 0.2 + 0.5 * states, "$^$", "b"),
        "u": rng.normal(3 * states),
        "v": rng.normal(0, 1 + states),
    }
    table["step"][::10] = np.nan
    return pd.DataFrame(table)


TABLE = simulated()


@pytest.fixture(scope="module")
def fit():
    emissions = {
        "x": jh.Normal(jh.param([0, 5], formula="~ depth")),
        "step": jh.ZeroInflated(jh.Gamma()),
        "kind": jh.Categorical(),
        "pair": jh.MultivariateNormal(columns=["u", "v"]),
    }
    model = jh.HMM(2, emissions, "~ soil", jh.fixed([0.5, 0.5]), state_names=NAMES)
    return jh.fit(model, TABLE, sequence="animal", starts=2)


@pytest.fixture
def ax():
    """Every picture must also render."""
    figure = Figure(figsize=(6, 3))
    yield figure.subplots()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def weights(fit, column):
    probs = fit.state_probs() * TABLE[column].notna().to_numpy()[:, None]
    return probs / probs.sum()


def test_a_density_is_averaged_over_its_covariates(fit, ax):
    assert fit.plot.densities(ax=ax) is ax
    means, sds = fit.model.predict("x.mean", TABLE), fit.model.emissions["x"].sd
    grid = ax.lines[0].get_xdata()
    expected = (weights(fit, "x") * stats.norm.pdf(grid[:, None, None], means, sds)).sum(1)
    drawn = np.array([line.get_ydata() for line in ax.lines]).T
    assert_allclose(drawn, np.c_[expected, expected.sum(1)], atol=0.004)
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights, np.histogram(TABLE.x, edges, density=True)[0])
    assert legend(ax) == ["observed", *NAMES, "total"]
    assert [to_hex(line.get_color()).upper() for line in ax.lines[:2]] == list(STATE_COLOURS[:2])


def test_zeros_are_left_out_of_a_density_and_counted(fit, ax):
    fit.plot.densities("step", log=True, ax=ax)
    family, (grid, drawn) = fit.model.emissions["step"], ax.lines[1].get_data()
    mean, sd, zero_mass = family.mean[1], family.sd[1], family.zero_mass[1]
    density = stats.gamma.pdf(grid, (mean / sd) ** 2, scale=sd**2 / mean) * grid * np.log(10)
    assert_allclose(drawn, weights(fit, "step")[:, 1].sum() * (1 - zero_mass) * density)
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights @ np.diff(np.log10(edges)), (TABLE.step.dropna() > 0).mean())
    assert f"{(TABLE.step == 0).sum()} on a point mass" in ax.get_xlabel()


def test_categories_are_drawn_by_name(fit, ax):
    fit.plot.densities("kind", ax=ax)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$^$", "b"]
    shares = TABLE.kind.value_counts(normalize=True).sort_index()
    assert_allclose(ax.patches[0].get_data().values, shares)
    assert_allclose(ax.lines[-1].get_ydata(), shares, atol=1e-3)  # as at any maximum


def test_an_entry_of_a_vector_has_its_marginal_density(fit, ax):
    grid, drawn = fit.plot.densities("v", ax=ax).lines[1].get_data()
    family = fit.model.emissions["pair"]
    density = stats.norm.pdf(grid, family.mean[1, 1], family.cov[1, 1, 1] ** 0.5)
    assert_allclose(drawn, weights(fit, "v")[:, 1].sum() * density, rtol=1e-3)


def test_a_part_of_one_sequence_is_decoded(fit, ax):
    fit.plot.states(sequence="b", rows=slice(10, 60), ax=ax)
    path, probs, x = fit.viterbi()[210:260], fit.state_probs()[210:260], TABLE.x[210:260]
    for state, line in enumerate(ax.lines):
        assert_array_equal(line.get_xdata(), 10 + np.flatnonzero(path == state))
        assert_array_equal(line.get_ydata(), x[path == state])
    tops, _, floor = ax.child_axes[0].patches[-1].get_data()
    assert_allclose((tops - floor) / 0.9, probs[:, 1], atol=1e-12)
    assert legend(ax) == NAMES


def test_no_extreme_or_short_stay_is_lost_among_a_million_rows(rng):
    x, states = rng.normal(size=10**6), np.zeros(10**6, int)
    x[[17, 500_001]], states[654_321] = (40, -30), 1
    first, second, third = Figure().subplots(3)
    common, rare = plot.decoded_series(x, states, first).lines
    assert len(common.get_xdata()) < 30_000
    assert {17, 500_001} <= set(common.get_xdata())
    assert list(rare.get_xdata()) == [654_321]
    assert rare.get_zorder() > common.get_zorder()

    tops, edges, floor = plot.state_probabilities(np.eye(2)[states], second).patches[-2].get_data()
    assert_allclose(tops[np.searchsorted(edges, 654_321) - 1] - floor, 0.9)

    drawn = plot.normal_quantiles(x, third).lines[-1].get_ydata()
    assert len(drawn) < 3000
    assert_array_equal(drawn[np.r_[:100, -100:0]], np.sort(x)[np.r_[:100, -100:0]])


def test_many_states_have_a_heat_map_and_colours_of_their_own(ax):
    probs = np.eye(30)
    assert_array_equal(plot.state_probabilities(probs, ax).images[0].get_array(), probs)
    lines = plot.decoded_series(np.arange(30), np.arange(30), ax).lines
    assert len({to_hex(line.get_color()) for line in lines}) == 30


def limits(ax, x):
    """Of the first band, at this x."""
    corners = ax.collections[0].get_paths()[0].vertices
    at = corners[corners[:, 0] == x, 1]
    return at.min(), at.max()


def test_residuals_lie_in_the_envelope_of_order_statistics(fit, ax):
    expected, drawn = fit.plot.residuals_qq("step", ax=ax).lines[-1].get_data()
    assert_allclose(drawn, np.sort(fit.pseudo_residuals()["step"].dropna()))
    highest = stats.norm.ppf(np.array([0.025, 0.975]) ** (1 / len(drawn)))
    assert_allclose(limits(ax, expected[-1]), highest)


def test_autocorrelations_stay_within_sequences(fit, ax):
    fit.plot.residuals_acf(lags=1, ax=ax)
    residuals = fit.pseudo_residuals(given="earlier")["x"].to_numpy()
    centred = (residuals - residuals.mean()).reshape(2, -1)
    drawn = np.concatenate([line.get_ydata() for line in ax.lines[1:]])
    assert_allclose(drawn, (centred[:, 1:] * centred[:, :-1]).mean() / centred.var())
    assert_allclose(limits(ax, 1), stats.norm.interval(0.95, scale=398**-0.5))


def test_checks_mark_what_lies_outside(fit, ax):
    table = fit.check("quantiles", replicates=20)
    table.loc[("u", 0.5), "observed"] = 99.0
    fit.plot.check(table, "u", ax=ax)
    assert [0.5, 99] in ax.lines[-1].get_xydata().tolist()
    assert_allclose(limits(ax, 0.9), table.loc[("u", 0.9), ["lower", "upper"]])
    ax.clear()
    fit.plot.check(lambda data: {"$^$": data["x"].max()}, replicates=20, ax=ax)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$^$"]
    assert [y for line in ax.lines[1:] for y in line.get_ydata()] == [TABLE.x.max()]


def test_effects_of_numbers_and_of_factors(fit, ax):
    depths = np.array([1.0, -1.0, 0.0])
    fit.plot.effect("x.mean", {"depth": depths, "soil": "clay"}, ax=ax)
    band = fit.predict("x.mean", {"depth": np.sort(depths)})
    assert_allclose([line.get_ydata() for line in ax.lines], band.estimate.T)
    assert_allclose(limits(ax, 1), [band.lower[2, 0], band.upper[2, 0]])
    assert (legend(ax), ax.get_xlabel()) == (NAMES, "depth")
    ax.clear()
    fit.plot.effect("transition", {"soil": ["clay", "$_$"]}, ax=ax)
    moves = fit.model.predict("transition", {"soil": ["$_$", "clay"]})
    assert_allclose([line.get_ydata() for line in ax.lines], [moves[:, 0, 1], moves[:, 1, 0]])
    assert legend(ax) == [" → ".join(NAMES), " → ".join(NAMES[::-1])]


def test_starts_are_ranked_with_their_endings(fit, ax):
    values = fit.log_likelihood + np.array([-3, np.nan, 0, 50])
    endings = "converged", "impossible", "converged", "collapsed"
    ended = dataclasses.replace(fit, start_log_likelihoods=values, start_endings=endings)
    ended.plot.starts(ax=ax)
    assert legend(ax) == ["collapsed (1)", "converged (2)", "impossible (1)"]
    assert_allclose(ax.lines[2].get_xydata(), [[2, 0], [3, -3]])


def test_what_cannot_be_drawn_is_named(fit, ax, monkeypatch):
    with pytest.raises(ValueError, match=r"no column 'y' to draw, only \['x', 'step'"):
        fit.plot.densities("y", ax=ax)
    with pytest.raises(ValueError, match="all positive"):
        fit.plot.densities(log=True, ax=ax)
    with pytest.raises(ValueError, match=r"no sequence 'c', only \['a', 'b'\]"):
        fit.plot.states(sequence="c", ax=ax)
    with pytest.raises(ValueError, match="One column must vary"):
        fit.plot.effect("x.mean", TABLE, ax=ax)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'):
        fit.plot.starts()


@pytest.mark.parametrize("column", ["x", "lag(x)"])
def test_a_lags_effect_is_drawn_at_its_own_values(rng, column):
    x = rng.normal(size=50)
    data = {"t": np.arange(50), "x": x, "y": rng.normal(2 * np.roll(x, 1), 0.01)}
    fit = jh.fit(jh.HMM(1, {"y": jh.Normal("~ lag(x)")}), data, time="t", starts=1)
    ax = fit.plot.effect("y.mean", {column: [6.0, 0, 3]}, ax=Figure().subplots())
    assert_allclose(ax.lines[0].get_ydata(), [0, 6, 12], atol=0.05)
