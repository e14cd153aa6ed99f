import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests import oracles

MEAN, SD = np.array([0.1, 2, 4]), np.array([1, 0.5, 2])
TRANSITION = np.array([[0.8, 0.2, 0], [0.3, 0, 0.7], [0.1, 0.3, 0.6]])
MODEL = jh.HMM(3, jh.Normal(MEAN, SD), TRANSITION, [0.5, 0, 0.5])


def problem(model, x):
    rows = stats.norm.logpdf(np.asarray(x)[:, None], model.emissions.mean, model.emissions.sd)
    return model.initial, model.transition, np.nan_to_num(rows, nan=0)


def test_attributes_read_as_given_in_float64():
    assert_array_equal(MODEL.emissions.mean, MEAN)
    assert_allclose(MODEL.emissions.sd, SD, rtol=1e-15)
    assert_allclose(MODEL.transition, TRANSITION, rtol=1e-15)
    assert_allclose(pickle.loads(pickle.dumps(MODEL)).initial, [0.5, 0, 0.5], rtol=1e-15)


def test_stationary_start():
    initial = jh.HMM(3, jh.Poisson(), TRANSITION, "stationary").initial
    assert_allclose(initial @ TRANSITION, initial, rtol=1e-14)
    assert_allclose(initial.sum(), 1)


def test_models_built_under_vmap_find_their_own_zeros():
    matrices = jnp.array([[[0.9, 0.1], [0, 1]], [[0.5, 0.5], [0.25, 0.75]]])
    models = jax.vmap(lambda matrix: jh.HMM(2, jh.Normal([0, 2], 1), matrix, "stationary"))(
        matrices
    )
    assert_allclose(models.transition, matrices, rtol=1e-6)
    assert_allclose(models.initial, [[0, 1], [1 / 3, 2 / 3]], rtol=1e-6)
    expected = np.log(models.initial @ stats.norm.pdf(0.5, [0, 2]))
    assert_allclose(jax.vmap(lambda m: m.log_likelihood(jnp.array([0.5])))(models), expected, 1e-6)


def test_a_direct_call_after_a_float32_training_step(rng):
    x = rng.normal(size=6)
    step = jax.jit(jax.grad(lambda scale: scale * MODEL.log_likelihood(scale * jnp.asarray(x))))
    step(1.0)
    assert_allclose(
        MODEL.log_likelihood(x), oracles.log_space(*problem(MODEL, x)).log_likelihood, 1e-13
    )


def test_against_enumeration_with_missing_rows():
    x = [np.nan, 1.5, 3, np.nan, -1, 2]
    expected = oracles.enumerate_paths(*problem(MODEL, x))
    assert_allclose(MODEL.log_likelihood(x), expected.log_likelihood, rtol=1e-13)
    assert_allclose(MODEL.smooth(x).probs, expected.smoothed, atol=1e-13)
    assert_allclose(MODEL.forward(x).probs[-1], expected.smoothed[-1], atol=1e-13)
    assert_array_equal(MODEL.viterbi(x).states, expected.paths[expected.weights.argmax()])


def test_several_sequences(rng):
    parts = [rng.normal(2, 2, size) for size in (5, 1, 1500, 12)]
    expected = [oracles.log_space(*problem(MODEL, x)) for x in parts]
    each = [result.log_likelihood for result in expected]
    assert_allclose(MODEL.log_likelihood(parts), sum(each))
    assert_allclose(
        MODEL.smooth(parts).probs, np.concatenate([e.smoothed for e in expected]), atol=1e-10
    )
    assert_allclose(MODEL.viterbi(parts).log_prob, [result.best for result in expected])
    padded = np.stack([np.pad(x, (0, 1500 - len(x)), constant_values=np.inf) for x in parts])
    assert_allclose(MODEL.log_likelihood(padded, lengths=[5, 1, 1500, 12]), each)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("form", ["one", "list", "padded"])
def test_gradient_against_finite_differences(rng, form):
    model = jh.HMM(3, jh.Normal(MEAN, SD), TRANSITION, "stationary")
    parts = [rng.normal(2, 2, size) for size in ([9] if form == "one" else [9, 4])]
    parts[0][3] = np.nan
    theta, rebuild = ravel_pytree(model)

    def ours(theta):
        if form == "padded":
            padded = np.stack([parts[0], np.pad(parts[1], (0, 5), constant_values=np.nan)])
            return rebuild(theta).log_likelihood(padded, lengths=[9, 4]).sum()
        return rebuild(theta).log_likelihood(parts if form == "list" else parts[0])

    def oracle(theta):
        return sum(oracles.log_space(*problem(rebuild(theta), x)).log_likelihood for x in parts)

    assert_allclose(jax.grad(ours)(theta), oracles.central_differences(oracle, theta), atol=1e-7)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n", [3, 20])
def test_gradient_on_a_long_sequence_with_traced_values(rng, n):
    initial, transition, _ = oracles.random_problem(rng, 2, n)
    means, x = np.arange(n, dtype=float), n * rng.random(9001)

    def ours(means, transition, x):
        return jh.HMM(n, jh.Normal(means, 1.0), transition, initial).log_likelihood(x)

    by_means, _, by_x = jax.jit(jax.grad(ours, (0, 1, 2)))(means, transition, x)
    pull = oracles.log_space(initial, transition, stats.norm.logpdf(x[:, None], means)).smoothed
    pull *= x[:, None] - means
    assert_allclose(by_means, pull.sum(0), rtol=1e-7)
    assert_allclose(by_x, -pull.sum(1), atol=1e-8)


@pytest.mark.usefixtures("x64")
def test_hessian(rng):
    x, (theta, rebuild) = rng.normal(2, 2, 30), ravel_pytree(MODEL)
    slope = jax.jit(jax.grad(lambda theta: rebuild(theta).log_likelihood(x)))
    assert_allclose(jax.jacfwd(slope)(theta), oracles.central_differences(slope, theta), atol=1e-6)


def test_adam_leaves_a_valid_model_and_fixed_values_alone(rng):
    x = jnp.asarray(rng.normal(3 * (np.arange(200) // 20 % 3)), jnp.float32)
    model = jh.initialize(jh.HMM(3, jh.Normal(sd=jh.fixed(SD)), TRANSITION), x)
    free, frozen = jh.partition(model)
    optimiser = optax.adamw(0.1, weight_decay=0.01)

    @jax.jit
    def step(free, state):
        gradient = jax.grad(lambda free: -eqx.combine(free, frozen).log_likelihood(x))(free)
        updates, state = optimiser.update(gradient, state, free)
        return optax.apply_updates(free, updates), state

    state = optimiser.init(free)
    for _ in range(100):
        free, state = step(free, state)
    trained = eqx.combine(free, frozen)
    assert trained.log_likelihood(x) > model.log_likelihood(x) + 10
    assert_array_equal(trained.emissions.sd, model.emissions.sd)
    assert_array_equal(trained.transition == 0, TRANSITION == 0)
    assert_allclose(trained.transition.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jh.HMM(0, jh.Normal()), "n_states must be a whole number"),
        (lambda: jh.HMM(2, jh.Normal), "a distribution like jh.Normal()"),
        (lambda: jh.HMM(2, jh.Normal(MEAN)), "Normal's mean has the shape [3]"),
        (lambda: jh.Gamma(sd=[1, 0]), "Gamma's sd must be positive"),
        (lambda: jh.Normal(mean="temp"), "A formula starts with '~'"),
        (lambda: jh.HMM(3, jh.Normal(), TRANSITION.T), "Row 0 of transition sums to 1.2"),
        (lambda: jh.HMM(2, jh.Normal(), initial=[1.5, -0.5]), "initial must hold probabilities"),
        (lambda: jh.HMM(2, jh.Normal(), TRANSITION), "with 2 states it must be [2, 2]"),
        (lambda: jh.HMM(2, jh.Normal(), initial="steady"), '"stationary"'),
        (lambda: jh.HMM(2, jh.Normal(), np.eye(2), "stationary"), "one stationary distribution"),
        (lambda: jh.param(fixed=True), "needs a value"),
        (lambda: jh.HMM(2, jh.Normal()).log_likelihood([1.0]), "jh.initialize(model, data)"),
        (lambda: MODEL.log_likelihood([[1, 2], [3, np.inf]]), "inf at sequence 1, row 1"),
    ],
)
def test_refusals_name_the_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        build()
