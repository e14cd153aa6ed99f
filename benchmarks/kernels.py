"""Time jaxhmm beside dynamax and hmmlearn on the whole grid, and check that their answers agree.

python -m benchmarks.kernels [--cells TEXT ...] [--jobs JOB ...] [--output FILE.json]
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import contenders, measure, report
from benchmarks.cells import GRID, Cell, Problem, simulate


def _comparable(job: str, result: Any, problem: Problem) -> np.ndarray:
    """A total, or the rows without their padding, as hmmlearn gives them."""
    result = np.asarray(result, np.float64)
    if job.endswith("log_likelihood"):
        return result.sum()
    if problem.lengths is not None and result.shape[:2] == problem.x.shape:
        return result[np.arange(problem.x.shape[1]) < problem.lengths[:, None]]
    return result


def difference(job: str, ours: Any, theirs: Any, problem: Problem) -> float:
    """Relative for a log-likelihood, the share of rows for a path, and otherwise the largest."""
    if job == "model.gradient":
        ours = np.asarray(ours.emissions.parameters["mean"].coefficients)
        theirs = _by_means(theirs, problem)
        return float(np.abs(ours - theirs).max() / np.sqrt(problem.x.size))
    ours, theirs = _comparable(job, ours, problem), _comparable(job, theirs, problem)
    if job.endswith("log_likelihood"):
        return float(abs(theirs / ours - 1))
    return float(
        np.mean(ours != theirs) if job.endswith("viterbi") else np.abs(ours - theirs).max()
    )


def _by_means(theirs: Any, problem: Problem) -> np.ndarray:
    if isinstance(theirs, tuple):
        return np.asarray(theirs[2])
    probs, x = (_comparable("smooth", rows, problem) for rows in (theirs, problem.x))
    return (probs * (x[:, None] - problem.means)).sum(0)


def time_cell(cell: Cell, jobs: list[str] | None) -> list[dict[str, Any]]:
    problem, rows = simulate(cell), []
    peers = {name: make(cell, problem) for name, make in contenders.PEERS.items()}
    for job, call in contenders.ours(cell, problem).items():
        if jobs and job not in jobs:
            continue
        # A peer's cheapest route to the gradient's statistics is its smoother.
        routes = [job, "model.smooth"] if job == "model.gradient" else [job]
        calls = {name: peer[r] for name, peer in peers.items() for r in routes if r in peer}
        figures, results = measure.race({"jaxhmm": call} | calls)
        for name in calls:
            figures[name]["difference"] = difference(job, results["jaxhmm"], results[name], problem)
        # The peers' float32 drifts, and their fast paths are unsafe beside zeros: one must agree.
        tolerance = 1e-6 if cell.dtype == "float64" else 1e-2
        if not any(figures[name]["difference"] < tolerance for name in calls):
            raise SystemExit(f"{cell.name}, {job}: no peer agrees with jaxhmm: {figures}")
        rows.append({"cell": dataclasses.asdict(cell), "job": job, "figures": figures})
        print(report.line(rows[-1]), flush=True)
    jax.clear_caches()
    return rows


def _in_new_process(*arguments: str) -> Any:
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.cold_start", *arguments]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", help="patterns for cells' names or groups")
    parser.add_argument("--jobs", nargs="+", help="such as model.log_likelihood or smooth")
    parser.add_argument("--output", type=Path, default=Path("output/kernels.json"))
    options = parser.parse_args()

    rows = []
    for cell in GRID:
        if any(re.search(text, f"{cell.group}: {cell.name}") for text in options.cells or [""]):
            with jax.enable_x64(cell.dtype == "float64"):
                rows += time_cell(cell, options.jobs)
    if options.cells or options.jobs:
        return
    results = {
        "versions": {
            name: importlib.metadata.version(name) for name in ("jax", "dynamax", "hmmlearn")
        },
        "cores": os.cpu_count(),
        "rows": rows,
        "gradient_peak_mb": {
            name: _in_new_process("memory", name) for name in ("jaxhmm", "dynamax", "hmmlearn")
        },
        "compile_seconds": _in_new_process("compile"),
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results))
    report.write(results, options.output)


if __name__ == "__main__":
    main()
