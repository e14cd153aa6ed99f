"""Time a compiled one-start fit with standard errors, beside the R packages' recorded times.

The data and those times are in ../shared/reference. Each of theirs is a single run on one core.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import jaxhmm as jh
from benchmarks.measure import race
from jaxhmm import ecology

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
SKIP = {"missing_covariates": "skip_observation"}


def cases(folder: Path) -> Iterator[tuple[str, Any, pd.DataFrame, dict[str, Any]]]:
    crossbill, mallard, elk = (
        pd.read_csv(folder / "data" / f"{name}.csv")
        for name in ("crossbill", "mallard", "elk_steps")
    )
    by_year = ecology.DynamicOccupancy(None, "~ time", "~ time", "~ time")
    by_habitat = ecology.DynamicOccupancy(
        "~ ele + forest", "~ forest + year", "~ forest", "~ date + I(date**2)"
    )
    counts = ecology.NMixture("~ length + elev + forest", "~ ivel + date + I(date**2)")
    yield "crossbill_colext_constant", ecology.DynamicOccupancy(), crossbill, {}
    yield "crossbill_colext_year", by_year, crossbill, {}
    yield "crossbill_colext_covariates", by_habitat, crossbill, SKIP
    yield "mallard_pcount", counts, mallard, SKIP

    # momentuHMM starts its chain one step before the first row, and hmmTMB reads the row left.
    by_water, by_id = ecology.StepAndTurn(transition="~ dist_water_std"), {"sequence": "id"}
    firsts = elk.groupby("id").head(1).assign(step=float("nan"))
    earlier = pd.concat([firsts, elk]).sort_index(kind="stable")
    lagged = elk.assign(dist_water_std=elk.groupby("id")["dist_water_std"].shift())
    yield "elk_2state", ecology.StepAndTurn(), elk, by_id
    yield "elk_2state_water", by_water, elk, by_id
    yield "elk_2state_water_momentuhmm", by_water, earlier, by_id
    yield "elk_2state_water_hmmtmb", by_water, lagged, by_id


def row(case: dict[str, Any], model: Any, table: pd.DataFrame, options: dict[str, Any]) -> str:
    def fit_with_errors() -> jh.Fit:
        fit = jh.fit(model, table, starts=1, progress=False, **options)
        fit.estimates()
        return fit

    figures, fits = race({"fit": fit_with_errors})
    seconds, recorded = figures["fit"]["seconds"], case["wall_seconds"]
    gain = fits["fit"].log_likelihood - case.get("unpenalised_maximum", case)["loglik"]
    return (
        f"| {case['case']} | {case['peer']['package']} | {recorded:.2f} | {seconds:.3f} "
        f"| {recorded / seconds:.0f}× | {figures['fit']['compile_seconds']:.1f} | {gain:+.1e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, default=REFERENCE)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    arguments = parser.parse_args()

    print("| case | peer | its s | jaxhmm s | ratio | compiling s | log-likelihood above its |")
    print("|---|---|---|---|---|---|---|")
    for name, *setting in cases(arguments.reference):
        if arguments.only in name:
            case = json.loads((arguments.reference / "expected" / f"{name}.json").read_text())
            print(row(case, *setting), flush=True)


if __name__ == "__main__":
    main()
