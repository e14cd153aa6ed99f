"""Networks inside models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import jaxhmm as jh
from tests import oracles

KEY = jax.random.key(0)


class Scorer(eqx.Module):
    means: jax.Array

    def __call__(self, row):
        return jax.scipy.stats.norm.logpdf(row, self.means).sum(-1)


def test_against_numpy_with_nan_padding(rng):
    moves, means = eqx.nn.MLP(2, 4, 5, 1, key=KEY), rng.normal(size=(2, 3)).astype(np.float32)
    model = jh.HMM(
        2,
        {"x": jh.LogDensity(Scorer(jnp.asarray(means)))},
        jh.network(moves, ["u", "v"]),
        [0.3, 0.7],
    )
    data = {
        name: rng.normal(size=(2, 5, *event)).astype(np.float32)
        for name, event in [("x", [3]), ("u", []), ("v", [])]
    }
    lengths, expected = np.array([5, 3]), []
    data["x"][0, 2] = np.nan
    for k, n in enumerate(lengths):
        logits = np.array(
            [moves(np.r_[u, v]) for u, v in zip(data["u"][k, 1:n], data["v"][k, 1:n], strict=True)]
        )
        logs = np.nan_to_num(stats.norm.logpdf(data["x"][k, :n, None], means).sum(-1))
        expected.append(
            oracles.enumerate_paths(
                [0.3, 0.7], softmax(logits.reshape(-1, 2, 2), -1), logs
            ).log_likelihood
        )
    for column in data.values():
        column[1, 3:] = np.nan

    def loss(model, data, lengths):
        each = model.log_likelihood(data, lengths=lengths)
        return each.sum(), each

    gradient, each = jax.jit(jax.grad(loss, has_aux=True))(model, data, lengths)
    assert each.dtype == np.float32
    assert_allclose(each, expected, rtol=1e-5)
    for network in gradient.networks.values():
        weights = ravel_pytree(eqx.filter(network, eqx.is_array))[0]
        assert np.isfinite(weights).all()
        assert weights.any()


def test_dropout_acts_only_with_a_key(rng):
    layers = eqx.nn.Sequential([eqx.nn.Linear(1, 2, key=KEY), eqx.nn.Dropout(0.5)])
    model = jh.HMM(
        2, {"y": jh.Normal(jh.network(layers, "u"), 1)}, np.full((2, 2), 0.5), [0.5, 0.5]
    )
    data = {"y": rng.normal(size=20), "u": rng.normal(size=20)}
    means = np.array([layers[0](u[None]) for u in data["u"]])
    plain = np.log(stats.norm.pdf(data["y"][:, None], means).mean(1)).sum()
    assert_allclose(model.log_likelihood(data), plain, rtol=1e-6)
    first, again, other = (model.log_likelihood(data, key=jax.random.key(k)) for k in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "method", ["lbfgs", jh.Minibatch(optax.adam(0.05), steps=400)], ids=["lbfgs", "adam"]
)
def test_a_linear_network_fits_as_the_formula_does(rng, method):
    u, states = rng.normal(size=300), np.arange(300) // 30 % 2
    data = {"y": rng.normal(4 * states - 2 + u * states, 0.5), "u": u}
    formula = jh.fit(jh.HMM(2, {"y": jh.Normal("~ u")}), data, starts=1)
    fit = jh.fit(
        jh.HMM(2, {"y": jh.Normal(jh.network(eqx.nn.Linear(1, 2, key=KEY), "u"))}),
        data,
        method=method,
    )
    assert fit.converged
    assert fit.n_params == formula.n_params
    assert_allclose(
        fit.log_likelihood, formula.log_likelihood, rtol=0, atol=1e-5 if method == "lbfgs" else 0.1
    )


class Direction(eqx.Module):
    linear: eqx.nn.Linear

    def __call__(self, x):
        return self.linear(x / jnp.linalg.norm(x))


def test_a_module_that_is_singular_at_zero_sees_only_real_rows(rng):
    moves = jh.network(Direction(eqx.nn.Linear(2, 4, key=KEY)), "u")
    data = {"y": rng.normal(3 * (np.arange(100) // 10 % 2)), "u": rng.normal(size=(100, 2))}
    fit = jh.fit(jh.HMM(2, {"y": jh.Normal()}, moves), data)
    assert fit.converged
    assert isinstance(fit.model.networks["transition"].linear.weight, jax.Array)


@pytest.mark.parametrize(
    ("emissions", "transition", "message"),
    [
        (jh.Normal(0, 1), jh.network(lambda u: u * jnp.ones(2), "u"), "give 4 values a row, not 2"),
        (jh.Normal(jh.network(jnp.sin, "u"), 1), np.eye(2), "give 2 values a row, not 1"),
        (jh.LogDensity(jnp.sum), np.eye(2), "give 2 values a row, not 1"),
        (jh.LogDensity(jnp.sin, ["y", "gap"]), np.eye(2), "row 1 is partly missing"),
    ],
)
def test_refusals(emissions, transition, message):
    data = {"y": np.ones(3), "u": np.ones(3), "gap": [0, np.nan, 0]}
    with pytest.raises(ValueError, match=message):
        jh.HMM(2, {"y": emissions}, transition, [0.5, 0.5]).log_likelihood(data)


def test_a_function_has_no_weights_to_train():
    module = eqx.nn.Linear(1, 4, key=KEY)
    with pytest.raises(ValueError, match="give a function"):
        jh.fixed(jh.network(module, "u"))
    model = jh.HMM(2, {"y": jh.Normal()}, jh.network(lambda x: module(x), "u"))
    assert not jax.tree.leaves(jh.partition(model)[0].process.transition)


def test_traced_lengths_out_of_range_give_nan():
    model = jh.HMM(2, jh.Normal(0, 1), np.eye(2), [0.5, 0.5])
    each = jax.jit(lambda n: model.log_likelihood(jnp.zeros((3, 4)), lengths=n))
    assert_allclose(each(jnp.array([5, -1, 2])), [np.nan, np.nan, -np.log(2 * np.pi)], rtol=1e-6)
