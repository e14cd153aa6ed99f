"""Time the structured operators beside SciPy, pomegranate and dynamax, and measure their memory.

python -m benchmarks.operators [speed] [scaling] [dense] [memory] [--kinds ...] [--states ...]
"""

import argparse
import functools
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxhmm as jh
from benchmarks import measure
from jaxhmm.kernels.rowwise import PerRow
from jaxhmm.operators import AbstractOperator, Banded, Sparse, Stencil

KINDS = ("stencil", "banded", "sparse")
STEPS = {1_000: 2_000, 10_000: 1_000, 100_000: 200, 1_000_000: 60}
NEIGHBOURS = 9
MOST_POMEGRANATE_STATES = 10_000  # the time that it takes to build a model grows as N²

Calls = dict[str, Callable[[], Any]]


class Problem(NamedTuple):
    initial: np.ndarray
    operator: AbstractOperator
    matrix: scipy.sparse.csr_array
    log_emissions: np.ndarray


def _grid_shape(n_states: int) -> tuple[int, int]:
    height = max(k for k in range(1, int(n_states**0.5) + 1) if n_states % k == 0)
    return height, n_states // height


def _coast(shape: tuple[int, int]) -> np.ndarray:
    y, x = np.indices(shape) / np.reshape(shape, (2, 1, 1))
    return x < 0.1 + 0.05 * np.sin(12 * y)


def simulate(kind: str, n_states: int, n_steps: int) -> Problem:
    """A chain with 9 moves a state, whose position is observed with an error of 2 cells.

    So most densities underflow. A sparse chain jumps anywhere, and gets random densities.
    """
    rng, states = np.random.default_rng(0), np.arange(n_states)[:, None]
    values, initial = rng.dirichlet(np.full(NEIGHBOURS, 5), n_states), np.ones(n_states)
    if kind == "stencil":
        shape = _grid_shape(n_states)
        land, places = _coast(shape), np.indices(shape).reshape(2, -1).T
        operator = Stencil(values[0].reshape(3, 3), shape, forbidden=land)
        to = places[:, None] + np.indices((3, 3)).reshape(2, -1).T - 1
        targets = np.ravel_multi_index(tuple(to.T), shape, mode="clip").T
        is_refused = ((to < 0) | (to >= shape)).any(-1) | land.flat[targets]
        targets, initial = np.where(is_refused, states, targets), 1.0 - land.ravel()
        values = values[0] * initial[:, None]
    elif kind == "banded":
        offsets, places = np.arange(NEIGHBOURS) - NEIGHBOURS // 2, states
        operator, to = Banded(values, offsets), states + offsets
        targets = np.where((to < 0) | (to >= n_states), states, to)
    else:
        targets = rng.integers(n_states, size=values.shape)
        targets[:, :1] = (states + 1) % n_states  # so that every state can be reached
    sources = np.broadcast_to(states, targets.shape)
    indices = sources.ravel().astype(np.int32), targets.ravel().astype(np.int32)
    matrix = scipy.sparse.csr_array((values.ravel(), indices), (n_states, n_states))
    matrix.eliminate_zeros()
    if kind == "sparse":
        log_emissions = 2 * rng.standard_normal((n_steps, n_states))
        return Problem(initial / n_states, Sparse.from_scipy(matrix), matrix, log_emissions)
    log_emissions, state = np.empty((n_steps, n_states)), n_states // 2 + int(n_states**0.5) // 2
    axes = np.ascontiguousarray(places.T, float)
    for row in log_emissions:
        row[:] = sum((axis - rng.normal(axis[state], 2)) ** 2 for axis in axes) / -8
        state = rng.choice(targets[state], p=values[state])
    return Problem(initial / initial.sum(), operator, matrix, log_emissions)


def ours(problem: Problem) -> Calls:
    def smooth(*arguments: Any) -> Any:
        return jh.smooth(*arguments).probs

    def gradient(*arguments: Any) -> Any:
        return jax.grad(jh.log_likelihood, (2, 1))(*arguments)

    arguments = jax.device_put((problem.initial, problem.operator, problem.log_emissions))
    jobs = {"forward": jh.log_likelihood, "smooth": smooth, "gradient": gradient}
    return {name: _waiting(jax.jit(job), *arguments) for name, job in jobs.items()}


def _waiting(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arguments))


def with_scipy(problem: Problem) -> Calls:
    """The usual scaled recursions, with no guard against underflow."""
    initial, _, matrix, logs = problem
    transposed, (sources, targets) = matrix.T.tocsr(), np.intp(matrix.tocoo().coords)

    def forward(filtered: np.ndarray | None = None, weights: np.ndarray | None = None) -> float:
        total, predicted = 0.0, initial
        for t, row in enumerate(logs):
            shift = row.max()
            density = np.exp(row - shift)
            scale = predicted @ density
            density = np.multiply(
                density, 1 / scale, out=density if weights is None else weights[t]
            )
            alpha = np.multiply(
                predicted, density, out=density if filtered is None else filtered[t]
            )
            total, predicted = total + shift + np.log(scale), transposed @ alpha
        return total

    def smooth(counts: np.ndarray | None = None) -> np.ndarray:
        probs, weights, beta = np.empty_like(logs), np.empty_like(logs), np.ones_like(initial)
        forward(probs, weights)
        for t in range(len(logs) - 1, 0, -1):
            beta *= weights[t]
            if counts is not None:
                counts += probs[t - 1].take(sources) * beta.take(targets)
            beta = matrix @ beta
            probs[t - 1] *= beta
        return probs

    def gradient() -> tuple[np.ndarray, np.ndarray]:
        by_values = np.zeros(matrix.nnz)
        return smooth(by_values), by_values

    return {"forward": forward, "smooth": smooth, "gradient": gradient}


def with_pomegranate(problem: Problem) -> Calls:
    """Its forward-backward pass gives the posteriors and the gradient's counts together."""
    n_states = len(problem.initial)
    if importlib.util.find_spec("pomegranate") is None:
        print("pomegranate is not installed.")
        return {}
    if n_states > MOST_POMEGRANATE_STATES:
        print(f"pomegranate is not asked to build {n_states:,} states.")
        return {}
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.hmm import SparseHMM

    states, entries = [Normal() for _ in range(n_states)], problem.matrix.tocoo()
    moves = zip(*entries.coords, entries.data, strict=True)
    started = time.perf_counter()
    model = SparseHMM(
        states,
        [(states[i], states[j], float(p)) for i, j, p in moves],
        starts=torch.tensor(problem.initial),
        ends=torch.full((n_states,), 1 / n_states, dtype=torch.float64),
    ).double()
    print(f"pomegranate built the model in {time.perf_counter() - started:.1f} s.")
    logs = torch.tensor(problem.log_emissions[None])

    def forward() -> float:
        return float(model.forward(emissions=logs)[0, -1].logsumexp(0))

    def smooth() -> np.ndarray:
        return model.forward_backward(emissions=logs)[1][0].exp().numpy()

    return {"forward": forward, "smooth": smooth, "gradient": lambda: (smooth(),)}


def _race(job: str, contenders: dict[str, Calls]) -> dict[str, float]:
    """The seconds that each takes, if all give the same answer."""
    figures, results = measure.race({name: c[job] for name, c in contenders.items() if job in c})
    answers = {name: x[0] if job == "gradient" else x for name, x in results.items()}
    for name, answer in answers.items():
        # pomegranate builds Γ in float32, and dynamax's smoother drops predictions under 1e-8.
        tolerance = 1e-9 if name == "SciPy" else 1e-3
        if not np.allclose(answer, answers["jaxhmm"], rtol=tolerance, atol=tolerance):
            raise SystemExit(f"{job}: {name} and jaxhmm disagree.")
    return {name: figure["seconds"] for name, figure in figures.items()}


def _line(label: str, seconds: dict[str, float]) -> None:
    times = ", ".join(f"{name} {1e3 * s:.1f} ms" for name, s in seconds.items())
    best_peer = min(s for name, s in seconds.items() if name != "jaxhmm")
    print(f"{label}: {times}; {best_peer / seconds['jaxhmm']:.1f}×", flush=True)


def speed(options: argparse.Namespace) -> None:
    for kind in options.kinds:
        for n_states in options.states:
            problem = simulate(kind, n_states, STEPS[n_states])
            contenders = {"jaxhmm": ours(problem), "SciPy": with_scipy(problem)}
            contenders["pomegranate"] = with_pomegranate(problem)
            for job in options.jobs:
                label = f"{kind}, N = {n_states:,}, T = {STEPS[n_states]:,}, {job}"
                _line(label, _race(job, contenders))
            jax.clear_caches()


def scaling(options: argparse.Namespace) -> None:
    sizes = {"base": (10_000, 200), "non-zeros": (100_000, 200), "T": (10_000, 2_000)}
    for kind in options.kinds:
        calls = {name: ours(simulate(kind, *size)) for name, size in sizes.items()}
        for job in options.jobs:
            figures, _ = measure.race({name: each[job] for name, each in calls.items()})
            base = figures.pop("base")["seconds"]
            ratios = (f"{f['seconds'] / base:.1f}× for 10× {name}" for name, f in figures.items())
            print(f"{kind}, {job}: {1e3 * base:.1f} ms; {', '.join(ratios)}", flush=True)


def dense(options: argparse.Namespace) -> None:
    from dynamax.hidden_markov_model import hmm_filter, hmm_smoother

    def forward(*arguments: Any) -> Any:
        return hmm_filter(*arguments).marginal_loglik

    def smooth(*arguments: Any) -> Any:
        return hmm_smoother(*arguments).smoothed_probs  # `jit` drops its other results

    for kind in options.kinds:
        problem = simulate(kind, 2_000, 500)
        full = jax.device_put((problem.initial, problem.matrix.toarray(), problem.log_emissions))
        peer = {job.__name__: _waiting(jax.jit(job), *full) for job in (forward, smooth)}
        for job in peer:
            seconds = _race(job, {"jaxhmm": ours(problem), "dynamax": peer})
            _line(f"{kind}, N = 2,000, T = 500, {job}", seconds)


def _position_density(places: Any, fix: Any) -> Any:
    return ((places[0] - fix[0]) ** 2 + (places[1] - fix[1]) ** 2) / -8


def _peak(job: str, side: int = 500, n_steps: int = 2_000) -> None:
    """The whole process's peak, with densities computed row by row."""
    rng, land = np.random.default_rng(0), _coast((side, side))
    track = side / 2 + rng.integers(-1, 2, (n_steps, 2)).cumsum(0)
    places, fixes = np.float64(np.indices(land.shape).reshape(2, -1)), rng.normal(track, 2)

    def run(kernel: Callable[..., Any], values: Any) -> Any:
        operator = Stencil(values, land.shape, forbidden=land)
        densities = PerRow(_position_density, places, fixes)
        return kernel(~land.ravel() / (~land).sum(), operator, densities)

    def mean_position(probs: Any) -> Any:
        return jnp.asarray(places) @ probs

    jobs = {
        "gradient": jax.grad(functools.partial(run, jh.log_likelihood)),
        "viterbi": functools.partial(run, jh.viterbi),
        "summary": functools.partial(run, functools.partial(jh.smooth, summary=mean_position)),
    }
    started = time.perf_counter()
    result = jax.block_until_ready(jax.jit(jobs[job])(np.full((3, 3), 1 / 9)))
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(result)):
        raise SystemExit(f"{job} is not finite.")
    print(
        f"{job}, N = {land.size:,}, T = {n_steps:,}: {measure.megabytes('VmHWM'):.0f} MB, "
        f"{time.perf_counter() - started:.1f} s with compilation"
    )


def memory(_: argparse.Namespace) -> None:
    for job in ("gradient", "viterbi", "summary"):
        subprocess.check_call([sys.executable, "-m", "benchmarks.operators", "--peak", job])


def main() -> None:
    parts = {part.__name__: part for part in (speed, scaling, dense, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--states", nargs="+", type=int, choices=STEPS, default=STEPS)
    parser.add_argument("--jobs", nargs="+", default=["forward", "smooth", "gradient"])
    parser.add_argument("--peak", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with jax.enable_x64(True):
        if options.peak:
            return _peak(options.peak)
        for name in options.parts or parts:
            parts[name](options)


if __name__ == "__main__":
    main()
