"""Time what follows a fit, at two sizes a thousandfold apart.

python -m benchmarks.results [--rows 1000 1000000]
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.measure import first_and_warm

REPLICATES = 20
MOVES = [[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]]


def fitted(n_rows: int) -> tuple[jh.Fit, pd.DataFrame]:
    """Three gamma states in ten sequences, with a covariate on one mean."""
    table = pd.DataFrame({"id": np.arange(n_rows) * 10 // n_rows, "z": np.sin(np.arange(n_rows))})
    emissions = {"x": jh.Gamma(jh.param([1, 4, 9], formula={2: "~ z"}), [0.5, 1, 2])}
    model = jh.initialize(
        jh.HMM(3, emissions, MOVES, "stationary"), table.assign(x=1), sequence="id"
    )
    table = table.assign(**model.simulate(table, sequence="id").observations)
    return jh.fit(model, table, sequence="id", starts=1), table


def calls(fit: jh.Fit, table: pd.DataFrame) -> dict[str, Callable[[], Any]]:
    def anew() -> jh.Fit:
        return dataclasses.replace(fit)  # without the Hessian that it remembers

    future = pd.concat([table, table.tail(24).assign(x=np.nan)])
    return {
        "`repr`, HTML": lambda: (repr(fit), fit._repr_html_()),
        "`estimates`": lambda: anew().estimates(),
        "`profile`": lambda: fit.profile("transition[0, 1]"),
        f"`bootstrap({REPLICATES})`": lambda: fit.bootstrap(REPLICATES).estimates(),
        "`viterbi`": fit.viterbi,
        "`viterbi(table)`": lambda: fit.viterbi(table),
        "`local_decoding`": fit.local_decoding,
        "`state_probs`": fit.state_probs,
        f"`sample_states`, {REPLICATES}": lambda: fit.sample_states(replicates=REPLICATES),
        "`time_in_states`": fit.time_in_states,
        "`dwell_times`": fit.dwell_times,
        "`relabel`": lambda: fit.relabel([2, 1, 0]),
        "`pseudo_residuals`": fit.pseudo_residuals,
        f"`check`, {REPLICATES}": lambda: fit.check(replicates=REPLICATES),
        f'`check("acf")`, {REPLICATES}': lambda: fit.check("acf", replicates=REPLICATES),
        "`compare`": lambda: jh.compare([anew(), anew()]),
        "`score`": lambda: fit.score(table),
        "`pool`, errors known": lambda: jh.pool([fit] * 5),
        f"`simulate`, {REPLICATES}": lambda: fit.simulate(replicates=REPLICATES),
        "`forecast`": lambda: fit.forecast(future),
        '`predict("x.mean")`': lambda: fit.predict("x.mean", table),
        '`predict("periodic")`': lambda: fit.predict("periodic", table[["z"]]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--only", default="", help="a part of the methods' names")
    options = parser.parse_args()
    sizes, only = options.rows, options.only
    columns = [calls(*fitted(n_rows)) for n_rows in sizes]
    print("| method |", " | ".join(f"{n:,} rows | first call" for n in sizes), "| peak MB |")
    print("|---|" + "--:|" * (2 * len(sizes) + 1))
    for name in (name for name in columns[0] if only in name):
        each = [first_and_warm(column[name]) for column in columns]
        cells = " | ".join(f"{own.warm:.2g} | {own.first:.2g}" for own in each)
        print(f"| {name} | {cells} | {each[-1].peak_mb:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
