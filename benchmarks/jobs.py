"""A large job from end to end: a table with covariates and gaps, from fit to residuals.

python -m benchmarks.jobs [--rows 10000000]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.measure import megabytes, with_peak

ANIMALS = 100


def simulated(n_rows: int) -> pd.DataFrame:
    """Interleaved animals with text IDs and timestamps; a twentieth of each stream is missing."""
    rng, rows = np.random.default_rng(0), np.arange(n_rows)
    names = pd.Categorical.from_codes(rows % ANIMALS, [f"animal {k}" for k in range(ANIMALS)])
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows // ANIMALS, "min")
    table = pd.DataFrame({"id": names.astype(str), "when": when, "temp": rng.normal(size=n_rows)})
    moves = [[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]]
    emissions = {"step": jh.Gamma([1, 4, 9], [0.5, 1, 2]), "angle": jh.VonMises(0, [0.5, 2, 8])}
    model = jh.HMM(3, emissions, jh.param(moves, formula="~ temp"), "stationary")
    model = jh.initialize(model, table.head(ANIMALS * 9).assign(step=1, angle=0), sequence="id")
    model = model.with_coefficients({"transition[0, 1]: temp": 0.5})
    for name, x in model.simulate(table, sequence="id").observations.items():
        table[name] = np.where(rng.random(n_rows) < 0.05, np.nan, x)
    return table


def timed(name: str, call: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result, peak = with_peak(call)
    print(f"| {name} | {time.perf_counter() - start:.1f} | {peak:,.0f} |", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    table = simulated(parser.parse_args().rows)
    model = jh.HMM(3, {"step": jh.Gamma(), "angle": jh.VonMises()}, "~ temp")
    print("| step | seconds, with compilation | MB more at its peak |\n|---|--:|--:|")
    fit = timed("`fit`", lambda: jh.fit(model, table, sequence="id", time="when", progress=False))
    estimates = timed("`estimates`", fit.estimates)
    timed("`viterbi`", fit.viterbi)
    timed("`state_probs`", fit.state_probs)
    residuals = timed("`pseudo_residuals`", fit.pseudo_residuals)
    with tempfile.TemporaryDirectory() as folder:
        timed("`save`", lambda: fit.save(Path(folder) / "fit"))
    slope = estimates.loc["transition[0, 1]: temp"]
    print(f"\n{fit.message} The slope of 0.5 is {slope['estimate']:.4f} ± {slope['se']:.4f}.")
    print(f"The residuals' sds are {residuals.std().round(4).tolist()}.")
    print(f"The process holds {megabytes('VmRSS'):,.0f} MB.")


if __name__ == "__main__":
    main()
