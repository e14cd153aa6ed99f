"""Simulate a Gaussian HMM, fit it with no start values, and compare the fit with the truth."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxhmm as jh
from jaxhmm.plot import decoded_series

TRUTH = jh.HMM(
    n_states=4,
    emissions=jh.Normal(mean=[0.0, 2.0, 4.0, 7.0], sd=[1.0, 0.7, 1.0, 1.5]),
    transition=[
        [0.95, 0.03, 0.01, 0.01],
        [0.04, 0.90, 0.04, 0.02],
        [0.01, 0.04, 0.93, 0.02],
        [0.02, 0.01, 0.03, 0.94],
    ],
    initial="stationary",
)
SHOWN = 1000


def simulate(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    # With nothing observed, a path from the posterior is a path of the chain itself.
    nothing = np.zeros((n_rows, TRUTH.n_states))
    states = jh.sample_states(jax.random.key(0), TRUTH.initial, TRUTH.transition, nothing)
    mean, sd = TRUTH.emissions.mean[states], TRUTH.emissions.sd[states]
    return np.asarray(states), np.random.default_rng(0).normal(mean, sd)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--picture", type=Path, default=Path("output/simulated.png"))
    options = parser.parse_args()

    states, x = simulate(options.rows)
    print(f"Fitting {len(x):,} simulated observations.")
    started = time.perf_counter()
    fit = jh.fit(jh.HMM(n_states=4, emissions=jh.Normal(), initial="stationary"), x)
    print(f"That took {time.perf_counter() - started:.1f} s, compilation included.\n\n{fit}\n")

    print(f"{'':>14}{'true':>9}{'fitted':>9}")
    for name, true, fitted in [
        ("mean", TRUTH.emissions.mean, fit.model.emissions.mean),
        ("sd", TRUTH.emissions.sd, fit.model.emissions.sd),
        ("Pr(stay)", np.diag(TRUTH.transition), np.diag(fit.model.transition)),
    ]:
        for state in range(4):
            print(f"{f'{name} {state}':>14}{true[state]:9.3f}{fitted[state]:9.3f}")
    decoded = fit.viterbi()
    print(f"\nThe decoded state is the true one in {np.mean(decoded == states):.1%} of the rows.")

    figure = Figure(figsize=(9, 3), layout="constrained")
    ax = decoded_series(x[:SHOWN], decoded[:SHOWN], figure.subplots())
    ax.set(title=f"The start of {len(x):,} simulated observations, decoded", ylabel="observation")
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=120)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
