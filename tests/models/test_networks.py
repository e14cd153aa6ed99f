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
