"""The grid of problems that the kernels are timed on, and their simulated data."""

import dataclasses
from typing import NamedTuple

import numpy as np

SHORT = 10_000  # up to here, a call's overhead shows, so every contender is under `jit`


@dataclasses.dataclass(frozen=True)
class Cell:
    group: str
    n_steps: int
    n_states: int
    batch: int | None = None
    dtype: str = "float64"
    chain: str = "forgetful"  # or "slow", "left to right", "frozen"
    varying: bool = False
    ragged: bool = False

    @property
    def name(self) -> str:
        size = (
            f"T = {self.n_steps:,}" if self.batch is None else f"{self.batch:,} × {self.n_steps:,}"
        )
        notes = [
            *(["ragged"] if self.ragged else []),
            *(["varying Γ"] if self.varying else []),
            *([self.chain] if self.chain != "forgetful" else []),
            *([self.dtype] if self.dtype != "float64" else []),
        ]
        return ", ".join([size, f"N = {self.n_states}", *notes])


GRID = [
    *(Cell("long", t, n) for t, n in [(10**6, 2), (10**6, 4), (10**7, 4), (500_000, 8)]),
    *(Cell("long", t, n) for t, n in [(200_000, 16), (50_000, 64), (10_000, 256)]),
    *(Cell("long", t, n, dtype="float32") for t, n in [(10**6, 4), (200_000, 16), (50_000, 64)]),
    Cell("batch", 1000, 4, batch=1000),
    Cell("batch", 1000, 4, batch=1000, dtype="float32"),
    Cell("batch", 1000, 16, batch=1000),
    Cell("batch", 20, 4, batch=100_000),
    Cell("batch", 2000, 4, batch=1000, ragged=True),
    Cell("varying", 10**6, 4, varying=True),
    Cell("varying", 100_000, 16, varying=True),
    *(Cell("other", t, n) for t, n in [(100_000, 4), (10_000, 4), (10_000, 64)]),
    *(Cell("other", t, n, chain="slow") for t, n in [(10**6, 4), (200_000, 16), (50_000, 64)]),
    *(Cell("short", t, n) for t, n in [(100, 4), (100, 16), (100, 64), (1000, 4), (1000, 64)]),
    Cell("zeros", 10**6, 4, chain="left to right"),
    Cell("zeros", 10**6, 4, chain="frozen"),
    Cell("zeros", 50_000, 64, chain="left to right"),
]


class Problem(NamedTuple):
    """Gaussian states with a standard deviation of 1."""

    initial: np.ndarray
    transition: np.ndarray
    means: np.ndarray
    x: np.ndarray
    lengths: np.ndarray | None


def simulate(cell: Cell) -> Problem:
    rng, n = np.random.default_rng(0), cell.n_states
    rows = cell.n_steps * (cell.batch or 1)
    stay, spacing = (0.9999, 0.1) if cell.chain == "slow" else (0.9, 2.0)
    initial = np.full(n, 1 / n)
    if cell.chain == "left to right":
        leave = n / rows * (np.arange(n) < n - 1)
        initial, transition = np.eye(n)[0], np.diag(1 - leave) + np.diag(leave[:-1], 1)
        states = np.arange(rows) * n // rows
    elif cell.chain == "frozen":
        transition, states, spacing = np.eye(n), np.zeros(rows, int), 0.01
    else:
        shape = (cell.n_steps - 1, n) if cell.varying else (n,)
        transition = stay * np.eye(n) + (1 - stay) * rng.dirichlet(np.ones(n), shape)
        states = rng.integers(n, size=rows)[np.cumsum(rng.random(rows) > stay)]
    means = spacing * np.arange(n)
    x = means[states] + rng.normal(size=rows)
    lengths = None
    if cell.batch:
        x = x.reshape(cell.batch, -1)
        lengths = rng.integers(1 if cell.ragged else cell.n_steps, cell.n_steps + 1, cell.batch)
    return Problem(*(a.astype(cell.dtype) for a in (initial, transition, means, x)), lengths)
