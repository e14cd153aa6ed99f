import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from tests.fitting.test_fit import MODEL, simulate


def test_each_fit_is_that_of_its_own_data_and_failures_spoil_none():
    good = [k + simulate(n, seed=k)[1] for k, n in enumerate([120, 70, 100])]
    data = [
        good[0],
        np.full(90, 2.0),
        good[1],
        np.full(50, np.nan),
        np.r_[good[0], np.inf],
        good[2],
    ]
    with pytest.warns(RuntimeWarning, match="3 of 6 fits have not converged"):
        fits = jh.fit_each(MODEL, data)
    for k, x in zip([0, 2, 5], good, strict=True):
        alone = jh.fit(MODEL, x)
        assert_allclose(fits[k].log_likelihood, alone.log_likelihood, rtol=0, atol=1e-5)
        assert_allclose(
            fits.table.loc[k, ["mean[0]", "mean[1]"]].astype(float),
            alone.model.emissions.mean,
            atol=1e-3,
        )
        assert_array_equal(fits[k].viterbi(), alone.viterbi())
    assert list(fits.table["converged"]) == [True, False, True, False, False, True]
    for k, cause in {
        1: "collapsed",
        3: "Every row is missing",
        4: "inf at sequence 4, row 120",
    }.items():
        assert cause in fits[k].message


def test_groups_of_a_table_may_have_several_trips(rng):
    table = pd.DataFrame(
        {"animal": np.repeat(["b", "a"], [130, 90]), "x": simulate(220)[1], "t": np.arange(220)}
    )
    table = table.assign(trip=table["t"] // 60).sample(frac=1, random_state=0)
    model, options = jh.HMM(2, {"x": jh.Normal()}), {"sequence": "trip", "time": "t", "starts": 1}
    fits = jh.fit_each(model, table, by="animal", **options)
    assert fits.table.index.name == "animal"
    for name, rows in table.groupby("animal"):
        assert_allclose(
            fits[name].log_likelihood,
            fits[name].model.log_likelihood(rows, sequence="trip", time="t"),
        )
        assert_allclose(fits[name].state_probs(), fits[name].state_probs(rows))


def test_groups_whose_first_starts_agree_need_no_more():
    data = [simulate(120, seed)[1] for seed in range(40)]
    spared, whole = jh.fit_each(MODEL, data), jh.fit_each(MODEL, data, starts=10)
    assert min(fit.n_starts for fit in spared) < min(fit.n_starts for fit in whole) == 10
    assert_allclose(
        spared.table["log_likelihood"], whole.table["log_likelihood"], rtol=0, atol=1e-5
    )


def test_a_fault_of_all_the_data_is_an_error():
    with pytest.raises(ValueError, match="no column 'y'"):
        jh.fit_each(jh.HMM(2, {"y": jh.Normal()}), {"id": [1, 2], "x": [0, 1]}, by="id")
    with pytest.raises(ValueError, match="Pass sequence='ID'"):
        jh.fit_each(MODEL, {"site": [1, 1], "ID": [1, 2], "x": [0, 1]}, by="site")
    with pytest.raises(ValueError, match="needs several data sets"):
        jh.fit_each(MODEL, [1.0, 2.0])
