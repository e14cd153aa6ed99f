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
from jaxhmm.plot import decoded_series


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
        x = read_column(options.file, options.column)
        fits = {n: jh.fit(jh.HMM(n, jh.Gamma(), initial="stationary"), x) for n in (2, 3, 4)}
    except ValueError as error:
        raise SystemExit(f"{options.file}: {error}") from None

    print("states  parameters  log-likelihood         AIC         BIC")
    for n, fit in fits.items():
        print(f"{n:6}{fit.n_params:12}{fit.log_likelihood:16.3f}{fit.aic:12.1f}{fit.bic:12.1f}")
    fit = fits[4]
    states = fit.viterbi()
    shares = " / ".join(f"{share:.0%}" for share in np.bincount(states, minlength=4) / len(states))
    agreement = np.mean(fit.state_probs().argmax(axis=1) == states)
    print(f"\n{fit}\n\nTime in each state: {shares}")
    print(f"Local and global decoding agree on {agreement:.1%} of the rows.")

    figure = Figure(figsize=(9, 3), layout="constrained")
    ax = decoded_series(pd.to_numeric(x), states, figure.subplots())
    ax.set(title="A caracara's activity, decoded", xlabel="second", ylabel="VDBA", yscale="log")
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=120)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
