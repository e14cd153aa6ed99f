"""What the kernels accept and refuse, and the precision that they answer in."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles

GOOD = {"initial": np.full(2, 0.5), "transition": np.eye(2), "log_emissions": np.zeros((3, 5, 2))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"initial": np.ones(3)},
            "initial has the shape [3]; expected [N] = [2] or [B, N] = [3, 2]",
        ),
        ({"transition": np.ones((5, 2, 2))}, "transition has the shape [5, 2, 2]; expected"),
        ({"transition": jh.Logits(np.ones((3, 2, 2)))}, "[B, 1, N, N] = [3, 1, 2, 2]"),
        ({"transition": np.log([[0.5, 0.5]] * 2)}, "transition has negative entries"),
        ({"transition": [[0.9, 0.3], [0.1, 0.7]]}, "Row 0 of transition sums to 1.2"),
        ({"log_emissions": np.zeros(5)}, "log_emissions has the shape [5]; expected [T, N]"),
        ({"log_emissions": np.zeros((0, 2))}, "no axis of length 0"),
        ({"log_emissions": [["a", "b"]]}, "log_emissions must hold real numbers"),
        ({"lengths": [5, 5]}, "lengths has the shape [2]; expected [B] = [3]"),
        ({"lengths": [5, 6, 5]}, "lengths must lie between 0 and T = 5, but one is 6"),
        ({"lengths": [5.0, 1, 1]}, "lengths must hold integers"),
        ({"schedule": "parallel"}, "schedule must be one of"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        jh.log_likelihood(**GOOD | change)


def test_numpy_float64_keeps_its_digits_without_a_global_setting(rng):
    problem = oracles.random_problem(rng, 50, 3)
    result = jh.forward(*problem)
    assert isinstance(result.probs, np.ndarray)
    assert_allclose(result.log_likelihood, oracles.log_space(*problem).log_likelihood, rtol=1e-14)
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("given", "computed"), [("float32", "float32"), ("bfloat16", "float32")])
def test_jax_arrays_compute_in_the_data_dtype(rng, given, computed):
    initial, transition, rows = oracles.random_problem(rng, 50, 3)
    rows = jnp.asarray(rows, given)
    value, gradient = jax.value_and_grad(jh.log_likelihood, 2)(initial, transition, rows)
    assert (value.dtype, gradient.dtype) == (computed, given)
    assert_allclose(
        value, oracles.log_space(initial, transition, np.float64(rows)).log_likelihood, 1e-6
    )


def test_arrays_that_a_float32_jit_has_seen_still_compute_in_float64(rng):
    problem = oracles.random_problem(rng, 50, 3)
    step = jax.jit(lambda scale: jh.log_likelihood(*problem[:2], scale * jnp.asarray(problem[2])))
    step(1.0)
    assert_allclose(jh.log_likelihood(*problem), oracles.log_space(*problem).log_likelihood, 1e-14)


def test_lengths_of_a_narrow_type(rng):
    initial, transition, rows = oracles.random_problem(rng, 300, 3)
    result = jh.log_likelihood(initial, transition, rows[None], lengths=np.uint8([200]))
    assert_allclose(result, oracles.log_space(initial, transition, rows[:200]).log_likelihood)


def test_a_probability_too_small_for_float32_is_no_false_zero():
    problem = [1.0, 0], [[1, 1e-50], [0, 1]], np.float32([[0, 0], [-500, 0]])
    assert_allclose(jh.log_likelihood(*problem), np.log(1e-50), rtol=1e-6)
    assert_allclose(jh.forward_online(*problem).log_likelihood, np.log(1e-50), rtol=1e-6)


def test_constants_inside_jit(rng):
    problem = oracles.random_problem(rng, 50, 3)
    expected = oracles.log_space(*problem).log_likelihood
    assert_allclose(jax.jit(lambda x: x + jh.log_likelihood(*problem))(0.0), expected, rtol=1e-6)


@pytest.mark.parametrize("n", [2, 20])
@pytest.mark.parametrize("argument", [0, 1, 2])
def test_nan_gives_nan(rng, argument, n):
    problem = oracles.random_problem(rng, 6, n)
    problem[argument].flat[0] = np.nan
    assert np.isnan(jh.log_likelihood(*problem))
    assert np.isnan(jh.viterbi(*problem).log_prob)


def test_import_stays_light():
    heavy = {"pandas", "formulaic", "matplotlib", "numpyro"}
    code = f"import jaxhmm, sys; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
