"""The tutorial of McClintock et al. (2020): activity states of a striated caracara.

The data are an hour of vectorial dynamic body acceleration (VDBA) at 1 Hz, from Fahlbusch and
Harrington (2019). They are not part of jaxhmm. They come, under the GPL-3, as
vignettes/caracaraExample.RData in https://github.com/bmcclintock/momentuHMM. Load that file in R,
and save the accelerations with write.csv, one row a second, in a column named vdba.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxhmm as jh

STATES = ["resting", "minimal activity", "moderate activity", "flying"]


def read_column(file: Path, column: str) -> pd.Series:
    table, column = pd.read_csv(file, skip_blank_lines=False), column.lower()
    table = table.rename(columns=lambda name: name.strip().lower())
    if column not in table:
        raise ValueError(
            f"there is no column {column!r}, only {list(table)}. The file must be comma-separated, "
            "with the header on its first line; --column names another column."
        )
    if not isinstance(table.index, pd.RangeIndex):
        raise ValueError("its rows have more fields than its header. Does it use decimal commas?")
    if table.shape[1] == 1:  # here a blank line is a missing second, which must keep its place
        return table[column].loc[: table[column].last_valid_index()]
    return table.replace(r"^\s*$", np.nan, regex=True).dropna(how="all")[column]


def report(fits: dict[int, jh.Fit], fit: jh.Fit) -> None:
    agreement = np.mean(fit.local_decoding() == fit.viterbi())
    shares = " / ".join(f"{share:.0%}" for share in fit.time_in_states()["viterbi"])
    stays = fit.dwell_times().groupby("state", sort=False)["length"].agg(["count", "median", "max"])
    print(f"Models by their number of states:\n{jh.compare(fits).round(3).to_string()}")
    print(f"\n{fit}\n\n{fit.estimates().to_string(float_format='{:.4g}'.format, na_rep='')}")
    print(f"\nTime in each state: {shares}")
    print(f"Local and global decoding agree on {agreement:.1%} of the rows.")
    print(f"\nStays in each state, in seconds:\n{stays.reindex(STATES).dropna()}")


def draw(fit: jh.Fit) -> Figure:
    figure = Figure(figsize=(12, 11), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1, 2])
    fit.plot.states(log=True, ax=top.subplots()).set(xlabel="second", title="Decoded activity")
    axes = iter(bottom.subplots(3, 2).flat)
    fit.plot.densities(log=True, ax=next(axes)).set_title("State-dependent distributions")
    fit.plot.starts(ax=next(axes)).set_title("Starts of the search")
    fit.plot.residuals_qq(ax=next(axes)).set_title("Pseudo-residuals")
    fit.plot.residuals_acf(ax=next(axes)).set_title("Pseudo-residuals, one step ahead")
    fit.plot.check("quantiles", ax=next(axes)).set(yscale="log", title="Simulated quantiles")
    fit.plot.check("acf", ax=next(axes)).set_title("Simulated autocorrelation")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path, nargs="?", help="a comma-separated file with a header")
    parser.add_argument("--column", default="vdba")
    parser.add_argument("--picture", type=Path, default=Path("output/caracara.png"))
    options = parser.parse_args()
    if options.file is None or not options.file.is_file():
        parser.error(f"give the path of the data file.\n\n{__doc__}")

    try:
        table = {"VDBA": read_column(options.file, options.column)}
        models = {n: jh.HMM(n, {"VDBA": jh.Gamma()}, initial="stationary") for n in (2, 3, 4)}
        fits = {n: jh.fit(model, table) for n, model in models.items()}
    except ValueError as error:
        raise SystemExit(f"{options.file}: {error}") from None

    fit = fits[4].relabel(names=STATES)  # the states come in the order of their means
    report(fits, fit)
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    draw(fit).savefig(options.picture, dpi=110)
    print(f"\nSaved {options.picture}")


if __name__ == "__main__":
    main()
