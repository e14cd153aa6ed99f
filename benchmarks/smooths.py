"""Compiled one-start fits with standard errors: smooths, random effects, splines and lags.

Run it with `python -m benchmarks.smooths`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

import jaxhmm as jh

STEPS_PER_ANIMAL = 200


class Case(NamedTuple):
    model: Any
    data: dict[str, np.ndarray]
    options: dict[str, Any]


def path(rng: np.random.Generator, up: Any, down: Any, n_rows: int) -> np.ndarray:
    """Two states, with these probabilities of leaving each."""
    leaves = rng.random(n_rows) < np.array([np.broadcast_to(p, n_rows) for p in (up, down)])
    states = np.zeros(n_rows, int)
    for t in range(1, n_rows):
        states[t] = states[t - 1] ^ leaves[states[t - 1], t]
    return states


def smooths(rng: np.random.Generator, n_rows: int) -> Case:
    x = rng.random(n_rows)
    states = path(rng, expit(1.5 * np.sin(6 * x) - 2), expit(4 * (x - 0.5) ** 2 - 2), n_rows)
    model = jh.HMM(2, {"y": jh.Normal()}, "~ s(x)")
    return Case(model, {"x": x, "y": rng.normal(3.0 * states)}, {})


def random_effects(rng: np.random.Generator, n_rows: int) -> Case:
    ids = np.arange(n_rows) // STEPS_PER_ANIMAL
    up, down = expit(0.6 * rng.normal(size=(2, ids[-1] + 1)) - 1.5)[:, ids]
    data = {"id": ids, "y": rng.normal(3.0 * path(rng, up, down, n_rows))}
    return Case(jh.HMM(2, {"y": jh.Normal()}, "~ re(id)"), data, {"sequence": "id"})


def spline_densities(rng: np.random.Generator, n_rows: int) -> Case:
    is_near = rng.random(n_rows) < 0.6
    peaks = np.where(is_near, 2 + rng.gamma(4, 0.45, n_rows), rng.normal(8, 0.8, n_rows))
    y = np.where(path(rng, 0.05, 0.1, n_rows), peaks, rng.normal(size=n_rows))
    return Case(jh.HMM(2, {"y": jh.Spline()}), {"y": y}, {})


def autoregression(rng: np.random.Generator, n_rows: int) -> Case:
    states = path(rng, 0.05, 0.1, n_rows)
    y = rng.normal(2.0 * states, 0.5 + 0.5 * states)
    for t in range(2, n_rows):
        y[t] += (0.7, -0.2)[states[t]] * y[t - 1] + 0.1 * y[t - 2]
    return Case(jh.HMM(2, {"y": jh.Normal("~ lag(y, 1) + lag(y, 2)")}), {"y": y}, {})


CASES: dict[str, tuple[Callable[[np.random.Generator, int], Case], int]] = {
    "a smooth on each of 2 moves": (smooths, 5000),
    f"a random effect on each of 2 moves, {STEPS_PER_ANIMAL} rows an animal": (
        random_effects,
        10_000,
    ),
    "2 spline densities": (spline_densities, 2000),
    "autoregression of order 2": (autoregression, 10_000),
}


def timed(case: Case) -> tuple[float, Any]:
    start = time.perf_counter()
    fit = jh.fit(case.model, case.data, starts=1, progress=False, **case.options)
    fit.estimates()
    return time.perf_counter() - start, fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=int, nargs="+", default=[1, 10], help="of the usual size")
    factors = parser.parse_args().factors
    print("| 2 states with | rows | parameters | converged | first call, s | compiled, s |")
    print("|---|--:|--:|---|--:|--:|")
    for name, (make, usual) in CASES.items():
        for n_rows in (factor * usual for factor in factors):
            case = make(np.random.default_rng(0), n_rows)
            (first, _), (seconds, fit) = timed(case), timed(case)
            cells = f"{fit.n_params:.1f} | {fit.converged} | {first:.1f} | {seconds:.2f}"
            print(f"| {name} | {n_rows:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
