"""Timing calls against each other, and reading the process's peak memory (on Linux)."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS = 9
SLOW = 0.3  # seconds; a call this slow is timed three times only
SHORTEST_TIMING = 0.01  # seconds; a quicker call is repeated until it fills them


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def with_peak(call: Callable[[], Any]) -> tuple[Any, float]:
    """The call's result, and how many MB more the process held at its peak than before."""
    forget_peak()
    before = megabytes("VmRSS")
    return call(), max(0.0, megabytes("VmHWM") - before)


def _seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


class Timing(NamedTuple):
    first: float
    warm: float
    peak_mb: float
    """Of the warm call."""


def first_and_warm(call: Callable[[], Any]) -> Timing:
    """In seconds. A quick warm call is the median of several."""
    first, (warm, peak) = _seconds(call), with_peak(lambda: _seconds(call))
    others = [_seconds(call) for _ in range(4 * (warm < SLOW))]
    return Timing(first, statistics.median([warm, *others]), peak)


def race(calls: dict[str, Callable[[], Any]]) -> tuple[dict[str, dict[str, float]], dict[str, Any]]:
    """Each call's figures and its result. They take turns, so a busy machine slows all alike."""
    first = {name: _seconds(call) for name, call in calls.items()}
    results, peaks, times = {}, {}, {}
    for name, call in calls.items():
        start = time.perf_counter()
        results[name], peaks[name] = with_peak(call)
        times[name] = [time.perf_counter() - start]
    for turn in range(1, ROUNDS):
        for name, call in calls.items():
            if turn < 3 or times[name][0] < SLOW:
                times[name].append(_seconds(call, 1 + int(SHORTEST_TIMING / times[name][0])))
    medians = {name: statistics.median(each) for name, each in times.items()}
    figures = {
        name: {"seconds": median, "compile_seconds": first[name] - median, "peak_mb": peaks[name]}
        for name, median in medians.items()
    }
    return figures, results
