"""Recover an animal's diffusion coefficient from noisy fixes, on a grid with a coastline.

The animal diffuses in continuous space. The model only knows cells, so the estimate depends on
their size: it is good once a cell is no wider than about one step.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxhmm as jh

SIDE = 150.0  # km
DIFFUSION = 0.5  # km² an hour, so that an hour's step has an sd of 1 km along each axis
FIX_ERROR = 1.0  # km
BOUNDS = 0.1, 2.0  # the coefficients that are searched


def is_land(y: Any, x: Any) -> Any:
    return x > 76 + 5 * np.sin(y / 9) + 2 * np.sin(y / 2.5)


def simulate(n_hours: int) -> tuple[np.ndarray, np.ndarray]:
    rng, track = np.random.default_rng(0), [np.array([75.0, 70.0])]
    for step in rng.normal(0, np.sqrt(2 * DIFFUSION), (n_hours - 1, 2)):
        place = track[-1] + step
        is_refused = is_land(*place) or not ((place > 0) & (place < SIDE)).all()
        track.append(track[-1] if is_refused else place)
    return np.array(track), rng.normal(track, FIX_ERROR)


class Sea:
    """The model on a grid of `cells` × `cells`."""

    def __init__(self, cells: int):
        self.width = SIDE / cells
        centres = (np.indices((cells, cells)) + 0.5) * self.width
        self.land, self.places = is_land(*centres), centres.reshape(2, -1)
        reach = int(np.ceil(3 * np.sqrt(2 * BOUNDS[1]) / self.width))
        self.distances = np.arange(-reach, reach + 1) * self.width
        parameters = {"diffusion": jh.param(1.0, bounds=BOUNDS)}
        self.model = jh.CustomHMM(cells**2, parameters, self.anywhere, self.moves, self.near)

    def anywhere(self, p: Any, fix: Any) -> Any:
        return ~self.land.ravel() / (~self.land).sum()

    def moves(self, p: Any, fix: Any) -> jh.SeparableStencil:
        logs = jax.nn.log_softmax(-(self.distances**2) / (4 * p.diffusion))
        return jh.SeparableStencil([logs, logs], self.land.shape, forbidden=self.land, log=True)

    def near(self, p: Any, fix: Any) -> Any:
        return jax.scipy.stats.norm.logpdf(fix[:, None], self.places, FIX_ERROR).sum(0)

    def mean_position(self, probs: Any) -> Any:
        return self.places @ probs


def plot(sea: Sea, track: Any, fixes: Any, posterior: Any, estimates: np.ndarray) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    chart, by_width = figure.subplots(1, 2)
    chart.imshow(sea.land, origin="lower", extent=(0, SIDE, 0, SIDE), cmap="Greys", vmax=3)
    chart.plot(*fixes.T[::-1], ".", color="silver", label="fixes")
    chart.plot(*track.T[::-1], color="black", linewidth=0.7, label="true track")
    chart.plot(*posterior.T[::-1], color="tab:red", linewidth=1, label="posterior mean")
    ylim, xlim = np.stack([fixes.min(0) - 5, fixes.max(0) + 5], 1)
    chart.set(xlim=xlim, ylim=ylim, xlabel="km", ylabel="km")
    chart.legend()
    widths, coefficients, errors = estimates.T
    by_width.errorbar(widths, coefficients, 2 * errors, fmt="o-", label="estimate ± 2 se")
    by_width.axhline(DIFFUSION, color="black", linestyle=":", label="truth")
    by_width.set(xlabel="width of a cell (km)", ylabel="diffusion coefficient (km²/h)")
    by_width.legend(loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=400)
    parser.add_argument("--cells", type=int, nargs="+", default=[50, 60, 75, 150, 300])
    parser.add_argument("--picture", type=Path, default=Path("output/diffusion.png"))
    options = parser.parse_args()

    track, fixes = simulate(options.hours)
    print(f"The true coefficient is {DIFFUSION} km²/h.")
    estimates = []
    for sea in map(Sea, sorted(options.cells)):
        fit = jh.fit(sea.model, fixes, starts=1)
        coefficient, error = fit.estimates().loc["diffusion", ["estimate", "se"]]
        estimates.append((sea.width, coefficient, error))
        size = " × ".join(map(str, sea.land.shape))
        print(f"{size:>9} cells of {sea.width:.1f} km: {coefficient:.3f} ± {error:.3f}")
    posterior = fit.model.smooth(fixes, summary=sea.mean_position).summary

    for name, places in ("fixes", fixes), ("posterior means", posterior):
        print(f"The {name} are {np.linalg.norm(places - track, axis=1).mean():.2f} km off.")
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    plot(sea, track, fixes, posterior, np.array(estimates)).savefig(options.picture, dpi=120)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
