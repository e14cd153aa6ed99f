"""What an optimiser asks of the function that it maximises, and how it says where it stands."""

import abc
import enum
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.kernels.platforms import with_wide_vectors

Vector = Float[Array, " coefficients"]
Scalar = Float[Array, ""]


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    IMPOSSIBLE = 3
    OUT_OF_EVALUATIONS = 4
    COLLAPSED = 5
    ABANDONED = 6
    SCREENED_OUT = 7
    NOT_NEEDED = 8

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Evaluation(NamedTuple):
    """What a maximisation needs to know of a point."""

    value: Scalar
    gradient: Vector
    curvature: Vector
    """A positive estimate of the negative Hessian's diagonal."""
    escape: Vector
    """A jump out of a flat region that the gradient, small as it is, says to leave; or zeros."""

    @property
    def is_finite(self) -> Scalar:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    @property
    def newton_step(self) -> Vector:
        return self.gradient / self.curvature

    @property
    def promise(self) -> Scalar:
        """The rise that is left, by the diagonal quadratic model."""
        return dot(self.gradient, self.newton_step) / 2


def dot(x: Vector, y: Vector) -> Scalar:
    """Unlike `@`, it has its full precision on a GPU, and XLA fuses it with what is around it."""
    return (x * y).sum()


class AbstractObjective(eqx.Module):
    """A function to maximise, or several of the same form."""

    longest_step: eqx.AbstractVar[Vector]
    tolerance: eqx.AbstractVar[Scalar]
    """The rise that may be left at convergence."""

    @abc.abstractmethod
    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        """Unless asked to work carefully, it may take a short cut that gives NaN when it fails."""

    def select(self, problem: Int[Array, ""] | int) -> Self:
        """One of several functions."""
        return self

    def expect(
        self, point: Vector, carefully: bool
    ) -> tuple[Evaluation, Vector, "AbstractObjective | None"]:
        """For EM: the evaluation, the M-step's closed-form part, and the objective of the rest."""
        raise NotImplementedError


@with_wide_vectors(static_argnames="carefully")
def _evaluate(objective: AbstractObjective, point: Vector, carefully: bool) -> Evaluation:
    return objective.select(0).evaluate(point, carefully)


def evaluate(objective: AbstractObjective, point: np.ndarray) -> Evaluation:
    """The first function at one point, on the host."""
    at_point = _evaluate(objective, point, carefully=False)
    return jax.device_get(
        _evaluate(objective, point, True) if np.isnan(at_point.value) else at_point
    )
