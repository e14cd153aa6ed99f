"""Time whole fits beside hmmlearn, dynamax and a plain optax loop, each in a new process.

python -m benchmarks.fitting [--jobs JOB ...] [--caracara FILE.csv]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

CLOSE_ENOUGH = 0.1  # a run counts only if it ends this close to the best that anyone found
CONTENDERS = {
    "million": ["jaxhmm", "hmmlearn", "hmmlearn-unaided", "dynamax"],
    "ten-million": ["jaxhmm", "hmmlearn", "dynamax"],
    "caracara": ["jaxhmm", "optax"],
    "caracara-starts": ["jaxhmm", "single-starts"],
    "each": ["jaxhmm", "hmmlearn", "hmmlearn-unaided"],
    "covariates": ["jaxhmm", "dynamax"],
    "streams": ["jaxhmm"],
    "families": ["jaxhmm"],
    "lengths": ["jaxhmm"],
}


def run(job: str, contender: str, caracara: Path) -> dict[str, Any]:
    started = time.perf_counter()
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-m",
        "benchmarks.fitters",
        job,
        contender,
        str(caracara),
    ]
    return json.loads(subprocess.check_output(command)) | {"process": time.perf_counter() - started}


def report(job: str, runs: dict[str, dict[str, Any]]) -> None:
    reached = {name: np.array(own.pop("reached")) for name, own in runs.items() if "reached" in own}
    print(f"\n{job}")
    for name, own in runs.items():
        figures = [f"{key} {value:.3g}" for key, value in own.items()]
        if name in reached:
            is_close = reached[name] >= np.max(list(reached.values()), 0) - CLOSE_ENOUGH
            figures.append(f"reached the best in {np.sum(is_close)} of {is_close.size}")
        ratios = [
            f"{key} {value / runs['jaxhmm'][key]:.1f}×"
            for key, value in own.items()
            if name != "jaxhmm" and key in runs["jaxhmm"]
        ]
        print(
            f"  {name}: {', '.join(figures)}"
            + (f"\n    against jaxhmm: {', '.join(ratios)}" if ratios else ""),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--caracara", type=Path, default=Path("../shared/reference/data/caracara.csv")
    )
    options = parser.parse_args()
    print("Times are in seconds, and memory in MB.")
    for job in options.jobs:
        if job.startswith("caracara") and not options.caracara.is_file():
            print(f"\n{job}: skipped, as there is no {options.caracara}")
            continue
        report(job, {name: run(job, name, options.caracara) for name in CONTENDERS[job]})


if __name__ == "__main__":
    main()
