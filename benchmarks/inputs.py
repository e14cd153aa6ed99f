"""Time the models' methods and the fits through each form of data, at two sizes.

python -m benchmarks.inputs [--rows 3000 300000]
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl

import jaxhmm as jh
from benchmarks.measure import first_and_warm

LENGTH = 300
TRUTH = jh.HMM(3, jh.Normal([0, 3, 7], [1, 1, 2]), 0.85 * np.eye(3) + 0.05, "stationary")
CALLS: dict[str, Callable[..., Any]] = {
    "`log_likelihood`": lambda *given, **options: np.asarray(
        TRUTH.log_likelihood(*given, **options)
    ),
    "`smooth`": lambda *given, **options: np.asarray(TRUTH.smooth(*given, **options).probs),
    "`viterbi`": lambda *given, **options: np.asarray(TRUTH.viterbi(*given, **options).states),
    "`fit`": lambda *given, **options: jh.fit(
        jh.HMM(3, jh.Normal()), *given, progress=False, **options
    ),
}


def forms(n_rows: int) -> dict[str, tuple[Any, dict[str, Any]]]:
    x, rows, count = TRUTH.simulate(n_rows).observations, np.arange(n_rows), n_rows // LENGTH
    ids = np.array([f"animal {k}" for k in range(count)])[rows // LENGTH]
    when = np.datetime64("2020-01-01T00:00:00") + (rows % LENGTH).astype("timedelta64[h]")
    ragged = np.split(x, np.sort(np.random.default_rng(0).choice(n_rows, count, replace=False)))
    timed = pd.DataFrame({"id": ids, "when": when, "x": x})
    return {
        "NumPy array": (x, {}),
        "JAX array, float32": (jnp.asarray(x, jnp.float32), {}),
        "list of numbers": (x.tolist(), {}),
        "ragged list": (ragged, {}),
        "padded batch": (x.reshape(count, LENGTH), {"lengths": np.full(count, LENGTH)}),
        "pandas, text IDs": (timed[["id", "x"]], {"sequence": "id"}),
        "polars, text IDs": (pl.DataFrame({"id": ids, "x": x}), {"sequence": "id"}),
        "pandas, shuffled times": (
            timed.sample(frac=1, random_state=0),
            {"sequence": "id", "time": "when"},
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[3000, 300_000])
    sizes = parser.parse_args().rows
    each = [forms(n_rows) for n_rows in sizes]
    print(
        "Warm milliseconds at each size; then the first call's seconds and the peak MB at the last."
    )
    print("\n| data |", " | ".join(CALLS), "|\n|---|" + "--:|" * len(CALLS))
    for form in each[0]:
        cells = []
        for call in CALLS.values():
            timings = [first_and_warm(lambda c=call, x=own[form]: c(x[0], **x[1])) for own in each]
            warm = " / ".join(f"{float(f'{1000 * own.warm:.2g}'):,g}" for own in timings)
            cells.append(f"{warm}; {timings[-1].first:.1f} s, {timings[-1].peak_mb:.0f} MB")
        print(f"| {form} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
