"""What users say about a parameter, and what all parameters have in common."""

import abc
import dataclasses
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxhmm.precision import as_array, is_traced

Model = TypeVar("Model")


@dataclasses.dataclass(frozen=True)
class Param:
    """A parameter as the user describes it."""

    value: Any = None
    fixed: bool = False


def param(value: Any = None, *, fixed: bool = False) -> Param:
    """Describe a parameter. Without a value, a fit chooses its start from the data."""
    if not isinstance(fixed, bool | np.bool_):
        raise TypeError("fixed must be True or False: a parameter is fixed whole or not at all.")
    if fixed and value is None:
        raise ValueError("A fixed parameter needs a value.")
    return Param(value, bool(fixed))


def fixed(value: Any) -> Param:
    """A parameter that is not estimated."""
    return param(value, fixed=True)


def as_param(description: Any) -> Param:
    return description if isinstance(description, Param) else Param(description)


def as_numbers(name: str, value: Any) -> Any:
    """Concrete numbers in float64 on the host, whatever JAX's setting; tracers as they are."""
    if is_traced(value):
        return as_array(value)
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, not {value!r}.") from None


class AbstractParameter(eqx.Module):
    """Coefficients that may take any real value, and their meaning.

    Methods compute with the coefficients' own library, so NumPy's float64 stays float64.
    """

    coefficients: eqx.AbstractVar[Any]
    """None until the parameter has a value."""
    name: eqx.AbstractVar[str]
    is_fixed: eqx.AbstractVar[bool]

    @property
    @abc.abstractmethod
    def value(self) -> Any:
        """On the natural scale."""

    @abc.abstractmethod
    def with_value(self, value: Any) -> Self:
        """The same parameter, under the same constraints, at another value."""

    @abc.abstractmethod
    def reordered(self, order: np.ndarray) -> Self:
        """The parameter of a model whose state k is this one's state `order[k]`."""

    @abc.abstractmethod
    def allows(self, order: np.ndarray) -> bool:
        """Whether the constraints read the same after reordering the states."""

    def _coefficients(self) -> Any:
        if self.coefficients is None:
            raise ValueError(
                f"{self.name} has no value yet. Give one, or take values from the data with "
                "jh.initialize(model, data) or jh.fit(model, data)."
            )
        frozen = self.is_fixed and is_traced(self.coefficients)
        return lax.stop_gradient(self.coefficients) if frozen else self.coefficients


def is_parameter(node: Any) -> bool:
    return isinstance(node, AbstractParameter)


def parameters_of(tree: PyTree) -> list[AbstractParameter]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_parameter) if is_parameter(node)]


def partition(model: Model) -> tuple[Model, Model]:
    """Split a model into what is trainable and the rest. `equinox.combine` joins them again.

    Any change to the trainable part leaves a valid model.
    """

    def is_trainable(node: Any) -> PyTree:
        if is_parameter(node) and node.is_fixed:
            return False
        return jax.tree.map(eqx.is_inexact_array, node)

    return eqx.partition(model, jax.tree.map(is_trainable, model, is_leaf=is_parameter))
