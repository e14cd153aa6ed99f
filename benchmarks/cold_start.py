"""Figures that need a new process: a gradient's peak memory, and the time to compile.

python -m benchmarks.cold_start memory jaxhmm|dynamax|hmmlearn
python -m benchmarks.cold_start compile
"""

import json
import sys
import time

import jax
import jax.numpy as jnp

from benchmarks import contenders, measure
from benchmarks.cells import Cell, simulate


def gradient_memory(name: str) -> float:
    """MB above the idle process, for the first call at T = 1e7, N = 4, and for the data."""
    cell = Cell("long", 10**7, 4)
    problem = simulate(cell)
    make = contenders.ours if name == "jaxhmm" else contenders.PEERS[name]
    call = make(cell, problem)["model.gradient" if name == "jaxhmm" else "model.smooth"]
    return measure.with_peak(call)[1] + problem.x.nbytes / 2**20


def compile_seconds() -> dict[str, dict[str, float]]:
    """What the first call takes beyond the second, at T = 1e6, N = 4."""
    cell, seconds = Cell("long", 10**6, 4), {}
    for how, under_jit in [("direct", False), ("under jit", True)]:
        for job, call in contenders.ours(cell, simulate(cell), under_jit).items():
            jax.clear_caches()
            times = [time.perf_counter()]
            for _ in range(2):
                call()
                times.append(time.perf_counter())
            seconds.setdefault(job, {})[how] = 2 * times[1] - times[0] - times[2]
    return seconds


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jnp.zeros(1).block_until_ready()  # an idle process has its back end running
    print(
        json.dumps(gradient_memory(sys.argv[2]) if sys.argv[1] == "memory" else compile_seconds())
    )
