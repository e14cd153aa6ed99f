"""Probabilities that sum to 1: an initial distribution, or the rows of a transition matrix."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import numpy as np

from jaxhmm.arithmetic import safe_log
from jaxhmm.parameters.base import AbstractParameter, as_numbers, as_param
from jaxhmm.precision import is_traced

SUM_TOLERANCE = 1e-5  # admits probabilities rounded to float32 or to six decimals


class Simplex(AbstractParameter):
    """A multinomial logit over the last axis, with a static mask of structural zeros."""

    coefficients: Any
    name: str = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    mask: bytes = eqx.field(static=True, repr=False)  # bytes, as static fields are hashed often
    is_fixed: bool = eqx.field(static=True)
    anchored: bool = eqx.field(static=True)
    """Whether each row has a reference, whose logit is 0 and no coefficient.

    It is the diagonal, or else the first entry allowed. Traced probabilities have none, since any
    of them may turn out to be 0.
    """

    @classmethod
    def from_description(cls, name: str, shape: tuple[int, ...], description: Any) -> Self:
        description = as_param(description)
        allowed, value = np.ones(shape, bool), description.value
        if value is not None:
            value = as_numbers(name, value)
            _check(name, shape, value)
            allowed = allowed if is_traced(value) else value > 0
        empty = cls(
            coefficients=None,
            name=name,
            shape=shape,
            mask=allowed.tobytes(),
            is_fixed=description.fixed,
            anchored=not is_traced(value),
        )
        return empty if value is None else empty.with_value(value)

    @property
    def allowed(self) -> np.ndarray:
        return np.frombuffer(self.mask, bool).reshape(self.shape)

    @property
    def _reference(self) -> np.ndarray:
        allowed = self.allowed
        preferred = np.eye(len(allowed)) if allowed.ndim == 2 else 0
        return np.arange(len(allowed)) == np.argmax(allowed * (1 + preferred), -1, keepdims=True)

    @property
    def has_coefficient(self) -> np.ndarray:
        return self.allowed & ~self._reference if self.anchored else self.allowed

    @property
    def logits(self) -> Any:
        coefficients, own = self._coefficients(), self.has_coefficient
        xp = coefficients.__array_namespace__()
        others = xp.asarray([0, -np.inf], dtype=coefficients.dtype)
        index = np.where(own, np.cumsum(own).reshape(self.shape) - 1, own.sum() + ~self.allowed)
        others = xp.broadcast_to(others, (*coefficients.shape[:-1], 2))  # `vmap` stacks models
        return xp.concat([coefficients, others], axis=-1)[..., index]

    @property
    def value(self) -> Any:
        logits = self.logits
        weights = logits.__array_namespace__().exp(logits - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def with_value(self, value: Any) -> Self:
        with np.errstate(divide="ignore"):
            return self.with_logits(safe_log(value) if is_traced(value) else np.log(value))

    def with_logits(self, logits: Any, anchored: bool | None = None) -> Self:
        new = self if anchored is None else dataclasses.replace(self, anchored=anchored)
        if new.anchored:
            logits = logits - logits[new._reference].reshape(*new.shape[:-1], 1)
        return dataclasses.replace(new, coefficients=logits[new.has_coefficient])

    def reordered(self, order: np.ndarray) -> Self:
        return self.with_logits(self._reorder(self.logits, order))

    def allows(self, order: np.ndarray) -> bool:
        constraint = self.value if self.is_fixed else self.allowed
        return np.allclose(self._reorder(constraint, order), constraint, rtol=1e-12, atol=0)

    def _reorder(self, array: Any, order: np.ndarray) -> Any:
        return array[np.ix_(*[order] * len(self.shape))]


def _check(name: str, shape: tuple[int, ...], value: Any) -> None:
    if value.shape != shape:
        raise ValueError(
            f"{name} has the shape {list(value.shape)}; "
            f"with {shape[0]} states it must be {list(shape)}."
        )
    if is_traced(value):
        return
    for i, row in enumerate(np.atleast_2d(value)):
        where = f"Row {i} of {name}" if value.ndim == 2 else name
        if not (row >= 0).all():
            raise ValueError(f"{where} must hold probabilities, but is {row.tolist()}.")
        if abs(row.sum() - 1) > SUM_TOLERANCE:
            raise ValueError(f"{where} sums to {row.sum():.7g}, not to 1. Divide it by its sum.")
