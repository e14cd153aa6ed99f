"""Means to write a computation once, for NumPy on the host and for JAX on a device.

Models keep their numbers in NumPy's float64, which JAX would round to float32 by default.
"""

import dataclasses
import importlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MOST_THREADS = 8
STATIC = {"static": True}
"""Marks a field of a registered dataclass as part of the compilation key."""


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def special(*arrays: Any) -> Any:
    """The special functions that go with `namespace`."""
    return importlib.import_module(
        "scipy.special" if namespace(*arrays) is np else "jax.scipy.special"
    )


def to_rank(x: Any, ndim: int) -> Any:
    """Append axes of length 1, so that the first axes of `x` broadcast against another array's."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


@dataclasses.dataclass(frozen=True)
class Frozen:
    """An array that can be part of a compilation key."""

    shape: tuple[int, ...]
    dtype: str
    content: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, values: Any) -> "Frozen":
        array = np.asarray(values)
        return cls(array.shape, array.dtype.str, array.tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


def replace(module: Any, **changes: Any) -> Any:
    """`dataclasses.replace` that skips the constructor, and so works whatever that takes."""
    new = object.__new__(type(module))
    new.__dict__.update(module.__dict__, **changes)
    return new


def on_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For calls that are compiled already, and each too small for XLA to spread over the cores."""
    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(function, items))


def optional_module(name: str, extra: str) -> Any:
    """Import what only one of jaxhmm's extras installs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. In a clone of jaxhmm, run: pip install ".[{extra}]"'
        ) from error
