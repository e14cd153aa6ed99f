"""A model's free coefficients as one vector, in the form that suits a search."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.models import HMM
from jaxhmm.parameters import Simplex, partition


def with_references(model: HMM, anchored: bool) -> HMM:
    """The same model, with or without a reference logit in each row of probabilities.

    A search does better without: the information is then close to diagonal, whichever entry of a
    row goes to 0.
    """

    def is_simplex(node: Any) -> bool:
        return isinstance(node, Simplex)

    def convert(node: Any) -> Any:
        return (
            node.with_logits(node.logits, anchored)
            if is_simplex(node) and not node.is_fixed
            else node
        )

    return jax.tree.map(convert, model, is_leaf=is_simplex)


def flatten(tree: PyTree) -> Any:
    leaves = jax.tree.leaves(tree)
    return leaves[0].__array_namespace__().concat(leaves)


def to_vector(model: HMM) -> np.ndarray:
    return flatten(partition(with_references(model, anchored=False))[0])


class Coordinates(eqx.Module):
    """The way back from a vector, in NumPy or JAX, to a model without references."""

    fixed: HMM
    structure: Any = eqx.field(static=True)
    ends: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, model: HMM):
        free, self.fixed = partition(with_references(model, anchored=False))
        leaves, self.structure = jax.tree.flatten(free)
        self.ends = tuple(np.cumsum([leaf.size for leaf in leaves]).tolist())

    def model(self, vector: Any) -> HMM:
        leaves = [vector[start:end] for start, end in zip((0, *self.ends), self.ends, strict=False)]
        return eqx.combine(jax.tree.unflatten(self.structure, leaves), self.fixed)
