"""Time a one-start fit with standard errors for each hidden-process extension.

python -m benchmarks.extensions [--only NAME ...] [--cav FILE.csv]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.measure import first_and_warm

ROWS, PER_SEQUENCE = 5000, 100
CALM, RESTLESS = [[0.95, 0.05], [0.1, 0.9]], [[0.5, 0.5], [0.6, 0.4]]
MSM_SECONDS = {"cav, Markov": 4.4, "cav, misclassified": 23.475}  # msm 1.8.2 on another machine


def models() -> dict[str, tuple[Any, Any]]:
    """The truth, and the model that is fitted."""
    two, three, unknown = (
        {"x": jh.Normal([0, 3], 1)},
        {"x": jh.Normal([0, 3, 6], 1)},
        {"x": jh.Normal()},
    )
    jumps, rng = (1 - np.eye(3)) / 2, np.random.default_rng(0)
    first, chains = "stationary", {"a": 2, "b": 2}
    return {
        "semi-Markov": (
            jh.SemiMarkovHMM(3, three, jh.Poisson([3, 8, 5]), jumps, first),
            jh.SemiMarkovHMM(3, unknown),
        ),
        "second order": (
            jh.HigherOrderHMM(3, three, 2, rng.dirichlet([3] * 3, (3, 3)), first),
            jh.HigherOrderHMM(3, unknown, 2),
        ),
        "two groups": (
            jh.MixedHMM(2, two, 2, [CALM, RESTLESS], first, [0.6, 0.4]),
            jh.MixedHMM(2, unknown, 2),
        ),
        "hierarchical": (
            jh.HierarchicalHMM(
                2,
                2,
                "period",
                {"x": jh.Normal([0, 3, 1, 6], 1)},
                {"y": jh.Gamma([1, 4], 1)},
                coarse_transition=CALM,
                coarse_initial=first,
                fine_transition=[CALM, RESTLESS],
                fine_initial=first,
            ),
            jh.HierarchicalHMM(2, 2, "period", unknown, {"y": jh.Gamma()}),
        ),
        "coupled": (
            jh.CoupledHMM(
                chains,
                {"a": two, "b": {"y": two["x"]}},
                None,
                dict.fromkeys(chains, np.array([CALM, RESTLESS])),
                first,
            ),
            jh.CoupledHMM(chains, {"a": unknown, "b": {"y": jh.Normal()}}),
        ),
        "continuous time": (
            jh.ContinuousTimeHMM(3, three, 0.3 * jumps, first),
            jh.ContinuousTimeHMM(3, unknown),
        ),
    }


def simulated(truth: Any, n_rows: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    rows, options = np.arange(n_rows), {"sequence": "id"}
    table = pd.DataFrame({"id": rows // PER_SEQUENCE, "period": rows // 10})
    if isinstance(truth, jh.ContinuousTimeHMM):
        table["t"], options["time"] = (
            np.random.default_rng(0).exponential(size=n_rows).cumsum(),
            "t",
        )
    return table.assign(**truth.simulate(table, **options).observations), options


def timed(model: Any, table: pd.DataFrame, options: dict[str, Any]) -> Any:
    def run() -> None:
        fit = jh.fit(model, table, starts=1, progress=False, **options)
        if not fit.converged:
            raise RuntimeError(fit.message)
        fit.estimates()

    return first_and_warm(run)


def transplants(file: Path) -> None:
    onwards = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
    back = np.diag([True, True, False], -1)
    slips = [[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]]
    print("\n| data | seconds | first call | share of msm's time |\n|---|--:|--:|--:|")
    for name, rates, probs in zip(
        MSM_SECONDS, (onwards | back, onwards), (np.eye(4), slips), strict=True
    ):
        seen = {"state": jh.Categorical(probs, labels=[1, 2, 3, 4])}
        model = jh.ContinuousTimeHMM(4, seen, rates, "observed", exact=3)
        own = timed(model, pd.read_csv(file), {"sequence": "id", "time": "years"})
        print(f"| {name} | {own.warm:.2g} | {own.first:.2g} | {own.warm / MSM_SECONDS[name]:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=list(models()), default=list(models()))
    parser.add_argument("--cav", type=Path, help="msm's cav data, with id, years and state")
    arguments = parser.parse_args()
    print(f"| model | {ROWS:,} rows | first call | {10 * ROWS:,} rows | first call |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.only:
        truth, model = models()[name]
        each = [timed(model, *simulated(truth, n_rows)) for n_rows in (ROWS, 10 * ROWS)]
        cells = " | ".join(f"{own.warm:.2g} | {own.first:.2g}" for own in each)
        print(f"| {name} | {cells} |", flush=True)
    if arguments.cav:
        transplants(arguments.cav)


if __name__ == "__main__":
    main()
