"""The log-posterior, in coordinates where it is close to a standard normal."""

from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.bayes import priors
from jaxhmm.bayes.hierarchy import Hierarchy
from jaxhmm.bayes.space import Space
from jaxhmm.data import Sequences
from jaxhmm.fitting.datasets import Datasets
from jaxhmm.fitting.objective import Penalty, log_prior
from jaxhmm.fitting.results.hessian import observed_information
from jaxhmm.fitting.results.result import Fit
from jaxhmm.fitting.results.uncertainty import MOST_COEFFICIENTS, model_at
from jaxhmm.limits import check_size
from jaxhmm.parameters import map_parameters


class Target(eqx.Module):
    """A position z stands for the point `centre + root @ z`, as the hierarchy stretches it."""

    space: Space
    data: Datasets
    defaults: dict[str, priors.Default]
    hierarchy: Hierarchy
    root: Float[np.ndarray, "coefficients coefficients"]
    penalty: Penalty | None = eqx.field(static=True)

    @classmethod
    def of(cls, fit: Fit, space: Space, data: Sequences) -> Self:
        """Around a fit to these data. It is called with float64 enabled."""
        check_size("coefficients to sample", space.size, MOST_COEFFICIENTS)
        centre, model = space.point(fit.model), fit.model
        information = observed_information(space, data, centre[: space.size], fit._penalty)
        data, ends = model.distinct(data, np.array([0, len(data.lengths)]))
        datasets = Datasets(
            model.precomputed(data), ends, np.dtype(np.float64), has_networks=model.has_networks
        )

        fitted = space.standardised(centre)
        known = space.standardised(information.diagonal()).parameters
        defaults = {
            name: priors.default_for(p, known[name], space.scales.get(name, ()), fit.n_observations)
            for name, p in fitted.parameters.items()
        }
        widths = space.flatten(map_parameters(lambda p: priors.widths(p, defaults[p.name]), fitted))
        is_weight = space.per_coefficient(fitted, lambda _: 0, lambda *_: 0, 1) > 0
        widths = np.where(is_weight, 1, widths)
        hierarchy = Hierarchy.of(space, centre, information.diagonal(), widths)
        information = np.pad(information, (0, len(centre) - space.size))
        root = _inverse_root(information, hierarchy.widths(widths))
        return cls(space.anonymous(), datasets, defaults, hierarchy, root, fit._penalty)

    def points(self, positions: Any) -> Any:
        return self.hierarchy.stretched(self.hierarchy.centre + positions @ self.root.T)

    def potential(self, position: Array) -> Array:
        """The negative log-posterior of a position, but for a constant."""
        point, hierarchy = self.points(position), self.hierarchy
        model = model_at(self.space, point)
        standardised = self.space.standardised(hierarchy.with_shrunk(point, 0)).parameters
        terms = [priors.log_density(standardised[name], x) for name, x in self.defaults.items()]
        terms += [hierarchy.log_density(point), hierarchy.log_stretches(point).sum()]
        log_likelihood = model.log_likelihood(self.data.select(0))
        return -(log_likelihood + log_prior(model, self.penalty) + sum(terms))

    def log_posterior(self, point: np.ndarray) -> float:
        """Of a point, on the host."""
        hierarchy = self.hierarchy
        position = np.linalg.solve(self.root, hierarchy.stretched(point, -1) - hierarchy.centre)
        potential = float(potential_and_gradient(self, position)[0])
        return -potential - hierarchy.log_stretches(point).sum()


@jax.jit
def potential_and_gradient(target: Target, position: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(target.potential)(position)


def _inverse_root(information: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Of the information, with priors of these widths added, so that no direction is flat.

    The symmetric root keeps each position close to its own coefficient. A sampler that adapts only
    their scales can then make up for one on a boundary.
    """
    scales = np.sqrt(np.abs(information.diagonal()) + widths**-2.0)
    scaled = information / scales / scales[:, None]
    sizes, axes = np.linalg.eigh(scaled)
    precision = axes * np.abs(sizes) @ axes.T + np.diag((widths * scales) ** -2.0)
    sizes, axes = np.linalg.eigh(precision)
    return axes / np.sqrt(np.maximum(sizes, np.finfo(float).eps)) @ axes.T / scales[:, None]
