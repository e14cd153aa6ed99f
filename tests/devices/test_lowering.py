"""What can be told of a GPU or a TPU without one: the programs that they would be given."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm.fitting import stage
from jaxhmm.kernels import platforms
from jaxhmm.optimizers import multistart, rounds, stochastic
from tests.devices.data import observations, tracks
from tests.operators.cases import CASES

STEPS = 2000


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Spares tracing for the CPU as well."""
    for module in platforms, stage:
        monkeypatch.setattr(module, "expected_budget", lambda *_: platforms.ACCELERATOR)


def exported(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)


def check_program(function, *arguments):
    """Give its number of matrix products."""
    text = exported(function, *arguments).mlir_module()
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert "f64>" not in text
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    assert [x for x in products if "precision = [HIGHEST, HIGHEST]" not in x] == []
    return len(products)


def every_kernel(schedule, *problem):
    def on(kernel, *first):
        return kernel(*first, *problem, schedule=schedule)

    kernels = jh.log_likelihood, jh.forward, jh.backward, jh.smooth, jh.viterbi, jh.forward_online
    gradient = jax.grad(jh.log_likelihood, (0, 1, 2))
    return [*map(on, kernels), on(gradient), on(jh.sample_states, jax.random.key(0))]


def float32(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


@pytest.mark.usefixtures("as_on_a_gpu")
class TestPrograms:
    @pytest.mark.parametrize(
        ("schedule", "n"), [("sequential", 3), ("associative", 3), ("auto", 20)]
    )
    def test_a_matrix(self, schedule, n):
        n_products = check_program(
            lambda *problem: every_kernel(schedule, *problem), *float32((n,), (n, n), (STEPS, n))
        )
        assert n_products or schedule == "associative"

    def test_other_derivatives_of_a_batch_with_varying_transitions(self):
        def derivatives(*problem):
            by_probs = jax.grad(lambda *x: jh.smooth(*x).probs.var(), (0, 1, 2))
            return by_probs(*problem), jax.hessian(lambda *x: jh.log_likelihood(*x).sum())(*problem)

        check_program(derivatives, *float32((3,), (5, 99, 3, 3), (5, 100, 3)))

    @pytest.mark.parametrize("name", ["sparse", "banded", "stencil", "separable", "kronecker"])
    def test_an_operator(self, rng, name):
        operator = jax.tree.map(np.float32, CASES[name](rng).operator)

        def run(operator, rows):
            # The chunked program holds the sequential one, as its fallback.
            results = every_kernel("chunked", rows[0], operator, rows)
            return results, jax.grad(lambda own: jh.stationary(own)[0])(operator)

        check_program(run, operator, *float32((STEPS, operator.n_states)))

    @pytest.mark.parametrize("method", ["lbfgs", "em"])
    def test_a_round_of_a_fit(self, rng, monkeypatch, method):
        def check(objective, climbs, problems, budgets, step, n_rounds, _, placement):
            assert len(budgets) == 128
            assert check_program(
                lambda *arrays: rounds.advance(*arrays, step, n_rounds, True, placement),
                *(objective, climbs, problems, budgets),
            )
            raise InterruptedError

        monkeypatch.setattr(multistart, "advance", check)
        model = jh.HMM(2, {"x": jh.StudentT("~ z")}, transition="~ z", initial="stationary")
        with pytest.raises(InterruptedError):
            jh.fit(model, tracks(rng, [300]), method=method, starts=100, dtype="float32")

    def test_a_step_on_a_minibatch(self, rng, monkeypatch):
        def check(*arguments, update=stochastic._update):
            check_program(lambda *arrays: update(*arrays, arguments[4], True), *arguments[:4])
            raise InterruptedError

        monkeypatch.setattr(stochastic, "_update", check)
        x = observations(rng, 300)
        with pytest.raises(InterruptedError):
            jh.fit(jh.HMM(2, jh.Normal()), x, method=optax.lbfgs(), starts=1, dtype="float32")


def dependent_iterations(module):
    """The most loop iterations that follow each other in a program, through any of its branches."""
    functions = {function.name.value: function for function in module.body}

    def in_region(region):
        return sum(in_operation(x) for block in region for x in block)

    def in_operation(operation):
        name = operation.operation.name
        if name == "func.call":
            return in_region(functions[operation.callee.value].body)
        if name == "stablehlo.while":
            condition, body = operation.regions
            (limit,) = re.findall(
                r"dense<(\d+)> : tensor<i32>", "".join(map(str, condition.blocks[0]))
            )
            return int(limit) * max(1, in_region(body))
        return max(map(in_region, operation.regions), default=0)

    return in_region(functions["main"].body)


def depth(kernel, platform, n_steps=10**7, n=4):
    traced = jax.jit(kernel).trace(*float32((n,), (n, n), (n_steps, n)))
    return dependent_iterations(traced.lower(lowering_platforms=(platform,)).compiler_ir())


@pytest.mark.parametrize(
    "kernel",
    [jh.log_likelihood, jh.smooth, jh.viterbi, jax.grad(jh.log_likelihood, (0, 1, 2))],
    ids=["log_likelihood", "smooth", "viterbi", "gradient"],
)
def test_ten_million_rows_take_few_dependent_iterations_on_a_gpu(kernel):
    assert 0 < depth(kernel, "cuda") < 500


def test_the_count_of_iterations_sees_a_sequential_loop():
    def sequential(*problem):
        return jh.viterbi(*problem, schedule="sequential")

    assert depth(sequential, "cuda") > 10**7


def test_one_trace_gets_each_platform_its_own_plan():
    def decode(rows):
        return jh.viterbi(jnp.ones(2), jnp.eye(2), rows)

    traced = jax.jit(decode).trace(*float32((10**6, 2)))
    for platform, lanes in ("cpu", 256), ("tpu", 125_000):
        assert f"tensor<2x{lanes}xf32>" in traced.lower(lowering_platforms=(platform,)).as_text()
