"""EM, minibatches, priors, weights, nesting and checkpoints, against L-BFGS and SciPy."""

import dataclasses
import itertools
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxhmm as jh
from tests import oracles
from tests.fitting.test_fit import MODEL, TRANSITION, X, simulate


def test_one_iteration_of_em_is_baum_welch():
    model = jh.HMM(2, jh.Normal([1, 2], 2), [[0.6, 0.4], [0.5, 0.5]], [0.5, 0.5])
    posterior = oracles.log_space(
        model.initial, model.transition, stats.norm.logpdf(X[:, None], [1, 2], 2)
    )
    weights, counts = posterior.smoothed / posterior.smoothed.sum(0), posterior.pairs.sum(0)
    with pytest.warns(RuntimeWarning, match="after 2 evaluations"):
        fitted = jh.fit(model, X, method="em", starts=1, max_evaluations=2).model
    assert_allclose(fitted.emissions.mean, X @ weights)
    assert_allclose(fitted.emissions.sd**2, X**2 @ weights - (X @ weights) ** 2)
    assert_allclose(fitted.transition, counts / counts.sum(1, keepdims=True))
    assert_allclose(fitted.initial, posterior.smoothed[0])


def test_em_on_several_sequences_never_falls_and_reaches_the_maximum(rng):
    states = simulate(300)[0]
    columns = {
        "trip": np.repeat([0, 1, 2], [100, 1, 199]),
        "step": rng.gamma(3, 1 + 2 * states),
        "count": np.where(rng.random(300) < 0.1, np.nan, rng.poisson(1 + 3 * states)),
        "hits": rng.binomial(5, 0.3 + 0.4 * states),
        "tries": np.full(300, 5),
        "label": np.array(list("abc"))[states + rng.integers(2, size=300)],
        "place": rng.normal(states[:, None], size=(300, 2)),
        "temp": rng.normal(size=300),
    }
    families = {
        "step": jh.Gamma(),
        "count": jh.Poisson(),
        "hits": jh.Binomial(jh.column("tries")),
        "label": jh.Categorical(),
        "place": jh.MultivariateNormal(kind="tied"),
    }
    em, direct = (
        jh.fit(jh.HMM(2, families, "~ temp"), columns, sequence="trip", starts=1, method=m)
        for m in ("em", "lbfgs")
    )
    assert em.converged
    assert np.diff(em.history).min() > -1e-9
    assert_allclose(em.log_likelihood, direct.log_likelihood, rtol=0, atol=1e-5)


def test_em_names_a_collapse_and_never_calls_it_converged():
    with pytest.warns(RuntimeWarning, match="onto the value 1"):
        fit = jh.fit(MODEL, [1, 1, 1, 1, 5, 6, 7], method="em", starts=1)
    assert not fit.converged
    assert np.isfinite(fit.log_likelihood)


def test_priors_and_penalties_against_scipy():
    fixed = {"transition": jh.fixed(TRANSITION), "initial": jh.fixed([0.5, 0.5])}
    model = jh.HMM(
        2,
        jh.Normal(
            jh.param([0, 3], prior=jh.Normal([-1, 2], 0.1)), jh.param(1, prior=lambda sd: -9 * sd)
        ),
        **fixed,
    )

    def parts(theta):
        logs = stats.norm.logpdf(X[:, None], theta[:2], theta[2:])
        prior = (
            stats.norm.logpdf(theta[:2], [-1, 2], 0.1).sum()
            - 9 * theta[2:].sum()
            - 50 * (theta[2] - theta[3]) ** 2
        )
        return oracles.log_space([0.5, 0.5], TRANSITION, logs).log_likelihood, prior

    best = optimize.minimize(
        lambda theta: -sum(parts(theta)),
        [0, 3, 1, 1],
        bounds=[(None, None)] * 2 + [(0.1, None)] * 2,
        tol=1e-12,
    ).x
    fit = jh.fit(model, X, starts=1, penalty=lambda m: 50 * jnp.diff(m.emissions.sd)[0] ** 2)
    assert fit.converged
    assert_allclose(np.r_[fit.model.emissions.mean, fit.model.emissions.sd], best, atol=1e-4)
    assert_allclose([fit.log_likelihood, fit.log_prior], parts(best), atol=1e-2)


def test_a_prior_holds_a_state_open(rng):
    sd = jh.param(prior=lambda sd: -1e-6 / sd**2)
    fit = jh.fit(jh.HMM(2, jh.Normal(sd=sd)), np.r_[np.full(50, 5), rng.normal(size=50)], starts=1)
    assert fit.converged
    assert_allclose(fit.model.emissions.sd[1], np.sqrt(2e-6 / 50), rtol=1e-3)


def test_a_weight_is_a_repeated_sequence():
    parts = np.split(X, 4)
    weighted = jh.fit(MODEL, parts, weights=[2, 0, 1, 1], starts=1)
    repeated = jh.fit(MODEL, [parts[k] for k in (0, 0, 2, 3)], starts=1)
    assert_allclose(
        [weighted.log_likelihood, weighted.bic], [repeated.log_likelihood, repeated.bic]
    )
    assert_allclose(
        weighted.model.log_likelihood(parts, weights=[2, 0, 1, 1]), repeated.log_likelihood
    )


def test_a_smaller_fit_starts_a_larger_model(rng):
    x = rng.normal(np.tile(np.repeat([0, 3, 4.5], 30), 3), 0.3)
    columns = {"x": x, "noise": rng.normal(size=len(x))}
    small = jh.fit(jh.HMM(2, {"x": jh.Normal()}), columns, starts=1)
    larger = jh.fit(jh.HMM(2, {"x": jh.Normal("~ noise")}), columns, starts=1, init=small)
    assert_allclose(larger.history[0], small.log_likelihood, atol=1e-6)
    split = jh.fit(jh.HMM(3, {"x": jh.Normal()}), columns, starts=2, init=small)
    assert_allclose(split.model.emissions["x"].mean, [0, 3, 4.5], atol=0.1)


@pytest.mark.parametrize(
    "method", ["lbfgs", jh.Minibatch(optax.adam(0.05), steps=60)], ids=["lbfgs", "adam"]
)
@pytest.mark.filterwarnings("ignore:Not converged")
def test_an_interrupted_fit_goes_on_from_its_checkpoint(monkeypatch, tmp_path, method):
    turns = []

    def count(bar, n=1):
        turns.append(n)
        if len(turns) == limit:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.auto.tqdm.update", count)
    limit, options = None, {"method": method, "starts": 1, "checkpoint": tmp_path / "state"}
    whole = jh.fit(MODEL, X, method=method, starts=1)
    needed, limit = len(turns), len(turns) + 1
    with pytest.raises(KeyboardInterrupt):
        jh.fit(MODEL, X, **options)
    resumed = jh.fit(MODEL, X, **options)
    assert len(turns) == 2 * needed
    assert_array_equal(resumed.history, whole.history)
    saved = options["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        jh.fit(MODEL, X + 1, **options)
    assert options["checkpoint"].read_bytes() == saved


def test_a_foreign_file_is_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="is no checkpoint"):
        jh.fit(MODEL, X, checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_hopeless_starts_give_up_their_place(rng):
    x = rng.normal(np.tile(np.repeat([0, 1, 2, 9], 30), 2), 0.3)
    fit = jh.fit(jh.HMM(4, jh.Normal()), x, starts=100)
    abandoned = np.array(fit.start_endings) == "abandoned"
    assert abandoned.any()
    assert fit.start_log_likelihoods[abandoned].max() < fit.log_likelihood - 1
    assert_allclose(fit.model.emissions.mean, [0, 1, 2, 9], atol=0.15)


class TestMinibatches:
    LONG = 1e3 * simulate(30_000)[1]
    METHOD = jh.Minibatch(
        optax.adam(optax.cosine_decay_schedule(0.1, 300)), steps=300, batch_size=8
    )

    def check(self, fit, data):
        assert fit.converged, fit.message
        assert_allclose(fit.log_likelihood, fit.model.log_likelihood(data), rtol=1e-10)
        assert fit.log_likelihood > jh.fit(MODEL, data, starts=1).log_likelihood - 3

    def test_windows_of_a_memory_map(self, tmp_path):
        np.save(tmp_path / "x.npy", self.LONG)
        fit = jh.fit(
            MODEL, np.load(tmp_path / "x.npy", mmap_mode="r"), method=self.METHOD, starts=1
        )
        self.check(fit, self.LONG)
        assert len(fit.viterbi()) == len(self.LONG)

    def test_batches_from_a_function_or_an_iterator(self):
        batches = [(batch, np.full(8, 125)) for batch in self.LONG.reshape(-1, 8, 125)]
        self.check(
            jh.fit(MODEL, lambda: iter(batches), method=self.METHOD, starts=1),
            list(self.LONG.reshape(-1, 125)),
        )
        with pytest.warns(RuntimeWarning, match="an iterator cannot be read again"):
            once = jh.fit(MODEL, iter(batches), method=self.METHOD, starts=1)
        assert len(once.history) == len(batches)
        assert np.isnan(once.log_likelihood)

    def test_an_optimiser_with_a_line_search(self):
        self.check(jh.fit(MODEL, X, method=jh.Minibatch(optax.lbfgs(), steps=40), starts=1), X)

    def test_too_few_steps_are_not_convergence(self):
        with pytest.warns(RuntimeWarning, match="or more. Take more steps"):
            jh.fit(MODEL, self.LONG, method=dataclasses.replace(self.METHOD, steps=2), starts=1)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (MODEL, X, {"method": "adam"}, "method must be"),
        (MODEL, iter([X]), {}, "Batches need an optax optimiser"),
        (MODEL, iter([]), {"method": optax.sgd(1)}, "no batches"),
        (
            MODEL,
            iter([X]),
            {"method": optax.sgd(1), "penalty": lambda m: 0.0},
            "an iterator cannot tell",
        ),
        (
            jh.HMM(2, jh.Normal(), [[0.9, 0.1], [0, 1]]),
            X,
            {"method": jh.Minibatch(optax.sgd(1), window=9)},
            "a chain that forgets",
        ),
        (MODEL, X, {"init": jh.HMM(3, jh.Normal())}, "init has 3 states"),
    ],
)
def test_refusals_name_the_cause(model, data, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        jh.fit(model, data, **options)


def test_batches_that_cannot_show_convergence_do_not_claim_it(rng):
    model = jh.HMM(2, jh.Normal([0, 3], 1), [[0.9, 0.1], [0.1, 0.9]], jh.fixed([0.5, 0.5]))
    pair = [model.simulate(50, replicates=4).observations, np.array([50, 40, 30, 50])]
    still = jh.Minibatch(optax.sgd(0.0), steps=2, passes=1)
    best = jh.fit(model, pair[0], lengths=pair[1], starts=1).model
    near = best.with_coefficients({"mean[0]": best.coefficients["mean[0]"] + 0.05})
    with pytest.warns(RuntimeWarning, match="had not stopped rising after 1 passes"):
        jh.fit(near, [pair], method=still, starts=1)
    with pytest.warns(RuntimeWarning, match="do not end after 1,000 batches"):
        fit = jh.fit(near, lambda: itertools.repeat(pair), method=still, starts=1)
    assert np.isnan(fit.log_likelihood)
