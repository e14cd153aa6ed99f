"""Derivatives against finite differences of the log-space oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxhmm as jh
from tests import oracles
from tests.oracles import central_differences

pytestmark = pytest.mark.usefixtures("x64")

STEPS = 13
ALLOWED = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], bool)


def model(theta, x, xp=np):
    """A ring with structural zeros in δ, Γ and P, from three means and three leaving chances."""
    leave = theta[3:, None]
    transition = (1 - leave) * np.eye(3) + leave * np.roll(np.eye(3), 1, axis=1)
    log_emissions = -0.5 * (x[:, None] - theta[:3]) ** 2
    return (
        np.array([1.0, 0, 0]),
        transition,
        xp.where(np.eye(STEPS, 3, k=-4), -np.inf, log_emissions),
    )


@pytest.fixture
def x(rng):
    return 2 * rng.normal(size=STEPS)


THETA = np.array([-1, 0.5, 2, 0.2, 0.3, 0.6])


def test_gradient_beside_structural_zeros(x, schedule):
    problem = model(THETA, x)
    gradients = jax.grad(lambda *p: jh.log_likelihood(*p, schedule=schedule), (0, 1, 2))(*problem)
    for k, is_free in enumerate([problem[0] > 0, ALLOWED, np.isfinite(problem[2])]):

        def oracle(free, k=k, is_free=is_free):
            changed = [array.copy() for array in problem]
            changed[k][is_free] = free
            return oracles.log_space(*changed).log_likelihood

        expected = central_differences(oracle, problem[k][is_free])
        assert_allclose(gradients[k][is_free], expected, rtol=1e-6, atol=1e-8)
        assert_array_equal(gradients[k][~is_free], 0)


def test_forward_mode_and_hessians(x, schedule):
    def ours(theta):
        return jh.log_likelihood(*model(theta, x, jnp), schedule=schedule)

    def slope(theta):
        return central_differences(
            lambda t: oracles.log_space(*model(t, x)).log_likelihood, theta, 1e-4
        )

    assert_allclose(jax.jacfwd(ours)(THETA), slope(THETA), rtol=1e-6)
    assert_allclose(jax.hessian(ours)(THETA), central_differences(slope, THETA, 1e-4), atol=2e-5)


def test_hessian_through_a_probability_whose_square_underflows():
    def ours(log_prob):
        initial = jnp.stack([jnp.exp(log_prob), 1.0])
        return jh.log_likelihood(initial, np.eye(2), np.array([[400.0, 0]]))

    assert_allclose(jax.hessian(ours)(-400.0), 0.25)  # that of log(1 + exp(x)) at 0


def test_reverse_mode_twice(x):
    def ours(theta):
        return jh.log_likelihood(*model(theta, x, jnp))

    expected = central_differences(jax.jit(jax.grad(ours)), THETA)
    assert_allclose(jax.jit(jax.jacrev(jax.jacrev(ours)))(THETA), expected, atol=1e-7)


def test_hessian_at_two_identical_states(rng):
    # The values agree at every chunk's boundary from the first guess; the derivatives do not.
    x, transition = rng.normal(size=600), np.array([[0.99, 0.01], [0.01, 0.99]])

    def ours(means):
        rows = -0.5 * (x[:, None] - means) ** 2
        return jh.log_likelihood(np.full(2, 0.5), transition, rows, schedule="chunked")

    def slope(means):
        rows = -0.5 * (x[:, None] - means) ** 2
        return (
            oracles.log_space(np.full(2, 0.5), transition, rows).smoothed * (x[:, None] - means)
        ).sum(0)

    assert_allclose(
        jax.hessian(ours)(np.zeros(2)), central_differences(slope, np.zeros(2)), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("kernel", "field", "oracle_field"),
    [
        (jh.forward, "probs", "filtered"),
        (jh.smooth, "probs", "smoothed"),
        (jh.backward, "log_beta", "log_beta"),
        (jh.viterbi, "log_prob", "best"),
    ],
)
def test_derivatives_of_other_outputs(x, kernel, field, oracle_field):
    def ours(theta):
        return getattr(kernel(*model(theta, x, jnp), schedule="chunked"), field)

    def oracle(theta):
        return getattr(oracles.log_space(*model(theta, x)), oracle_field)

    assert_allclose(jax.jacrev(ours)(THETA), central_differences(oracle, THETA), atol=1e-7)


def test_derivatives_of_smoothing_ignore_padding(rng):
    initial, transition, rows = oracles.random_problem(rng, 5, 2, varying=True)
    moves, batch = np.stack([transition] * 2), np.stack([rows] * 2)
    moves[0, 2:], batch[0, 3:] = np.nan, np.nan

    def loss(moves, batch):
        return (jh.smooth(initial, moves, batch, lengths=[3, 5]).probs[0] ** 2).sum()

    def oracle(rows):
        return (oracles.log_space(initial, transition[:2], rows).smoothed ** 2).sum()

    by_moves, by_rows = jax.grad(loss, (0, 1))(moves, batch)
    assert np.isfinite(by_moves).all()
    assert_allclose(
        by_rows[0], np.pad(central_differences(oracle, rows[:3]), ((0, 2), (0, 0))), atol=1e-8
    )


def test_a_tangent_in_the_padding_is_ignored(rng):
    initial, transition, rows = oracles.random_problem(rng, 5, 2)
    rows[3:] = np.nan
    _, slope = jax.jvp(
        lambda s: jh.log_likelihood(initial, transition, s * rows, lengths=3), (1.0,), (1.0,)
    )
    assert_allclose(
        slope, (oracles.log_space(initial, transition, rows[:3]).smoothed * rows[:3]).sum()
    )


def test_impossible_data_have_a_zero_gradient(x, schedule):
    initial, transition, rows = model(THETA, x)
    rows[7] = -np.inf
    value, gradients = jax.value_and_grad(jh.log_likelihood, (0, 1, 2))(
        initial, transition, rows, schedule=schedule
    )
    assert value == -np.inf
    assert not any(np.any(gradient) for gradient in gradients)


class TestLogits:
    def test_are_a_softmax(self, rng):
        initial = rng.normal(size=3)
        transition = rng.normal(size=(5, 3, 3))
        rows = rng.normal(size=(6, 3))
        transition[:, ~ALLOWED] = -np.inf

        def oracle(transition):
            return oracles.log_space(softmax(initial), softmax(transition, -1), rows).log_likelihood

        value, gradient = jax.value_and_grad(
            lambda logits: jh.log_likelihood(jh.Logits(initial), jh.Logits(logits), rows)
        )(transition)
        assert_allclose(value, oracle(transition))
        assert_allclose(gradient, central_differences(oracle, transition), atol=1e-8)

    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    def test_extreme_ones_are_no_false_zero(self, schedule, dtype):
        # The only possible path starts in state 1 and moves to state 0, at 2000 nats each.
        rows = jnp.array([[-np.inf, 0], [0, -np.inf]], dtype)

        def ours(logits):
            return jh.log_likelihood(
                jh.Logits(logits[0]), jh.Logits(logits), rows, schedule=schedule
            )

        logits = jnp.array([[0, -2000], [-2000, 0]], dtype)
        assert ours(logits) == -4000
        assert_allclose(jax.grad(ours)(logits), [[-1, 1], [1, -1]])
