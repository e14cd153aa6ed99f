"""Each route to the Hessian, against differences of the oracle's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm.kernels import arrays, hessian
from tests import oracles

pytestmark = pytest.mark.usefixtures("x64")


def build(means, arguments):
    initial, transition, x, lengths = arguments
    rows = -0.5 * (x[..., None] - means) ** 2
    densities = arrays.describe_densities(rows, rows)
    terms = arrays.initial_term(initial, densities), arrays.transition_term(transition, densities)
    return arrays.make_chain(*terms, densities, lengths), jnp.sin(means).sum()


def all_leaves(chain):
    return jax.tree.map(lambda _: True, chain)


def expected(means, initial, transition, sequences):
    def slope(means):
        total = np.cos(means)
        for x in sequences:
            gaps = x[:, None] - means
            total += (oracles.log_space(initial, transition, -0.5 * gaps**2).smoothed * gaps).sum(0)
        return total

    return oracles.central_differences(slope, means, 1e-5)


@pytest.fixture
def routes(monkeypatch):
    taken, columns = [], hessian._columns

    def spy(build, route, *rest):
        taken.append((route.schedule, type(route.arithmetic).__name__))
        return columns(build, route, *rest)

    monkeypatch.setattr(hessian, "_columns", spy)
    return taken


@pytest.mark.parametrize(
    ("means", "stay", "schedules"),
    [([-1.0, 1.0], 0.9, ["auto"]), ([0.0, 0.0], 0.999, ["auto", "sequential"])],
    ids=["chunks that meet", "identical states, whose chunks meet only in value"],
)
def test_a_long_sequence(rng, routes, means, stay, schedules):
    means, initial = np.array(means), np.full(2, 0.5)
    transition, x = np.where(np.eye(2), stay, 1 - stay), rng.normal(size=hessian.SHORTEST_CHUNKED)
    ours = hessian.hessian(build, means, (initial, transition, x, None), all_leaves)
    assert_allclose(ours, expected(means, initial, transition, [x]), rtol=1e-4)
    assert routes == [(schedule, "Leaky") for schedule in schedules]


def test_a_path_through_underflow_in_a_padded_batch_by_turns(rng, routes, monkeypatch):
    monkeypatch.setattr(hessian, "MOST_DIRECTIONS", 2)
    means, initial = np.array([0.0, 20, 19]), np.eye(3)[0]
    transition = np.array([[0.8, 0.1, 0.1], [0, 0.5, 0.5], [0, 0.5, 0.5]])
    x = np.r_[0, [20] * 5, [0] * 10] + rng.normal(size=(2, 16))
    ours = hessian.hessian(build, means, (initial, transition, x, np.array([16, 5])), all_leaves)
    assert_allclose(ours, expected(means, initial, transition, [x[0], x[1, :5]]), atol=1e-5)
    assert routes == [("sequential", "Leaky"), ("sequential", "Log"), ("sequential", "Log")]
