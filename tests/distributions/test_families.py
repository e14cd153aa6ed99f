"""Every family against SciPy, by the same tests."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import jaxhmm as jh
from jaxhmm.parameters import map_parameters
from tests import oracles

pytestmark = pytest.mark.usefixtures("x64")

A, B, P = np.array([0.5, 3.0]), np.array([2.0, 0.7]), np.array([0.2, 0.7])
SHARES = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
COV = np.array([[[2, 0.6, 0.1], [0.6, 1, -0.3], [0.1, -0.3, 0.5]], np.diag([1, 2, 3.0])])


@dataclasses.dataclass
class Oracle:
    """One state's distribution."""

    log_prob: object
    cdf: object
    mean: object
    draw: object

    @classmethod
    def of(cls, frozen):
        log_prob = frozen.logpdf if hasattr(frozen.dist, "pdf") else frozen.logpmf
        return cls(log_prob, frozen.cdf, frozen.mean(), frozen.rvs)


def each_state(make, *columns):
    oracles = [make(*values) for values in zip(*columns, strict=True)]
    return [own if isinstance(own, Oracle) else Oracle.of(own) for own in oracles]


def circular(centred, mean):
    def wrap(x):
        return (x + np.pi) % (2 * np.pi) - np.pi

    def density(x):
        return centred(x - mean)

    def cdf(x):
        return [integrate.quad(density, -np.pi, end, epsabs=1e-13)[0] for end in x]

    grid = np.linspace(-np.pi, np.pi, 2001)

    def draw(size, rng):
        return wrap(rng.choice(grid, size, p=density(grid) / density(grid).sum()))

    return Oracle(lambda x: np.log(density(x)), cdf, mean, draw)


def inflated(frozen, mass, point=0):
    base, is_discrete = Oracle.of(frozen), hasattr(frozen.dist, "pmf")

    def log_prob(x):
        plain = np.where((x == point) & ~np.bool(is_discrete), 0, np.exp(base.log_prob(x)))
        return np.log((1 - mass) * plain + mass * (x == point))

    return Oracle(
        log_prob,
        lambda x: (1 - mass) * base.cdf(x) + mass * (x >= point),
        (1 - mass) * base.mean + mass * point,
        lambda size, rng: np.where(rng.random(size) < mass, point, base.draw(size, rng)),
    )


def truncated(frozen, lower, upper):
    base, before = Oracle.of(frozen), frozen.cdf(lower - hasattr(frozen.dist, "pmf"))
    total = frozen.cdf(upper) - before
    return Oracle(
        lambda x: base.log_prob(x) - np.log(total),
        lambda x: (base.cdf(x) - before) / total,
        frozen.expect(lb=lower, ub=upper) / total,
        lambda size, rng: frozen.ppf(before + total * rng.random(size)),
    )


def censored(frozen, lower, upper):
    ends = frozen.logcdf(lower), frozen.logsf(upper)
    return Oracle(
        lambda x: np.select([x <= lower, x >= upper], ends, frozen.logpdf(x)),
        lambda x: np.where(x >= upper, 1, frozen.cdf(x)),
        np.exp(ends) @ [lower, upper] + frozen.expect(lb=lower, ub=upper),
        lambda size, rng: frozen.rvs(size, rng).clip(lower, upper),
    )


def mixed(first, second, share):
    return Oracle(
        lambda x: np.log(share * first.pdf(x) + (1 - share) * second.pdf(x)),
        lambda x: share * first.cdf(x) + (1 - share) * second.cdf(x),
        share * first.mean() + (1 - share) * second.mean(),
        lambda n, rng: np.where(rng.random(n) < share, first.rvs(n, rng), second.rvs(n, rng)),
    )


def joint(log_prob, frozen, marginals):
    return Oracle(log_prob, marginals.cdf, marginals.mean(), frozen.rvs)


def multivariate_normal(mean, cov):
    frozen = stats.multivariate_normal(mean, cov)
    return joint(frozen.logpdf, frozen, stats.norm(mean, np.sqrt(cov.diagonal())))


def dirichlet(alpha):
    frozen = stats.dirichlet(alpha)
    return joint(lambda x: frozen.logpdf(x.T), frozen, stats.beta(alpha, alpha.sum() - alpha))


def multinomial(probs):
    frozen = stats.multinomial(7, probs)
    return joint(frozen.logpmf, frozen, stats.binom(7, probs))


def gamma(mean, sd):
    return stats.gamma((mean / sd) ** 2, scale=sd**2 / mean)


def categorical(probs):
    own = stats.rv_discrete(values=(np.arange(len(probs)), probs))
    return Oracle(
        own.logpmf, own.cdf, own.mean(), lambda n, rng: rng.choice(len(probs), n, p=probs)
    )


class Gumbel(jh.AbstractDistribution):
    mode, scale = jh.Natural("identity"), jh.Natural("log")

    def log_density(self, x):
        z = (x - self.mode) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)

    def log_tails(self, x):
        gumbel = jax.scipy.stats.gumbel_r
        return gumbel.logcdf(x, self.mode, self.scale), gumbel.logsf(x, self.mode, self.scale)

    def draw(self, key, shape):
        return self.mode + self.scale * jax.random.gumbel(key, shape)

    def means(self):
        return self.mode + np.euler_gamma * self.scale


MANY = np.random.default_rng(0).dirichlet(np.full(20, 9), 2)
CASES = {
    "normal": (jh.Normal(A, B), each_state(stats.norm, A, B), [np.inf]),
    "log-normal": (
        jh.LogNormal(A / 4, P),
        each_state(lambda m, s: stats.lognorm(s, scale=np.exp(m)), A / 4, P),
        [0],
    ),
    "gamma": (jh.Gamma(A + 1, B), each_state(gamma, A + 1, B), [0, -1, np.inf]),
    "exponential": (jh.Exponential(A), each_state(lambda r: stats.expon(scale=1 / r), A), [-1]),
    "weibull": (
        jh.Weibull(A + 1, B),
        each_state(lambda k, s: stats.weibull_min(k, scale=s), A + 1, B),
        [0],
    ),
    "beta": (jh.Beta(A, B), each_state(stats.beta, A, B), [0, 1]),
    "student t": (jh.StudentT(A, B, [4, 1001]), each_state(stats.t, [4, 1001], A, B), [np.inf]),
    "logistic": (jh.Logistic(A, B), each_state(stats.logistic, A, B), [-np.inf]),
    "poisson": (jh.Poisson(A * 7), each_state(stats.poisson, A * 7), [-1, 0.5, np.inf]),
    "negative binomial": (
        jh.NegativeBinomial(A * 3, B),
        each_state(lambda m, k: stats.nbinom(k, k / (k + m)), A * 3, B),
        [0.5],
    ),
    "binomial": (jh.Binomial(9, P), each_state(lambda p: stats.binom(9, p), P), [10, -1]),
    "beta-binomial": (
        jh.BetaBinomial(9, A, B),
        each_state(lambda a, b: stats.betabinom(9, a, b), A, B),
        [10],
    ),
    "bernoulli": (jh.Bernoulli(P), each_state(stats.bernoulli, P), [2, 0.5]),
    "geometric": (jh.Geometric(P), each_state(lambda p: stats.geom(p, loc=-1), P), [-1]),
    "categorical": (jh.Categorical(SHARES), each_state(categorical, SHARES), [3, 0.5]),
    "categorical of many": (jh.Categorical(MANY), each_state(categorical, MANY), [20]),
    "multinomial": (
        jh.Multinomial(SHARES, trials=7),
        each_state(multinomial, SHARES),
        [[7, -1, 1]],
    ),
    "von mises": (
        jh.VonMises(A, [40, 0.7]),
        each_state(lambda m, k: circular(stats.vonmises(k).pdf, m), A, [40, 0.7]),
        [90],
    ),
    "wrapped cauchy": (
        jh.WrappedCauchy(A, P),
        each_state(
            lambda m, c: circular(lambda x: stats.wrapcauchy(c).pdf(x % (2 * np.pi)), m), A, P
        ),
        [90],
    ),
    "multivariate normal": (
        jh.MultivariateNormal(9 * SHARES, COV),
        each_state(multivariate_normal, 9 * SHARES, COV),
        [[0, np.inf, 0]],
    ),
    "diagonal normal": (
        jh.MultivariateNormal(9 * SHARES, COV[1], kind="diagonal"),
        each_state(multivariate_normal, 9 * SHARES, COV[[1, 1]]),
        [[0, np.inf, 0]],
    ),
    "tied normal": (
        jh.MultivariateNormal(9 * SHARES, COV[0], kind="tied"),
        each_state(multivariate_normal, 9 * SHARES, COV[[0, 0]]),
        [[0, np.inf, 0]],
    ),
    "dirichlet": (jh.Dirichlet(9 * SHARES), each_state(dirichlet, 9 * SHARES), [[0.5, 0.6, 0.1]]),
    "zero-inflated gamma": (
        jh.ZeroInflated(jh.Gamma(A + 1, B), P),
        each_state(lambda m, s, z: inflated(gamma(m, s), z), A + 1, B, P),
        [-1],
    ),
    "zero-inflated poisson": (
        jh.ZeroInflated(jh.Poisson(A + 1), P),
        each_state(lambda r, z: inflated(stats.poisson(r), z), A + 1, P),
        [0.5],
    ),
    "one-inflated beta": (
        jh.OneInflated(jh.Beta(A, B), P),
        each_state(lambda a, b, z: inflated(stats.beta(a, b), z, 1), A, B, P),
        [0],
    ),
    "truncated t": (
        jh.Truncated(jh.StudentT(A, B, 5), 0.5, 4),
        each_state(lambda m, s: truncated(stats.t(5, m, s), 0.5, 4), A, B),
        [0, 5],
    ),
    "truncated poisson": (
        jh.Truncated(jh.Poisson(A), lower=1),
        each_state(lambda r: truncated(stats.poisson(r), 1, 60), A),
        [0],
    ),
    "censored gamma": (
        jh.Censored(jh.Gamma(A + 1, B), 0.5, 4),
        each_state(lambda m, s: censored(gamma(m, s), 0.5, 4), A + 1, B),
        [],
    ),
    "mixture": (
        jh.Mixture([jh.Normal(-A, B), jh.Gamma(A + 1, B)], np.c_[P, 1 - P]),
        each_state(lambda m, s, p: mixed(stats.norm(-m, s), gamma(m + 1, s), p), A, B, P),
        [np.inf],
    ),
    "a user's own": (Gumbel(A, scale=B), each_state(stats.gumbel_r, A, B), [np.inf]),
    "numpyro": (
        jh.NumPyro(dist.Gumbel, loc=A, scale=B),
        each_state(stats.gumbel_r, A, B),
        [np.inf],
    ),
}
each_family = pytest.mark.parametrize(("family", "states", "outside"), CASES.values(), ids=CASES)


def draws(states, size, rng):
    return np.concatenate([state.draw(size, rng) for state in states]).astype(float)


@each_family
def test_against_scipy(rng, family, states, outside):
    x = draws(states, 6, rng)
    family = jh.HMM(2, family).emissions

    @jax.jit
    def everything(family, x, others):
        drawn = family.sample(jax.random.key(0), (4000,))
        return family.log_prob(x), family.cdf(x), family.log_prob(others), drawn, family.means()

    others = np.array([np.full(x.shape[1:], np.nan), *outside])
    log_probs, cdfs, at_others, drawn, means = everything(family, x[:, None], others[:, None])
    assert_allclose(log_probs.T, [state.log_prob(x) for state in states], rtol=1e-9, atol=1e-10)
    assert_allclose(np.moveaxis(cdfs, 1, 0), [state.cdf(x) for state in states], atol=1e-9)
    assert_allclose(means, [state.mean for state in states], rtol=1e-5)
    assert_array_equal(at_others.T, [[0] + [-np.inf] * len(outside)] * 2)
    shares = (np.asarray(drawn)[:, None] <= x[:, None]).mean(0)
    assert_allclose(shares, cdfs, atol=0.03)
    for value in outside:
        with pytest.raises(ValueError, match="at row 1"):
            jh.HMM(2, family).prepare(np.array([x[0], value]))


@each_family
def test_a_fit_from_no_values_reaches_a_maximum(rng, family, states, outside):
    transition = np.array([[0.95, 0.05], [0.05, 0.95]])
    path = oracles.simulate_states(rng, transition, 500)
    x = draws(states, 500, rng)[500 * path + np.arange(500)]
    logs = np.stack([state.log_prob(x) for state in states], -1)
    x[2], logs[2] = np.nan, 0
    blank = map_parameters(
        lambda p: dataclasses.replace(p, coefficients=None) if p.layout.n_free else p,
        jh.HMM(2, family, jh.fixed(transition), jh.fixed([0.5, 0.5])),
    )
    fit = jh.fit(blank, x, starts=10 if isinstance(family, jh.Mixture) else 2)
    assert fit.converged, fit
    assert fit.log_likelihood > oracles.log_space([0.5, 0.5], transition, logs).log_likelihood

    free, frozen = jh.partition(fit.model.emissions)
    theta, rebuild = ravel_pytree(free)
    log_probs = jax.jit(lambda theta: eqx.combine(rebuild(theta), frozen).log_prob(x[:, None]))
    expected = oracles.log_space([0.5, 0.5], transition, log_probs(theta))
    assert_allclose(fit.log_likelihood, expected.log_likelihood, rtol=1e-10)
    slopes = oracles.central_differences(lambda t: (expected.smoothed * log_probs(t)).sum(), theta)
    assert_allclose(slopes, 0, atol=0.03)


@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_a_partly_missing_normal_row_is_marginalised(rng, kind):
    covs = COV if kind == "full" else COV * np.eye(3)
    model = jh.HMM(
        2, jh.MultivariateNormal(SHARES, covs, kind=kind), [[0.8, 0.2], [0.3, 0.7]], [1, 0]
    )
    x = rng.normal(size=(8, 3))
    is_seen = np.array(list(np.ndindex(2, 2, 2)), bool)
    x[~is_seen] = np.nan
    logs = [
        [
            stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(row[seen])
            if seen.any()
            else 0
            for mean, cov in zip(SHARES, covs, strict=True)
        ]
        for row, seen in zip(x, is_seen, strict=True)
    ]
    expected = oracles.enumerate_paths(model.initial, model.transition, logs)
    assert_allclose(model.log_likelihood(x), expected.log_likelihood, rtol=1e-12)


def test_the_shape_of_a_tail_has_derivatives():
    def log_tail(shape):
        return jh.Censored(jh.NegativeBinomial(3.0, shape), upper=6).log_prob(jnp.array(6.0))

    def expected(shape):
        return stats.nbinom(shape, shape / (shape + 3)).logsf(5)

    slope = oracles.central_differences(expected, 2.0)
    bend = oracles.central_differences(
        lambda k: oracles.central_differences(expected, k, 1e-3), 2.0, 1e-3
    )
    assert_allclose([jax.grad(log_tail)(2.0), jax.hessian(log_tail)(2.0)], [slope, bend], rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        (jh.Gamma(37, 0.1), stats.gamma(370**2, scale=0.01 / 37)),
        (jh.Gamma(2, 1), stats.gamma(4, scale=0.5)),
        (jh.Poisson(1e5), stats.poisson(1e5)),
        (jh.Poisson(20), stats.poisson(20)),
    ],
)
def test_float32_keeps_its_digits_on_concentrated_data(rng, family, oracle):
    x = np.float32(oracle.rvs(1000, rng))
    expected = (oracle.logpdf if hasattr(oracle.dist, "pdf") else oracle.logpmf)(
        np.float64(x)
    ).sum()
    error = float(jh.HMM(1, family, [[1]], [1]).log_likelihood(x)) - expected
    assert abs(error) < 1e-6 * max(abs(expected), len(x))
