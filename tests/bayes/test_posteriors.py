"""Draws against posteriors that are known, in closed form or on a grid."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from jaxhmm.bayes.labels import relabelled
from jaxhmm.bayes.space import Space
from jaxhmm.bayes.target import Target, potential_and_gradient
from jaxhmm.parameters import map_parameters


def assert_drawn_from(draws, cdf):
    assert stats.kstest(draws[:, ::5].ravel(), cdf).pvalue > 1e-3


def test_conjugate_posteriors_from_five_rows():
    """So few that a wrong Jacobian would show. The streams are independent, in one state."""
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 2]], 5)
    flags, depth = np.array([1, 0, 0, 0, 0]), np.arange(5.0)
    table = {
        "count": [0, 1, 0, 2, 0],
        "flag": flags,
        "never": 0 * flags,
        "kind": [0, 0, 1, 2, 0],
        "turn": [3.0, -3.0, 2.5, -2.8, 3.1],
        "u": pairs[:, 0],
        "v": pairs[:, 1],
        "y": [0.1, 0.2, 1.3, 0.9, 2.2],
        "depth": depth,
    }

    def inverse_wishart(cov):  # 4 degrees of freedom, and the identity as its scale
        return -3.5 * jnp.linalg.slogdet(cov)[1] - jnp.trace(jnp.linalg.inv(cov), 0, -2, -1) / 2

    emissions = {
        "count": jh.Poisson(jh.param(prior=lambda x: jnp.log(x) - 3 * x, link="softplus")),
        "flag": jh.Bernoulli(jh.param(link="probit")),
        "never": jh.Bernoulli(),
        "kind": jh.Categorical(jh.param(prior=jh.Dirichlet([2, 1, 3]))),
        "turn": jh.VonMises(concentration=jh.fixed(1.0)),
        "pair": jh.MultivariateNormal(
            jh.fixed([0.0, 0.0]), jh.param(prior=inverse_wishart), columns=["u", "v"]
        ),
        "y": jh.Normal(jh.param(formula="~ 0 + depth", prior=jh.Normal(0, 0.2)), jh.fixed(1.0)),
    }
    fit = jh.fit(jh.HMM(1, emissions), table, starts=1)
    draws = jh.sample_posterior(fit, chains=2, draws=3000, target_accept=0.9).draws()

    assert_drawn_from(draws["count.rate[0]"], stats.gamma(2 + 3, scale=1 / (3 + 5)).cdf)
    assert_drawn_from(draws["flag.prob[0]"], stats.beta(2, 5).cdf)
    assert_drawn_from(draws["never.prob[0]"], stats.beta(1, 6).cdf)
    assert_drawn_from(draws["kind.probs[0, 0]"], stats.beta(5, 6).cdf)
    assert_drawn_from(draws["kind.probs[0, 1]"], stats.beta(2, 9).cdf)
    resultant = np.exp(1j * np.array(table["turn"])).sum()
    turns = np.angle(np.exp(1j * draws["turn.mean[0]"]) / resultant)
    assert_drawn_from(turns, stats.vonmises(abs(resultant)).cdf)
    assert draws["turn.mean[0]"].std() < 0.6  # in one piece, though they straddle π
    for k, scatter in enumerate(1 + (pairs**2).sum(0)):
        variances = draws[f"pair.cov[0, {k}, {k}]"]
        assert_drawn_from(variances, stats.invgamma((4 + 5 - 1) / 2, scale=scatter / 2).cdf)
    precision = 25 + depth @ depth
    slope = stats.norm(depth @ table["y"] / precision, precision**-0.5)
    assert_drawn_from(draws["y.mean[0]: depth"], slope.cdf)


def test_the_sd_of_random_effects_against_its_marginal_posterior(rng):
    animal = np.repeat(np.arange(8), 4)
    x = rng.normal(rng.normal(0, 0.6, 8)[animal])
    model = jh.HMM(1, {"x": jh.Normal("~ 0 + re(animal)", jh.fixed(1.0))})
    fit = jh.fit(model, {"x": x, "animal": animal}, sequence="animal", starts=1)
    (draws,) = jh.sample_posterior(fit, chains=2, draws=4000, target_accept=0.95).draws().values()

    sds, means = np.linspace(0, 10, 10_001), x.reshape(8, 4).mean(1)
    scale = 2.5 * np.hypot(1, fit.random_effects()["estimate"].abs().max())
    density = stats.norm.pdf(means[:, None], 0, np.hypot(sds, 0.5)).prod(0)
    cdf = np.cumsum(density * stats.halfcauchy.pdf(sds, scale=scale))
    assert_drawn_from(draws[:, ::2], lambda sd: np.interp(sd, sds, cdf / cdf[-1]))


X = np.array([-0.5, 0.3, 0.1, 1.2, 2.5, 1.9, 0.8, 2.2, -0.2, 0.9, 0.4, 1.1])


@pytest.fixture(scope="module")
def posterior():
    means = jh.param(increasing=True, prior=jh.Normal(1, 2))
    moves = jh.param([[0.8, 0.2], [0.2, 0.8]], tied=[[0, 1], [1, 0]])
    model = jh.HMM(2, jh.Normal(means, jh.fixed(0.7)), moves, jh.fixed([0.5, 0.5]))
    return jh.sample_posterior(model, X, chains=2, draws=4000, target_accept=0.95)


@pytest.fixture(scope="module")
def grid():
    """Each cell's two means and chance to stay, its posterior weight, and its state 1's chances."""
    edges = np.linspace(-7, 9, 161)
    low, high, stay = np.meshgrid(edges, edges + 0.05, (np.arange(30) + 0.5) / 30)
    low, high, stay = (x[low < high] for x in (low, high, stay))
    densities = stats.norm.pdf(X[:, None, None], np.stack([low, high]), 0.7)
    forward, backward = [0.5 * densities[0]], [np.ones_like(densities[0])]
    for t in range(1, len(X)):
        forward.append((stay * forward[-1] + (1 - stay) * forward[-1][::-1]) * densities[t])
        ahead = backward[-1] * densities[-t]
        backward.append(stay * ahead + (1 - stay) * ahead[::-1])
    joint = np.array(forward) * backward[::-1] * stats.norm.pdf([low, high], 1, 2).prod(0)
    joint /= joint[0].sum()
    return (low, high, stay), joint[0].sum(0), joint[:, 1].sum(-1)


def test_ordered_means_and_tied_moves_against_a_grid(posterior, grid):
    values, weights, _ = grid
    table = posterior.summary()
    for name, x in zip(["mean[0]", "mean[1]", "transition[0, 0]"], values, strict=True):
        row, mean = table.loc[name], weights @ x
        assert abs(row["mean"] - mean) < 4 * row["sd"] / row["ess"] ** 0.5
        assert_allclose(row["sd"], np.sqrt(weights @ (x - mean) ** 2), rtol=0.15)
    assert (table["r_hat"] < 1.01).all()
    gap = posterior.summary(lambda model: {"gap": jnp.diff(model.emissions.mean)[0]})
    assert_allclose(gap["mean"]["gap"], table["mean"]["mean[1]"] - table["mean"]["mean[0]"])
    assert "2 chains of 4,000 draws" in repr(posterior)


def test_decoding_averages_over_the_parameters(posterior, grid):
    *_, expected = grid
    probs = posterior.state_probs(count=600)
    assert_allclose(probs[:, 1], expected, atol=0.04)
    assert abs(posterior.fit.state_probs()[:, 1] - expected).max() > 0.15
    assert_allclose(posterior.sample_states(count=400).mean(0), expected, atol=0.08)
    probs = posterior.state_probs(X[::-1], count=5)
    assert_array_equal(posterior.local_decoding(X[::-1], count=5), probs.argmax(1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_reads_the_draws(posterior):
    import arviz

    tree = posterior.to_arviz()
    assert_array_equal(tree.posterior["mean[1]"], posterior.draws()["mean[1]"])
    assert tree.sample_stats["diverging"].dims == ("chain", "draw")
    theirs = arviz.summary(tree, round_to=6)["mean"]
    assert_allclose(theirs, posterior.summary()["mean"], rtol=1e-4)
    assert posterior.to_arviz(lambda model: {"m/s": model.emissions.mean}).posterior


def target_of(fit):
    data = fit._read(None, {}).sequences
    return Target.of(fit, Space(fit.model, data), data)


@pytest.mark.usefixtures("x64")
def test_default_priors_do_not_depend_on_units(rng):
    states, depth = np.arange(200) // 20 % 2, rng.normal(size=200)
    x, y = 4 * states + depth + rng.normal(size=200), rng.gamma(5, 1 + 2 * states)
    positions, potentials = rng.normal(0, 3, (5, 14)), []
    for unit, origin in [(1.0, 0.0), (1e5, 3e6)]:
        emissions = {"x": jh.Normal("~ depth"), "y": jh.Gamma("~ 0 + soil")}
        table = {
            "x": unit * x + origin,
            "y": y / unit,
            "depth": depth / unit + origin / unit**2,
            "soil": np.tile(["clay", "sand"], 100),
        }
        model = jh.HMM(2, emissions, initial=jh.fixed([0.5, 0.5]))
        target = target_of(jh.fit(model, table, starts=1))
        potentials.append([potential_and_gradient(target, z)[0] for z in positions])
    assert_allclose(np.diff(potentials[0]), np.diff(potentials[1]), atol=0.02)


def test_switched_labels_are_put_back_where_the_means_are_equal(rng):
    model = jh.HMM(3, jh.Normal(0.0, [1, 3, 9]), np.eye(3) * 0.7 + 0.1, np.ones(3) / 3)
    space = Space(model, model.encode(model.read(np.zeros(3), {}).packed())[1])
    centre = space.point(model)
    points = centre + rng.normal(0, 0.1, (60, space.size))

    def switched(point):
        order = rng.permutation(3)
        return space.point(map_parameters(lambda p: p.reordered(order), space.model(point)))

    scrambled = np.array([switched(point) for point in points])
    assert_allclose(relabelled(space, centre, scrambled, lambda _: 0.0), points, atol=1e-12)
    # Where the order changes the posterior, the states have a meaning of their own.
    assert_array_equal(
        relabelled(space, centre, scrambled, lambda x: x[3:6] @ [1, 10, 100]), scrambled
    )


def test_too_few_draws_warn_and_a_seed_repeats_them(posterior):
    def sample(seed):
        with pytest.warns(RuntimeWarning, match="diverged|disagree|effective draws"):
            drawn = jh.sample_posterior(posterior.fit, draws=8, seed=seed, target_accept=0.95)
        return drawn._points

    assert_array_equal(sample(1), sample(1))
    assert (sample(1) != sample(2)).all()


def test_what_cannot_be_sampled_is_refused(posterior, monkeypatch):
    network = jh.network(eqx.nn.Linear(1, 2, key=jax.random.key(0)), "depth")
    with pytest.raises(ValueError, match="network of mean has no default prior"):
        jh.sample_posterior(jh.HMM(2, jh.Normal(network)), X)
    with pytest.raises(ValueError, match=r"pass fit\.model and the data"):
        jh.sample_posterior(posterior.fit, X)
    with pytest.raises(ValueError, match="draws must be a whole number from 4"):
        jh.sample_posterior(posterior.fit, draws=1)
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[bayes\]"'):
        jh.sample_posterior(posterior.fit)
