"""A model's free coefficients as one vector, in the form that suits a search.

Rows of probabilities have no reference there, and each formula's columns are centred and whitened.
The information is then close to diagonal, whatever the covariates' units.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.host import namespace, replace
from jaxhmm.models import AbstractModel
from jaxhmm.parameters import Parameter, map_parameters, partition
from jaxhmm.parameters.effects import AbstractEffect, AbstractSlopes, Regression

COLLINEAR = 1e-12  # of the variance; a direction with less is left as it is, for nothing moves it
WILD = 30  # interquartile ranges
SAMPLED = 4096


class Scale(NamedTuple):
    """What the search knows of one effect's covariates."""

    means: Any
    centres: Any = None
    """The means if an intercept can absorb them, and otherwise zeros."""
    whitener: Any = None
    """Slopes are this matrix times the search's coordinates."""
    unit: Any = None
    """Without an intercept, the slopes that come closest to a constant 1; otherwise zeros."""
    is_idle: Any = False
    """Which of the search's coordinates change nothing, as the columns are collinear."""


def _without_outliers(rows: np.ndarray) -> np.ndarray:
    """One wild value would set the scale, and all other rows would then seem to share one value."""
    if not rows.size:
        return rows
    # Among the distinct values, so that the rare 1 of an indicator is no outlier.
    sample = rows[:: max(1, len(rows) // SAMPLED)]
    distinct = [np.unique(column) for column in sample.T]
    lower, upper = np.array([x[[len(x) // 4, -1 - len(x) // 4]] for x in distinct]).T
    reach = np.where(upper > lower, WILD * (upper - lower), np.inf)
    return np.clip(rows, lower - reach, upper + reach)


def covariate_extents(model: AbstractModel, data: Sequences) -> np.ndarray:
    """The mean and the sd of each column of all formulas."""
    in_use, parameters = model.covariates_in_use(data), model.parameters
    columns = [
        _without_outliers(x)
        for name, own in in_use.items()
        for x in own
        if parameters[name].slope_effects
    ]
    padded = [x if len(x) else np.zeros((1, x.shape[1])) for x in columns]
    return np.concatenate([[x.mean(0), x.std(0) * (np.ptp(x, axis=0) > 0)] for x in padded], 1)


def _scale(parameter: Parameter, effect: AbstractEffect, rows: np.ndarray) -> Scale:
    if parameter.network:
        return Scale(np.zeros(0))
    rows = _without_outliers(rows)
    means = rows.sum(0, np.float64) / max(1, len(rows))
    if not isinstance(effect, Regression):
        return Scale(means)
    n_columns = len(effect.columns)
    centres = means * (effect.has_intercept and not parameter.spec.rules.increasing)
    centred = rows[:, :n_columns] - centres[:n_columns]
    moments = centred.T @ centred / max(1, len(rows))
    sizes = np.sqrt(moments.diagonal())
    sizes = np.where(sizes > COLLINEAR * np.abs(means[:n_columns]), sizes, np.inf)
    variances, axes = np.linalg.eigh(moments / sizes / sizes[:, None])
    whitener = axes / np.sqrt(np.where(variances > COLLINEAR, variances, 1))
    whitener /= np.where(sizes < np.inf, sizes, 1)[:, None]
    unit = whitener @ whitener.T @ means[:n_columns] * (not effect.has_intercept)
    return Scale(means, centres, whitener, unit, variances <= COLLINEAR)


def _times(matrix: Any, slopes: Any) -> Any:
    return (matrix[..., None] * slopes[..., None, :, :]).sum(-2)


class Coordinates(eqx.Module):
    """Vectors, in NumPy or JAX, may have first axes more. The model is then a stack of models."""

    template: AbstractModel
    scales: dict[str, tuple[Scale, ...]]
    trainable: tuple[int, ...] = eqx.field(static=True)
    """Which of the template's leaves the vector holds."""

    def __init__(self, model: AbstractModel, data: Sequences):
        """For a model that has seen these packed data, but may lack values."""
        in_use, parameters = model.covariates_in_use(data), model.parameters
        self.scales = {
            name: tuple(map(_scale, [parameters[name]] * len(rows), parameters[name].effects, rows))
            for name, rows in in_use.items()
        }
        self.template = filled(model)
        free = {id(leaf) for leaf in jax.tree.leaves(partition(self.template)[0])}
        leaves = jax.tree.leaves(self.template)
        self.trainable = tuple(k for k, leaf in enumerate(leaves) if id(leaf) in free)

    @property
    def size(self) -> int:
        leaves = jax.tree.leaves(self.template)
        return sum(leaves[k].size for k in self.trainable)

    def means(self, parameter: Parameter) -> tuple[Any, ...]:
        return tuple(scale.means for scale in self.scales.get(parameter.name, ()))

    def flatten(self, model: AbstractModel, first_axes: tuple[int, ...] = ()) -> Any:
        """The trainable leaves of a model like the template, as they are."""
        leaves, like = jax.tree.leaves(model), jax.tree.leaves(self.template)
        xp = namespace(*(leaves[k] for k in self.trainable))
        parts = [xp.broadcast_to(leaves[k], (*first_axes, *like[k].shape)) for k in self.trainable]
        return xp.concatenate([x.reshape(*first_axes, -1) for x in parts], -1)

    def _unflatten(self, vector: Any) -> AbstractModel:
        (leaves, structure), start = jax.tree.flatten(self.template), 0
        for k in self.trainable:
            shape, end = leaves[k].shape, start + math.prod(leaves[k].shape)
            leaves[k], start = vector[..., start:end].reshape(vector.shape[:-1] + shape), end
        return jax.tree.unflatten(structure, leaves)

    def _rescaled(self, model: AbstractModel, is_inverse: bool) -> AbstractModel:
        def rescale(parameter: Parameter) -> Parameter:
            own, effects = parameter.coefficients, list(parameter.effects)
            for k, scale in enumerate(self.scales.get(parameter.name, ())):
                if isinstance(given := effects[k], Regression):
                    matrix = np.linalg.inv(scale.whitener) if is_inverse else scale.whitener
                    effects[k] = replace(given, slopes=_times(matrix, given.slopes))
                    shift = (given if is_inverse else effects[k]).shift(scale.centres, ())
                    if parameter.layout.n_free:
                        own = own + (1 if is_inverse else -1) * parameter.layout.average(shift)
            return replace(parameter, coefficients=own, effects=tuple(effects))

        return map_parameters(rescale, model) if self.scales else model

    def model(self, vector: Any) -> AbstractModel:
        return self._rescaled(self._unflatten(vector), is_inverse=False)

    def vector(self, model: AbstractModel, first_axes: tuple[int, ...] = ()) -> np.ndarray:
        floating = map_parameters(lambda p: p.anchored(False), model)
        return self.flatten(self._rescaled(floating, is_inverse=True), first_axes)

    def finished(self, vector: np.ndarray) -> AbstractModel:
        """The model as users get it."""
        return map_parameters(lambda p: p.anchored(True), self.model(vector.astype(np.float64)))

    def each_finished(self, vectors: np.ndarray) -> list[AbstractModel]:
        """The same for many, with the work done on all at once."""
        leaves, structure = jax.tree.flatten(self.finished(vectors[0]))
        pairs = list(zip(jax.tree.leaves(self.finished(vectors)), leaves, strict=True))
        return [
            structure.unflatten([x[k] if x.ndim > one.ndim else one for x, one in pairs])
            for k in range(len(vectors))
        ]

    def typical(self, tree: Any) -> Any:
        """A model or a part of it, with each parameter at its covariates' means."""
        return map_parameters(lambda parameter: parameter.typical(self.means(parameter)), tree)

    def per_coefficient(
        self,
        model: AbstractModel,
        of_own: Callable[[Parameter], Any],
        of_slopes: Callable[[Parameter, AbstractSlopes], Any],
        of_weights: Any,
    ) -> Any:
        """A vector of numbers that belong to the coefficients, slopes and networks' weights."""

        def describe(parameter: Parameter) -> Parameter:
            effects = [
                replace(effect, slopes=of_slopes(parameter, effect))
                if isinstance(effect, AbstractSlopes)
                else jax.tree.map(lambda _: of_weights, effect)
                for effect in parameter.effects
            ]
            own = of_own(parameter) if parameter.layout.n_free else 0.0
            return replace(parameter, coefficients=own, effects=tuple(effects))

        return self.flatten(map_parameters(describe, model))

    def idle(self) -> np.ndarray:
        """The coordinates whose information is nothing but rounding."""

        def of_slopes(parameter: Parameter, effect: AbstractSlopes) -> Any:
            pairs = zip(parameter.effects, self.scales[parameter.name], strict=True)
            return np.reshape(next(own.is_idle for x, own in pairs if x is effect), (-1, 1))

        return self.per_coefficient(self.template, lambda _: False, of_slopes, False) > 0

    def anonymous(self) -> Self:
        """Without the levels and knots of these data, so that other data share a compilation."""
        template = map_parameters(
            lambda p: replace(p, effects=tuple(x.anonymous() for x in p.effects)), self.template
        )
        return replace(self, template=template)


def filled(model: AbstractModel) -> AbstractModel:
    """Without references, and with zeros for what has no value."""
    return map_parameters(lambda parameter: _filled(parameter.anchored(False)), model)


def _filled(parameter: Parameter) -> Parameter:
    """No array of the result is also another's."""
    if parameter.coefficients is None:
        parameter = replace(parameter, coefficients=np.zeros(parameter.layout.n_free))
    parameter = parameter.with_slopes(
        lambda e: np.zeros((len(e.columns), e.layout.n_free)) if e.slopes is None else e.slopes
    )
    return jax.tree.map(
        lambda x: np.array(x, np.float64 if eqx.is_inexact_array(x) else None), parameter
    )
