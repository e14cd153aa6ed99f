"""The devices that share a computation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhmm.precision import is_traced

AXIS = "devices"

Devices = Mesh | Sequence[Any]
OnOneDevice = Literal["auto", "sequential", "chunked", "associative", "accelerator"]


def as_mesh(devices: Devices) -> Mesh:
    """The same devices along one axis."""
    listed = list(devices.devices.flat) if isinstance(devices, Mesh) else devices
    if not isinstance(listed, Sequence) or not all(isinstance(x, jax.Device) for x in listed):
        raise TypeError(
            f"devices must be a jax.sharding.Mesh or a list such as jax.devices(), not {devices!r}."
        )
    if len(set(listed)) < len(listed) or len({device.platform for device in listed}) != 1:
        raise ValueError(f"devices must be one or more different ones of a kind, not {listed}.")
    return Mesh(np.array(listed), (AXIS,))


def cut_along(axis: int | None) -> PartitionSpec:
    """With None, every device has the whole array."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def sharding(mesh: Mesh, axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, cut_along(axis))


def freely_sharded(x: Any) -> Any:
    """An array where it lies, but not on a mesh of explicit axes, where no padding is allowed."""
    if not isinstance(x, jax.Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    if is_traced(x):
        raise TypeError(
            "Under jit or grad, jh.Sharded takes no arrays on a mesh with explicit axes, which "
            "jax.make_mesh gives by default. Use jax.sharding.Mesh(devices, names)."
        )
    given: Any = x.sharding
    return jax.device_put(
        x, NamedSharding(Mesh(given.mesh.devices, given.mesh.axis_names), given.spec)
    )


def rows_each(n_rows: int, mesh: Mesh) -> int:
    """Each device's share of one sequence, which must divide exactly into chunks and blocks."""
    from scipy.fft import next_fast_len  # the next number with no prime factor above 5

    return int(next_fast_len(-(-n_rows // mesh.size), real=True))  # pyright: ignore[reportArgumentType]


@dataclasses.dataclass(frozen=True, init=False)
class Sharded:
    """A `schedule` that spreads a call over devices: by sequences, or in time if those are fewer.

    Args:
        devices: A `jax.sharding.Mesh`, or a list such as `jax.devices()`.
        schedule: What each device does with its part.
    """

    mesh: Mesh
    schedule: OnOneDevice

    def __init__(self, devices: Devices, schedule: OnOneDevice = "auto"):
        object.__setattr__(self, "mesh", as_mesh(devices))
        object.__setattr__(self, "schedule", schedule)


class Aligned(Sharded):
    """For packed rows that lie in equal runs, each of which holds one device's sequences."""
