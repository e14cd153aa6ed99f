"""Each library's best way to do each job, as a call without arguments.

A job named `model.*` starts from observations, so the Gaussian densities are part of its time.
The others start from ready log-densities.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import hidden_markov_model as dynamax
from hmmlearn.base import BaseHMM
from hmmlearn.hmm import GaussianHMM

import jaxhmm as jh
from benchmarks.cells import SHORT, Cell, Problem

Calls = dict[str, Callable[[], Any]]


def log_densities(means: Any, x: Any, lengths: Any) -> Any:
    """With 0 in the padding, which is how dynamax is given a ragged batch."""
    logs = -0.5 * (x[..., None] - means) ** 2 - 0.9189385332046727
    if lengths is None or lengths.min() == x.shape[-1]:
        return logs
    return logs * (np.arange(x.shape[-1]) < lengths[:, None])[..., None]


def _bound(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arguments))


def ours(cell: Cell, problem: Problem, under_jit: bool | None = None) -> Calls:
    """Direct calls, except for the gradient and on short sequences, unless `under_jit` decides."""
    initial, transition, means, x, lengths = jax.tree.map(jnp.asarray, problem)
    wrap = jax.jit if under_jit or (under_jit is None and problem.x.size <= SHORT) else lambda f: f
    arrays = initial, transition, jnp.asarray(log_densities(*problem[2:])), lengths
    kernels = {
        "log_likelihood": lambda d, g, p, n: jh.log_likelihood(d, g, p, lengths=n),
        "forward": lambda d, g, p, n: jh.forward(d, g, p, lengths=n).probs,
        "smooth": lambda d, g, p, n: jh.smooth(d, g, p, lengths=n).probs,
        "viterbi": lambda d, g, p, n: jh.viterbi(d, g, p, lengths=n).states,
    }
    calls = {job: _bound(wrap(kernel), *arrays) for job, kernel in kernels.items()}
    if cell.varying:
        return calls
    model = jh.HMM(cell.n_states, jh.Normal(means, 1.0), transition, initial)
    model = jax.tree.map(lambda leaf: jnp.asarray(leaf, cell.dtype), model)
    methods = {
        "model.log_likelihood": lambda m, x, n: m.log_likelihood(x, lengths=n),
        "model.gradient": jax.grad(lambda m, x, n: m.log_likelihood(x, lengths=n).sum()),
        "model.smooth": lambda m, x, n: m.smooth(x, lengths=n).probs,
        "model.viterbi": lambda m, x, n: m.viterbi(x, lengths=n).states,
    }
    methods = {job: wrap(method) for job, method in methods.items()}
    if under_jit is None:  # as in a training loop
        methods["model.gradient"] = jax.jit(methods["model.gradient"])
    return {job: _bound(method, model, x, lengths) for job, method in methods.items()} | calls


def _dynamax(cell: Cell, problem: Problem, kernels: dict[str, Callable[..., Any]]) -> Calls:
    initial, transition, means, x, _ = jax.tree.map(jnp.asarray, problem)
    ready, calls = jnp.asarray(log_densities(*problem[2:])), {}
    for job, kernel in kernels.items():
        kernel = jax.vmap(kernel, (None, None, 0)) if cell.batch else kernel

        def from_data(d: Any, g: Any, means: Any, x: Any, kernel: Any = kernel) -> Any:
            return kernel(d, g, log_densities(means, x, problem.lengths))

        calls[job] = _bound(jax.jit(kernel), initial, transition, ready)
        calls[f"model.{job}"] = _bound(jax.jit(from_data), initial, transition, means, x)
    return calls


def dynamax_sequential(cell: Cell, problem: Problem) -> Calls:
    kernels = {
        "log_likelihood": lambda *a: dynamax.hmm_filter(*a).marginal_loglik,
        "forward": lambda *a: dynamax.hmm_filter(*a).filtered_probs,
        "smooth": lambda *a: dynamax.hmm_smoother(*a).smoothed_probs,
        "viterbi": dynamax.hmm_posterior_mode,
    }
    return _dynamax(cell, problem, kernels)


def dynamax_parallel(cell: Cell, problem: Problem) -> Calls:
    """It is far the slowest on a CPU, and slow to compile, so it runs only at its best sizes."""
    if cell.group != "long" or cell.n_states > 4 or cell.n_steps > 10**6:
        return {}
    kernels = {
        "log_likelihood": lambda *a: dynamax.parallel_hmm_filter(*a).marginal_loglik,
        "smooth": lambda *a: dynamax.parallel_hmm_smoother(*a).smoothed_probs,
    }
    return {k: v for k, v in _dynamax(cell, problem, kernels).items() if k.startswith("model.")}


def dynamax_autodiff(cell: Cell, problem: Problem) -> Calls:
    if cell.group != "long" or cell.n_steps > 10**6 or cell.n_states > 64:
        return {}

    def total(d: Any, g: Any, means: Any, x: Any) -> Any:
        return dynamax.hmm_filter(d, g, log_densities(means, x, None)).marginal_loglik

    return {
        "model.gradient": _bound(
            jax.jit(jax.grad(total, (0, 1, 2))), *map(jnp.asarray, problem[:4])
        )
    }


class _ReadyDensities(BaseHMM):
    def _compute_log_likelihood(self, rows: np.ndarray) -> np.ndarray:
        return rows


def hmmlearn(cell: Cell, problem: Problem, implementation: str = "scaling") -> Calls:
    """It has neither a varying Γ nor float32, so it computes in float64 in every cell."""
    if cell.varying:
        return {}
    initial, transition, means, x = (np.float64(a) for a in problem[:4])
    lengths = problem.lengths
    x = x if lengths is None else x[np.arange(cell.n_steps) < lengths[:, None]]
    gaussian = GaussianHMM(cell.n_states, implementation=implementation)
    gaussian.n_features = 1
    gaussian.means_ = means[:, None]
    gaussian.covars_ = 1 + 0 * means[:, None]
    ready, calls = _ReadyDensities(cell.n_states, implementation=implementation), {}
    for prefix, peer, rows in [
        ("model.", gaussian, x[:, None]),
        ("", ready, log_densities(means, x, None)),
    ]:
        peer.startprob_ = initial / initial.sum()
        peer.transmat_ = transition / transition.sum(1, keepdims=True)
        jobs = {"log_likelihood": peer.score, "smooth": peer.predict_proba, "viterbi": peer.predict}
        calls |= {prefix + job: _bound(method, rows, lengths) for job, method in jobs.items()}
    return calls


def hmmlearn_log_space(cell: Cell, problem: Problem) -> Calls:
    return hmmlearn(cell, problem, "log") if cell.group == "zeros" else {}


PEERS = {
    "dynamax": dynamax_sequential,
    "dynamax parallel": dynamax_parallel,
    "hmmlearn": hmmlearn,
    "hmmlearn log": hmmlearn_log_space,
    "dynamax grad": dynamax_autodiff,
}
