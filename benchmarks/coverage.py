"""How often 95 % intervals hold the truth, in seeded simulations.

python -m benchmarks.coverage [--replicates 1000]
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import jaxhmm as jh

ROWS = 1000
MOVES = [[0.9, 0.1], [0.2, 0.8]]


def covered(table: pd.DataFrame, truth: dict[str, float]) -> pd.Series:
    rows, values = table.loc[list(truth)], list(truth.values())
    return (rows["lower"] <= values) & (values <= rows["upper"])


def dwell(model: Any) -> dict[str, Any]:
    return {"dwell": 1 / model.transition[0, 1]}


def plain(count: int) -> pd.DataFrame:
    """Gamma states. Profiles and bootstraps take longer, so they get a part of the data sets."""
    truth = jh.HMM(2, jh.Gamma([1, 5], [0.7, 2]), MOVES, "stationary")
    values = {"mean[0]": 1, "mean[1]": 5, "sd[0]": 0.7, "sd[1]": 2}
    values |= {"transition[0, 1]": 0.1, "transition[1, 0]": 0.2}
    data = list(truth.simulate(ROWS, replicates=count, seed=1).observations)
    fits = list(jh.fit_each(jh.HMM(2, jh.Gamma(), initial="stationary"), data))
    wald = [
        pd.concat([covered(fit.estimates(), values), covered(fit.estimates(dwell), {"dwell": 10})])
        for fit in fits
    ]
    profiles = [fit.profile("transition[1, 0]") for fit in fits[: count // 2]]
    profiled = [{"transition[1, 0]": own.lower <= 0.2 <= own.upper} for own in profiles]
    resampled = [
        covered(fit.bootstrap(200, seed=k).estimates(), values)
        for k, fit in enumerate(fits[: count // 2])
    ]
    each = {"Wald": wald, "profile": profiled, "bootstrap": resampled}
    return pd.DataFrame({name: pd.DataFrame(rows).mean() for name, rows in each.items()})


def with_covariates(count: int) -> pd.DataFrame:
    table = pd.DataFrame({"z": np.random.default_rng(2).normal(size=ROWS), "n": 0})
    emissions = {"n": jh.Poisson(jh.param([2, 9], formula="~ z"))}
    model = jh.HMM(2, emissions, jh.param(MOVES, formula="~ z"), jh.fixed([0.5, 0.5]))
    slopes = {"n.rate[0]: z": 0.2, "n.rate[1]: z": -0.1, "transition[0, 1]: z": 0.8}
    truth, at_one = jh.initialize(model, table).with_coefficients(slopes), {"z": [1.0]}
    stationary, rows = truth.predict("stationary", at_one)[0, 0], []
    for counts in truth.simulate(table, replicates=count, seed=3).observations["n"]:
        fit = jh.fit(model, table.assign(n=counts), starts=1)
        band = fit.predict("stationary", at_one)
        is_inside = band.lower[0, 0] <= stationary <= band.upper[0, 0]
        rows.append({**covered(fit.estimates(), slopes), "stationary at z = 1": is_inside})
    return pd.DataFrame({"Wald": pd.DataFrame(rows).mean()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    count = parser.parse_args().replicates
    shares = pd.concat([plain(count), with_covariates(count)])
    print("| quantity |", " | ".join(shares), "|\n|---|" + "--:|" * shares.shape[1])
    for name, row in shares.iterrows():
        print(
            f"| `{name}` |", " | ".join("" if np.isnan(x) else f"{100 * x:.1f}" for x in row), "|"
        )


if __name__ == "__main__":
    main()
