"""Check and time the kernels on JAX's default device, in float32: `python -m benchmarks.gpu`.

It writes its JSON file after every figure, and starts none after the deadline. A contender that
would take minutes or too much memory runs on the first `rows` only, and its time is scaled up.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxhmm as jh
from jaxhmm.kernels import arrays
from jaxhmm.kernels.jobs import LogLikelihood
from jaxhmm.kernels.plan import make_plan
from jaxhmm.kernels.platforms import ACCELERATOR
from jaxhmm.kernels.solve import attempt
from tests import oracles

SCHEDULES = "accelerator", "sequential", "chunked", "associative"
MOST_SEQUENTIAL_ROWS, MOST_MATRIX_NUMBERS = 20_000, 2**28
REPEATS = 5

matmul = functools.partial(jnp.matmul, precision="highest")
Experiments = Iterator[tuple[dict[str, Any], Callable[[], dict[str, Any]]]]


class Shape(NamedTuple):
    name: str
    rows: tuple[int, ...]
    """`[T, N]` or `[B, T, N]`."""


SHAPES = [
    Shape("long", (10**7, 4)),
    Shape("longer", (10**8, 4)),
    Shape("many states", (10**6, 64)),
    Shape("batch", (10_000, 1000, 8)),
    Shape("grid", (100, 1000 * 1000)),
    Shape("starts", (4096, 3600, 4)),
]
SMALL_SHAPES = [Shape("long", (64, 2)), Shape("grid", (5, 6 * 6)), Shape("starts", (3, 4, 2))]


def sticky(n: int) -> np.ndarray:
    return np.float32(0.9 * np.eye(n) + 0.1 / n)


@functools.partial(jax.jit, static_argnums=0)
def problem(shape: Shape) -> tuple[Any, Any, Any]:
    n = shape.rows[-1]
    transition = jnp.full((3, 3), 1 / 9) if shape.name == "grid" else sticky(n)
    if shape.name == "starts":  # each has its own matrix
        transition = jnp.tile(transition, (shape.rows[0], 1, 1, 1))
    return (
        jnp.full(n, 1 / n),
        transition,
        -2 * jax.random.normal(jax.random.key(0), shape.rows) ** 2,
    )


def ours(schedule: Any, is_grid: bool, initial: Any, transition: Any, rows: Any) -> Any:
    if is_grid:
        transition = jh.Stencil(transition, (math.isqrt(len(initial)),) * 2, edges="wrap")
    return jh.log_likelihood(initial, transition, rows, schedule=schedule).sum()


def on_grid(probs: Any, kernel: Any) -> Any:
    grid = probs.reshape(math.isqrt(len(probs)), -1)
    return sum(
        kernel[i, j] * jnp.roll(grid, (i - 1, j - 1), (0, 1)) for i, j in np.ndindex(3, 3)
    ).ravel()


def plain_scan(initial: Any, transition: Any, rows: Any, move: Callable = matmul) -> Any:
    def step(predicted: Any, row: Any) -> tuple[Any, Any]:
        weighed = predicted * jnp.exp(row - row.max())
        return move(weighed / weighed.sum(), transition), jnp.log(weighed.sum()) + row.max()

    return lax.scan(step, initial, rows)[1].sum()


def plain_associative_scan(initial: Any, transition: Any, rows: Any) -> Any:
    def compose(earlier: Any, later: Any) -> tuple[Any, Any]:
        product = matmul(earlier[0], later[0])
        scale = product.sum((1, 2))
        return product / scale[:, None, None], earlier[1] + later[1] + jnp.log(scale)

    densities = jnp.exp(rows - rows.max(1, keepdims=True))
    steps = densities[:, :, None] * transition, rows.max(1)
    products, log_scales = lax.associative_scan(compose, steps)
    return jnp.log(matmul(initial, products[-1]).sum()) + log_scales[-1]


def over_sequences(kernel: Callable, initial: Any, transition: Any, rows: Any) -> Any:
    if rows.ndim == 2:
        return kernel(initial, transition, rows)
    if transition.ndim == 2:
        return jax.vmap(kernel, (None, None, 0))(initial, transition, rows).sum()
    return jax.vmap(kernel, (None, 0, 0))(initial, transition[:, 0], rows).sum()


def peers(shape: Shape) -> dict[str, tuple[Callable, int]]:
    """Each one's log-likelihood, and the most rows that it is given."""
    if shape.name == "grid":
        return {"scan": (functools.partial(plain_scan, move=on_grid), MOST_SEQUENTIAL_ROWS)}
    *batch, _, n = shape.rows
    in_memory = MOST_MATRIX_NUMBERS // (math.prod(batch) * n * n)
    kernels = {
        "scan": (plain_scan, MOST_SEQUENTIAL_ROWS),
        "associative_scan": (plain_associative_scan, in_memory),
    }
    with contextlib.suppress(ImportError):
        from dynamax.hidden_markov_model import hmm_filter, parallel_hmm_filter

        kernels["dynamax"] = lambda *x: hmm_filter(*x).marginal_loglik, MOST_SEQUENTIAL_ROWS
        kernels["dynamax parallel"] = lambda *x: parallel_hmm_filter(*x).marginal_loglik, in_memory
    return {k: (functools.partial(over_sequences, f), rows) for k, (f, rows) in kernels.items()}


def timed(call: Callable[[], Any]) -> tuple[dict[str, Any], Any]:
    def once() -> tuple[float, Any]:
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        return time.perf_counter() - start, result

    first, result = once()
    second = once()[0]
    seconds = statistics.median([second, *(once()[0] for _ in range(REPEATS * (second < 1)))])
    return {"seconds": seconds, "compile_seconds": first - seconds}, result


def check(schedule: Any, n_steps: int, transition: np.ndarray) -> dict[str, Any]:
    n = len(transition)
    rows = np.float32(np.random.default_rng(0).normal(size=(n_steps, n)) / 4)
    arguments = np.full(n, 1 / n, np.float32), transition, rows
    result, expected = jh.smooth(*arguments, schedule=schedule), oracles.log_space(*arguments)
    by_row = float(abs(result.log_likelihood - expected.log_likelihood)) / n_steps
    by_state = float(np.abs(result.probs - expected.smoothed).max())
    passed = bool(by_row < 1e-6 and by_state < 2e-4)
    return {"error_per_row": by_row, "error_of_probs": by_state, "passed": passed}


def checks(small: bool) -> Experiments:
    """A GPU's TF32 products would show at 20 states, and wrong guesses in the frozen chain."""
    for n in (2,) if small else (4, 20):
        for schedule in SCHEDULES:
            for name, transition in ("sticky", sticky(n)), ("frozen", np.eye(n, dtype=np.float32)):
                label = {"schedule": schedule, "states": n, "chain": name}
                yield label, functools.partial(check, schedule, 64 if small else 5000, transition)


def time_kernel(shape: Shape, kernel: Callable, most_rows: int, job: str) -> dict[str, Any]:
    *others, rows = problem(shape)
    rows = rows[..., :most_rows, :]
    compiled = jax.jit(jax.value_and_grad(kernel, (0, 1, 2)) if job == "gradient" else kernel)
    figures, result = timed(lambda: compiled(*others, rows))
    figures["seconds"] *= shape.rows[-2] / rows.shape[-2]
    return figures | {"rows": rows.shape[-2], "log_likelihood": float(jax.tree.leaves(result)[0])}


def timings(shapes: list[Shape], job: str, bandwidth: float, by_schedule: bool) -> Experiments:
    """Of `auto` beside its peers, or of the other schedules."""
    for shape in shapes:
        is_grid, everything = shape.name == "grid", shape.rows[-2]
        limits = {"auto": everything}
        if by_schedule and is_grid:
            continue  # it has only one that is worth running
        if by_schedule:
            limits = {"sequential": MOST_SEQUENTIAL_ROWS} | dict.fromkeys(SCHEDULES[2:], everything)
        contenders = {
            f"jaxhmm {schedule}": (functools.partial(ours, schedule, is_grid), limit)
            for schedule, limit in limits.items()
        }
        # The densities must be read, and their gradient written.
        floor = 4 * math.prod(shape.rows) * (2 if job == "gradient" else 1) / bandwidth
        for name, contender in (contenders | ({} if by_schedule else peers(shape))).items():
            label = {"shape": shape.name, "job": job, "contender": name, "floor_seconds": floor}
            yield label, functools.partial(time_kernel, shape, *contender, job)


def time_plan(shape: Shape, sizes: dict[str, int]) -> dict[str, Any]:
    initial, transition, rows = problem(shape)
    densities, job = arrays.describe_densities(rows, rows), LogLikelihood()
    terms = arrays.initial_term(initial, densities), arrays.transition_term(transition, densities)
    chain = arrays.make_chain(*terms, densities, None)
    plan = make_plan(chain, "auto", ACCELERATOR._replace(**sizes))
    arithmetic = job.arithmetics[-1 if plan.schedule == "associative" else 0]
    figures, tried = timed(lambda: attempt(job, plan, arithmetic, chain))
    return figures | dataclasses.asdict(plan) | {"settled": not tried.unsettled}


def sweep(shapes: list[Shape], small: bool) -> Experiments:
    """One size of the accelerator's budget at a time. Two of them set the number of chunks."""
    for shape in (x for x in shapes if x.name in ("long", "many states")):
        name = "transfers" if shape.name == "long" else "message"
        choices = [{name: 2**k} for k in range(16, 25, 2)] + [{"unroll": k} for k in (1, 4, 8)]
        for sizes in [{"unroll": 1}] if small else choices:
            yield {"shape": shape.name} | sizes, functools.partial(time_plan, shape, sizes)


def time_fit(starts: int, n_steps: int, n: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x = rng.gamma(4, 3.0 ** oracles.simulate_states(rng, sticky(n), n_steps) / 400)
    model = jh.HMM(n, jh.Gamma(), initial="stationary")
    figures, fit = timed(lambda: jh.fit(model, x, starts=starts, dtype="float32", progress=False))
    return figures | {"log_likelihood": fit.log_likelihood, "converged": fit.converged}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few tiny shapes, for any processor")
    parser.add_argument("--deadline", type=float, default=360, help="in seconds")
    parser.add_argument("--output", type=Path, default=Path("output/gpu.json"))
    options = parser.parse_args()
    small, end = options.small, time.monotonic() + options.deadline
    options.output.parent.mkdir(parents=True, exist_ok=True)

    numbers = jnp.zeros(2**20 if small else 2**28)
    bandwidth = 2 * numbers.nbytes / timed(functools.partial(jnp.negative, numbers))[0]["seconds"]
    del numbers
    shapes, fit = (SMALL_SHAPES, (2, 60, 2)) if small else (SHAPES, (4096, 3600, 4))
    few = shapes[:1] if small else shapes
    parts = [
        ("checks", checks(small)),
        ("timings", timings(shapes[:1], "gradient", bandwidth, False)),
        ("timings", timings(shapes, "log_likelihood", bandwidth, False)),
        ("sweep", sweep(shapes, small)),
        ("timings", timings(few, "log_likelihood", bandwidth, True)),
        ("fit", [({"starts": fit[0]}, functools.partial(time_fit, *fit))]),
        ("timings", timings(few[1:], "gradient", bandwidth, False)),
    ]
    device = jax.devices()[0].device_kind
    report: dict[str, Any] = {"device": device, "jax": jax.__version__, "bytes_a_second": bandwidth}
    for part, experiments in parts:
        for label, run in experiments:
            try:
                figures = run() if time.monotonic() < end else {"skipped": "past the deadline"}
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                figures = {"failed": str(error).splitlines()[0]}
            report.setdefault(part, []).append(label | figures)
            print(part, label | figures, flush=True)
            options.output.write_text(json.dumps(report, indent=1))
    if not all(own.get("passed") for own in report["checks"]):
        raise SystemExit("Not every check passed, so do not trust the timings.")


if __name__ == "__main__":
    main()
