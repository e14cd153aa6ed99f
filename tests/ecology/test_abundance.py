import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxhmm as jh
from jaxhmm.ecology import NMixture, OpenDistanceSampling, OpenNMixture
from tests.ecology.surveys import assert_matches_peer, design, renaming, simulated

NAME_OF = renaming(
    **{"lambda": "abundance"}, gamma="recruitment", omega="survival", p="detection", sigma="scale"
)
BANDS = {"bins": ["bin1", "bin2", "bin3", "bin4"], "breaks": [0, 25, 50, 75, 100]}


def test_closed_counts_match_the_peer(reference):
    table = reference.table("mallard").eval("date2 = date**2")
    model = NMixture("~ length + elev + forest", "~ ivel + date + date2")
    case = reference.case("mallard_pcount")
    fit, _ = assert_matches_peer(model, table, case, NAME_OF, missing_covariates="skip_observation")
    total = fit.model.predict("abundance", table.drop_duplicates("site")).sum()
    assert_allclose(fit.estimates().loc["total_abundance", "estimate"], total)


@pytest.mark.parametrize(
    ("name", "model"),
    [("counts_constant", OpenNMixture()), ("distance_halfnormal", OpenDistanceSampling(**BANDS))],
)
def test_open_populations_match_the_peer(reference, name, model):
    table = reference.table("sim_open_" + name.partition("_")[0])
    case, is_by_distance = reference.case(f"sim_open_{name}"), "distance" in name
    fit, _ = assert_matches_peer(model, table, case, NAME_OF, with_errors=is_by_distance)
    if not is_by_distance:
        return
    seen = integrate.quad(lambda x: np.exp(-((x / fit.model.scale) ** 2) / 2), 0, 100)[0] / 100
    assert_allclose(fit.estimates().loc["detection", "estimate"], seen)
    totals = fit.estimates()["estimate"].filter(like="total_abundance").to_numpy()
    means = totals / table["site"].nunique()
    assert_allclose(
        means, [fit.model.abundance, *(fit.model.survival * means[:-1] + fit.model.recruitment)]
    )


def test_moves_read_the_season_left_and_nothing_is_renormalised():
    table = design(site=1, year=3).assign(count=[2, np.nan, 1], phi=[0.9, 0.2, np.nan])
    model = OpenNMixture(3.0, jh.column("phi"), 2.0, 0.6, max_abundance=5)
    n = np.arange(6)
    moves = [
        [np.convolve(stats.binom.pmf(n, i, phi), stats.poisson.pmf(n, 2))[:6] for i in n]
        for phi in (0.9, 0.2)
    ]
    first = stats.poisson.pmf(n, 3) * stats.binom.pmf(2, n, 0.6)
    expected = first @ moves[0] @ moves[1] @ stats.binom.pmf(1, n, 0.6)
    assert_allclose(model.log_likelihood(table), np.log(expected))


def test_point_transects_and_missing_bands():
    bands = {"bins": ["near", "middle", "far"], "breaks": [5, 20, 40, 80]}
    model = OpenDistanceSampling(9.0, 0.6, 2.0, 30.0, transect="point", **bands)

    def seen(r):
        return np.exp(-(r**2) / 1800) * 2 * r / (80**2 - 5**2)

    chances = np.array([integrate.quad(seen, *ends)[0] for ends in [(5, 20), (20, 40), (40, 80)]])
    table = design(site=1, year=2).assign(near=[2, np.nan], middle=np.nan, far=[1, np.nan])
    assert_allclose(
        model.log_likelihood(table), stats.poisson.logpmf([2, 1], 9 * chances[::2]).sum()
    )
    means = simulated(model, design(site=2000, year=2)).groupby("year")[bands["bins"]].mean()
    assert_allclose(means, np.outer([9, 0.6 * 9 + 2], chances), atol=0.08)


@pytest.fixture(scope="module")
def elusive():
    """Few of many animals are counted, so that the counts say little about the bound."""
    rng = np.random.default_rng(1)
    counts = rng.binomial(rng.poisson(100, (400, 1)), 0.08, (400, 8))
    return design(site=400, visit=8).assign(count=counts.ravel())


def test_the_bound_grows_until_it_does_not_matter(elusive):
    fit, first = jh.fit(NMixture(), elusive, starts=1), jh.initialize(NMixture(), elusive)
    assert fit.converged
    assert fit.model.max_abundance > first.max_abundance

    def exact(mean, detection):
        n, counts = np.arange(600), elusive["count"].to_numpy().reshape(-1, 8, 1)
        return np.log(
            stats.binom.pmf(counts, n, detection).prod(1) @ stats.poisson.pmf(n, mean)
        ).sum()

    mean, detection = fit.model.abundance, fit.model.detection
    assert_allclose(fit.log_likelihood, exact(mean, detection), rtol=0, atol=1e-6)
    assert all(exact(mean * k, detection / k) < fit.log_likelihood for k in (0.99, 1.01))
    assert_allclose(NMixture(150.0, 0.05).log_likelihood(elusive), exact(150, 0.05), atol=1e-6)

    with pytest.warns(RuntimeWarning, match="depend on max_abundance"):
        assert not jh.fit(NMixture(max_abundance=first.max_abundance), elusive, starts=1).converged


def test_an_infinite_estimate_is_not_converged():
    opposed = design(site=40, visit=2).assign(count=np.tile([0, 3, 3, 0], 20))
    with pytest.warns(RuntimeWarning, match="only its product with abundance"):
        fit = jh.fit(NMixture(abundance=120, detection=0.012), opposed, starts=1)
    assert not fit.converged
    assert fit.model.max_abundance < 2000


def test_bounds_that_cannot_work_are_refused():
    table = pd.DataFrame({"site": 0, "year": [1, 2], "count": [3, 900]})
    with pytest.raises(ValueError, match="900 animals were counted at row 1, but the limit is 511"):
        jh.fit(OpenNMixture(), table)
    with pytest.raises(ValueError, match="but max_abundance is 50"):
        jh.fit(NMixture(max_abundance=50), table)
    with pytest.raises(ValueError, match="100,000 animals at a site; the limit is 511"):
        OpenNMixture(max_abundance=10**5)
    with pytest.raises(ValueError, match="more than 10 animals"):
        NMixture(8.0, 0.5, max_abundance=10).simulate({"site": [0]})
    with pytest.raises(ValueError, match="more than the limit of 16,383"):
        NMixture(1e6, 0.5).simulate({"site": [0]})


def test_a_fit_does_not_cut_larger_counts_off_at_its_own_bound():
    model = NMixture(2.0, 0.5)
    model = model.encode(model.read({"site": [0, 0], "count": [1, 2]}, {}))[0]
    fit = jh.Fit(model, 0.0, 0.0, 2, 2, True, "", np.zeros(0), (), np.zeros(0), None, {})
    larger = {"site": [0], "count": [model.max_abundance]}
    assert_allclose(fit.score(larger), stats.poisson.logpmf(model.max_abundance, 1.0))
    with pytest.raises(ValueError, match="need a higher bound"):
        fit.viterbi(larger)
