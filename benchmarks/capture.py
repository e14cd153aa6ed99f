"""Capture-recapture fits: against the recorded times of `marked`, and with a million animals."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.measure import megabytes, race
from jaxhmm import ecology

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
OCCASIONS = 20
SIZES = (250_000, 500_000, 1_000_000)


def reference_cases() -> dict[str, tuple[Any, Any]]:
    def histories(name: str) -> pd.DataFrame:
        table = pd.read_csv(REFERENCE / "data" / f"{name}.csv")
        return table.assign(ch=table.filter(regex=r"^y\d").astype(str).agg("".join, axis=1))

    dipper = histories("dipper")
    return {
        "dipper_phidot_pdot": (ecology.CormackJollySeber(), dipper),
        "dipper_phisex_pdot": (ecology.CormackJollySeber("~ sex"), dipper),
        "dipper_phit_pt": (ecology.CormackJollySeber("~ time", "~ time"), dipper),
        "dipper_popan_entrydot": (ecology.JollySeber(), dipper),
        "dipper_popan_entryt": (ecology.JollySeber(entry="~ time"), dipper),
        "mstrata_arnason_schwarz": (ecology.Multistate("ABC"), histories("mstrata")),
    }


def fit_with_errors(model: Any, data: Any) -> jh.Fit:
    fit = jh.fit(model, data, starts=1, progress=False)
    fit.estimates()
    return fit


def against_marked() -> None:
    print("| case | marked (s) | jaxhmm (s) | first call adds (s) | log-likelihood gained |")
    print("|---|--:|--:|--:|--:|")
    for name, arguments in reference_cases().items():
        case = json.loads((REFERENCE / "expected" / f"{name}.json").read_text())
        figures, fits = race({name: lambda arguments=arguments: fit_with_errors(*arguments)})
        print(
            f"| `{name}` | {case['wall_seconds']:.2f} | {figures[name]['seconds']:.3f} | "
            f"{figures[name]['compile_seconds']:.1f} | "
            f"{fits[name].log_likelihood - case['loglik']:.0e} |"
        )


def marked_animals(count: int) -> pd.DataFrame:
    """The logit of survival is 1 + mass / 2, and detection is 0.6.

    All are marked on the first occasion, which makes the most rows.
    """
    rng = np.random.default_rng(0)
    mass = rng.normal(size=count)
    last = rng.geometric(1 / (1 + np.exp(1 + mass / 2))) - 1
    symbols = np.empty((count, OCCASIONS), np.uint8)
    for t in range(OCCASIONS):
        is_seen = (t <= last) & (rng.random(count) < 0.6)
        symbols[:, t] = ord("0") + (is_seen | (t == 0))
    return pd.DataFrame({"ch": symbols.view(f"S{OCCASIONS}")[:, 0].astype(str), "mass": mass})


def one_size(count: int) -> None:
    animals, start = marked_animals(count), time.perf_counter()
    fit = fit_with_errors(ecology.CormackJollySeber("~ mass"), animals)
    print(
        f"| {count:,} | {time.perf_counter() - start:.1f} | "
        f"{len(fit.history)} | {megabytes('VmHWM'):,.0f} | "
        f"{fit.model.coefficients['survival: mass']:.3f} |"
    )


def main() -> None:
    if REFERENCE.is_dir():
        against_marked()
    print(
        "\n| animals | seconds, with compiling | evaluations "
        "| peak of the process (MB) | slope (0.5) |\n|--:|--:|--:|--:|--:|",
        flush=True,
    )
    for size in SIZES:  # each in a process of its own, which has its own peak
        subprocess.run([sys.executable, "-m", "benchmarks.capture", str(size)], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_size(int(sys.argv[1]))
    else:
        main()
