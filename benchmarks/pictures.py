"""The time that each picture, and saving and loading a fit, takes at two sizes of data."""

import argparse
import dataclasses
import functools
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxhmm as jh

SIZES = (1_000, 1_000_000)


def fitted(n_rows: int) -> jh.Fit:
    """Three normal states whose means depend on a covariate."""
    depth = np.random.default_rng(0).normal(size=n_rows)
    truth = jh.HMM(3, jh.Normal([0, 3, 6], 1.0), 0.85 * np.eye(3) + 0.05, np.ones(3) / 3)
    table = {"x": truth.simulate(n_rows).observations + depth / 2, "depth": depth}
    return jh.fit(jh.HMM(3, {"x": jh.Normal("~ depth")}), table, starts=2, progress=False)


def render(picture: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    figure = Figure(layout="constrained")
    picture(*arguments, **options, ax=figure.subplots())
    figure.savefig(io.BytesIO(), format="png")


def calls(fit: jh.Fit, folder: Path) -> dict[str, Callable[[], Any]]:
    """By name, in an order in which each file is saved before it is loaded."""
    plain = "densities", "states", "state_probs", "residuals_qq", "residuals_acf", "starts"
    depths = {"depth": np.linspace(-2, 2, 100)}
    return {
        # A copy has forgotten its Hessian.
        "save, with the Hessian to compute": lambda: dataclasses.replace(fit).save(folder / "a"),
        "load": lambda: jh.load(folder / "a"),
        "save, with the data": lambda: fit.save(folder / "b", include_data=True),
        "load, with the data": lambda: jh.load(folder / "b"),
        **{f"plot.{name}": functools.partial(render, getattr(fit.plot, name)) for name in plain},
        "plot.effect": lambda: render(fit.plot.effect, "x.mean", depths),
        "plot.check, 20 replicates": lambda: render(fit.plot.check, replicates=20),
    }


def seconds(n_rows: int) -> dict[str, float]:
    """Of each second call, when all has been compiled."""
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, call in calls(fitted(n_rows), Path(folder)).items():
            call()
            began = time.perf_counter()
            call()
            times[name] = time.perf_counter() - began
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=SIZES)
    sizes = parser.parse_args().rows
    columns = [seconds(n_rows) for n_rows in sizes]
    print("Seconds, after compilation. Pictures include rendering a PNG.\n")
    print("| call |" + "".join(f" T = {n_rows:,} |" for n_rows in sizes))
    print("|---|" + "--:|" * len(sizes))
    for name in columns[0]:
        print(f"| {name} |" + "".join(f" {column[name]:.3f} |" for column in columns))


if __name__ == "__main__":
    main()
