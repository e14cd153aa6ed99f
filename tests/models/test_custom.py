import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests import oracles


def survival_model(survival, **options):
    def log_density(p, row):
        seen = jnp.array([jnp.where(row["released"], 1, p.detection), 0])
        return jnp.log(jnp.where(row["seen"], seen, 1 - seen))

    return jh.CustomHMM(
        n_states=2,
        parameters={
            "survival": jh.param(formula=survival, link="logit"),
            "detection": jh.param(0.5, bounds=(0, 1)),
        },
        initial=lambda p, row: [1, 0],
        transition=lambda p, row: jnp.array([[p.survival, 1 - p.survival], [0, 1]]),
        log_density=log_density,
        observations="seen",
        **options,
    )


@pytest.mark.parametrize(("name", "formula"), [("phidot_pdot", None), ("phisex_pdot", "~ sex")])
def test_a_hand_written_survival_model_matches_marked(reference, name, formula):
    table = reference.table("dipper").melt(["id", "sex"], value_name="seen")
    captures = table.groupby("id")["seen"].cumsum()
    table = table.assign(released=(captures == 1) & (table["seen"] == 1))[captures > 0]
    fit = jh.fit(survival_model(formula), table, sequence="id", starts=3)
    case = reference.case(f"dipper_{name}")
    assert fit.converged
    assert_allclose(
        [fit.log_likelihood, fit.n_params], [case["loglik"], case["n_parameters"]], atol=1e-5
    )
    assert not fit.viterbi()[table["seen"] == 1].any()


def gaussian(mean, **options):
    return jh.CustomHMM(
        2,
        {
            "mean": mean,
            "sd": jh.param(np.ptp(mean), link="log"),
            "moves": jh.param([[0.8, 0.2], [0.3, 0.7]], link="softmax"),
        },
        "stationary",
        lambda p, _: p.moves,
        lambda p, x: jax.scipy.stats.norm.logpdf(x, p.mean, p["sd"]),
        **options,
    )


@pytest.mark.parametrize(("scale", "method"), [(1e6, "lbfgs"), (1e-6, "lbfgs"), (1, "em")])
def test_it_fits_as_the_built_in_model_does_in_any_units(rng, scale, method):
    x = scale * rng.normal(3 * (np.arange(200) // 20 % 2))
    x[7] = np.nan
    fit = jh.fit(gaussian([0, 2 * scale]), x, starts=1, method=method)
    expected = jh.fit(
        jh.HMM(2, jh.Normal(sd=jh.param(tied=True)), initial="stationary"), x, starts=1
    )
    assert fit.converged
    assert fit.n_params == expected.n_params
    assert_allclose(fit.log_likelihood, expected.log_likelihood, rtol=0, atol=1e-5)
    assert_allclose(fit.model.mean / scale, expected.model.emissions.mean / scale, atol=1e-3)


def test_rows_drive_the_move_into_them_and_the_extra_term_is_added(rng):
    table = pd.DataFrame(
        {
            "id": [1, 1, 1, 2, 2],
            "y": [0.3, np.nan, 2, 1, -1],
            "stay": [np.nan, 0.9, 0.2, np.nan, 0.6],
            "odds": [1, 0, 0, -1, 0],
        }
    )
    model = jh.CustomHMM(
        2,
        {"gap": 1.5},
        lambda p, row: jh.Logits(jnp.array([0, row["odds"]])),
        lambda p, row: jh.Banded(
            jnp.array([(1 - row["stay"]) / 2, row["stay"], (1 - row["stay"]) / 2]), [-1, 0, 1], 2
        ),
        lambda p, row: jax.scipy.stats.norm.logpdf(row["y"], jnp.array([0, p.gap])),
        observations="y",
        extra=lambda p: -(p.gap**2),
    )
    expected = []
    for _, rows in table.groupby("id"):
        leave = (1 - rows["stay"].to_numpy()[1:, None, None]) / 2
        first = np.exp([0, rows["odds"].iloc[0]])
        logs = np.nan_to_num(stats.norm.logpdf(rows[["y"]], [0, 1.5]))
        expected.append(
            oracles.enumerate_paths(
                first / first.sum(), np.where(np.eye(2), 1 - leave, leave), logs
            )
        )
    assert_allclose(
        model.log_likelihood(table, sequence="id"), sum(e.log_likelihood for e in expected) - 2.25
    )
    assert_array_equal(
        model.viterbi(table, sequence="id").states,
        np.concatenate([e.paths[e.weights.argmax()] for e in expected]),
    )
    with pytest.raises(ValueError, match="Covariate 'stay' is missing at row 3"):
        model.log_likelihood(table, sequence=None)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"transition": lambda p, _: jnp.array([[0.8, 0.3], [0.2, 0.7]])}, "sum to 1.1"),
        ({"initial": lambda p, _: jnp.ones(2)}, "initial must give probabilities"),
        ({"log_density": lambda p, x: x}, "log_density gives [] states' values, but n_states is 2"),
        ({"log_density": lambda p, x: p.men}, "no parameter 'men'. The nearest are ['mean']"),
        ({"initial": [0.5, 0.5]}, "initial must be a function"),
    ],
)
def test_refusals_name_the_cause(functions, message):
    valid = {
        "initial": "stationary",
        "transition": lambda p, _: jnp.full((2, 2), 0.5),
        "log_density": lambda p, x: x * p.mean,
    }
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        jh.CustomHMM(2, {"mean": [0, 1]}, **valid | functions).prepare([1.0, 2.0])
