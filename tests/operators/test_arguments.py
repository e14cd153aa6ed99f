"""What the operators and the per-row functions accept and refuse."""

import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.arrays import as_weights
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.rowwise import PerRow, density_term, varying_transition_term
from jaxhmm.operators import Banded, Kronecker, SeparableStencil, Sparse, Stencil
from tests import oracles
from tests.operators.cases import Ring

WALK, THIRDS = Banded([0.5, 0.5], [0, 1], 3), np.full(3, 1 / 3)


def run(transition=WALK, log_emissions=None, **options):
    rows = np.zeros((5, 3)) if log_emissions is None else log_emissions
    return jh.smooth(THIRDS, transition, rows, **options)


MISTAKES = {
    "targets must lie between 0 and 1, but one is 2": lambda: Sparse([1, 1], [0, 1], [1, 2], 2),
    "sources must hold an integer for each of the 2": lambda: Sparse([1, 1], [0.0, 1], [1, 0], 2),
    "from 0 to 1 is listed more than once": lambda: Sparse([0.5, 0.5], [0, 0], [1, 1], 2),
    "moves out of state 1 sum to 1.2": lambda: Sparse([0.6, 0.6], [1, 1], [0, 1], 2),
    "cannot be traced": lambda: jax.jit(lambda i: Sparse([1.0], i, [0], 1))(np.zeros(1, int)),
    "needs a SciPy sparse matrix": lambda: Sparse.from_scipy(np.eye(2)),
    "Banded has negative values": lambda: Banded(np.log([0.5, 0.5]), [0, 1], 3),
    "offsets must be different": lambda: Banded([0.5, 0.5], [1, 1], 3),
    "Banded needs n_states": lambda: Banded([0.5, 0.5], [0, 1]),
    "expected [K] = [3] or [N, K]": lambda: Banded(np.eye(3, 5), [-1, 0, 1]),
    "a 2-D kernel of odd lengths": lambda: Stencil(np.full((2, 2), 0.25), (4, 4)),
    "edges must be one of": lambda: Stencil(THIRDS, 4, edges="periodic"),
    "forbidden must hold booleans": lambda: Stencil(THIRDS, 4, forbidden=[0, 1, 0, 0]),
    "span 3 cells, but wrapped axis 0 has 2": lambda: Stencil(THIRDS, 2, edges="wrap"),
    "a kernel for each of 2 axes": lambda: SeparableStencil([THIRDS], (4, 4)),
    "each as an argument of its own": lambda: Kronecker([np.eye(2), np.eye(2)]),
    "values has the shape [3]; expected [2]": lambda: WALK.with_values(THIRDS),
    "transition has 4 states, but log_emissions has 3": lambda: run(Stencil(THIRDS, 4)),
    "jh.Sparse.from_scipy(matrix)": lambda: run(scipy.sparse.eye_array(3)),
    'schedule="associative" multiplies': lambda: run(schedule="associative"),
    "summary must be a function": lambda: run(summary=THIRDS),
    "Put sizes, indices and masks in static fields": lambda: run(Ring(np.arange(2), 3)),
    "expected [T-1] = [4]": lambda: run(PerRow(lambda *_: WALK, None, np.zeros(5))),
    "expected an operator or [N, N]": lambda: run(PerRow(lambda *_: THIRDS, None, np.zeros(4))),
    "gives the shape []; expected [N]": lambda: run(WALK, PerRow(jnp.add, 1.0, np.zeros(5))),
    "closes over a traced array": lambda: jax.grad(
        lambda mean: run(WALK, PerRow(lambda _, x: (x - mean) * THIRDS, None, np.zeros(5)))[0]
    )(1.0),
    "must be arrays that share": lambda: run(WALK, PerRow(jnp.add, 1.0, (THIRDS, np.zeros(5)))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_errors_name_the_mistake(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MISTAKES[message]()


def test_from_scipy_adds_up_repeats_and_leaves_its_argument_alone():
    matrix = scipy.sparse.coo_array(([0.5, 1, 0.5], ([1, 0, 1], [0, 1, 0])), shape=(2, 2))
    operator = Sparse.from_scipy(matrix)
    assert_allclose([operator.sources, operator.targets, operator.values], [[0, 1], [1, 0], [1, 1]])
    assert matrix.nnz == 3


def test_equal_patterns_share_a_compilation():
    first, same, other = (
        Sparse([1, 1], [0, 1], targets, 2) for targets in ([1, 0], [1, 0], [0, 1])
    )
    assert jax.tree.structure(first) == jax.tree.structure(same) != jax.tree.structure(other)


@pytest.mark.usefixtures("x64")
def test_packed_rows_with_a_network_for_the_matrix(rng):
    def matrix(network, x):
        return jh.Logits(network(x[None]).reshape(3, 3))

    def densities(means, x):
        return -((x - means) ** 2)

    network, x = eqx.nn.MLP(1, 9, 4, 1, key=jax.random.key(0)), rng.normal(size=10)
    moves, _ = varying_transition_term(PerRow(matrix, network, x[1:]), x.dtype)
    emissions, n = density_term(PerRow(densities, np.arange(3.0), x), x.dtype)
    lengths, offsets = np.array([4, 5, 1]), np.array([0, 4, 9])
    chain = Chain(Term(as_weights, THIRDS), moves, emissions, lengths, 5, n, x.dtype, 3, offsets)

    matrices = jax.nn.softmax(jax.vmap(lambda x: matrix(network, x).values)(x))
    logs = densities(np.arange(3.0), x[:, None])
    expected = [
        oracles.log_space(THIRDS, matrices[a + 1 : b], logs[a:b]).log_likelihood
        for a, b in zip(offsets, offsets + lengths, strict=True)
    ]
    assert_allclose(derivatives.log_likelihood(chain, "auto"), expected, rtol=1e-12)


def test_scipy_sparse_is_not_imported():
    code = "import jaxhmm, sys; print('scipy.sparse' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
