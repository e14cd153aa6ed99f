"""All the shrunk coefficients of a model, whatever they belong to."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.host import replace
from jaxhmm.parameters import names
from jaxhmm.parameters.parameter import Parameter
from jaxhmm.parameters.shrinkage import RandomEffect, Shrinkage, shrunk_effect
from jaxhmm.parameters.trees import Model, is_shrinkage, map_parameters, parameters_of


class Block(NamedTuple):
    """The coefficients of one smooth, random effect or spline density."""

    parameter: Parameter
    effect: Any
    """None for a parameter's own coefficients."""
    coefficients: Any
    """`[columns, entries]`"""
    shrinkage: Shrinkage

    @property
    def is_random(self) -> bool:
        return isinstance(self.effect, RandomEffect)

    @property
    def term(self) -> str:
        return self.parameter.name if self.effect is None else self.effect.term.label

    def entries(self, states: names.Names) -> list[str]:
        if self.effect is not None:
            return names.slot_names(self.parameter, self.effect.layout, states)
        indices = range(len(self.shrinkage.log_sd))
        return [names.entry_name(self.parameter, (k,), states) for k in indices]

    def labels(self, states: names.Names, prefix: str = "") -> list[str]:
        """For each entry, such as `mean[0]: s(x)`."""
        term = "spline" if self.effect is None else self.term
        return [f"{entry}: {prefix}{term}" for entry in self.entries(states)]


def _of_parameter(parameter: Parameter) -> Iterator[Block]:
    for effect in parameter.shrunk_effects:
        yield Block(parameter, effect, effect.slopes, effect.shrinkage)
    if parameter.shrinkage is not None:
        yield Block(parameter, None, parameter.by_column, parameter.shrinkage)


def blocks_of(tree: PyTree) -> list[Block]:
    return [block for parameter in parameters_of(tree) for block in _of_parameter(parameter)]


def shrinkage_penalty(tree: PyTree) -> Any:
    """What the normal densities of the shrunk coefficients take from the log-likelihood."""
    return sum((x.shrinkage.precision * x.coefficients**2).sum() / 2 for x in blocks_of(tree))


def random_sds(tree: PyTree, states: names.Names) -> dict[str, float]:
    sds = {}
    for block in blocks_of(tree):
        if block.is_random:
            values = np.exp(block.shrinkage.log_sd).tolist()
            sds.update(zip(block.labels(states, "sd of "), values, strict=True))
    return sds


def effective_df(tree: PyTree, states: names.Names) -> dict[str, float]:
    """Of each smooth and spline density, with its columns that are not shrunk."""
    freedom = {}
    for block in blocks_of(tree):
        if not block.is_random:
            values = block.shrinkage.freedom + np.sum(block.shrinkage.stiffness == 0)
            freedom.update(zip(block.labels(states), values.tolist(), strict=True))
    return freedom


def without_levels(tree: Model) -> Model:
    """With its random effects as they were before any data, so that they learn other levels."""

    def forget(effect: Any) -> Any:
        is_random = isinstance(effect, RandomEffect)
        return shrunk_effect(effect.term, effect.layout) if is_random else effect

    return map_parameters(lambda p: replace(p, effects=tuple(map(forget, p.effects))), tree)


def log_sds_of(tree: PyTree) -> np.ndarray:
    """Of each entry of each block."""
    return np.concatenate([np.zeros(0), *(block.shrinkage.log_sd for block in blocks_of(tree))])


def with_shrinkage(tree: Model, **entries: Any) -> Model:
    """With a field of every `Shrinkage` from a vector in the order of `log_sds_of`."""
    sizes = [len(block.shrinkage.log_sd) for block in blocks_of(tree)]
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])

    def updated(node: Any) -> Any:
        if not is_shrinkage(node):
            return node
        own = slice(*next(bounds))
        return replace(node, **{field: values[own] for field, values in entries.items()})

    return jax.tree.map(updated, tree, is_leaf=is_shrinkage)
