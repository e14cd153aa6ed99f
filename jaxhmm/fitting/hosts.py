"""What the hosts of one fit tell each other, outside the compiled search.

Each function must be called by all of them, in the same order. On one host they change nothing.
"""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree


def spans_hosts(mesh: Mesh | None) -> bool:
    return mesh is not None and len({device.process_index for device in mesh.devices.flat}) > 1


def from_each_host(mesh: Mesh | None, tree: PyTree) -> PyTree:
    """Small arrays of the same shapes on all hosts, with a first axis of hosts."""
    tree = jax.tree.map(np.asarray, tree)
    if not spans_hosts(mesh):
        return jax.tree.map(lambda x: x[None], tree)
    from jax.experimental.multihost_utils import process_allgather

    def gather(x: np.ndarray) -> np.ndarray:
        """As bytes, which no setting or platform rounds to 32 bits."""
        each = np.array(process_allgather(np.frombuffer(x.tobytes() + b"\0", np.uint8)))
        return each[:, :-1].copy().view(x.dtype).reshape(len(each), *x.shape)

    return jax.tree.map(gather, tree)


def from_first_host(mesh: Mesh | None, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], from_each_host(mesh, tree))
