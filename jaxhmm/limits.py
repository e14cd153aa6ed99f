"""Refusing counts and sizes that are out of range, before anything is built for them."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_count(name: str, count: Any, least: int = 1) -> int:
    if not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}.")
    return int(count)


def check_size(what: str, size: float, limit: float, remedy: str = "") -> None:
    """`what` is a plural, such as "states"."""
    if size > limit:
        shown = f"{int(size):,}" if size < 1e30 else "over 1e30"
        raise ValueError(f"That makes {shown} {what}; the limit is {limit:,.0f}. {remedy}".strip())


@functools.cache
def host_memory() -> float:
    """In bytes, or infinity where that is unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
