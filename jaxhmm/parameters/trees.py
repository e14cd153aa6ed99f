"""All the parameters of a model at once."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import PyTree

from jaxhmm.host import replace
from jaxhmm.parameters.parameter import Parameter
from jaxhmm.parameters.shrinkage import Shrinkage

Model = TypeVar("Model")


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


def is_shrinkage(node: Any) -> bool:
    return isinstance(node, Shrinkage)


def parameters_of(tree: PyTree) -> list[Parameter]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_parameter) if is_parameter(node)]


def map_parameters(function: Callable[[Parameter], Any], tree: Model) -> Model:
    return jax.tree.map(
        lambda node: function(node) if is_parameter(node) else node, tree, is_leaf=is_parameter
    )


def partition(model: Model) -> tuple[Model, Model]:
    """Split a model into what is trainable and the rest. `equinox.combine` joins them again.

    Any change to the trainable part leaves a valid model.
    """

    def is_trainable(node: Any) -> Any:
        if not is_parameter(node):
            return False
        flags = jax.tree.map(
            lambda x: eqx.is_inexact_array(x) and x.size > 0, node, is_leaf=is_shrinkage
        )
        return flags if node.held is None else replace(flags, held=False)

    return eqx.partition(model, jax.tree.map(is_trainable, model, is_leaf=is_parameter))
