"""A loaded fit is the fit that was saved."""

import concurrent.futures
import dataclasses
import multiprocessing
import pickle
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from tests.storage import specimens


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.jaxhmm"


@pytest.fixture(scope="module")
def fit():
    return specimens.regression_fit()


def test_a_loaded_fit_predicts_exactly_as_the_original(fit, path):
    fit.save(path)
    loaded = jh.load(path)
    assert eqx.tree_equal(loaded.model, fit.model)
    assert repr(loaded) == repr(fit)
    # These rows lack a level and span less, so levels and knots that were learnt anew would differ.
    other = specimens.table().query("soil != 'clay' and abs(depth) < 1")
    assert_array_equal(loaded.model.predict("x.mean", other), fit.model.predict("x.mean", other))
    assert_array_equal(loaded.state_probs(other), fit.state_probs(other))
    assert_array_equal(loaded.predict("x.mean", other), fit.predict("x.mean", other))
    pd.testing.assert_frame_equal(loaded.estimates(), fit.estimates())


def test_a_fit_without_its_errors_can_still_be_compared(fit, path):
    fit.save(path, standard_errors=False)
    assert list(jh.compare({"saved": jh.load(path), "fresh": fit})["weight"]) == [0.5, 0.5]
    with pytest.raises(ValueError, match="holds no data"):
        jh.load(path).estimates()


def test_a_file_holds_no_data_unless_asked(fit, path):
    table = specimens.table()
    secrets = [table.x[7].tobytes(), table.animal[0].encode()]
    fit.save(path)
    assert not any(secret in path.read_bytes() for secret in secrets)
    with pytest.raises(ValueError, match="holds no data"):
        jh.load(path).viterbi()
    with pytest.raises(ValueError, match="holds no data"):
        jh.load(path).save(path, include_data=True)

    fit.save(path, include_data=True)
    assert all(secret in path.read_bytes() for secret in secrets)
    assert_array_equal(jh.load(path).state_probs(), fit.state_probs())


def test_saving_again_gives_the_same_bytes(fit, path, tmp_path):
    fit.save(path)
    jh.load(path).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_a_failed_save_leaves_the_old_file(fit, path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def taken_apart(value):
    """Every type and every bit, in a form that compares."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return type(value), value
    return type(value), [taken_apart(part) for part in parts]


@pytest.mark.parametrize("name", specimens.MODELS)
def test_every_kind_of_model_comes_back_equal(name, path):
    model = specimens.MODELS[name]()
    specimens.holding(model).save(path)
    for copy in (jh.load(path).model, pickle.loads(pickle.dumps(model))):
        assert taken_apart(copy) == taken_apart(model)


def test_an_interval_of_clock_time_is_kept(path):
    times = pd.to_datetime(["2020-01-01 08:00", "2020-01-01 08:15", "2020-01-01 09:00"])
    table, model = pd.DataFrame({"t": times, "x": [0.0, 1.0, 2.0]}), specimens.MODELS["plain"]()
    for interval in ("15min", pd.Timedelta("15min"), np.timedelta64(15, "m")):
        fit = specimens.holding(model, _options={"time": "t", "interval": interval})
        fit.save(path)
        assert_array_equal(jh.load(path).state_probs(table), fit.state_probs(table))


class Laplace(jh.AbstractDistribution):
    mean, scale = jh.Natural(), jh.Natural("log")

    def log_density(self, x):
        return stats.laplace.logpdf(x, self.mean, self.scale)

    def means(self):
        return self.mean


def with_code(seed=0, width=3, prior_sd=2.0, activation=jax.nn.relu, mean=(0.0, 1.0)):
    network = eqx.nn.MLP(1, 4, width, 1, activation, key=jax.random.key(seed))
    mean = jh.param(mean, prior=lambda x: stats.norm.logpdf(x, 0, prior_sd))
    return jh.HMM(2, {"x": Laplace(mean, 1.0)}, jh.network(network, "depth"), [0.5, 0.5])


def test_code_is_handed_in_again_and_values_come_from_the_file(path):
    def penalty(model):
        return (model.emissions["x"].scale ** 2).sum()

    model, table = with_code(), specimens.table()[["x", "depth"]]
    specimens.holding(model, _penalty=penalty).save(path)
    loaded = jh.load(path, like=with_code(seed=1, mean=(5.0, 6.0)), penalty=penalty)
    assert loaded.model.log_likelihood(table) == model.log_likelihood(table)

    with pytest.raises(ValueError, match=r"needs '<lambda>' at x\.mean.*like="):
        jh.load(path, penalty=penalty)
    with pytest.raises(ValueError, match="Pass it as penalty="):
        jh.load(path, like=with_code())
    with pytest.raises(ValueError, match=r"shapes \[\(3, 1\).*has \[\(5, 1\)"):
        jh.load(path, like=with_code(width=5), penalty=penalty)
    with pytest.raises(ValueError, match="not that of the fit: it gives the log-prior"):
        jh.load(path, like=with_code(prior_sd=3.0), penalty=penalty)
    with pytest.warns(RuntimeWarning, match=r"MLP\(relu.*loaded with 'MLP\(tanh"):
        jh.load(path, like=with_code(activation=jnp.tanh), penalty=penalty)


def test_a_custom_model_is_checked_against_its_data(path):
    def build(sd):
        return jh.CustomHMM(
            1,
            {"mean": 0.0},
            lambda p, row: jnp.ones(1),
            lambda p, row: jnp.ones((1, 1)),
            lambda p, x: stats.norm.logpdf(x, p.mean, sd)[None],
        )

    x = np.array([1.0, 2.0, 6.0])
    jh.fit(build(1.0), x, starts=1).save(path, include_data=True)
    estimate = jh.load(path, like=build(1.0)).estimates().loc["mean"]
    assert_allclose([estimate.estimate, estimate.se], [3, 3**-0.5], rtol=1e-4)
    with pytest.raises(ValueError, match="not that of the fit: it gives the log-likelihood"):
        jh.load(path, like=build(2.0))


def test_fits_and_models_pass_through_a_process_pool(fit):
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    table = specimens.table()
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        states = pool.submit(fit.viterbi)
        model = pool.submit(fit.model.with_coefficients, {"transition[low, high]": 0.0})
        assert_array_equal(states.result(), fit.viterbi())
    assert model.result().transition[0, 1] == pytest.approx(0.5)
    assert_array_equal(model.result().predict("x.mean", table), fit.model.predict("x.mean", table))
