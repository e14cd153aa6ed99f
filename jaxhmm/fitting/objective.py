"""The log-likelihood as an objective, with the complete-data information as its curvature.

That information comes free with the gradient. Preconditioned by it, a plain gradient step is close
to a step of EM: it does not depend on the data's units, and moves a small probability by a factor.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates, flatten
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.gradient import Gradient
from jaxhmm.kernels.solve import solve
from jaxhmm.models import HMM
from jaxhmm.optimizers.lbfgs import Evaluation, Vector
from jaxhmm.optimizers.multistart import AbstractObjective
from jaxhmm.parameters import AbstractParameter, PerState, Simplex
from jaxhmm.parameters.base import parameters_of

TOLERANCE = 1e-7
"""The rise in log-likelihood that may be left at convergence, by the quadratic model."""
LONGEST_LOGIT_STEP = 3.0
FEWEST_COUNTS = 1e-10
"""A probability that is expected to be used less often than this stops falling."""
REVIVED_COUNTS = 0.1


def _free(model: HMM) -> list[AbstractParameter]:
    return [parameter for parameter in parameters_of(model) if not parameter.is_fixed]


def _bucketed(data: Sequences, dtype: np.dtype, n_rows: int) -> Sequences:
    """Pad to a power of two, so that data of like size share a compilation. Padding is skipped."""

    def bucket(size: int) -> int:
        return 1 << (size - 1).bit_length()

    values = np.full(bucket(n_rows), np.nan, dtype)
    values[: len(data.values)] = data.values
    if data.batch == 1:
        return Sequences(values, len(values), data.lengths[0])
    return Sequences(values, bucket(data.n_steps), data.lengths, data.offsets)


class Likelihood(AbstractObjective):
    coordinates: Coordinates
    data: Sequences
    observed_share: Array
    longest_step: Vector
    tolerance: Array

    def __init__(self, coordinates: Coordinates, data: Sequences, dtype: np.dtype, n_rows: int):
        n_observed = np.count_nonzero(~np.isnan(data.values))
        longest = [
            np.full(
                p.coefficients.size,
                p.link.longest_step if isinstance(p, PerState) else LONGEST_LOGIT_STEP,
            )
            for p in _free(coordinates.model(np.zeros(coordinates.ends[-1])))
        ]
        # A gradient summed over n rows cannot be brought closer to 0 than their rounding.
        tolerance = TOLERANCE + n_observed * (16 * float(np.finfo(dtype).eps)) ** 2
        numbers = coordinates, n_observed / len(data.values), flatten(longest), tolerance
        numbers = jax.tree.map(lambda x: np.asarray(x, dtype), numbers)
        self.coordinates, self.observed_share, self.longest_step, self.tolerance = numbers
        self.data = _bucketed(data, dtype, n_rows)

    def evaluate(self, point: Vector, carefully: bool) -> Evaluation:
        def params(chain: Chain) -> PyTree:
            return chain.initial.params, chain.transition.params, chain.emissions.params

        def build(point: Vector) -> tuple[PyTree, Chain]:
            chain = self.coordinates.model(point).chain(self.data)
            return params(chain), chain

        values, pull_back, chain = jax.vjp(build, point, has_aux=True)
        flags = jax.tree.map(lambda _: False, chain)
        wanted = eqx.tree_at(params, flags, jax.tree.map(lambda _: True, values))
        job = Gradient(tuple(jax.tree.leaves(wanted)), total=chain.batch is not None)
        each, gradients = solve(job, "auto", chain, fallbacks=carefully)
        # δ and Γ reach the engine as logarithms, so their gradients are the expected counts.
        first, moves, _ = gradients = jax.tree.unflatten(jax.tree.structure(values), gradients)
        (gradient,) = pull_back(gradients)

        information, is_logit = self._information(self.coordinates.model(point), first, moves)
        curvature = jnp.maximum(information, jnp.abs(gradient) / self.longest_step)
        # At a maximum, a probability is the share of the counts that it gets. If it gets more but
        # is tiny, its logit's gradient is tiny too, and only a jump brings it back.
        is_stuck = is_logit & (gradient > 0.01 * information) & (information < REVIVED_COUNTS)
        is_stuck &= information > 0
        escape = jnp.where(is_stuck, jnp.log(REVIVED_COUNTS / information), 0)
        return Evaluation(each.sum(), gradient, curvature + is_logit * FEWEST_COUNTS, escape)

    def _information(self, model: HMM, first: Array, moves: Array) -> tuple[Vector, np.ndarray]:
        """The diagonal of the complete-data information, and which coefficients are logits."""
        visits = (first + moves.sum(0)) * self.observed_share + FEWEST_COUNTS
        per_visit = model.emissions.information()

        def counted(simplex: Simplex, trials: Array) -> Simplex:
            return dataclasses.replace(
                simplex, coefficients=(trials * simplex.value)[simplex.allowed]
            )

        # A stationary start draws on the transitions too, which matters if they are few.
        leaving = moves.sum(1, keepdims=True) + (
            first[:, None] if model.initial_parameter is None else 0
        )
        informed = eqx.tree_at(
            lambda m: (m.emissions.parameters, m.transition_parameter, m.initial_parameter),
            model,
            (
                {
                    name: dataclasses.replace(parameter, coefficients=visits * per_visit[name])
                    for name, parameter in model.emissions.parameters.items()
                },
                counted(model.transition_parameter, leaving),
                model.initial_parameter and counted(model.initial_parameter, first.sum()),
            ),
            is_leaf=lambda node: node is None,
        )
        free = _free(informed)
        is_logit = [np.full(p.coefficients.size, isinstance(p, Simplex)) for p in free]
        return flatten(free), flatten(is_logit)
