"""The terms `s` and `re` of a formula, before any fit."""

import re

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxhmm as jh

TABLE = {
    "y": np.linspace(0, 1, 12),
    "x": np.arange(1, 13.0) ** 2,
    "soil": list("ab") * 6,
    "one": np.ones(12),
}


def scrambled(formula, table, rng, **options):
    model = jh.initialize(jh.HMM(1, {"y": jh.Normal(formula, jh.fixed(1.0))}), table, **options)
    return model.with_coefficients({name: rng.normal() for name in model.coefficients})


def test_a_smooth_goes_on_straight_beyond_the_data(rng):
    model, last = scrambled("~ s(log(x), k=5)", TABLE, rng), np.log(144)
    means = model.predict("y.mean", {"x": np.exp(last + np.array([-1e-6, 0, 1, 2]))})[:, 0]
    assert len(model.coefficients) == 5
    assert_allclose(np.diff(means) / [1e-6, 1, 1], means[3] - means[2], rtol=1e-6)


def test_an_inserted_row_keeps_its_animal(rng):
    table = {"id": list("aabb"), "t": [0, 2, 0, 1], "y": [0.0, 1, 2, 3]}
    model = jh.HMM(2, {"y": jh.Normal([0, 2], 1)}, "~ re(id)")
    model = jh.initialize(model, table, sequence="id", time="t", interval=1)
    model = model.with_coefficients({name: rng.normal() for name in model.coefficients})
    whole = {"id": list("aaabb"), "y": [0, np.nan, 1, 2, 3]}
    assert_allclose(
        model.log_likelihood(table, sequence="id", time="t", interval=1),
        model.log_likelihood(whole, sequence="id"),
    )


@pytest.mark.usefixtures("x64")
def test_effects_are_trainable_and_their_sds_are_not(rng):
    model = scrambled("~ re(soil)", TABLE, rng)
    own, data = model.coefficients, model.prepare(TABLE)
    means = own["y.mean[0]"] + np.array([own[f"y.mean[0]: re(soil)[{x}]"] for x in TABLE["soil"]])
    assert_allclose(model.log_likelihood(TABLE), stats.norm.logpdf(TABLE["y"], means).sum())
    free, rest = jh.partition(model)
    gradient = jax.grad(lambda free: eqx.combine(free, rest).log_likelihood(data))(free)
    residuals = TABLE["y"] - means
    wanted = [residuals.sum(), residuals[::2].sum(), residuals[1::2].sum()]
    assert_allclose(np.concatenate([x.ravel() for x in jax.tree.leaves(gradient)]), wanted)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ s(x):soil", "must be a term by itself"),
        ("~ exp(re(soil))", "must be a term by itself"),
        ("~ re(soil, x)", "the name of one column"),
        ("~ s(x, y)", "s takes one covariate"),
        ("~ s(x, k=4, df=3)", "either k or df"),
        ("~ s(x, k=5000)", "s has 5000 knots"),
        ("~ s(x) + s(x, k=5)", "has s(x) twice"),
        ("~ s(x - np.mean(x))", "Use center(x)"),
        ("~ s(soil)", "'soil' is a factor"),
        ("~ s(one)", "3 distinct values or more, but has 1"),
        ("~ re(one)", "2 levels or more"),
    ],
)
def test_bad_terms_are_named(formula, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jh.initialize(jh.HMM(1, {"y": jh.Normal(formula)}), TABLE)
